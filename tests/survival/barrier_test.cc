// The barrier of workers across a change of membership.
#include "engine/fixture.h"

namespace pushmesh {
namespace {

using namespace std::chrono_literals;

class RegroupedBarrier : public TeamTest {
 protected:
  Operation& enter(int rank, const Submission& submission = {}) {
    return team.keep(team.worker(rank).collectives->barrier(Scope::workers, submission));
  }
  void ask_to_regroup(const std::vector<std::int32_t>& ranks) {
    for (const std::int32_t rank : ranks) {
      team.keep(team.worker(rank).collectives->epochs().regroup(0, {}));
    }
    team.settle();
  }
  void answer(int rank, const EpochMembers& epoch_members) {
    team.worker(rank).collectives->epochs().on_epoch_members(epoch_members);
  }

  Team& team = start(4, 0, {.log_level = LogLevel::off});
};

TEST_F(RegroupedBarrier, ArrivalsWaitForACoordinatorThatHasYetToEnterTheEpoch) {
  Team::kill(team.worker(0));
  const EpochMembers epoch_members{2, {1, 2, 3}};
  ask_to_regroup(epoch_members.ranks);
  answer(2, epoch_members);
  answer(3, epoch_members);
  Operation& early = enter(2);
  enter(3).cancel(Code::cancelled, "enough");
  team.settle();
  answer(1, epoch_members);
  Operation& own = enter(1, {.timeout = 1s});
  team.pass(2s);
  EXPECT_THAT(own.status(), FailsWith(Code::timeout, "waiting for worker 3$"));
  enter(3);
  team.settle();
  EXPECT_FALSE(early.done());
  enter(1);
  EXPECT_THAT(team.wait(early), IsOk());

  Operation& doomed = enter(2);
  Team::kill(team.worker(3));
  EXPECT_EQ(team.wait(doomed).peer(), NodeId(Role::worker, 3));
}

TEST_F(RegroupedBarrier, NothingOfTheLastEpochCounts) {
  // Worker 1 is released as it withdraws, which would let its next barrier pass.
  Operation& crossed = enter(1);
  enter(2);
  enter(3);
  team.settle();
  enter(0);
  crossed.cancel(Code::cancelled, "enough");
  team.settle();

  // Worker 3 is frozen, and is left out.
  team.worker(3).frozen = true;
  const EpochMembers epoch_members{2, {0, 1, 2}};
  ask_to_regroup(epoch_members.ranks);
  for (const std::int32_t rank : epoch_members.ranks) {
    answer(rank, epoch_members);
  }
  Operation& stale = enter(3);
  team.worker(3).frozen = false;
  EXPECT_THAT(team.wait(stale), FailsWith(Code::peer_lost, "has called regroup"));

  Operation& next = enter(1);
  enter(0);
  team.settle();
  EXPECT_FALSE(next.done());
  enter(2);
  EXPECT_THAT(team.wait(next), IsOk());
}

TEST_F(RegroupedBarrier, OneThatWaitsForAFrozenCoordinatorEndsWithItsEpoch) {
  team.worker(0).frozen = true;
  Operation& stranded = enter(1);
  const EpochMembers epoch_members{2, {1, 2, 3}};
  ask_to_regroup(epoch_members.ranks);
  answer(1, epoch_members);
  ASSERT_TRUE(stranded.done());
  EXPECT_THAT(stranded.status(), FailsWith(Code::peer_lost, "has called regroup"));
}

}  // namespace
}  // namespace pushmesh

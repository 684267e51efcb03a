// What the scheduler does for a team that has assembled: newcomers, and new lists of members.
#include <gtest/gtest.h>

#include "cluster/expectations.h"
#include "cluster/simulation.h"

namespace pushmesh::control {
namespace {

using namespace std::chrono_literals;
using Ranks = std::vector<std::int32_t>;

class Mending : public testing::Test, public Simulation {
 protected:
  void assemble(const Settings& settings) {
    start_scheduler(settings);
    for (int rank = 0; rank < settings.workers; ++rank) {
      workers.push_back(&start(Role::worker, {.rank = rank}));
    }
    run(300ms);
  }

  Node& come(const Settings& settings = {.elastic = true}) {
    Node& node = start(Role::worker, settings);
    run(300ms);
    return node;
  }

  void ask(Node& node, const Regroup& request = {.epoch = 1}) {
    regroup(node, request);
    run(700ms);
  }

  std::vector<Node*> workers;
};

TEST_F(Mending, TheLivingAgreeOnceAllHaveAsked) {
  assemble({.workers = 3});
  kill(*workers[0]);
  ask(*workers[2]);
  EXPECT_TRUE(workers[2]->epoch_lists.empty());
  ask(*workers[1]);
  for (const Node* node : {workers[1], workers[2]}) {
    ASSERT_EQ(node->epoch_lists.size(), 1);
    const EpochMembers& epoch_members = node->epoch_lists[0];
    EXPECT_EQ(std::tie(epoch_members.epoch, epoch_members.ranks, epoch_members.senior),
              std::tuple(2U, Ranks{1, 2}, 1));
  }
  leave(*workers[1]);
  leave(*workers[2]);
  run(1s);
  EXPECT_TRUE(outcome().value().ok());
}

TEST_F(Mending, ANewcomerIsNeverTheSeniorOfAnElder) {
  assemble({.workers = 2, .elastic = true});
  kill(*workers[0]);
  ask(*workers[1], {.epoch = 1, .min_workers = 2});
  Node& newcomer = come();
  EXPECT_EQ(workers[1]->arrived.at(0).incarnation, newcomer.incarnation);
  EXPECT_TRUE(newcomer.departed.empty());
  EXPECT_TRUE(workers[1]->epoch_lists.empty());
  ask(newcomer, {});
  EXPECT_EQ(newcomer.epoch_lists.at(0).ranks, (Ranks{0, 1}));
  EXPECT_EQ(newcomer.epoch_lists.at(0).senior, 1);
}

TEST_F(Mending, ANewcomerThatHasNotAskedHoldsNobodyUp) {
  assemble({.workers = 1, .max_workers = 2});
  EXPECT_TRUE(workers[0]->roster->members.at(1).vacant);
  EXPECT_EQ(come().id.rank, 1);
  ask(*workers[0]);
  EXPECT_EQ(workers[0]->epoch_lists.at(0).ranks, Ranks{0});
  EXPECT_TRUE(says(come().failure, Code::mismatch, "max_workers"));
}

TEST_F(Mending, BothSidesMustBeElastic) {
  assemble({.workers = 2, .elastic = true});
  kill(*workers[0]);
  EXPECT_TRUE(says(come({}).failure, Code::mismatch, "set elastic=1"));
}

TEST_F(Mending, TheWorkerWithMostBrokenLinksIsLeftOut) {
  assemble({.workers = 3});
  ask(*workers[1], {.epoch = 1, .lost = {workers[0]->incarnation}});
  ask(*workers[2], {.epoch = 1, .lost = {workers[0]->incarnation}});
  ask(*workers[0]);
  EXPECT_EQ(workers[1]->epoch_lists.at(0).ranks, (Ranks{1, 2}));
  EXPECT_TRUE(says(workers[0]->cut_off, Code::peer_lost, "lost its link to workers 1-2"));
}

TEST_F(Mending, NobodyIsLeftOutForHavingLostTheDead) {
  assemble({.workers = 2});
  ask(*workers[0]);
  kill(*workers[0]);
  ask(*workers[1], {.epoch = 1, .lost = {workers[0]->incarnation}});
  EXPECT_EQ(workers[1]->epoch_lists.at(0).ranks, Ranks{1});
}

TEST_F(Mending, ARepeatedRequestStartsNoSecondEpoch) {
  assemble({.workers = 1});
  ask(*workers[0]);
  ask(*workers[0]);
  EXPECT_EQ(workers[0]->epoch_lists.size(), 1);
}

TEST_F(Mending, AFrozenSchedulerFailsTheRequest) {
  assemble({.workers = 1});
  stall_scheduler(1h);
  ask(*workers[0]);
  run(31s);
  EXPECT_TRUE(says(workers[0]->cut_off, Code::peer_lost, "has stopped answering"));
}

TEST_F(Mending, TheSchedulerOutlastsTheLastWorkerForAWhile) {
  assemble({.workers = 1, .elastic = true, .rejoin_timeout = 10s});
  kill(*workers[0]);
  run(9s);
  EXPECT_FALSE(outcome());
  run(2s);
  EXPECT_TRUE(says(outcome(), Code::peer_lost, "worker 0"));
}

}  // namespace
}  // namespace pushmesh::control

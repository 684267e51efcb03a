// Each allocation fails in turn while a node deals with the loss of a peer. The loss must count
// once, and all that needed the peer must end.
#include "capi/allocator.h"
#include "engine/fixture.h"

namespace pushmesh {
namespace {

using collective::Kind;

class Departure : public TeamTest {
 protected:
  /// `scene` calls lose(), and is played until that has no allocation left to fail.
  void starve(const std::function<void()>& scene) {
    happened_ = true;
    for (nth_ = 1; happened_ && !HasFailure(); ++nth_) {
      SCOPED_TRACE(testing::Message() << "allocation " << nth_);
      scene();
    }
    EXPECT_GT(nth_, 5) << "the library's allocations are not being counted";
  }

  void lose(Team& team, Actor& victim, Actor& survivor) {
    survivor.frozen = true;
    Team::kill(victim);
    team.settle();
    const Peer& peer = survivor.context.peer(victim.context.self());
    capi_test::doomed_allocation = capi_test::allocations + nth_;
    for (int polls = 0; polls < 1000 && peer.linked(); ++polls) {
      std::ignore = attempt([&] { survivor.context.poll(); });
    }
    happened_ = capi_test::allocations >= std::exchange(capi_test::doomed_allocation, 0);
    survivor.frozen = false;
    team.settle();
  }

  Operation& allreduce(Team& team, int rank, const char* name) {
    const Tensor tensor = bytes(40'000, "int32");
    return team.keep(team.worker(rank).collectives->submit(
        {.kind = Kind::allreduce, .input = &tensor}, {.name = name}));
  }

  static void expect_lost(const std::vector<Operation*>& operations) {
    for (const Operation* operation : operations) {
      ASSERT_TRUE(operation->done()) << operation->title();
      EXPECT_EQ(operation->status().code(), Code::peer_lost) << operation->status().message();
    }
  }

  const Settings quiet{.log_level = LogLevel::off};

 private:
  std::uint64_t nth_ = 0;
  bool happened_ = true;
};

TEST_F(Departure, AServerReportsALostWorkerOnceAndServesTheOther) {
  starve([&] {
    Team& team = start(2, 1, quiet);
    team.push_pull({{}, {bytes(40'000)}});
    exchange::Request& answered = team.receive();
    team.push_pull({});
    team.receive();
    team.push_pull({{bytes(40'000)}});
    team.push_pull({{bytes(8)}});
    team.settle();
    Operation& answer = team.respond(answered, {bytes(40'000)});
    lose(team, team.worker(0), team.server());
    expect_lost({&answer});

    exchange::Server& server = *team.server().server;
    EXPECT_EQ(thrown_by([&] { server.try_receive({}); }).code(), Code::peer_lost);
    ASSERT_THAT(thrown_by([&] { EXPECT_EQ(server.try_receive({}), nullptr); }), IsOk());
    EXPECT_EQ(team.server().memory().budget().used(), 0);
    Operation& call = team.push_pull({{bytes(40'000)}}, {}, 1);
    team.respond(team.receive(), {});
    EXPECT_THAT(team.wait(call), IsOk());
    team.close(team.worker(1));
    EXPECT_EQ(thrown_by([&] { server.try_receive({}); }).code(), Code::finished);
  });
}

TEST_F(Departure, AWorkersCallsOfALostServerEnd) {
  starve([&] {
    Team& team = start(1, 1, quiet);
    const std::vector<Operation*> calls{
        &team.push_pull({{bytes(40'000)}, {bytes(40'000)}}), &team.push_pull({}),
        &team.keep(team.worker().collectives->barrier(Scope::all, {}))};
    team.settle();
    lose(team, team.server(), team.worker());
    expect_lost(calls);
  });
}

TEST_F(Departure, CollectivesWithALostWorkerEnd) {
  for (const int workers : {3, 9}) {
    starve([&] {
      Team& team = start(workers, 0, quiet);
      const int victim = workers - 1;
      std::vector<Operation*> calls{
          &team.keep(team.worker().p2p(Kind::recv, bytes(8), victim)),
          &team.keep(team.worker().p2p(Kind::send, bytes(40'000), victim))};
      team.worker(victim).frozen = true;
      allreduce(team, victim, "running");
      for (int rank = 0; rank < victim; ++rank) {
        calls.push_back(&allreduce(team, rank, "running"));
        calls.push_back(&allreduce(team, rank, "waiting"));
        calls.push_back(&team.keep(team.worker(rank).collectives->barrier(Scope::workers, {})));
      }
      team.settle();
      lose(team, team.worker(victim), team.worker());
      expect_lost(calls);
    });
  }
}

}  // namespace
}  // namespace pushmesh

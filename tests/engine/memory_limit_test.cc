// A server that has less room than its workers ask for, or whose device lets it down.
#include "engine/fixture.h"
#include "support/opaque_memory.h"

namespace pushmesh {
namespace {

using MemoryLimit = TeamTest;
using ReceiveDevice = TeamTest;

std::size_t take_batch(Team& team, const exchange::Selection& selection = {}) {
  std::span<exchange::Request* const> batch;
  team.run_until([&] { return !(batch = team.server().server->try_batch(selection)).empty(); });
  const std::size_t size = batch.size();
  for (exchange::Request* request : std::vector(batch.begin(), batch.end())) {
    team.respond(*request, {});
    request->server.release(*request);
  }
  return size;
}

void answer_one(Team& team) {
  exchange::Request& request = team.receive();
  team.wait(team.respond(request, {}));
  team.release(request);
}

OpaqueMemory& device_of_server(Team& team) {
  return static_cast<OpaqueMemory&>(*team.server().memory().kind_of(OpaqueMemory::name));
}

TEST_F(MemoryLimit, ABatchThatCannotFitIsRefused) {
  Team& team = start(2, 1, {.memory_limit = 150'000});
  team.push_pull({{bytes(100'000)}}, {}, 0);
  team.push_pull({{bytes(100'000)}}, {}, 1);
  EXPECT_THAT(thrown_by([&] { take_batch(team); }),
              FailsWith(Code::out_of_memory, "from worker . .*memory_limit is 150000"));
}

TEST_F(MemoryLimit, PushesThatFitOneAtATimeTakeTurns) {
  Team& team = start(3, 1, {.memory_limit = 150'000});
  for (const bool batched : {false, true}) {
    std::vector<Operation*> calls;
    for (int rank = 0; rank < 3; ++rank) {
      // Each is more urgent than the one that has been given the room.
      calls.push_back(&team.push_pull({{bytes(100'000)}}, {.priority = rank}, rank));
      team.server().frozen = true;
      team.settle();
      team.worker(rank).frozen = true;
      team.server().frozen = false;
      team.settle();
      EXPECT_EQ(team.server().server->try_receive({}), nullptr);
    }
    for (int rank = 0; rank < 3; ++rank) {
      team.worker(rank).frozen = false;
    }
    for (int turn = 0; turn < 3; ++turn) {
      if (batched) {
        EXPECT_EQ(take_batch(team, {.min_workers = 1}), 1);
      } else {
        answer_one(team);
      }
    }
    for (Operation* call : calls) {
      EXPECT_THAT(team.wait(*call), IsOk());
    }
  }
}

TEST_F(MemoryLimit, APushHasTheTurnOfOneThatIsWithdrawn) {
  Team& team = start(2, 1, {.memory_limit = 3'000'000});
  Operation& withdrawn = team.push_pull({{bytes(2'000'000)}}, {}, 0);
  team.settle();
  Operation& next = team.push_pull({{bytes(2'000'000)}}, {}, 1);
  team.settle();
  EXPECT_EQ(team.server().server->try_receive({}), nullptr);
  const std::uint64_t events = team.server().context.activity().events;
  withdrawn.cancel(Code::cancelled, "");
  team.settle();
  EXPECT_NE(team.server().context.activity().events, events);
  answer_one(team);
  EXPECT_THAT(team.wait(next), IsOk());
}

TEST_F(MemoryLimit, OffersCountAndAreRecalledForAPushThatNeedsTheirRoom) {
  Team& team = start(2, 1, {.memory_limit = 1'000'000});
  const Budget& budget = team.server().memory().budget();
  team.push_pull({{bytes(50'000)}}, {}, 0);
  answer_one(team);
  EXPECT_EQ(budget.used(), 50'000);
  Operation& whole = team.push_pull({{bytes(1'000'000)}}, {}, 1);
  answer_one(team);
  EXPECT_THAT(team.wait(whole), IsOk());
  EXPECT_EQ(budget.used(), 0);
}

TEST_F(MemoryLimit, PushesHaveOnlyWhatTablesLeave) {
  Team& team = start(1, 1, {.memory_limit = 1'000'000});
  Budget& budget = team.server().memory().budget();
  const Charge tables(budget, 800'000, Budget::Use::tables);
  Operation& refused = team.push_pull({{bytes(200'001)}});
  const char* words = "tables hold 800000.*memory_limit is 1000000";
  EXPECT_THAT(thrown_by([&] { team.receive(); }), FailsWith(Code::out_of_memory, words));
  EXPECT_THAT(team.wait(refused), FailsWith(Code::out_of_memory, words));
  for (int count = 0; count < 10; ++count) {
    team.push_pull({{bytes(20'000)}});
  }
  team.settle();
  EXPECT_GT(budget.room(), 100'000) << "pushes that nobody asked for have taken the rest";
  for (int count = 0; count < 10; ++count) {
    answer_one(team);
  }
}

TEST_F(ReceiveDevice, ARefusalTakesNoRoomBackFromAWorkerThatIsWriting) {
  Team& team = start(1, 1, {.receive_device = 0});
  team.server().server->register_buffer(bytes(100'000), std::array{0},
                                        std::array<std::uint64_t, 1>{1});
  // The second time, the worker has an offer and writes without waiting for a grant.
  for (int round = 0; round < 2; ++round) {
    device_of_server(team).full = true;
    Operation& refused = team.push_pull({{bytes(100'000), bytes(8)}, {}, {1, 2}});
    EXPECT_THAT(thrown_by([&] { team.receive(); }), FailsWith(Code::out_of_memory, "is full"));
    EXPECT_THAT(team.wait(refused), FailsWith(Code::out_of_memory, "is full"));
    Operation& next = team.push_pull({{bytes(100'000)}, {}, {1}});
    answer_one(team);
    EXPECT_THAT(team.wait(next), IsOk());
  }
}

TEST_F(ReceiveDevice, ARequestWhoseCopyFailedIsRefused) {
  Team& team = start(1, 1, {.receive_device = 0});
  device_of_server(team).faulty = true;
  // The second comes after the failure has been reported.
  for (int round = 0; round < 2; ++round) {
    Operation& call = team.push_pull({{bytes(8)}});
    ASSERT_THAT(thrown_by([&] { team.receive(); }), FailsWith(Code::unavailable, "has a fault"));
    EXPECT_THAT(team.wait(call), FailsWith(Code::unavailable, "has a fault"));
  }
}

}  // namespace
}  // namespace pushmesh

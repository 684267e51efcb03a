// Order, priorities, credits and memory limits.
#include "engine/fixture.h"

namespace pushmesh {
namespace {

using exchange::Request;
using Flow = TeamTest;

TEST_F(Flow, ASmallRequestDoesNotPassALargeOneOfItsPriority) {
  Team& team = start(1, 1);
  team.push_pull({{bytes(200'000)}}, {.tag = 1});
  team.push_pull({{bytes(8)}}, {.tag = 2});
  EXPECT_EQ(team.receive().info.tag, 1);
  EXPECT_EQ(team.receive().info.tag, 2);
}

TEST_F(Flow, AnUrgentTensorOvertakesOneThatIsOnItsWay) {
  Team& team = start(1, 1);
  team.push_pull({{bytes(2'000'000)}}, {.tag = 1});
  for (int step = 0; step < 50; ++step) {
    team.step();
  }
  Operation& urgent = team.push_pull({{bytes(20'000)}}, {.priority = 1, .tag = 2});
  team.respond(team.receive(), {});
  EXPECT_THAT(team.wait(urgent), IsOk());
  EXPECT_EQ(team.server().server->try_receive({}), nullptr);
  EXPECT_EQ(team.receive().info.tag, 1);
}

TEST_F(Flow, CreditBoundsWhatIsUnreadButHoldsUpNoReply) {
  Team& team = start(1, 1);
  Operation& first = team.push_pull({});
  Request& request = team.receive();
  const Tensor push = bytes(2000);
  const std::uint64_t count = 2 * exchange::CreditWindow::size / 2000;
  for (std::uint64_t tag = 0; tag < count; ++tag) {
    team.push_pull({{push}}, {.tag = tag});
  }
  team.settle();
  EXPECT_EQ(team.server().server->try_receive({.tag = count / 2}), nullptr);
  team.respond(request, {});
  EXPECT_THAT(team.wait(first), IsOk());
  // No answers are sent, so credit has to come back by itself.
  for (std::uint64_t tag = 0; tag < count; ++tag) {
    ASSERT_EQ(team.receive().info.tag, tag);
  }
}

TEST_F(Flow, SmallSendsBeyondTheirLimitStayAtTheSender) {
  Team& team = start(2, 0);
  const Tensor tensor = bytes(2048);
  const auto point_to_point = [&](collective::Kind kind, int rank,
                                  const Tensor& contents) -> Operation& {
    return team.keep(team.worker(rank).p2p(kind, contents, 1 - rank));
  };
  const Sample& room = sample(Contents(2048), "uint8");
  const std::uint64_t count = collective::max_posted / 2048;
  for (std::uint64_t index = 0; index < count; ++index) {
    point_to_point(collective::Kind::send, 0, tensor);
  }
  point_to_point(collective::Kind::send, 0, tensor).cancel(Code::cancelled, "");
  const Tensor last = sample(pattern(2048, 1), "uint8").tensor();
  point_to_point(collective::Kind::send, 0, last);
  team.settle();
  // What was carried needs nothing more from its sender.
  team.worker(0).frozen = true;
  for (std::uint64_t index = 0; index < count; ++index) {
    ASSERT_TRUE(point_to_point(collective::Kind::recv, 1, room.tensor()).done());
  }
  Operation& beyond = point_to_point(collective::Kind::recv, 1, room.tensor());
  team.settle();
  EXPECT_FALSE(beyond.done());
  team.worker(0).frozen = false;
  EXPECT_THAT(team.wait(beyond), IsOk());
  EXPECT_TRUE(room.contents() == pattern(2048, 1));
  team.settle();
  EXPECT_EQ(team.worker(0).collectives->matcher().posted_to(1), 0);
}

TEST_F(Flow, APushThatNobodyAskedForStaysAtItsSender) {
  Team& team = start(1, 1, {.prefetch = 100'000});
  team.push_pull({{bytes(3'000'000)}});
  team.settle();
  EXPECT_EQ(team.server().memory().heap().reserved(), 0);
  EXPECT_TRUE(contents_of(*team.receive().info.push, team.server().memory()) ==
              pattern(3'000'000, 3'000'000));
}

TEST_F(Flow, TheMemoryLimitRefusesOnBothSidesUntilRequestsAreReleased) {
  Team& team = start(1, 1, {.memory_limit = 150'000});
  team.push_pull({{bytes(100'000)}});
  Request& held = team.receive();
  Operation& refused = team.push_pull({{bytes(100'000)}});
  const char* both_sizes = "need 100000 bytes .* memory_limit is 150000";
  EXPECT_THAT(thrown_by([&] { team.receive(); }), FailsWith(Code::out_of_memory, both_sizes));
  EXPECT_THAT(team.wait(refused), FailsWith(Code::out_of_memory, both_sizes));
  team.release(held);
  team.push_pull({{bytes(100'000)}}, {.tag = 3});
  EXPECT_EQ(team.receive().info.tag, 3);
}

TEST_F(Flow, ABatchTakesOneTagAndNothingShortOfItsQuorum) {
  Team& team = start(3, 1);
  exchange::Server& server = *team.server().server;
  const auto ranks = [&](const exchange::Selection& selection) {
    team.settle();
    std::vector<int> taken;
    for (Request* request : server.try_batch(selection)) {
      taken.push_back(team.keep_request(*request).info.worker);
    }
    return taken;
  };
  team.push_pull({}, {.tag = 5}, 2);
  team.push_pull({}, {.tag = 4}, 1);
  team.push_pull({}, {.tag = 4}, 0);
  team.push_pull({}, {.tag = 5}, 0);
  EXPECT_THAT(ranks({.tag = 5}), testing::IsEmpty());
  EXPECT_EQ(to_string(server.awaited({.tag = 5})), "worker 1");
  EXPECT_THAT(ranks({.tag = 5, .min_workers = 2}), testing::ElementsAre(0, 2));
  team.close(team.worker(2));
  EXPECT_THAT(ranks({}), testing::ElementsAre(0, 1));
  team.close(team.worker(0));
  team.close(team.worker(1));
  EXPECT_EQ(thrown_by([&] { ranks({}); }).code(), Code::finished);
}

TEST_F(Flow, ALaterRequestDoesNotTakeASlotThatAnEarlierOneNeeds) {
  Team& team = start(1, 1);
  team.server().server->register_buffer(bytes(16), std::array{0, 0},
                                        std::array<std::uint64_t, 2>{1, 2});
  team.push_pull({{bytes(8)}, {}, {1}}, {.tag = 0});
  team.push_pull({{bytes(8), bytes(8)}, {}, {1, 2}}, {.tag = 1});
  team.push_pull({{bytes(8)}, {}, {2}}, {.tag = 2});
  team.settle();
  for (std::uint64_t tag = 0; tag < 3; ++tag) {
    Request& request = team.receive();
    EXPECT_EQ(request.info.tag, tag);
    team.respond(request, {});
  }
}

TEST_F(Flow, ARepeatedPushNeedsNoGrant) {
  Team& team = start(1, 1);
  team.server().server->register_buffer(bytes(9000), std::array{0},
                                        std::array<std::uint64_t, 1>{1});
  // With the server frozen, only a push that knows its place can leave the worker.
  const auto leaves_unasked = [&](std::uint64_t key, std::uint64_t size) {
    team.server().frozen = true;
    const std::uint64_t before = team.worker().context.activity().traffic;
    Operation& call = team.push_pull({{bytes(size)}, {}, {key}});
    team.settle();
    const bool written = team.worker().context.activity().traffic > before + 1;
    team.server().frozen = false;
    Request& request = team.receive();
    EXPECT_TRUE(contents_of(*request.info.push, team.server().memory()) == pattern(size, size));
    team.respond(request, {});
    EXPECT_THAT(team.wait(call), IsOk());
    return written;
  };
  EXPECT_FALSE(leaves_unasked(1, 9000));
  EXPECT_TRUE(leaves_unasked(1, 8000));
  EXPECT_FALSE(leaves_unasked(2, 9000));
  EXPECT_TRUE(leaves_unasked(3, 5000));
  EXPECT_TRUE(leaves_unasked(2, 9000));
  EXPECT_FALSE(leaves_unasked(2, 9001));
  EXPECT_TRUE(leaves_unasked(1, 9000));
}

TEST_F(Flow, MetadataLongerThanAFrameArrivesWhole) {
  Team& team = start(1, 1);
  const Contents meta = pattern(100'000, 9);
  const pushmesh_exchange exchange{.meta = meta.data(), .meta_size = meta.size()};
  auto& call = team.keep(team.worker().client->submit({&exchange, 1}, {}, false));
  Request& request = team.receive();
  team.keep(request.server.respond(
      request, {}, {static_cast<const std::byte*>(request.info.meta), request.info.meta_size}, {}));
  ASSERT_THAT(team.wait(call), IsOk());
  const auto* echoed = static_cast<const std::byte*>(call.reply(0)->meta);
  EXPECT_TRUE(Contents(echoed, echoed + call.reply(0)->meta_size) == meta);
}

}  // namespace
}  // namespace pushmesh

// The transfer layer by itself, on simulated links that write without the receiver's help.
#include <random>

#include "engine/one_transfer.h"
#include "support/seeds.h"
#include "transfer/preposted.h"

namespace pushmesh {
namespace {

using namespace std::chrono_literals;

TEST(Transfer, BuffersAreQuietWhenItEndsWhereverItIsCancelled) {
  int cut_short = 0;
  for (std::uint64_t seed = 0; seed < seed_count(200); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random(seed);
    SimulatedNetwork network(seed);
    Team team(1, 1, Team::anywhere(connector_of(network)));
    const auto place = [&] { return random() % 3 == 0 ? Place::opaque : Place::ordinary; };
    const std::uint64_t size = 1 + random() % 600'000;
    OneTransfer one(team, size, place(), place());
    if (random() % 2 == 0) {
      one.receiver.post(one.recv, one.room);
      one.sender.send(one.send, one.recv.grant(), 0);
    } else {
      one.receiver.accept(one.recv, Service::store, one.sender.announce(one.send, 0, 0), size);
      one.receiver.post(one.recv, one.room);
      one.receiver.grant(one.recv);
    }
    const bool cancelled = random() % 4 != 0;
    for (std::uint64_t steps = random() % 100; steps > 0; --steps) {
      team.step();
    }
    if (cancelled) {
      one.receiver.cancel(one.recv);
      one.sender.cancel(one.send);
    }
    team.run_until([&] { return !one.recv.pending(); });
    const Contents at_the_end = one.target.contents();
    team.run_until([&] { return !one.send.pending(); });
    team.settle();
    ASSERT_TRUE(one.target.contents() == at_the_end);
    ASSERT_TRUE(cancelled || one.recv.complete());
    ASSERT_TRUE(!one.recv.complete() || at_the_end == pattern(size, 1));
    ASSERT_THAT(team.worker().context.peer({Role::server, 0}).close_status(), IsOk());
    cut_short += one.recv.complete() ? 0 : 1;
  }
  EXPECT_GT(cut_short, static_cast<int>(seed_count(200) / 10));
}

class Transfers : public TeamTest {
 protected:
  /// One exchange, whose push is large.
  static void exchange_once(Team& team, const Tensor& push, int worker = 0) {
    Operation& call = team.push_pull({{push}}, {}, worker);
    exchange::Request& request = team.receive();
    team.wait(team.respond(request, {}));
    team.release(request);
    EXPECT_THAT(team.wait(call), IsOk());
  }
};

TEST_F(Transfers, ARejectedSendEndsWithNothingWritten) {
  Team& team = start(1, 1);
  OneTransfer one(team, 50'000, Place::ordinary, Place::ordinary);
  one.receiver.accept(one.recv, Service::store, one.sender.announce(one.send, 0, 0), 50'000);
  one.receiver.cancel(one.recv);
  team.run_until([&] { return !one.send.pending(); });
  EXPECT_FALSE(one.send.complete());
}

TEST_F(Transfers, OffersToAllPeersShareOneLimitAndComeBackWhenUnused) {
  Team& team = start(6, 1, {.prefetch = 1'000'000});
  const Budget& budget = team.server().memory().budget();
  for (int worker = 0; worker < 6; ++worker) {
    exchange_once(team, bytes(200'000), worker);
  }
  EXPECT_EQ(budget.preposted(), 400'000);
  team.pass(15s);
  EXPECT_EQ(budget.used(), 0);
}

TEST_F(Transfers, AnOfferedBufferSavesTheTripForAGrant) {
  Team& team = start(1, 1);
  const Tensor push = bytes(100'000);
  exchange_once(team, push);
  team.settle();
  team.server().frozen = true;
  const Peer& server = team.worker().context.peer({Role::server, 0});
  const std::uint64_t before = server.traffic().sent;
  team.push_pull({{push}});
  team.settle();
  EXPECT_GT(server.traffic().sent - before, 1000);
}

TEST_F(Transfers, PeersThatFillAGpuLeaveNoPinnedMemoryBehind) {
  Team& team = start(1, 1);
  OneTransfer one(team, 3'000'000, Place::ordinary, Place::opaque);
  one.receiver.post(one.recv, one.room);
  one.sender.send(one.send, one.recv.grant(), 0);
  team.run_until([&] { return !one.recv.pending() && !one.send.pending(); });
  const Heap& pinned = one.room.device->pinned_heap();
  EXPECT_GT(pinned.reserved(), 0);
  team.pass(60s);
  EXPECT_EQ(pinned.reserved(), 0);
}

TEST_F(Transfers, ASchemaTravelsOnceWhateverTheRows) {
  Team& team = start(1, 1);
  const Peer& server = team.worker().context.peer({Role::server, 0});
  const auto overhead = [&](std::uint64_t rows) {
    const std::uint64_t before = server.traffic().sent;
    const Tensor push = bytes(rows);
    team.push_pull({std::vector(8, push), {}, std::vector<std::uint64_t>(8, UINT64_MAX)});
    const std::uint64_t sent = server.traffic().sent - before;
    const pushmesh_request_info& info = team.receive().info;
    EXPECT_EQ(info.push[7].shape[0], rows);
    EXPECT_EQ(info.push_keys[7], UINT64_MAX);
    return sent - 8 * rows;
  };
  team.settle();
  EXPECT_GT(overhead(10), 100);
  EXPECT_LT(overhead(10), 24);
  EXPECT_LT(overhead(3), 24);
}

TEST_F(Transfers, MoreSchemasThanAServerRemembersAllArriveRight) {
  Team& team = start(2, 1);
  std::mt19937_64 random(1);
  const std::array tensors{bytes(8), bytes(8, "f32"), bytes(16, "f32")};
  for (int turn = 0; turn < 4 * max_schemas; ++turn) {
    // Some come again soon, some after they have been forgotten, and some are too long to keep.
    const std::uint64_t key = random() % (random() % 2 == 0 ? 3 : 3 * max_schemas);
    const Tensor& tensor = tensors.at(random() % 3);
    const std::size_t count = turn % 50 == 0 ? 60 : 1;
    const std::vector pushes(count, tensor);
    const std::vector keys(count, key);
    Operation& call = team.worker(turn % 7 == 0 ? 1 : 0)
                          .client->submit(std::array{pushmesh_exchange{.push = pushes.data(),
                                                                       .push_keys = keys.data(),
                                                                       .push_count = count}},
                                          {}, false);
    exchange::Request& request = team.receive();
    ASSERT_EQ(request.info.push_count, count);
    ASSERT_EQ(request.info.push_keys[count - 1], key);
    ASSERT_EQ(describe(request.info.push[count - 1]), describe(tensor));
    ASSERT_TRUE(team.server().server->respond_at_once(request, {}, {}));
    team.release(request);
    ASSERT_THAT(team.wait(call), IsOk());
    call.recycle();
  }
}

TEST_F(Transfers, ALinkThatIsSlowToCloseHoldsUpNeitherItsEvictionNorOtherPeers) {
  Team& team = start(2, 1, {.log_level = LogLevel::off});
  Context& server = team.server().context;
  const Member newcomer{.id = {Role::worker, 1}, .arrival = 1};
  network().delay_closing(true);
  EXPECT_FALSE(server.admit(newcomer));
  exchange_once(team, bytes(100'000));
  EXPECT_FALSE(server.admit(newcomer));
  network().delay_closing(false);
  team.run_until([&] { return server.admit(newcomer); });
}

TEST_F(Transfers, AWithdrawnBarrierLetsTheCallersLaterOnesMoveUp) {
  Team& team = start(2, 1);
  const auto enter = [&](Actor& actor) {
    return &team.keep(actor.collectives->barrier(Scope::all, {}));
  };
  const std::array own{enter(team.server()), enter(team.server()), enter(team.server())};
  team.settle();
  own[0]->cancel(Code::cancelled, "enough");
  team.settle();
  for (Operation* next : {own[1], own[2]}) {
    EXPECT_FALSE(next->done());
    enter(team.worker(1));
    EXPECT_THAT(team.wait(*enter(team.worker(0))), IsOk());
    EXPECT_THAT(team.wait(*next), IsOk());
  }
  enter(team.worker(1));
  const Operation* alone = enter(team.worker(0));
  team.settle();
  EXPECT_FALSE(alone->done());
}

TEST_F(Transfers, BarriersEndInOrderWhicheverOfManyAreWithdrawn) {
  Team& team = start(2, 0);
  const auto enter = [&](int worker) {
    return &team.keep(team.worker(worker).collectives->barrier(Scope::workers, {}));
  };
  std::vector<Operation*> pending(collective::max_pending);
  std::ranges::generate(pending, [&] { return enter(1); });
  team.settle();
  std::mt19937 random(16);
  std::erase_if(pending, [&](Operation* barrier) {
    const bool withdrawn = random() % 64 != 0;
    if (withdrawn) {
      barrier->cancel(Code::cancelled, "enough");
    }
    return withdrawn;
  });
  team.settle();
  for (Operation* oldest : pending) {
    ASSERT_FALSE(oldest->done());
    enter(0);
    team.settle();
    ASSERT_TRUE(oldest->done());
    EXPECT_THAT(oldest->status(), IsOk());
  }
}

TEST_F(Transfers, NoOfferTakesTheRoomOfARecalledOneAtOnce) {
  Team& team = start(1, 1);
  const Tensor push = bytes(100'000);
  exchange_once(team, push);
  team.settle();
  Peer& worker = team.server().context.peer({Role::worker, 0});
  PrepostedBuffers& offers = worker.rendezvous().preposted();
  team.push_pull({{push}});
  ASSERT_TRUE(offers.recall_if([](const RecvRequest::Part&) { return true; }));
  const PrepostedBuffers::Wanted wanted{{.size = 100'000}};
  offers.offer(Service::store, {&wanted, 1}, team.server().memory().heap(), 1);
  EXPECT_EQ(offers.count(Service::store), 0);
  team.pass(2s);
  offers.offer(Service::store, {&wanted, 1}, team.server().memory().heap(), 1);
  EXPECT_EQ(offers.count(Service::store), 1);
}

TEST(PriorityQueue, KeepsTheOrderOfAStableSort) {
  struct Item {
    [[nodiscard]] int priority() const { return level; }
    int level;
  };
  std::mt19937_64 random(1);
  std::deque<Item> items;
  std::vector<Item*> expected;
  PriorityQueue<Item, HigherPriority> queue;
  for (int turn = 0; turn < 5000; ++turn) {
    if (expected.empty() || random() % 100 < (turn % 1000 < 500 ? 70 : 30)) {
      queue.insert(*expected.emplace_back(&items.emplace_back(static_cast<int>(random() % 4))));
      std::ranges::stable_sort(expected, HigherPriority{});
    } else {
      // It may have left already.
      Item* item = random() % 4 == 0 ? &items[random() % items.size()]
                                     : expected[random() % 2 * (random() % expected.size())];
      queue.erase(*item);
      std::erase(expected, item);
    }
    ASSERT_TRUE(std::ranges::equal(queue, expected)) << turn;
  }
}

}  // namespace
}  // namespace pushmesh

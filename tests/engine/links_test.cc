// Links that are made when they are first needed.
#include <gmock/gmock.h>

#include "engine/fixture.h"
#include "node/initial_links.h"

namespace pushmesh {
namespace {

using namespace std::chrono_literals;
using collective::Kind;
using testing::ElementsAre;
using testing::HasSubstr;

/// Keeps the messages of a service that an Actor does not have.
class Recorder final : public Protocol {
 public:
  explicit Recorder(Actor& actor) { actor.context.serve(Service::store, *this); }

  void on_message(Peer& /*from*/, std::uint8_t /*type*/, Reader body) override {
    sizes.push_back(body.left());
  }
  void on_departure(Peer& peer) override { fates.push_back(peer.close_status()); }

  std::vector<std::size_t> sizes;
  std::vector<Status> fates;
};

void send_zeros(Peer& peer, std::size_t size, bool soon = false) {
  const auto fill = [&](Writer& out) { out.raw(Contents(size)); };
  if (soon) {
    peer.send_soon(Service::store, 0, size, fill);
  } else {
    peer.send(Service::store, 0, size, fill);
  }
}

class LazyLinks : public TeamTest {
 protected:
  Team& start_unlinked(int workers, int servers = 0) {
    Team::Layout layout{.servers = servers};
    for (int index = 0; index < workers + servers; ++index) {
      layout.hosts.push_back(index / 8);
    }
    return team_.emplace(layout, Team::anywhere(connector_of(network())),
                         Settings{.peer_timeout = 4s, .log_level = LogLevel::off});
  }
  Recorder& record(int rank) { return recorders_.emplace_back(team_->worker(rank)); }
  Peer& peer(int from, int to) { return team_->worker(from).context.peer({Role::worker, to}); }

 private:
  std::deque<Recorder> recorders_;
  std::optional<Team> team_;
};

TEST_F(LazyLinks, MessagesWaitForOneLinkInOrder) {
  Team& team = start_unlinked(3);
  const Recorder& first = record(0);
  const Recorder& second = record(1);
  for (Peer* to : {&peer(0, 1), &peer(1, 0)}) {
    send_zeros(*to, 1, true);
    send_zeros(*to, 100'000);
    send_zeros(*to, 3, true);
  }
  EXPECT_TRUE(team.worker(0).context.links_pending());
  team.settle();
  EXPECT_THAT(first.sizes, ElementsAre(1, 100'000, 3));
  EXPECT_THAT(second.sizes, ElementsAre(1, 100'000, 3));
  EXPECT_FALSE(team.worker(0).context.links_pending());
  EXPECT_EQ(team.worker(0).links, 1);
  EXPECT_EQ(team.worker(2).links, 0);
}

TEST_F(LazyLinks, WhatWasSentArrivesBeforeTheGoodbye) {
  Team& team = start_unlinked(3);
  const Recorder& receiver = record(1);
  send_zeros(peer(0, 1), 50'000);
  team.close(team.worker(0));
  team.settle();
  EXPECT_THAT(receiver.sizes, ElementsAre(50'000));
  EXPECT_TRUE(peer(1, 0).left_cleanly());
  EXPECT_TRUE(peer(2, 0).left_cleanly());
  EXPECT_EQ(team.worker(2).links, 0);
}

TEST_F(LazyLinks, DeadAndFrozenNodesAreNamedWithoutALink) {
  Team& team = start_unlinked(3);
  Operation& from_dead = team.keep(team.worker(0).p2p(Kind::recv, bytes(8), 1));
  Operation& to_frozen = team.keep(team.worker(0).p2p(Kind::send, bytes(8), 2));
  team.worker(2).frozen = true;
  Team::kill(team.worker(1));
  EXPECT_THAT(team.wait(from_dead).message(), HasSubstr("worker 1 (host, pid 101) was lost"));
  team.pass(3s);
  EXPECT_FALSE(to_frozen.done());
  team.pass(1250ms);
  ASSERT_TRUE(to_frozen.done());
  EXPECT_EQ(to_frozen.status().peer(), (NodeId{Role::worker, 2}));
}

TEST_F(LazyLinks, AFailedDialWaitsBrieflyForTheScheduler) {
  Team& team = start_unlinked(3);
  Context& context = team.worker(0).context;
  context.set_dialer([](const Member&) {});
  for (const int rank : {1, 2}) {
    peer(0, rank).connect();
    context.fail_dial({Role::worker, rank}, {Code::unavailable, "no route"});
  }
  team.settle();
  context.note_departure({Role::worker, 1}, {});
  EXPECT_TRUE(peer(0, 1).left_cleanly());
  EXPECT_FALSE(peer(0, 2).gone());
  team.pass(Context::scheduler_lag + 500ms);
  EXPECT_STREQ(peer(0, 2).close_status().message(),
               "worker 2 (host, pid 102) was lost: cannot link to it: no route");
  EXPECT_FALSE(context.links_pending());
}

TEST_F(LazyLinks, ANodeThatClosedAfterALossPassesTheBlameOnWithoutALink) {
  Team& team = start_unlinked(3);
  Operation& recv = team.keep(team.worker(0).p2p(collective::Kind::recv, bytes(8), 1));
  team.worker(0).context.note_departure({Role::worker, 1},
                                        {Code::peer_lost, "", {Role::worker, 2}});
  EXPECT_THAT(team.wait(recv),
              FailsWith(Code::peer_lost, "worker 2 .* was lost; worker 1 .* has closed since"));
  EXPECT_EQ(recv.status().peer(), (NodeId{Role::worker, 2}));
}

TEST_F(LazyLinks, AnExchangeMakesItsLink) {
  Team& team = start_unlinked(2, 1);
  for (const int rank : {0, 1}) {
    const std::uint64_t size = rank == 0 ? 5000 : 100'000;
    const Sample& pulled = sample(Contents(size), "uint8");
    Operation& call = team.push_pull({.push = {bytes(size)}, .pull = {pulled.tensor()}}, {}, rank);
    team.respond(team.receive(), {bytes(size)});
    EXPECT_TRUE(team.wait(call).ok()) << call.status().message();
    EXPECT_EQ(pulled.contents(), pattern(size, size));
    EXPECT_EQ(team.server().links, rank + 1);
  }
}

TEST_F(LazyLinks, AnEpochKeepsThePlacementOfAReplacedMember) {
  Team& team = start_unlinked(10);
  Context& context = team.worker(0).context;
  EXPECT_EQ(context.members().placement(9).local_rank, 1);
  ASSERT_TRUE(context.admit({.id = {Role::worker, 9}, .arrival = 1, .placement = {.host = 77}}));
  EXPECT_TRUE(context.members().absent(9));
  EXPECT_EQ(context.members().placement(9).host, 2);
  context.members().enter({.epoch = 2, .ranks = {0, 9}});
  EXPECT_FALSE(context.members().absent(9));
  EXPECT_EQ(context.members().placement(9).host, 77);
}

TEST(InitialLinks, AreFewMutualAndStayOnARailOrAHost) {
  Roster roster{.workers = 61, .servers = 5};
  for (int index = 0; index < 66; ++index) {
    const bool worker = index < 61;
    roster.members.push_back(
        {.id = worker ? NodeId{Role::worker, index} : NodeId{Role::server, index - 61},
         .host = std::to_string(worker ? index / 8 : index),
         .placement = {.local_rank = worker ? index % 8 : 0}});
  }
  for (const Member& member : roster.members) {
    const std::vector<NodeId> peers = initial_peers(roster, member.id);
    EXPECT_THAT(peers.size(), testing::AllOf(testing::Ge(1), testing::Le(5)));
    for (const NodeId id : peers) {
      const Member& other = *std::ranges::find(roster.members, id, &Member::id);
      EXPECT_THAT(initial_peers(roster, id), testing::Contains(member.id));
      EXPECT_TRUE(other.host == member.host ||
                  other.placement.local_rank == member.placement.local_rank);
    }
  }
}

}  // namespace
}  // namespace pushmesh

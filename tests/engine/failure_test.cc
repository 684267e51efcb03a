// Disagreements, silence and peers that break the protocol.
#include <random>

#include "engine/fixture.h"

namespace pushmesh {
namespace {

using namespace std::chrono_literals;
using exchange::Request;
using Failure = TeamTest;

TEST_F(Failure, AWrongAnswerFailsOnBothSidesWithBothValues) {
  Team& team = start(1, 1);
  const auto check = [&](const std::vector<Tensor>& reply, bool allow_short, const char* words) {
    Operation& call = team.push_pull({{}, {bytes(40'000, "f32")}}, {.allow_short = allow_short});
    EXPECT_THAT(team.wait(team.respond(team.receive(), reply)), FailsWith(Code::mismatch, words));
    EXPECT_THAT(team.wait(call), FailsWith(Code::mismatch, words));
  };
  check({bytes(40'004, "f32")}, true, "40004 bytes.*40000 bytes");
  check({bytes(400, "f32")}, false, "400 bytes.*40000 bytes.*allow_short");
  check({bytes(40'000, "int32")}, false, "int32.*float32");
  check({}, false, "0 tensors.*1 pulls");
}

TEST_F(Failure, APushThatDoesNotFitItsSlotFailsOnBothSides) {
  Team& team = start(1, 1);
  const Tensor buffer = bytes(8000, "f32");
  exchange::Server& server = *team.server().server;
  server.register_buffer(buffer, std::array{0}, std::array<std::uint64_t, 1>{0});
  const auto check = [&](const Team::Tensors& tensors, const char* words) {
    Operation& call = team.push_pull(tensors);
    EXPECT_THAT(thrown_by([&] { team.receive(); }), FailsWith(Code::mismatch, words));
    EXPECT_THAT(team.wait(call), FailsWith(Code::mismatch, words));
  };
  check({{bytes(8004, "f32")}}, "8004 bytes.*8000 bytes");
  check({{bytes(8, "int32")}}, "int32.*float32");
  check({{bytes(8, "f32"), bytes(8, "f32")}, {}, {0, 0}}, "key 0 is pushed twice");

  team.push_pull({{bytes(8, "f32")}});
  Request& request = team.receive();
  EXPECT_THAT(thrown_by([&] { server.try_unregister_buffer(buffer); }),
              FailsWith(Code::invalid_argument, "holds a request"));
  team.respond(request, {});
  Operation& offered = team.push_pull({{bytes(8000, "f32")}});
  team.respond(team.receive(), {});
  team.wait(offered);
  EXPECT_FALSE(server.try_unregister_buffer(buffer).empty())
      << "the worker has been offered the slot";
  team.run_until([&] { return server.try_unregister_buffer(buffer).empty(); });
  team.push_pull({{bytes(8004, "f32")}});
  EXPECT_EQ(team.receive().info.push->shape[0], 2001);
}

TEST_F(Failure, AFailedOrDroppedRequestIsARemoteError) {
  Team& team = start(1, 1);
  Operation& failed = team.push_pull({});
  Request& request = team.receive();
  request.server.fail_request(request, "no {such} %s layer");
  EXPECT_THAT(team.wait(failed), FailsWith(Code::remote_error, "server 0 .*no .such. %s layer"));
  EXPECT_THAT(thrown_by([&] { team.respond(request, {}); }),
              FailsWith(Code::invalid_argument, "answered already"));
  Operation& dropped = team.push_pull({});
  team.release(team.receive());
  EXPECT_THAT(team.wait(dropped), FailsWith(Code::remote_error, "dropped the request"));
}

TEST_F(Failure, HeartbeatsKeepAnIdleLinkAndSilenceEndsIt) {
  Team& team = start(1, 1, {.peer_timeout = 4s});
  Operation& call = team.push_pull({});
  team.pass(20s);
  team.server().frozen = true;
  team.pass(2s);
  EXPECT_FALSE(call.done());
  team.pass(3s);
  EXPECT_THAT(call.status(), FailsWith(Code::peer_lost, "server 0 .*4 s .peer_timeout"));
}

TEST_F(Failure, TimeForWhichTheWholeJobWasStoppedCountsAgainstNobody) {
  Team& team = start(1, 1, {.peer_timeout = 4s});
  team.pass(1s);
  team.advance_clock(10min);
  team.pass(1s);
  EXPECT_FALSE(team.worker().context.peer({Role::server, 0}).gone());
}

TEST_F(Failure, ATimeOutNamesTheServerAndLeavesTheLink) {
  Team& team = start(1, 1);
  Operation& call = team.push_pull({{}, {bytes(50'000)}}, {.timeout = 1s});
  Request& request = team.receive();
  team.pass(1s);
  EXPECT_THAT(call.status(), FailsWith(Code::timeout, "after 1 s, waiting for server 0"));
  EXPECT_THAT(team.wait(team.respond(request, {bytes(50'000)})), IsOk());
  EXPECT_FALSE(team.worker().context.peer({Role::server, 0}).gone());
}

TEST_F(Failure, AFrozenPeerThatCanReachTheBuffersLosesItsLinkOnCancel) {
  Team& team = start(1, 1);
  Operation& call = team.push_pull({{}, {bytes(50'000)}});
  team.receive();
  team.server().frozen = true;
  call.cancel(Code::cancelled, "enough");
  team.pass(1s);
  EXPECT_FALSE(call.done());
  team.pass(1s);
  EXPECT_EQ(team.wait(call).code(), Code::cancelled);
  EXPECT_THAT(team.wait(team.push_pull({})), FailsWith(Code::peer_lost, "cancel_timeout"));
}

TEST_F(Failure, ALostServerEndsAnOperationThatOthersHaveNotAnswered) {
  Team& team = start(1, 2);
  const std::array<pushmesh_exchange, 2> both{{{.server = 0}, {.server = 1}}};
  Operation& call = team.keep(team.worker().client->submit(both, {}, false));
  Operation& other = team.push_pull({}, {.tag = 1});
  Team::kill(team.server(1));
  EXPECT_EQ(team.wait(call).peer(), NodeId(Role::server, 1));
  team.respond(team.receive({.tag = 1}), {});
  EXPECT_THAT(team.wait(other), IsOk());
}

TEST_F(Failure, LinksThatAreSlowToCloseKeepTheirBuffersAndHoldUpNoOther) {
  Team& team = start(1, 3);
  Context& context = team.worker().context;
  std::vector<Operation*> calls;
  network().delay_closing(true);
  for (const int server : {0, 1}) {
    calls.push_back(&team.push_pull({{}, {bytes(40'000)}}, {}, 0, server));
    team.respond(team.receive({}, server), {bytes(40'000)});
    context.peer({Role::server, server}).disconnect("it is in the way");
  }
  Operation& other = team.push_pull({{bytes(40'000)}}, {}, 0, 2);
  team.respond(team.receive({}, 2), {});
  EXPECT_THAT(team.wait(other), IsOk());
  team.settle();
  EXPECT_FALSE(calls[0]->done() || calls[1]->done());

  std::vector<pollfd> interests;
  EXPECT_TRUE(context.arm(interests) && context.activity().watching)
      << "the poller is to nap meanwhile";
  context.disarm({});
  network().delay_closing(false);
  for (Operation* call : calls) {
    EXPECT_THAT(team.wait(*call), FailsWith(Code::peer_lost, "it is in the way"));
  }
}

TEST_F(Failure, BarriersWaitForAllAndNameWhoIsMissingOrGone) {
  Team& team = start(3, 2);
  const auto enter = [&](Actor& actor, Scope scope, const Submission& submission = {}) {
    return &team.keep(actor.collectives->barrier(scope, submission));
  };
  Operation* late = enter(team.worker(1), Scope::all, {.timeout = 2s});
  Operation* server = enter(team.server(1), Scope::all);
  team.pass(2s);
  EXPECT_THAT(late->status(), FailsWith(Code::timeout, "waiting for workers 0, 2 and server 0"));
  for (Actor* actor : {&team.worker(0), &team.worker(2), &team.server(0)}) {
    enter(*actor, Scope::all);
  }
  team.settle();
  EXPECT_FALSE(server->done());
  enter(team.worker(1), Scope::all);
  EXPECT_THAT(team.wait(*server), IsOk());

  Operation* abandoned = enter(team.worker(1), Scope::workers);
  team.close(team.worker(2));
  EXPECT_THAT(team.wait(*abandoned), FailsWith(Code::peer_lost, "worker 2 .* has closed"));
  EXPECT_EQ(abandoned->status().peer(), NodeId(Role::worker, 2));
  enter(team.server(0), Scope::servers);
  EXPECT_THAT(team.wait(*enter(team.server(1), Scope::servers)), IsOk());
  EXPECT_EQ(thrown_by([&] { enter(team.server(0), Scope::workers); }).code(),
            Code::invalid_argument);
}

TEST_F(Failure, ABarrierWithdrawnTooLateCountsForItsRetry) {
  Team& team = start(2, 0);
  const auto enter = [&](int rank) {
    return &team.keep(team.worker(rank).collectives->barrier(Scope::workers, {}));
  };
  for (const bool retry_at_once : {false, true}) {
    Operation* first = enter(1);
    team.settle();
    EXPECT_TRUE(enter(0)->done());
    first->cancel(Code::cancelled, "enough");
    if (!retry_at_once) {
      team.settle();
    }
    EXPECT_THAT(team.wait(*enter(1)), IsOk());
    team.settle();
  }
  Operation* next = enter(0);
  team.settle();
  EXPECT_FALSE(next->done());
}

TEST_F(Failure, MalformedMessagesCostOnlyTheirSendersLink) {
  constexpr int vandals = 40;
  Team& team = start(vandals + 1, 1);
  std::mt19937 random(3);
  for (int rank = 1; rank <= vandals; ++rank) {
    Peer& peer = team.worker(rank).context.peer({Role::server, 0});
    for (int message = 0; message < 20; ++message) {
      const auto service =
          random() % 8 == 0 ? static_cast<Service>(random() % 5) : Service::exchange;
      peer.send(service, random() % 4 == 0 ? random() % 6 : 0, 64, [&](Writer& out) {
        for (auto size = random() % 64; size > 0; --size) {
          out.fixed(static_cast<std::uint8_t>(random() % 8 == 0 ? random() : random() % 3));
        }
      });
    }
  }
  team.settle();
  int lost = 0;
  while (thrown_by([&] { team.server().server->try_receive({.tag = 999}); }).code() ==
         Code::peer_lost) {
    ++lost;
  }
  EXPECT_GT(lost, vandals / 2);
  Operation& call = team.push_pull({}, {.tag = 999});
  team.respond(team.receive({.tag = 999}), {});
  EXPECT_THAT(team.wait(call), IsOk());
}

}  // namespace
}  // namespace pushmesh

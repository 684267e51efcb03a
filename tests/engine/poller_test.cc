// What idle peers cost a node, in calls to their links and in memory. It also runs on Soft-RoCE.
#include <gmock/gmock.h>

#include <future>

#include "engine/fixture.h"
#include "support/counted_link.h"
#include "support/opaque_memory.h"
#include "transport/dialer.h"
#include "transport/tested_transports.h"

namespace pushmesh {
namespace {

using namespace std::chrono_literals;

/// One node's end of many real links, which share whatever a node's links share.
class Listener {
 public:
  explicit Listener(const Settings& settings)
      : connector_(settings, "127.0.0.1"), dialer_(settings) {
    connector_.accept(self, [this](const Identity&, std::unique_ptr<Link> link) {
      const std::scoped_lock lock(mutex_);
      accepted_.set_value(std::move(link));
    });
  }

  /// The first end is this node's.
  LinkPair connect() {
    std::unique_lock lock(mutex_);
    accepted_ = {};
    auto accepted = accepted_.get_future();
    lock.unlock();
    auto dialled = dialer_.dial(other, self, connector_.addresses(), 30s);
    return {accepted.get(), std::move(dialled)};
  }

 private:
  static constexpr Identity self{.job = 1, .node = {Role::server, 0}};
  static constexpr Identity other{.job = 1, .node = {Role::worker, 0}};

  std::mutex mutex_;
  std::promise<std::unique_ptr<Link>> accepted_;
  Connector connector_;
  Dialer dialer_;
};

/// A server that is linked to many workers, of which most are idle.
class ManyPeers : public testing::TestWithParam<std::string> {
 protected:
  static constexpr int workers = 12;

  ManyPeers() {
    if (GetParam() != "simulated") {
      const bool striped = GetParam() == "tcp_streams";
      listener_.emplace(
          Settings{.transport = striped ? "tcp" : GetParam(), .tcp_streams = striped ? 2 : 1});
    }
    for (int rank = 0; rank < workers; ++rank) {
      exchange(rank, 8);
    }
  }

  void exchange(int rank, std::uint64_t size, Place place = Place::ordinary) {
    const Sample push(team.worker(rank).memory(), place, pattern(size, 1));
    const Sample pull(team.worker(rank).memory(), place, Contents(size));
    const Sample reply(team.server().memory(), place, pattern(size, 2));
    Operation& call = team.push_pull({{push.tensor()}, {pull.tensor()}}, {}, rank);
    exchange::Request& request = team.receive();
    EXPECT_TRUE(contents_of(*request.info.push, team.server().memory()) == push.contents());
    EXPECT_THAT(team.wait(team.respond(request, {reply.tensor()})), IsOk());
    team.release(request);
    EXPECT_THAT(team.wait(call), IsOk());
    EXPECT_TRUE(pull.contents() == reply.contents());
  }

  /// Has the server sleep as an engine does, with `meanwhile` once it has armed. Returns how many
  /// descriptors that took, or nothing if it was not woken in `timeout`.
  std::optional<std::size_t> sleep(const std::function<void()>& meanwhile, Duration timeout) {
    std::vector<pollfd> interests;
    team.run_until([&] {
      server.disarm({});
      interests.clear();
      return server.arm(interests) && poll(interests.data(), interests.size(), 0) == 0;
    });
    meanwhile();
    const int ready =
        poll(interests.data(), interests.size(), milliseconds_until(deadline_in(timeout)));
    server.disarm(interests);
    return ready > 0 ? std::optional(interests.size()) : std::nullopt;
  }

  /// The calls to the server's links, by worker.
  std::array<int, workers> polls{};

 private:
  LinkPair connect(NodeId first, NodeId second) {
    LinkPair pair = listener_ ? listener_->connect() : connector_of(network_)();
    const int rank = (first.role == Role::worker ? first : second).rank;
    pair.first = std::make_unique<CountedLink>(std::move(pair.first), polls.at(rank));
    if (first.role == Role::worker) {
      std::swap(pair.first, pair.second);
    }
    return pair;
  }

  SimulatedNetwork network_{1};
  std::optional<Listener> listener_;

 protected:
  Team team{Team::Layout{.hosts = std::vector(workers + 1, 0), .servers = 1},
            [this](NodeId first, NodeId second) { return connect(first, second); },
            Settings{.log_level = LogLevel::off}};
  Context& server = team.server().context;
};

std::vector<std::string> on_this_machine(std::vector<std::string> transports) {
  return on_softroce() ? std::vector<std::string>{"rdma"} : std::move(transports);
}

class IdlePeers : public ManyPeers {};
class SleepingNode : public ManyPeers {};

INSTANTIATE_TEST_SUITE_P(Poller, IdlePeers,
                         testing::ValuesIn(on_this_machine({"tcp", "tcp_streams", "simulated"})),
                         [](const auto& test) { return test.param; });
INSTANTIATE_TEST_SUITE_P(Poller, SleepingNode,
                         testing::ValuesIn(on_this_machine({"tcp", "tcp_streams", "shm"})),
                         [](const auto& test) { return test.param; });

TEST_P(IdlePeers, AreNotVisitedWhileAnotherIsBusy) {
  exchange(1, 300'000, Place::opaque);
  // The other links' last acknowledgements may yet be under way, so this can take a second try.
  int tries = 0;
  do {
    polls = {};
    // More than a socket takes at once, so that the server also waits for room.
    exchange(0, on_softroce() ? 1 << 20 : 16 << 20);
    EXPECT_GT(std::exchange(polls[0], 0), 0);
  } while (polls != decltype(polls){} && ++tries < 5);
  EXPECT_THAT(polls, testing::Each(0));
}

TEST_P(SleepingNode, WaitsOnOneDescriptorForAnyPeersMessageOrEnd) {
  for (const int rank : {0, workers - 1}) {
    const auto submit = [&] {
      team.push_pull({}, {}, rank);
      team.worker(rank).context.poll();
    };
    EXPECT_EQ(sleep(submit, 30s), 1);
    team.respond(team.receive(), {});
  }
  // Each link over shared memory is armed, though with no system call.
  team.run_until([&] {
    polls = {};
    return !sleep([] {}, {}) && (GetParam() == "shm" || polls == decltype(polls){});
  });

  Context& leaver = team.worker(5).context;
  const auto leave = [&] {
    leaver.disconnect_all("it is leaving");
    while (!leaver.unlinked()) {
      leaver.poll();
    }
  };
  EXPECT_EQ(sleep(leave, 30s), 1);
  team.run_until([&] { return server.peer({Role::worker, 5}).gone(); });
  team.run_until([&] { return !sleep([] {}, {}); });
}

using IdleMemory = TeamTest;

TEST_F(IdleMemory, APeerThatHasStagedIntoADeviceGivesItsBounceBuffersBack) {
  Team& team = start(1, 1);
  const Memory& memory = team.worker().memory();
  const Heap& pinned = memory.kind_of(OpaqueMemory::name)->pinned_heap();
  const Sample pull(memory, Place::opaque, Contents(3 << 20));
  for (int round = 0; round < 2; ++round) {
    Operation& call = team.push_pull({{}, {pull.tensor()}});
    team.respond(team.receive(), {bytes(3 << 20)});
    ASSERT_THAT(team.wait(call), IsOk());
    team.settle();
    EXPECT_GT(memory.budget().preposted(), 0);
    team.pass(11s);
    EXPECT_EQ(memory.budget().preposted(), 0);
    EXPECT_GT(pinned.reserved(), 0) << "other peers can use it meanwhile";
    team.pass(31s);
    EXPECT_EQ(pinned.reserved(), 0);
  }
}

}  // namespace
}  // namespace pushmesh

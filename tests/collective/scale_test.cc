// The real protocols among many workers, eight to a host, on simulated links. PUSHMESH_SCALE gives
// the number of hosts of the larger job; `make test-scale` runs 128.
#include <sys/resource.h>

#include <cmath>
#include <numeric>
#include <random>

#include "base/parse.h"
#include "engine/fixture.h"

namespace pushmesh {
namespace {

using namespace std::chrono_literals;
using collective::GroupOp;
using collective::Kind;

constexpr int per_host = 8;
constexpr int few_hosts = 8;

int many_hosts() {
  const char* wanted = std::getenv("PUSHMESH_SCALE");
  return wanted == nullptr ? 16 : static_cast<int>(parse_integer(wanted, few_hosts + 1, 1024));
}

/// What the busiest worker has needed.
struct Cost {
  double messages = 0;  ///< And chunks, in both directions.
  double bytes = 0;     ///< Sent.
  double links = 0;
  double memory = 0;  ///< For parts on their way.
};

class LargeJob : Immovable {
 public:
  LargeJob(int hosts, int servers, std::uint64_t seed = 1)
      : workers_(hosts * per_host),
        network_(seed),
        inputs_(workers_),
        outputs_(workers_),
        latest_(workers_),
        team_(layout(hosts, servers), Team::anywhere(connector_of(network_)),
              {.log_level = LogLevel::off}) {
    // Each node's heap is a file.
    rlimit limit{};
    getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
  }

  ~LargeJob() {
    for (GroupOp* call : latest_) {
      if (call != nullptr) {
        team_.keep(*call);
      }
    }
  }

  Team& team() { return team_; }
  [[nodiscard]] int workers() const { return workers_; }

  /// `count` is the elements of each member's piece, or else of the tensor. The worker's last call
  /// has ended, and is gone afterwards.
  GroupOp& submit(int rank, Kind kind, std::size_t count, const Submission& submission = {}) {
    if (GroupOp* last = std::exchange(latest_[rank], nullptr)) {
      last->recycle();
    }
    if (kind == Kind::barrier) {
      return *(latest_[rank] =
                   &team_.worker(rank).collectives->barrier(Scope::workers, submission));
    }
    const bool cut =
        kind == Kind::alltoall || kind == Kind::reduce_scatter || kind == Kind::scatter;
    const bool has_input = kind != Kind::scatter || rank == root();
    const bool has_output = kind != Kind::gather || rank == root();
    Floats& input = inputs_[rank].resize(has_input ? count * (cut ? workers_ : 1) : 0);
    Floats& output =
        outputs_[rank].resize(has_output ? count * (joins_rows(kind) ? workers_ : 1) : 0);
    for (std::size_t at = 0; at < input.values.size(); ++at) {
      input.values[at] = given(rank, at);
    }
    return *(latest_[rank] = &team_.worker(rank).collectives->submit(
                 {.kind = kind, .input = &input.tensor, .output = &output.tensor, .root = root()},
                 submission));
  }

  std::vector<GroupOp*> submit_all(Kind kind, std::size_t count) {
    std::vector<GroupOp*> calls(workers_);
    for (int rank = 0; rank < workers_; ++rank) {
      calls[rank] = &submit(rank, kind, count);
    }
    return calls;
  }

  /// Whether a worker whose call has succeeded has the right result.
  [[nodiscard]] bool is_right(int rank, Kind kind, std::size_t count) const {
    const std::vector<float>& result = (kind == Kind::broadcast ? inputs_ : outputs_)[rank].values;
    if (kind == Kind::barrier || (kind == Kind::reduce && rank != root())) {
      return true;
    }
    for (std::size_t at = 0; at < result.size(); ++at) {
      if (result[at] != wanted(rank, kind, count, at)) {
        return false;
      }
    }
    return true;
  }

  /// Runs one collective twice, and returns the cost of the second.
  Cost run(Kind kind, std::size_t count) {
    Cost most;
    for (int turn = 0; turn < 2; ++turn) {
      std::vector<Cost> before(workers_);
      for (int rank = 0; rank < workers_; ++rank) {
        before[rank] = spent_by(rank);
      }
      const std::vector<GroupOp*> calls = submit_all(kind, count);
      most = {};
      for (int rank = 0; rank < workers_; ++rank) {
        EXPECT_THAT(team_.wait(*calls[rank]), IsOk());
        EXPECT_TRUE(is_right(rank, kind, count)) << kind_name(kind) << " at worker " << rank;
      }
      for (int rank = 0; rank < workers_; ++rank) {
        const Cost now = spent_by(rank);
        most = {std::max(most.messages, now.messages - before[rank].messages),
                std::max(most.bytes, now.bytes - before[rank].bytes),
                std::max(most.links, now.links), std::max(most.memory, now.memory)};
      }
    }
    fmt::print("{:5} workers, {:14} of {:6}: {:6} messages, {:8} bytes, {:3} links, {:8} held\n",
               workers_, kind_name(kind), 4 * count, most.messages, most.bytes, most.links,
               most.memory);
    std::fflush(stdout);
    return most;
  }

 private:
  struct Floats {
    Floats& resize(std::size_t count) {
      values.assign(count, -1);
      length = static_cast<std::int64_t>(count);
      tensor = {.data = values.data(),
                .device = {PUSHMESH_DEVICE_CPU, 0},
                .ndim = 1,
                .dtype = parse_dtype("float32"),
                .shape = &length};
      return *this;
    }

    std::vector<float> values;
    std::int64_t length = 0;
    Tensor tensor{};
  };

  static Team::Layout layout(int hosts, int servers) {
    Team::Layout layout{.servers = servers, .cards = per_host};
    for (int index = 0; index < hosts * per_host + servers; ++index) {
      layout.hosts.push_back(std::min(index / per_host, hosts) +
                             std::max(0, index - hosts * per_host));
    }
    return layout;
  }

  [[nodiscard]] int root() const { return workers_ - 3; }
  /// Small enough that every sum is exact.
  static float given(int rank, std::size_t at) { return static_cast<float>(rank + at % 4099); }

  [[nodiscard]] float wanted(int rank, Kind kind, std::size_t count, std::size_t at) const {
    const auto from = static_cast<int>(at / count);
    const std::size_t own = rank * count + at % count;
    const auto sum = [&](std::size_t place) {
      return static_cast<float>(workers_) *
             (given(0, place) + static_cast<float>(workers_ - 1) / 2);
    };
    switch (kind) {
      case Kind::broadcast:
        return given(root(), at);
      case Kind::scatter:
        return given(root(), own);
      case Kind::reduce_scatter:
        return sum(own);
      case Kind::alltoall:
        return given(from, own);
      default:
        return reduces(kind) ? sum(at) : given(from, at % count);
    }
  }

  Cost spent_by(int rank) {
    Actor& actor = team_.worker(rank);
    Cost cost{.messages = static_cast<double>(actor.context.activity().traffic),
              .links = static_cast<double>(actor.links),
              .memory = static_cast<double>(actor.memory().heap().reserved())};
    actor.context.members().for_each_known(
        [&](const Peer& peer) { cost.bytes += static_cast<double>(peer.traffic().sent); });
    return cost;
  }

  int workers_;
  SimulatedNetwork network_;
  std::vector<Floats> inputs_;
  std::vector<Floats> outputs_;
  std::vector<GroupOp*> latest_;
  Team team_;
};

TEST(Scale, SmallCollectivesCostEachWorkerALogarithm) {
  LargeJob few(few_hosts, 0);
  LargeJob many(many_hosts(), 0);
  const double steps = std::ceil(std::log2(many_hosts()));
  const double growth = static_cast<double>(many_hosts()) / few_hosts;
  for (const auto& [kind, count] : {std::pair<Kind, std::size_t>(Kind::barrier, 0),
                                    {Kind::allreduce, 2},
                                    {Kind::allreduce, 2048},
                                    {Kind::reduce, 2},
                                    {Kind::broadcast, 2},
                                    {Kind::reduce_scatter, 2},
                                    {Kind::scatter, 2},
                                    {Kind::allgather, 2},
                                    {Kind::gather, 2},
                                    {Kind::alltoall, 2}}) {
    SCOPED_TRACE(kind_name(kind));
    const Cost small = few.run(kind, count);
    const Cost large = many.run(kind, count);
    EXPECT_LE(large.links, per_host - 1 + 2 * steps);
    EXPECT_EQ(large.memory, 0);
    // Those with a piece for each member have that many more bytes, which take more frames.
    const bool pieces = kind == Kind::reduce_scatter || (kind > Kind::broadcast && count != 0);
    EXPECT_LE(large.bytes, small.bytes * (pieces ? growth * steps / 3 : 1) * 1.4);
    EXPECT_LE(large.messages, 1.4 * small.messages + (pieces ? large.bytes / 1000 : 0));
  }
}

class ScaleWithServers : public testing::TestWithParam<bool> {
 protected:
  static int servers_for(int hosts) { return GetParam() ? hosts / 2 : 0; }
};

TEST_P(ScaleWithServers, LargeCollectivesCostEachWorkerItsBytesAndALinkToEachHost) {
  LargeJob few(few_hosts, servers_for(few_hosts));
  LargeJob many(many_hosts(), servers_for(many_hosts()));
  const double growth = static_cast<double>(many_hosts()) / few_hosts;
  constexpr std::size_t elements = 1 << 16;
  std::vector kinds{Kind::allreduce};
  if (!GetParam()) {
    kinds.insert(kinds.end(), {Kind::reduce, Kind::broadcast, Kind::reduce_scatter, Kind::allgather,
                               Kind::scatter, Kind::gather, Kind::alltoall});
  }
  for (const Kind kind : kinds) {
    SCOPED_TRACE(kind_name(kind));
    const bool whole = kind <= Kind::reduce || kind == Kind::broadcast;
    const Cost small = few.run(kind, whole ? elements : elements / few.workers());
    const Cost large = many.run(kind, whole ? elements : elements / many.workers());
    EXPECT_LE(large.links, per_host + many_hosts() + servers_for(many_hosts()) + 3);
    EXPECT_LE(large.memory, 2 * small.memory);
    // The tensor is as large as before, and each further member costs a few grants and entries.
    EXPECT_LE(large.bytes, 1.5 * small.bytes + 250 * many.workers());
    EXPECT_LE(large.messages, small.messages * growth * 1.2);
  }
}

enum class Fault : std::uint8_t { cancel, kill, freeze, close };

/// Strikes as a large allreduce begins to move, or keeps one worker from a small one. Returns whom
/// it hit.
NodeId strike(LargeJob& job, Fault fault, int victim, const std::vector<GroupOp*>& calls) {
  Team& team = job.team();
  if (fault == Fault::kill && std::ssize(team.actors()) > job.workers()) {
    // A small sum has parts for only some of many servers.
    const auto servers = std::span(team.actors()).subspan(job.workers());
    const auto is_busy = [](const auto& server) { return !server->context.quiet(); };
    team.run_until([&] { return std::ranges::any_of(servers, is_busy); });
    Actor& server = **std::ranges::find_if(servers, is_busy);
    Team::kill(server);
    return server.context.self();
  }
  if (fault <= Fault::kill) {
    team.run_until([&] { return !calls[victim]->waiting(); });
  } else {
    team.settle();
  }
  if (fault == Fault::cancel) {
    calls[victim]->cancel(Code::cancelled, "enough");
  } else if (fault == Fault::kill) {
    Team::kill(team.worker(victim));
  } else if (fault == Fault::close) {
    team.close(team.worker(victim));
  } else {
    team.worker(victim).frozen = true;
    team.pass(2s);
    EXPECT_EQ(calls[(victim + 70) % job.workers()]->awaited_nodes(),
              std::vector<NodeId>(1, {Role::worker, victim}));
    team.pass(Settings().peer_timeout);
  }
  return {Role::worker, victim};
}

TEST_P(ScaleWithServers, AFaultIsNamedEverywhere) {
  for (const Fault fault : {Fault::cancel, Fault::kill, Fault::freeze, Fault::close}) {
    const auto seed = static_cast<std::uint64_t>(fault);
    SCOPED_TRACE(seed);
    LargeJob job(many_hosts(), servers_for(many_hosts()), seed);
    Team& team = job.team();
    std::mt19937_64 random(seed);
    const bool large = fault <= Fault::kill;
    const std::size_t count = large ? 1 << 14 : 2;
    const auto victim = static_cast<int>(random() % job.workers());
    std::vector<GroupOp*> calls(job.workers());
    for (int rank = 0; rank < job.workers(); ++rank) {
      calls[rank] = rank != victim || large ? &job.submit(rank, Kind::allreduce, count) : nullptr;
    }
    const NodeId culprit = strike(job, fault, victim, calls);
    calls.erase(calls.begin() + victim);
    for (GroupOp* call : calls) {
      ASSERT_EQ(team.wait(*call).peer(), culprit) << call->status();
    }
    team.settle();
    // Nobody has had to link to everybody to say so.
    const int links = per_host + (large ? many_hosts() + servers_for(many_hosts()) + 3 : 14);
    for (int rank = 0; rank < job.workers(); ++rank) {
      ASSERT_LE(team.worker(rank).links, links);
    }
    if (fault == Fault::cancel) {
      job.run(Kind::allreduce, count);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Scale, ScaleWithServers, testing::Bool(),
                         [](const auto& test) { return test.param ? "servers" : "none"; });

TEST(Scale, AMismatchIsExplainedAlikeToAll) {
  LargeJob job(many_hosts(), 0);
  std::vector<GroupOp*> calls(job.workers());
  for (int rank = 0; rank < job.workers(); ++rank) {
    calls[rank] = &job.submit(rank, Kind::allreduce, rank == 77 || rank == 101 ? 3 : 2);
  }
  for (GroupOp* call : calls) {
    ASSERT_THAT(job.team().wait(*call),
                FailsWith(Code::mismatch, "shape: worker 0 .*float32.2.*worker 77 .*float32.3"));
  }
}

TEST(Scale, ABarrierNamesWhoIsMissingAndCanBeTriedAgain) {
  LargeJob job(many_hosts(), 0);
  std::vector<GroupOp*> calls;
  for (int rank = 0; rank < job.workers(); ++rank) {
    if (rank != 64 && rank != 99) {
      calls.push_back(&job.submit(rank, Kind::barrier, 0, {.timeout = rank == 23 ? 1s : 1h}));
    }
  }
  job.team().pass(1500ms);
  EXPECT_THAT(calls[23]->status(), FailsWith(Code::timeout, "waiting for workers 64, 99$"));
  calls.push_back(&job.submit(64, Kind::barrier, 0));
  calls.push_back(&job.submit(99, Kind::barrier, 0));
  job.team().settle();
  EXPECT_FALSE(calls[0]->done());
  calls[23] = &job.submit(23, Kind::barrier, 0);
  for (GroupOp* call : calls) {
    ASSERT_THAT(job.team().wait(*call), IsOk());
  }

  GroupOp& doomed = job.submit(45, Kind::barrier, 0);
  job.team().close(job.team().worker(99));
  EXPECT_THAT(job.team().wait(doomed), FailsWith(Code::peer_lost, "worker 99 .* has closed"));
}

}  // namespace
}  // namespace pushmesh

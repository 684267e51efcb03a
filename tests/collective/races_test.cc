// Members that give up, join or close at awkward moments, in groups that agree in several steps.
#include <random>
#include <set>

#include "collective/scenario.h"
#include "engine/fixture.h"
#include "support/seeds.h"

namespace pushmesh {
namespace {

using namespace std::chrono_literals;
using collective::GroupOp;
using collective::Kind;

/// Workers on the given hosts, and servers on hosts of their own, without links at first.
class Cluster : Immovable {
 public:
  explicit Cluster(std::vector<int> hosts, int servers = 0, std::uint64_t seed = 1)
      : workers(static_cast<int>(hosts.size())),
        network_(seed),
        team_(layout(std::move(hosts), servers), Team::anywhere(connector_of(network_)),
              {.log_level = LogLevel::off}) {}

  Team& team() { return team_; }
  GroupOp& call(int rank, Kind kind, std::size_t count, const Submission& submission = {}) {
    const Sample& tensor = samples_.emplace_back(
        memory_, Place::ordinary, encode(std::vector(count, 1.0), "float32"), "float32");
    return team_.keep(team_.worker(rank).collectives->submit(
        {.kind = kind, .input = kind == Kind::join ? nullptr : &tensor.tensor(), .root = 0},
        submission));
  }

  /// Takes a node a step further in closing, while the others go on.
  void close_soon(int rank) {
    Actor& actor = team_.worker(rank);
    if (!actor.context.closed()) {
      actor.context.begin_close();
    } else if (actor.context.quiet() && !actor.context.dialling() && said_.insert(rank).second) {
      actor.context.say_goodbye();
    } else if (said_.contains(rank) && actor.context.unlinked()) {
      actor.departure.emplace();
    }
  }

  const int workers;

 private:
  static Team::Layout layout(std::vector<int> hosts, int servers) {
    for (int rank = 0; rank < servers; ++rank) {
      hosts.push_back(100 + rank);
    }
    return {.hosts = std::move(hosts), .servers = servers};
  }

  std::set<int> said_;
  Memory memory_;
  std::deque<Sample> samples_;
  SimulatedNetwork network_;
  Team team_;
};

std::vector<int> random_hosts(std::mt19937_64& random) {
  std::vector<int> hosts(3 + random() % 18);
  const std::uint64_t count = 1 + random() % (random() % 2 == 0 ? 4 : hosts.size());
  std::ranges::generate(hosts, [&] { return static_cast<int>(random() % count); });
  return hosts;
}

TEST(Races, AllEndWhenOneGivesUpJustAsTheOthersAgree) {
  for (std::uint64_t seed = 0; seed < seed_count(150) && !HasFailure(); ++seed) {
    std::mt19937_64 random(seed);
    Cluster job(random_hosts(random), static_cast<int>(random() % 6), seed);
    const Kind kind =
        std::array{Kind::allreduce, Kind::allreduce, Kind::gather, Kind::broadcast}[random() % 4];
    const auto quitter = static_cast<int>(random() % 2 == 0 ? 0 : random() % job.workers);
    // It has called, and has sent what it can, but does not see the agreement end.
    std::vector<GroupOp*> calls{&job.call(quitter, kind, 3000)};
    for (int rank = 0; rank < job.workers; ++rank) {
      if (rank != quitter) {
        calls.push_back(&job.call(rank, kind, 3000));
      }
    }
    for (auto steps = random() % 16; steps != 0; --steps) {
      job.team().step();
    }
    job.team().worker(quitter).frozen = true;
    job.team().settle();
    calls[0]->cancel(Code::cancelled, "enough");
    job.team().worker(quitter).frozen = false;
    for (int turn = 0; turn < 4; ++turn) {
      if (seed % 2 == 0) {
        job.close_soon(quitter);
      }
      job.team().settle();
    }
    for (const GroupOp* call : calls) {
      EXPECT_TRUE(call->done()) << "seed " << seed << ": one waits for " << call->awaited();
    }
  }
}

TEST(Races, WorkersThatCloseAfterAJoinHavePassedOnTheCallsBeforeIt) {
  for (std::uint64_t seed = 0; seed < seed_count(20) && !HasFailure(); ++seed) {
    std::mt19937_64 random(seed);
    Cluster job(random_hosts(random), 0, seed);
    std::vector<GroupOp*> joins(job.workers - 1);
    for (int rank = 0; rank < std::ssize(joins); ++rank) {
      joins[rank] = &job.call(rank, Kind::join, 0);
    }
    job.team().settle();
    const GroupOp& sum = job.call(job.workers - 1, Kind::allreduce, seed % 2 == 0 ? 2 : 5000);
    const GroupOp& join = job.call(job.workers - 1, Kind::join, 0);
    job.team().run_until([&] {
      for (int rank = 0; rank < std::ssize(joins); ++rank) {
        if (joins[rank]->done()) {
          job.close_soon(rank);
        }
      }
      return sum.done() && join.done();
    });
    EXPECT_THAT(sum.status(), IsOk()) << "seed " << seed;
    EXPECT_THAT(join.status(), IsOk()) << "seed " << seed;
  }
}

TEST(Races, ALinkThatBreaksBetweenLivingWorkersFailsEveryonesBarrier) {
  Cluster job({0, 0, 1, 1});
  Peer& peer = job.team().worker(2).context.peer({Role::worker, 3});
  peer.connect();
  job.team().settle();
  peer.disconnect("it was reset");
  job.team().settle();
  for (int rank = 3; rank >= 0; --rank) {
    Operation& barrier =
        job.team().keep(job.team().worker(rank).collectives->barrier(Scope::workers, {}));
    job.team().pass(1s);
    EXPECT_TRUE(barrier.done() && barrier.status().code() == Code::peer_lost) << rank;
  }
}

TEST(Races, AnOldNameIsWithdrawnEverywhereWhoeverCalledTheLaterOnes) {
  Cluster job({0, 0, 0});
  job.call(0, Kind::allreduce, 1, {.name = "old"}).cancel(Code::cancelled, "enough");
  job.team().settle();
  for (std::size_t index = 0; index < collective::max_abandoned; ++index) {
    for (const int rank : {0, 1}) {
      job.call(rank, Kind::allreduce, 1, {.name = std::to_string(index)})
          .cancel(Code::cancelled, "enough");
    }
    job.team().step();
  }
  job.team().settle();
  std::vector<GroupOp*> calls(job.workers);
  for (int rank = 0; rank < job.workers; ++rank) {
    calls[rank] = &job.call(rank, Kind::allreduce, 1, {.name = "old"});
  }
  for (GroupOp* call : calls) {
    EXPECT_THAT(job.team().wait(*call), IsOk());
  }
}

}  // namespace
}  // namespace pushmesh

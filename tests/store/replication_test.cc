// Workers use tables with two copies without pause, while servers are killed, frozen, cut off and
// replaced. Nothing has a time-out, so an operation that would hang stops all progress.
#include <gmock/gmock.h>

#include <deque>
#include <map>
#include <mutex>
#include <numeric>
#include <random>
#include <thread>

#include "ops/store/client.h"
#include "ops/store/server.h"
#include "store/scratch.h"
#include "support/seeds.h"
#include "survival/world.h"

namespace pushmesh::store {
namespace {

using namespace std::chrono_literals;
using Process = World::Process;
using Values = std::vector<double>;

constexpr std::int32_t most_workers = 3;
/// A row has a column for each worker.
constexpr std::int64_t width = most_workers;
/// Enough that a part's share of them is not carried inside a message.
constexpr std::size_t row_count = 1400;

std::vector<Key> first_keys(std::size_t count) {
  std::vector<Key> keys(count);
  std::iota(keys.begin(), keys.end(), 0);
  return keys;
}

Declaration two_copies(pushmesh_update update, pushmesh_consistency consistency, bool dense) {
  Declaration table = default_declaration(update);
  table.width = dense ? row_count * width : width;
  table.dtype = {PUSHMESH_DTYPE_FLOAT, 64, 1};
  table.flags = dense ? PUSHMESH_TABLE_DENSE : 0;
  table.consistency = consistency;
  table.staleness = 2;
  table.momentum = 0.5;
  table.copies = 2;
  return checked(table);
}

/// An operation, with its tensors.
struct Call : Immovable {
  ~Call() {
    if (operation != nullptr) {
      operation->recycle();
    }
  }

  Operation* operation = nullptr;
  std::vector<Key> keys;
  Values rows;
  std::function<void(const Values&)> check;
};

/// A process with its side of the store.
struct Node {
  /// `rows` are those of the first keys, and get the result if it `pulls`.
  std::unique_ptr<Call> access(const std::string& table, Values rows, bool pulls,
                               Kind kind = Kind::push) {
    auto call = std::make_unique<Call>();
    const std::shared_ptr<Handle>& handle = handles.at(table);
    call->keys = first_keys(rows.size() / width);
    call->rows = std::move(rows);
    std::array<std::int64_t, 2> shape{std::ssize(call->keys), width};
    const Tensor keys{
        call->keys.data(), {PUSHMESH_DEVICE_CPU, 0}, 1, {PUSHMESH_DTYPE_UINT, 64, 1}, shape.data()};
    const Tensor values{
        call->rows.data(), {PUSHMESH_DEVICE_CPU, 0}, 2, handle->declaration().dtype, shape.data()};
    const KeyedTensor both{has(handle->declaration(), PUSHMESH_TABLE_DENSE) ? nullptr : &keys,
                           &values};
    call->operation = &access_rows(*client, handle, kind, kind == Kind::pull ? KeyedTensor{} : both,
                                   pulls ? both : KeyedTensor{}, {});
    return call;
  }

  Operation& regroup(std::int32_t min_workers) {
    Operation& call = process->actor->collectives->epochs().regroup(min_workers, {});
    client->on_regrouping();
    return call;
  }

  [[nodiscard]] Context& context() const { return process->actor->context; }
  [[nodiscard]] std::int32_t rank() const { return context().self().rank; }

  Process* process;
  std::unique_ptr<Client> client;
  std::unique_ptr<Server> server;
  std::map<std::string, std::shared_ptr<Handle>> handles;
};

/// An elastic job with a store.
class Job : Immovable {
 public:
  Job(std::uint32_t seed, std::int32_t workers, std::int32_t servers)
      : world_(seed, settings_for(workers, servers), seed % 4 == 3 ? 0 : small_job) {
    for (std::int32_t index = 0; index < workers + servers; ++index) {
      nodes_.push_back({&world_.start(index < workers ? Role::worker : Role::server)});
    }
    run_until([&] {
      return std::ranges::all_of(nodes_, [](const Node& node) { return node.process->ready; });
    });
  }
  ~Job() {
    for (Node& node : nodes_) {
      world_.kill(*node.process);
    }
    calls_.clear();
    lock_.unlock();
    for (Node& node : nodes_) {
      node.server.reset();
      node.client.reset();
    }
  }

  World& world() { return world_; }
  /// The last node to have had that rank.
  Node& node(Role role, std::int32_t rank) {
    return *std::find_if(nodes_.rbegin(), nodes_.rend(), [&](const Node& node) {
      return node.process->actor && node.context().self() == NodeId{role, rank};
    });
  }
  Node& worker(std::int32_t rank = 0) { return node(Role::worker, rank); }
  Node& server(std::int32_t rank) { return node(Role::server, rank); }

  /// `each_step` is what the workers do.
  std::function<void()> each_step;

  void step() {
    world_.step(2ms);
    for (Node& node : nodes_) {
      if (node.client) {
        node.client->on_regroup();
      } else if (node.process->actor && node.context().self().role == Role::worker) {
        node.client = std::make_unique<Client>(node.context());
      } else if (node.process->actor && !node.server) {
        node.server = std::make_unique<Server>(node.context(), [this](const auto& call) {
          const std::scoped_lock lock(mutex_);
          call();
        });
      }
    }
    if (each_step) {
      each_step();
    }
    lock_.unlock();  // For the helper threads.
    lock_.lock();
  }
  void run(std::uint32_t steps) {
    for (; steps > 0; --steps) {
      step();
    }
  }
  void run_until(const std::function<bool()>& done) {
    const Time deadline = deadline_in(30s);
    for (std::uint64_t steps = 1; !done(); ++steps) {
      if (steps % 256 == 0) {
        lock_.unlock();
        std::this_thread::yield();
        lock_.lock();
      }
      if (Clock::now() > deadline) {
        fail(Code::timeout, "the job is stuck: {}", pending());
      }
      step();
    }
  }

  /// It lives as long as the job.
  Call& keep(std::unique_ptr<Call> call) { return *calls_.emplace_back(std::move(call)); }
  Operation& keep(Operation& operation) {
    return *(keep(std::make_unique<Call>()).operation = &operation);
  }
  const Status& wait(Operation& operation) {
    run_until([&] { return operation.done(); });
    return operation.status();
  }
  void insist(Operation& operation) {
    if (!wait(keep(operation)).ok()) {
      throw Error(operation.status());
    }
  }

  void open(Node& worker, const std::string& name, const Declaration& declaration) {
    const auto handle = worker.handles[name] = std::make_shared<Handle>(name);
    insist(open_table(*worker.client, handle, &declaration, {}));
  }
  Call& pull(const std::string& table, std::int32_t rank = 0) {
    Call& call = keep(worker(rank).access(table, Values(row_count * width), true, Kind::pull));
    wait(*call.operation);
    return call;
  }
  std::uint64_t copies(const std::string& table) {
    Operation& query = query_table(*worker().client, worker().handles.at(table), {});
    insist(query);
    return stats_of(query)->copies;
  }

  void kill(Node& node) { world_.kill(*node.process); }
  /// Starts a newcomer for a rank that is vacant, or soon will be.
  Node& replace(Role role) {
    while (true) {
      Node& node = nodes_.emplace_back(&world_.start(role));
      run_until([&] { return node.process->ready || !node.process->member->failure.ok(); });
      if (node.process->ready) {
        return node;
      }
    }
  }
  static void cut(Node& one, Node& other) {
    one.context().peer(other.context().self()).disconnect("the link was cut");
  }

 private:
  [[nodiscard]] Settings settings_for(std::int32_t workers, std::int32_t servers) const {
    Settings settings;
    settings.workers = workers;
    settings.servers = servers;
    settings.elastic = true;
    settings.peer_timeout = 2s;
    settings.snapshot_dir = folder_.path();
    settings.log_level = LogLevel::off;
    return settings;
  }

  std::string pending() {
    std::string text;
    for (Node& node : nodes_) {
      if (node.client && !node.process->dead) {
        for (const monitor::Wait& wait : node.context().report({}).waits) {
          text += fmt::format("\nworker {}: {} {}", node.rank(), wait.name, wait.reason);
        }
      }
    }
    return text;
  }

  Scratch folder_;
  std::mutex mutex_;
  std::unique_lock<std::mutex> lock_{mutex_};
  World world_;
  std::deque<Node> nodes_;
  std::deque<std::unique_ptr<Call>> calls_;
};

/// Each worker keeps a few calls in flight on three tables, and checks each result.
///
/// - "counts" is asynchronous or bounded. A worker adds 1 to its own column, so a push that is
///   lost, repeated or out of order shows.
/// - "steps" is synchronous, and is compared with a plain shard after every step.
/// - "races" is asynchronous with a rule that depends on the order, so its copies could differ.
class Load : Immovable {
 public:
  Load(Job& job, std::uint32_t seed, std::int32_t workers)
      : job_(job),
        dense_(seed % 3 == 2),
        counts_(two_copies(
            PUSHMESH_UPDATE_ADD,
            seed % 2 == 0 ? PUSHMESH_CONSISTENCY_ASYNC : PUSHMESH_CONSISTENCY_BOUNDED, dense_)),
        reference_(two_copies(rule(seed), PUSHMESH_CONSISTENCY_SYNC, false), 1, budget_),
        workers_(workers) {
    for (std::int32_t rank = 0; rank < workers; ++rank) {
      job.open(job.worker(rank), "counts", counts_);
      job.open(job.worker(rank), "steps", reference_.declaration());
      job.open(job.worker(rank), "races",
               two_copies(rule(seed / 5), PUSHMESH_CONSISTENCY_ASYNC, dense_));
    }
    job.each_step = [this] { advance(); };
  }
  ~Load() {
    job_.each_step = {};
    for (Worker& worker : workers_) {
      for (auto& call : worker.calls) {
        job_.keep(std::move(call));
      }
    }
  }

  /// Lets each worker begin `count` more rounds.
  void allow(std::uint64_t count) { allowed_ += count; }
  void finish() {
    job_.run_until([&] {
      return std::ranges::all_of(workers_, [&](const Worker& worker) {
        return worker.rounds == allowed_ && worker.calls.empty();
      });
    });
  }

  /// From now on calls may fail with peer_lost, though none may give a wrong result.
  void expect_loss() { loss_expected_ = true; }

 private:
  struct Worker {
    std::deque<std::unique_ptr<Call>> calls;
    std::uint64_t rounds = 0;
    std::uint64_t acknowledged = 0;  ///< Its pushes to "counts".
    bool failed = false;
  };

  static pushmesh_update rule(std::uint32_t seed) { return static_cast<pushmesh_update>(seed % 5); }

  /// Every fourth is large.
  static Values gradient(std::int32_t rank, std::uint64_t round, bool whole = false) {
    std::mt19937 random(round * most_workers + rank);
    Values rows(width * (whole || random() % 4 == 0 ? row_count : random() % 12));
    std::ranges::generate(rows, [&] { return static_cast<double>(random() % 2001) / 1000 - 1; });
    return rows;
  }

  void advance() {
    for (std::int32_t rank = 0; rank < std::ssize(workers_); ++rank) {
      Worker& worker = workers_[rank];
      for (; !worker.calls.empty() && worker.calls.front()->operation->done();
           worker.calls.pop_front()) {
        const Call& call = *worker.calls.front();
        if (const Status& status = call.operation->status(); !status.ok()) {
          EXPECT_TRUE(loss_expected_ && status.code() == Code::peer_lost) << status.message();
          worker.failed = true;
        } else if (call.check && !worker.failed) {
          call.check(call.rows);
        }
      }
      if (worker.rounds < allowed_ && worker.calls.size() < 7 && job_.world().draw(4) == 0) {
        begin_round(rank, worker.rounds++);
      }
    }
  }

  void begin_round(std::int32_t rank, std::uint64_t round) {
    Worker& worker = workers_[rank];
    Node& node = job_.worker(rank);
    const bool pulls = job_.world().draw(2) == 0;

    Values ones(width * (dense_ ? row_count : 16));
    for (std::size_t at = rank; at < ones.size(); at += width) {
      ones[at] = 1;
    }
    worker.calls.push_back(node.access("counts", std::move(ones), pulls));
    worker.calls.back()->check = [this, rank, round, pulls,
                                  least = least_counts(round)](auto rows) {
      workers_[rank].acknowledged = round + 1;
      for (std::size_t at = 0; pulls && at < rows.size(); ++at) {
        const auto column = static_cast<std::int32_t>(at % width);
        ASSERT_GE(rows[at], least[column]) << "an acknowledged push is missing";
        ASSERT_TRUE(column != rank || rows[at] == static_cast<double>(round + 1))
            << rows[at] << " after " << round + 1 << " pushes";
      }
    };

    worker.calls.push_back(node.access("steps", gradient(rank, round), pulls));
    if (pulls) {
      worker.calls.back()->check = [this, round](const Values& rows) {
        ASSERT_TRUE(std::equal(rows.begin(), rows.end(), after_step(round).begin())) << round;
      };
    }

    const Kind kind = job_.world().draw(5) == 0 ? Kind::assign : Kind::push;
    worker.calls.push_back(node.access("races", gradient(rank, round, dense_), false, kind));
  }

  /// What each column of "counts" must have reached when a worker's push of `round` ends.
  [[nodiscard]] Values least_counts(std::uint64_t round) const {
    const bool bounded = counts_.consistency == PUSHMESH_CONSISTENCY_BOUNDED;
    Values least(width);
    for (std::size_t rank = 0; rank < workers_.size(); ++rank) {
      least[rank] = std::max(static_cast<double>(workers_[rank].acknowledged),
                             bounded ? static_cast<double>(round + 1) - counts_.staleness : 0);
    }
    return least;
  }

  const Values& after_step(std::uint64_t round) {
    const std::vector<Key> keys = first_keys(row_count);
    while (expected_.size() <= round) {
      std::deque<Values> pushes;
      std::vector<Batch> batches;
      for (std::int32_t rank = 0; rank < std::ssize(workers_); ++rank) {
        const Values& rows = pushes.emplace_back(gradient(rank, expected_.size()));
        batches.push_back({Keys(keys).first(rows.size() / width),
                           reinterpret_cast<const std::byte*>(rows.data())});
      }
      reference_.step(batches, reference_.declaration().learning_rate);
      reference_.pull(
          keys, reinterpret_cast<std::byte*>(expected_.emplace_back(row_count * width).data()));
    }
    return expected_[round];
  }

  Job& job_;
  bool dense_;
  Declaration counts_;
  Budget budget_;
  Shard reference_;
  std::deque<Values> expected_;
  std::vector<Worker> workers_;
  std::uint64_t allowed_ = 0;
  bool loss_expected_ = false;
};

/// A job of a size that the seed chooses, under load.
struct Trial {
  explicit Trial(std::uint32_t seed)
      : workers(1 + static_cast<std::int32_t>(seed / 2 % most_workers)),
        servers(2 + static_cast<std::int32_t>(seed / 7 % 3)),
        job(seed, workers, servers),
        load(job, seed, workers) {}

  std::uint32_t draw(std::uint32_t bound) { return job.world().draw(bound); }
  Node& any_server() { return job.server(static_cast<std::int32_t>(draw(servers))); }
  Node& any_worker() { return job.worker(static_cast<std::int32_t>(draw(workers))); }

  /// Stops at a random moment of some more work.
  void work_a_while() {
    load.allow(8);
    job.run(draw(8U << draw(6)));
  }
  void await_two_copies() {
    for (const char* table : {"counts", "steps", "races"}) {
      job.run_until([&] { return job.copies(table) == 2; });
    }
  }

  std::int32_t workers;
  std::int32_t servers;
  Job job;
  Load load;
};

/// Runs `body(Trial&)` for each seed.
void for_seeds(std::uint64_t usual, const std::function<void(Trial&)>& body) {
  for (std::uint32_t seed = 0; seed < seed_count(usual) && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    const Status outcome = attempt([&] {
      Trial trial(seed);
      body(trial);
    });
    EXPECT_TRUE(outcome.ok()) << outcome.message();
  }
}

/// Kills one more server when all is quiet, after which the rows must be the same.
void compare_copies(Trial& trial) {
  trial.load.finish();
  trial.await_two_copies();
  const Values before = trial.job.pull("races").rows;
  trial.job.kill(trial.any_server());
  const Call& after = trial.job.pull("races");
  ASSERT_TRUE(after.operation->status().ok()) << after.operation->status().message();
  EXPECT_TRUE(after.rows == before) << "the copies differ";
  EXPECT_EQ(trial.job.copies("races"), 1);
}

TEST(TwoCopies, ServersDieOneAfterAnotherAndNothingIsLostOrRepeated) {
  for_seeds(24, [](Trial& trial) {
    for (int deaths = 0; deaths < 3; ++deaths) {
      trial.work_a_while();
      trial.job.kill(trial.any_server());
      trial.work_a_while();
      trial.job.replace(Role::server);
      trial.await_two_copies();
    }
    compare_copies(trial);
  });
}

TEST(TwoCopies, AReplacementMayDieWhileItCatchesUp) {
  for_seeds(40, [](Trial& trial) {
    trial.work_a_while();
    trial.job.kill(trial.any_server());
    trial.load.allow(8);
    Node& replacement = trial.job.replace(Role::server);
    trial.work_a_while();
    trial.job.kill(replacement);
    trial.job.replace(Role::server);
    compare_copies(trial);
  });
}

TEST(TwoCopies, AServerThatWasPausedForAnyTimeChangesNothing) {
  for_seeds(16, [](Trial& trial) {
    trial.work_a_while();
    Node& paused = trial.any_server();
    trial.job.world().freeze(*paused.process, true);
    trial.load.allow(8);
    trial.job.run(700 + trial.draw(600));  // Around the peer_timeout.
    trial.job.world().freeze(*paused.process, false);
    trial.load.allow(8);
    trial.load.finish();
    trial.job.kill(paused);
    trial.job.replace(Role::server);
    compare_copies(trial);
  });
}

TEST(TwoCopies, AWorkerThatIsCutOffFromAServerGoesOn) {
  for_seeds(16, [](Trial& trial) {
    trial.work_a_while();
    Node& server = trial.any_server();
    Job::cut(trial.any_worker(), server);
    trial.load.allow(8);
    trial.load.finish();
    trial.job.kill(server);
    trial.job.replace(Role::server);
    compare_copies(trial);
  });
}

TEST(TwoCopies, ABackupThatWasCutOffFromItsPrimaryNeverTakesOver) {
  for_seeds(16, [](Trial& trial) {
    trial.work_a_while();
    Node& server = trial.any_server();
    const std::int32_t backup = server.server->other_holder(server.rank(), server.rank());
    Job::cut(server, trial.job.server(backup));
    trial.load.allow(16);
    trial.load.finish();
    EXPECT_EQ(trial.job.copies("counts"), 1);
    trial.job.kill(server);
    EXPECT_EQ(trial.job.pull("counts").operation->status().code(), Code::peer_lost);
  });
}

TEST(TwoCopies, LosingBothIsAnErrorUntilASnapshotIsRestored) {
  for_seeds(12, [](Trial& trial) {
    Job& job = trial.job;
    trial.load.allow(4);
    trial.load.finish();
    const Values saved = job.pull("races").rows;
    Node& first = trial.any_server();
    Node& second = job.server(first.server->other_holder(first.rank(), first.rank()));
    job.kill(first);
    job.insist(save_tables(*job.worker().client, "s", {}));
    trial.work_a_while();
    trial.load.expect_loss();
    job.kill(second);
    for (int replaced = 0; replaced < 2; ++replaced) {
      EXPECT_EQ(job.pull("races").operation->status().code(), Code::peer_lost);
      job.replace(Role::server);
    }
    trial.load.finish();
    EXPECT_THAT(job.pull("races").operation->status().message(),
                testing::HasSubstr("restore a snapshot"));

    job.insist(restore_tables(*job.worker().client, "s", {}));
    job.kill(trial.any_server());
    EXPECT_TRUE(job.pull("races").rows == saved);
  });
}

TEST(TwoCopies, ASaveOrARestoreOutlastsAServer) {
  for_seeds(24, [](Trial& trial) {
    Job& job = trial.job;
    trial.work_a_while();
    Operation& saving = job.keep(save_tables(*trial.any_worker().client, "s", {}));
    trial.work_a_while();
    job.kill(trial.any_server());
    ASSERT_TRUE(job.wait(saving).ok()) << saving.status().message();
    job.replace(Role::server);
    trial.load.finish();
    trial.await_two_copies();

    Operation& restoring = job.keep(restore_tables(*job.worker().client, "s", {}));
    job.run(trial.draw(8U << trial.draw(7)));
    job.kill(trial.any_server());
    ASSERT_TRUE(job.wait(restoring).ok()) << restoring.status().message();
    const Values& counts = job.pull("counts").rows;
    EXPECT_TRUE(std::equal(counts.begin() + width, counts.begin() + 16 * width, counts.begin()))
        << "a push is in the snapshot on some servers only";
  });
}

TEST(Replacing, AJobWithNoTablesCanDeclareOneAfterAllItsNodesWereReplaced) {
  for (std::uint32_t seed = 0; seed < seed_count(4) && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const auto servers = static_cast<std::int32_t>(2 + seed % 2);
    Job job(seed, 1, servers);
    job.kill(job.worker());
    job.replace(Role::worker);
    for (std::int32_t rank = 0; rank < servers; ++rank) {
      job.kill(job.server(rank));
      job.replace(Role::server);
      job.run(200);
    }
    job.open(job.worker(), "t", two_copies(PUSHMESH_UPDATE_ADD, PUSHMESH_CONSISTENCY_ASYNC, false));
    EXPECT_EQ(job.copies("t"), 2);
  }
}

TEST(Regrouping, AStepThatLacksARegroupingWorkersPushFailsOnEveryServer) {
  for (std::uint32_t seed = 0; seed < seed_count(16) && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Job job(seed, 2, 2 + static_cast<std::int32_t>(seed % 2));
    const auto push = [&](std::int32_t rank) -> Operation& {
      return *job.keep(job.worker(rank).access("t", Values(16 * width, 1), true)).operation;
    };
    const auto regroup = [&](std::int32_t rank) -> Operation& {
      return job.keep(job.worker(rank).regroup(2));
    };
    for (std::int32_t rank = 0; rank < 2; ++rank) {
      job.open(job.worker(rank), "t",
               two_copies(PUSHMESH_UPDATE_ADD, PUSHMESH_CONSISTENCY_SYNC, false));
    }
    const std::array matched{&push(0), &push(0), &push(1), &push(1)};
    Operation& unmatched = push(0);
    Operation& regrouping = regroup(1);
    job.run(job.world().draw(60));
    job.kill(job.server(static_cast<std::int32_t>(job.world().draw(2))));
    EXPECT_THAT(job.wait(unmatched).message(), testing::HasSubstr("worker 1 has called regroup()"));
    ASSERT_TRUE(job.wait(regroup(0)).ok() && job.wait(regrouping).ok());
    job.step();
    for (Operation* each : {matched[0], matched[1], matched[2], matched[3], &push(0), &push(1)}) {
      EXPECT_TRUE(job.wait(*each).ok()) << each->status().message();
    }
    const Values& rows = job.pull("t").rows;
    EXPECT_THAT(Values(rows.begin(), rows.begin() + 16 * width), testing::Each(6));
  }
}

TEST(Regrouping, SurvivorsAndNewcomersGoOnWithSynchronousAndBoundedTables) {
  for (std::uint32_t seed = 0; seed < seed_count(16) && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Job job(seed, 3, 2);
    const bool synchronous = seed % 2 == 0;
    const Declaration table =
        two_copies(PUSHMESH_UPDATE_ADD,
                   synchronous ? PUSHMESH_CONSISTENCY_SYNC : PUSHMESH_CONSISTENCY_BOUNDED, false);
    const auto at_once = [&](const std::vector<std::int32_t>& ranks, const auto& start) {
      std::vector<Operation*> operations;
      for (const std::int32_t rank : ranks) {
        operations.push_back(&start(job.worker(rank)));
        job.run(job.world().draw(30));
      }
      return std::ranges::count_if(operations, [&](auto each) { return job.wait(*each).ok(); });
    };
    const auto push = [&](Node& node) -> Operation& {
      return *job.keep(node.access("t", Values(16 * width, 1), false)).operation;
    };
    const auto regroup = [&](std::int32_t count) {
      return [&job, count](Node& node) -> Operation& { return job.keep(node.regroup(count)); };
    };
    for (std::int32_t rank = 0; rank < 3; ++rank) {
      job.open(job.worker(rank), "t", table);
    }
    ASSERT_EQ(at_once({0, 1, 2}, push), 3);

    // One survivor has begun the next step, and the other has not.
    Operation& unmatched = push(job.worker(0));
    job.kill(job.worker(2));
    ASSERT_EQ(at_once({0, 1}, regroup(2)), 2);
    EXPECT_EQ(job.wait(unmatched).ok(), !synchronous);
    for (int step = 0; step < 4; ++step) {
      ASSERT_EQ(at_once({0, 1}, push), 2);
    }

    job.open(job.replace(Role::worker), "t", table);
    EXPECT_THAT(job.wait(push(job.worker(2))).message(), testing::HasSubstr("call regroup()"));
    ASSERT_EQ(at_once({2, 0, 1}, regroup(3)), 3);
    for (int step = 0; step < 4; ++step) {
      if (step == static_cast<int>(seed / 2 % 4)) {
        job.kill(job.server(static_cast<std::int32_t>(job.world().draw(2))));
      }
      ASSERT_EQ(at_once({2, 1, 0}, push), 3);
    }
    EXPECT_EQ(job.pull("t", 2).rows[0], 3 + (synchronous ? 0 : 1) + 4 * 2 + 4 * 3);
  }
}

}  // namespace
}  // namespace pushmesh::store

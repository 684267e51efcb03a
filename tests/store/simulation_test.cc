// The store on every kind of link and memory, and under faults at every moment, in one thread.
#include <cstring>
#include <map>
#include <mutex>
#include <numeric>
#include <random>
#include <thread>

#include "engine/fixture.h"
#include "ops/store/client.h"
#include "ops/store/manifest.h"
#include "ops/store/server.h"
#include "store/scratch.h"
#include "support/seeds.h"

namespace pushmesh::store {
namespace {

using namespace std::chrono_literals;
using Numbers = std::vector<std::int64_t>;
using Random = std::mt19937_64;

Contents bytes_of(const Numbers& numbers) {
  const Bytes bytes = std::as_bytes(std::span(numbers));
  return {bytes.begin(), bytes.end()};
}

/// A team with a store, whose table "t" adds single int64s.
class Rig {
 public:
  Rig(int workers, int servers, const Team::Connect& connect, const Settings& settings = {})
      : team_(workers, servers, connect, settings) {
    for (const auto& actor : team_.actors()) {
      memories_.push_back(actor->memory());
    }
    for (int rank = 0; rank < workers; ++rank) {
      clients_.push_back(std::make_unique<Client>(team_.worker(rank).context));
    }
    for (int rank = 0; rank < servers; ++rank) {
      servers_.push_back(
          std::make_unique<Server>(team_.server(rank).context, [this](const auto& call) {
            const std::scoped_lock lock(mutex_);
            call();
          }));
    }
  }
  Rig(const Rig&) = delete;
  Rig& operator=(const Rig&) = delete;
  ~Rig() {
    for (const auto& actor : team_.actors()) {
      Team::kill(*actor);
    }
    lock_.unlock();
    for (const auto& server : servers_) {
      server->stop();
    }
  }

  Team& team() { return team_; }
  Client& client(int rank = 0) { return *clients_[rank]; }
  Server& server(std::size_t rank) { return *servers_[rank]; }

  void open(pushmesh_consistency consistency) {
    Declaration declaration = default_declaration(PUSHMESH_UPDATE_ADD);
    declaration.width = 1;
    declaration.dtype = {PUSHMESH_DTYPE_INT, 64, 1};
    declaration.consistency = consistency;
    for (const auto& each : clients_) {
      handles_.push_back(std::make_shared<Handle>("t"));
      ASSERT_THAT(wait(team_.keep(open_table(*each, handles_.back(), &declaration, {}))), IsOk());
    }
  }

  struct Call {
    Operation& operation;
    const Sample& output;
  };

  /// Adds `value` to each of `keys`, unless it is 0, and pulls them.
  Call start(int rank, const Numbers& keys, std::int64_t value, Place place = Place::ordinary,
             const Submission& submission = {}) {
    const auto sample = [&](const Numbers& numbers) -> const Sample& {
      return samples_.emplace_back(team_.worker(rank).memory(), place, bytes_of(numbers), "int64");
    };
    const Tensor& at = sample(keys).tensor();
    const Sample& rows = sample(Numbers(keys.size(), value));
    const KeyedTensor both{&at, &rows.tensor()};
    return {
        team_.keep(access_rows(client(rank), handles_[rank], value == 0 ? Kind::pull : Kind::push,
                               value == 0 ? KeyedTensor{} : both, both, submission)),
        rows};
  }

  Operation& leave(int rank) { return team_.keep(leave_table(client(rank), handles_[rank], {})); }

  /// Gives the helper threads a turn.
  void breathe() {
    lock_.unlock();
    std::this_thread::yield();
    lock_.lock();
  }

  const Status& wait(Operation& operation) {
    team_.run_until([&] {
      breathe();
      return operation.done();
    });
    return operation.status();
  }

 private:
  std::mutex mutex_;
  std::unique_lock<std::mutex> lock_{mutex_};
  std::vector<Memory> memories_;  ///< Their budgets outlast what is charged to them.
  std::deque<Sample> samples_;
  std::vector<std::unique_ptr<Client>> clients_;
  std::vector<std::unique_ptr<Server>> servers_;
  std::vector<std::shared_ptr<Handle>> handles_;
  Team team_;
};

Numbers consecutive(std::size_t count) {
  Numbers keys(count);
  std::iota(keys.begin(), keys.end(), -3);
  return keys;
}

class Links : public testing::TestWithParam<LinkKind> {};

TEST_P(Links, CallsOfAllSizesAndMemoriesInFlightTakeEffectInOrder) {
  Rig rig(1, 2, Team::anywhere(GetParam().connect));
  rig.open(PUSHMESH_CONSISTENCY_ASYNC);
  Random random(1);
  Numbers sums(5000);
  std::vector<std::pair<Rig::Call, Numbers>> calls;
  for (int index = 0; index < 48; ++index) {
    Numbers keys(std::array{0, 1, 1100, 1150, 6000}[random() % 5]);
    const std::int64_t value = index % 3;
    for (std::int64_t& key : keys) {
      key = static_cast<std::int64_t>(random() % sums.size());
      sums[key] += value;
    }
    Numbers expected(keys.size());
    std::ranges::transform(keys, expected.begin(), [&](std::int64_t key) { return sums[key]; });
    calls.emplace_back(rig.start(0, keys, value, all_places[random() % all_places.size()]),
                       expected);
    if (index % 4 == 0) {
      rig.team().step();
    }
  }
  for (const auto& [call, expected] : calls) {
    ASSERT_THAT(rig.wait(call.operation), IsOk());
    EXPECT_TRUE(call.output.contents() == bytes_of(expected));
  }
}

INSTANTIATE_TEST_SUITE_P(Store, Links, testing::ValuesIn(link_kinds()),
                         [](const auto& kind) { return kind.param.name; });

TEST(StoreFaults, ATimeOutNamesTheWorkersThatAreLate) {
  SimulatedNetwork network(1);
  Rig rig(4, 2, Team::anywhere(connector_of(network)));
  rig.open(PUSHMESH_CONSISTENCY_SYNC);
  Operation& push = rig.start(0, {1}, 1, Place::ordinary, {.timeout = 3s}).operation;
  rig.start(2, {1}, 1);
  rig.team().pass(4s);
  EXPECT_THAT(rig.wait(push), FailsWith(Code::timeout, "waiting for workers 1, 3 to push"));
}

TEST(StoreFaults, AFrozenWorkerFailsThoseThatWaitForIt) {
  for (const auto consistency : {PUSHMESH_CONSISTENCY_SYNC, PUSHMESH_CONSISTENCY_BOUNDED}) {
    SimulatedNetwork network(1);
    Rig rig(2, 2, Team::anywhere(connector_of(network)), {.peer_timeout = 2s});
    rig.open(consistency);
    rig.team().worker(1).frozen = true;
    Operation& push = rig.start(0, {1}, 1).operation;
    rig.team().pass(3s);
    EXPECT_THAT(rig.wait(push), FailsWith(Code::peer_lost, "worker 1.*frozen"));
    EXPECT_THAT(rig.wait(rig.start(0, {1}, 0).operation), IsOk());
  }
}

TEST(StoreFaults, AWorkerThatClosesAfterALossIsNotBlamedForIt) {
  SimulatedNetwork network(1);
  Rig rig(3, 2, Team::anywhere(connector_of(network)));
  Team& team = rig.team();
  rig.open(PUSHMESH_CONSISTENCY_SYNC);
  Team::kill(team.worker(2));
  ASSERT_THAT(rig.wait(rig.start(1, {1}, 1).operation), FailsWith(Code::peer_lost, "worker 2"));
  team.close(team.worker(1));
  team.settle();
  const Status& status = rig.wait(rig.start(0, {1}, 1).operation);
  EXPECT_EQ(status.peer(), (NodeId{Role::worker, 2})) << status;
}

TEST(StoreFaults, ACancelledCallIsAppliedWholeOrNotAtAll) {
  SimulatedNetwork network(1);
  Rig rig(1, 2, Team::anywhere(connector_of(network)));
  rig.open(PUSHMESH_CONSISTENCY_ASYNC);
  const Numbers keys = consecutive(3000);
  for (int delay = 0; delay < 24; ++delay) {
    const Rig::Call call = rig.start(0, keys, 1, all_places[delay % all_places.size()]);
    for (int step = 0; step < delay; ++step) {
      rig.team().step();
    }
    call.operation.cancel(Code::cancelled, "enough");
    rig.wait(call.operation);
    const Contents left = call.output.contents();
    const Rig::Call pull = rig.start(0, keys, 0);
    ASSERT_THAT(rig.wait(pull.operation), IsOk());
    const Contents rows = pull.output.contents();
    EXPECT_TRUE(std::equal(rows.begin() + 8, rows.end(), rows.begin())) << delay;
    EXPECT_TRUE(call.output.contents() == left) << delay;
  }
}

/// Whether all `keys` have one value, or else the table is refused.
testing::AssertionResult whole_or_lost(Rig& rig, int rank, const Numbers& keys, int& losses) {
  const Rig::Call pull = rig.start(rank, keys, 0);
  if (const Status& status = rig.wait(pull.operation); !status.ok()) {
    ++losses;
    return testing::AssertionResult(std::string(status.message()).find("is lost") !=
                                    std::string::npos)
           << status;
  }
  const Contents rows = pull.output.contents();
  return testing::AssertionResult(std::equal(rows.begin() + 8, rows.end(), rows.begin()))
         << "the table is torn";
}

enum class Witness : std::uint8_t { push, cancelled_push, open, save };

/// A server falls behind at some moment of a worker's push, and the worker dies. Worker 1 finds out
/// in one of several ways.
TEST(StoreFaults, AStepThatADyingWorkerTearsIsNeverRead) {
  const Numbers keys = consecutive(3000);
  for (const Witness witness :
       {Witness::push, Witness::cancelled_push, Witness::open, Witness::save}) {
    int losses = 0;
    for (int delay = 0; delay < 60; ++delay) {
      SCOPED_TRACE(testing::Message() << static_cast<int>(witness) << " " << delay);
      const Scratch folder;
      SimulatedNetwork network(delay);
      Rig rig(2, 3, Team::anywhere(connector_of(network)), {.snapshot_dir = folder.path()});
      Team& team = rig.team();
      rig.open(PUSHMESH_CONSISTENCY_SYNC);
      Operation& own =
          witness <= Witness::cancelled_push ? rig.start(1, keys, 1).operation : rig.leave(1);
      team.settle();
      if (witness == Witness::cancelled_push) {
        own.cancel(Code::cancelled, "enough");
      }
      rig.start(0, keys, 1);
      for (int step = 0; step < delay * delay / 8; ++step) {
        team.step();
      }
      bool& slow = team.server(delay % 3).frozen = true;
      team.settle();
      Team::kill(team.worker(0));
      slow = false;
      team.settle();
      if (witness == Witness::open) {
        rig.wait(team.keep(open_table(rig.client(1), std::make_shared<Handle>("t"), nullptr, {})));
      } else if (witness == Witness::save) {
        rig.wait(team.keep(save_tables(rig.client(1), "s", {})));
      }
      ASSERT_TRUE(whole_or_lost(rig, 1, keys, losses));
    }
    EXPECT_THAT(losses, testing::AllOf(testing::Gt(0), testing::Lt(60)));
  }
}

TEST(StoreFaults, ARestoreThatIsCutShortLeavesNoMixtureOfOldAndNew) {
  const Numbers keys = consecutive(300);
  int losses = 0;
  for (std::uint64_t seed = 0; seed < 24; ++seed) {
    SCOPED_TRACE(seed);
    const Scratch folder;
    SimulatedNetwork network(seed);
    Rig rig(2, 3, Team::anywhere(connector_of(network)), {.snapshot_dir = folder.path()});
    Team& team = rig.team();
    rig.open(PUSHMESH_CONSISTENCY_ASYNC);
    ASSERT_THAT(rig.wait(team.keep(save_tables(rig.client(), "s", {}))), IsOk());
    ASSERT_THAT(rig.wait(rig.start(0, keys, 1).operation), IsOk());
    team.keep(restore_tables(rig.client(), "s", {}));
    team.run_until([&] {
      rig.breathe();
      return rig.server(seed % 3)
                 .partition(static_cast<int>(seed % 3))
                 .catalog()
                 .find("t")
                 ->lineage() != 0;
    });
    Team::kill(team.worker(0));
    // Sessions take turns, so this one finds the other's end.
    ASSERT_THAT(rig.wait(team.keep(drop_table(rig.client(1), "other", {}))), IsOk());
    ASSERT_TRUE(whole_or_lost(rig, 1, keys, losses));
    ASSERT_THAT(rig.wait(team.keep(restore_tables(rig.client(1), "s", {}))), IsOk());
    EXPECT_THAT(rig.wait(rig.start(1, keys, 1).operation), IsOk());
  }
  EXPECT_GT(losses, 0);
}

/// Workers push and save, until one node dies or the save is cancelled, at a random moment.
void disturb_a_save(std::uint64_t seed) {
  const Scratch folder;
  const Settings settings{.snapshot_dir = folder.path()};
  const Numbers keys = consecutive(2500);
  Random random(seed);
  SimulatedNetwork network(seed);
  {
    Rig rig(2, 3, Team::anywhere(connector_of(network)), settings);
    Team& team = rig.team();
    rig.open(seed % 2 == 0 ? PUSHMESH_CONSISTENCY_ASYNC : PUSHMESH_CONSISTENCY_SYNC);
    ASSERT_THAT(rig.wait(team.keep(save_tables(rig.client(), "s", {}))), IsOk());
    std::vector<Operation*> pushes{&rig.start(0, keys, 1).operation};
    Operation& saving = team.keep(save_tables(rig.client(), "s", {}));
    for (const int rank : {1, 1, 0}) {
      pushes.push_back(&rig.start(rank, keys, 1).operation);
    }
    for (std::uint64_t steps = random() % (std::uint64_t{8} << random() % 8); steps > 0; --steps) {
      team.step();
      rig.breathe();
    }
    const std::uint64_t fault = seed / 2 % 4;
    if (fault == 0) {
      saving.cancel(Code::cancelled, "enough");
    } else if (fault == 1) {
      Team::kill(team.server(static_cast<int>(random() % 3)));
    } else if (fault == 2) {
      // Its pushes have reached every server, so only its session is cut short.
      rig.wait(*pushes.back());
      Team::kill(team.worker(0));
    }
    EXPECT_TRUE(rig.wait(saving).ok() || fault != 3);
    for (Operation* push : pushes) {
      EXPECT_TRUE(rig.wait(*push).ok() || fault == 1) << push->status();
    }
    if (fault != 1) {
      EXPECT_THAT(rig.wait(team.keep(save_tables(rig.client(1), "next", {}))), IsOk());
    }
  }
  Rig rig(1, 2, Team::anywhere(connector_of(network)), settings);
  ASSERT_THAT(rig.wait(rig.team().keep(restore_tables(rig.client(), "s", {}))), IsOk());
  rig.open(PUSHMESH_CONSISTENCY_ASYNC);
  const Rig::Call pull = rig.start(0, keys, 0);
  ASSERT_THAT(rig.wait(pull.operation), IsOk());
  const Contents rows = pull.output.contents();
  EXPECT_TRUE(std::equal(rows.begin() + 8, rows.end(), rows.begin())) << "a push is torn";
}

TEST(StoreFaults, WhateverHappensToASaveNothingHangsAndASnapshotIsWhole) {
  for (std::uint64_t seed = 0; seed < seed_count(32) && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    disturb_a_save(seed);
  }
}

TEST(StoreShard, AScheduleOfAnyLengthTakesBoundedMemory) {
  Declaration declaration = default_declaration(PUSHMESH_UPDATE_SGD);
  declaration.width = 1;
  declaration.dtype = {PUSHMESH_DTYPE_FLOAT, 64, 1};
  declaration.momentum = 0.9999;
  Budget budget;
  Shard shard(declaration, 1, budget);
  const std::array<Key, 1> key{7};
  const double gradient = 1;
  double expected = 0;
  double velocity = gradient;
  std::size_t most_phases = 0;
  for (std::uint64_t step = 0; step < 2 * Progress::longest_history + 100; ++step) {
    const double rate = 1 / (1 + static_cast<double>(step));
    const Batch batch{Keys(key).first(step == 0 ? 1 : 0),
                      reinterpret_cast<const std::byte*>(&gradient)};
    shard.step({&batch, 1}, rate);
    expected -= rate * std::exchange(velocity, velocity * declaration.momentum);
    most_phases = std::max(most_phases, shard.progress().phases.size());
  }
  double value = 0;
  shard.pull(key, reinterpret_cast<std::byte*>(&value));
  EXPECT_NEAR(value, expected, 1e-9);
  EXPECT_LE(most_phases, Progress::longest_history + 1);
}

TEST(StoreManifest, AnyBytesAreParsedOrRefused) {
  Declaration declaration = default_declaration(PUSHMESH_UPDATE_SGD);
  declaration.width = 3;
  declaration.momentum = 0.5;
  const Progress progress{9, {{1, 0.1, 0.5}, {4, 0.2, 0.5}}};
  const Contents file =
      encode_manifest({.token = 1,
                       .tables = {{"a", declaration, progress}, {"b", declaration}},
                       .shards = {{{{"a", 2}, {"b", 300}}}, {}}});
  const Manifest manifest = parse_manifest(file);
  EXPECT_EQ(manifest.size_of(manifest.shards[0]), 302 * (8 + 2 * 12 + 8));
  Random random(1);
  std::map<Code, int> outcomes;
  for (std::uint64_t round = 0; round < seed_count(2000); ++round) {
    Contents body(file.begin() + 12, file.end() - 32);
    for (std::uint64_t changes = 1 + random() % 3; changes > 0; --changes) {
      body[random() % body.size()] = static_cast<std::byte>(random());
    }
    body.resize(round % 10 == 0 ? random() % body.size() : body.size());
    ++outcomes[thrown_by([&] {
                 parse_manifest(encode_manifest(parse_manifest_body(body)));
               }).code()];
  }
  EXPECT_THAT(outcomes, testing::ElementsAre(testing::Key(Code::ok), testing::Key(Code::mismatch)));
}

}  // namespace
}  // namespace pushmesh::store

#include <spawn.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <fstream>
#include <set>
#include <thread>
#include <tuple>

#include "store/scratch.h"
#include "store/table.h"

namespace capi_test {
namespace {

namespace fs = std::filesystem;

class Snapshot : public testing::Test {
 protected:
  [[nodiscard]] std::set<fs::path> files(const char* name = "s") const {
    return {fs::directory_iterator(folder_.path() + "/" + name), {}};
  }
  [[nodiscard]] const std::string& directory() const { return folder_.path(); }
  [[nodiscard]] Options options() const { return {{"snapshot_dir", directory()}}; }

  /// The table "t" of the snapshot "s".
  [[nodiscard]] Floats saved(const Keys& keys) const {
    const Job job(1, 1, options());
    EXPECT_THAT(restore(job, "s"), Succeeds());
    return Table(job.workers[0], "t").pull(keys);
  }

 private:
  Scratch folder_;
};

void overwrite(const fs::path& path, const std::string& bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

/// What snapshots/format-1 holds is two of these steps, taken on two servers. It is never made
/// again: each later release must read it as it is.
std::vector<Floats> take_fixture_steps(const Job& job, int first, int last) {
  Declaration momentum = seeded(declare(PUSHMESH_UPDATE_SGD, 3));
  momentum.momentum = 0.5;
  Declaration dense = seeded(declare(PUSHMESH_UPDATE_ADAGRAD, 5, PUSHMESH_TABLE_DENSE));
  dense.initializer = PUSHMESH_INIT_UNIFORM;
  const Table moving(job.workers[0], "momentum", momentum);
  const Table words(job.workers[0], "../wörter", seeded(declare(PUSHMESH_UPDATE_ADAM, 3)));
  const Table bias(job.workers[0], "bias", dense);
  const Table fixed(job.workers[0], "fixed", seeded(declare(PUSHMESH_UPDATE_ASSIGN, 70)));
  for (int step = first; step <= last; ++step) {
    for (const Table* table : {&moving, &words}) {
      EXPECT_THAT(call(pushmesh_table_set_learning_rate, table->get(), 1.0 / step), Succeeds());
      EXPECT_THAT(table->push({0, static_cast<std::uint64_t>(step)}, {1, 2, 3, -4, 5, 6}),
                  Succeeds());
    }
    EXPECT_THAT(bias.push({}, {1, -2, 3, 4, static_cast<float>(step)}), Succeeds());
  }
  return {moving.pull(range(6)), words.pull(range(6)), bias.pull(), fixed.pull({3, UINT64_MAX})};
}

TEST_F(Snapshot, TheFirstFormatIsStillRead) {
  const std::vector<Floats> expected = take_fixture_steps(Job(1, 1), 1, 4);
  const Job job(1, 3, {{"snapshot_dir", FIXTURES}});
  ASSERT_THAT(restore(job, "format-1"), Succeeds());
  const std::vector<Floats> resumed = take_fixture_steps(job, 3, 4);
  for (std::size_t table = 0; table < expected.size(); ++table) {
    EXPECT_THAT(resumed[table], testing::Pointwise(testing::FloatNear(1e-6F), expected[table]));
  }
  EXPECT_EQ(resumed.back(), expected.back()) << "the initializer has changed";
}

TEST_F(Snapshot, ItReplacesTheLastAndSparesOtherFiles) {
  const Job job(1, 2, options());
  const Table table(job.workers[0], "t", declare(PUSHMESH_UPDATE_ADD, 1));
  ASSERT_THAT(save(job, "s"), Succeeds());
  overwrite(directory() + "/s/notes.shard", "mine");
  overwrite(directory() + "/s/0123456789abcdef.7.shard", "left by a crash");
  const Pending push = table.start_push({1}, {5});
  ASSERT_THAT(save(job, "s"), Succeeds());
  EXPECT_EQ(files().size(), 4);
  EXPECT_TRUE(files().contains(directory() + "/s/notes.shard"));

  ASSERT_THAT(table.push({1, 2}, {1, 1}), Succeeds());
  const Table later(job.workers[0], "later", declare(PUSHMESH_UPDATE_ADD, 1));
  ASSERT_THAT(later.push({1}, {9}), Succeeds());
  ASSERT_THAT(restore(job, "s"), Succeeds());
  EXPECT_EQ(table.stats().rows, 1);
  EXPECT_EQ(table.pull({1, 2}), (Floats{5, 0}));
  EXPECT_EQ(later.pull({1}), Floats{9});
}

TEST_F(Snapshot, DamageIsRefusedAndNoServerChanges) {
  const Job job(1, 2, options());
  const Table table(job.workers[0], "t", declare(PUSHMESH_UPDATE_ADD, 1));
  ASSERT_THAT(table.push(range(10), Floats(10, 1)), Succeeds());
  ASSERT_THAT(save(job, "s"), Succeeds());
  ASSERT_THAT(table.push(range(10), Floats(10, 1)), Succeeds());
  for (const fs::path& path : files()) {
    std::ifstream in(path, std::ios::binary);
    const std::string whole{std::istreambuf_iterator<char>(in), {}};
    const bool is_manifest = path.filename() == "manifest";
    const auto refused = [&](const std::string& bytes, const char* cause) {
      overwrite(path, bytes);
      EXPECT_THAT(restore(job, "s"), Reports(PUSHMESH_MISMATCH, cause)) << path;
    };
    for (std::size_t at = 0; at < whole.size(); at += 9) {
      std::string altered = whole;
      altered[at] ^= 4;
      refused(altered, !is_manifest || at > 12 ? "checksum" : at < 8 ? "begin" : "reads format 1");
      refused(whole.substr(0, at), "truncated");
    }
    refused(whole + '\0', "altered");
    fs::remove(path);
    EXPECT_THAT(restore(job, "s"), is_manifest ? Reports(PUSHMESH_INVALID_ARGUMENT, "no snapshot")
                                               : Reports(PUSHMESH_MISMATCH, "missing"));
    overwrite(path, whole);
  }
  EXPECT_EQ(table.pull(range(10)), Floats(10, 2));
  ASSERT_THAT(restore(job, "s"), Succeeds());
  EXPECT_EQ(table.pull(range(10)), Floats(10, 1));
}

TEST_F(Snapshot, NamesCannotLeaveTheFolder) {
  const Job job(1, 1, {{"snapshot_dir", directory() + "/inner/most"}});
  for (const std::string& name : {std::string(), directory() + "/s", std::string("../s"),
                                  std::string(".."), std::string("."), std::string(256, 'x')}) {
    EXPECT_THAT(save(job, name.c_str()), Reports(PUSHMESH_INVALID_ARGUMENT, "name"));
    EXPECT_THAT(restore(job, name.c_str()), Reports(PUSHMESH_INVALID_ARGUMENT, "name"));
  }
  EXPECT_TRUE(fs::is_empty(directory()));
  EXPECT_THAT(save(job, "step 1..2 {}"), Succeeds());
  EXPECT_TRUE(fs::exists(directory() + "/inner/most/step 1..2 {}/manifest"));
}

TEST_F(Snapshot, ADeclarationMustAgreeOnTheLayoutAlone) {
  Declaration declaration = declare(PUSHMESH_UPDATE_SGD, 64);
  {
    const Job job(1, 2, options());
    ASSERT_THAT(Table(job.workers[0], "t", declaration).assign(range(5000), Floats(5000 * 64, 3)),
                Succeeds());
    ASSERT_THAT(save(job, "s"), Succeeds());
  }
  Declaration other = declaration;
  other.momentum = 0.9;
  const Job declared_first(1, 1, options());
  const Table table(declared_first.workers[0], "t", other);
  EXPECT_THAT(restore(declared_first, "s"),
              Reports(PUSHMESH_MISMATCH, "\"t\" with momentum 0, not 0.9"));
  EXPECT_EQ(table.stats().rows, 0);

  const Job restored_first(1, 1, options());
  ASSERT_THAT(restore(restored_first, "s"), Succeeds());
  EXPECT_THAT(try_open(restored_first.workers[0], "t", &other),
              Reports(PUSHMESH_MISMATCH, "restored with momentum 0, not 0.9"));
  declaration.init_mean = 4;
  const Floats rows = Table(restored_first.workers[0], "t", declaration).pull({1, 5000});
  EXPECT_EQ((Floats{rows.front(), rows.back()}), (Floats{3, 4}));

  const Job small(1, 1, {{"snapshot_dir", directory()}, {"memory_limit", "1MiB"}});
  EXPECT_THAT(restore(small, "s"), Reports(PUSHMESH_OUT_OF_MEMORY, "memory_limit"));
  EXPECT_THAT(try_open(small.workers[0], "t", nullptr),
              Reports(PUSHMESH_INVALID_ARGUMENT, "no such table"));
}

TEST_F(Snapshot, TheLearningRateAndAllThatIsOmittedAreTheSnapshots) {
  Declaration full = seeded(declare(PUSHMESH_UPDATE_SGD, 2, PUSHMESH_TABLE_MAXIMIZE));
  full.learning_rate = 0.5;
  full.momentum = 0.9;
  full.weight_decay = 0.25;
  const Job original(2, 2, options());
  const std::vector<Table> tables = open_all(original, "t", full);
  ASSERT_THAT(call(pushmesh_table_set_learning_rate, tables[0].get(), 0.75), Succeeds());
  ASSERT_THAT(Table(original.workers[0], "t").push({}, {}), Succeeds()) << "it outdates that rate";
  ASSERT_THAT(call(pushmesh_table_set_learning_rate, tables[1].get(), 0.125), Succeeds());
  ASSERT_THAT(tables[1].push({1}, {1, 2}), Succeeds());
  ASSERT_THAT(save(original, "s"), Succeeds());
  ASSERT_THAT(tables[1].push({1, 2}, {1, 2, 3, 4}), Succeeds());

  Declaration brief = declare(PUSHMESH_UPDATE_SGD, 2);
  brief.learning_rate = 0.5;
  for (const bool open_first : {false, true}) {
    const Job job(2, 3, options());
    std::vector<Table> resumed = open_first ? open_all(job, "t", brief) : std::vector<Table>();
    ASSERT_THAT(restore(job, "s"), Succeeds());
    resumed = open_first ? resumed : open_all(job, "t", brief);
    EXPECT_EQ(pushmesh_table_learning_rate(resumed[1].get()), 0.125);
    EXPECT_EQ(pushmesh_table_describe(resumed[1].get())->momentum, 0.9);
    ASSERT_THAT(resumed[1].push({1, 2}, {1, 2, 3, 4}), Succeeds());
    EXPECT_EQ(resumed[0].pull(range(4)), tables[0].pull(range(4))) << open_first;
  }

  // A default that is stated wins, and a rate that was set for the next step is saved.
  ASSERT_THAT(call(pushmesh_table_set_learning_rate, tables[0].get(), 0.0625), Succeeds());
  ASSERT_THAT(save(original, "s"), Succeeds());
  brief.stated |= PUSHMESH_FIELD_WEIGHT_DECAY;
  brief.stated_flags = PUSHMESH_TABLE_MAXIMIZE;
  const Job job(1, 2, options());
  ASSERT_THAT(restore(job, "s"), Succeeds());
  const Table table(job.workers[0], "t", brief);
  const Declaration& result = *pushmesh_table_describe(table.get());
  EXPECT_EQ(std::tuple(result.weight_decay, result.flags, result.seed, result.learning_rate),
            std::tuple(0, 0, 7, 0.0625));
}

TEST_F(Snapshot, AJobWithoutTablesReplacesNoneThatHasSome) {
  const Job empty(1, 2, options());
  EXPECT_THAT(save(empty, "s"), Succeeds());
  EXPECT_THAT(save(empty, "s"), Succeeds());
  const Job job(1, 1, options());
  ASSERT_THAT(Table(job.workers[0], "t", declare(PUSHMESH_UPDATE_ADD, 1)).push({1}, {5}),
              Succeeds());
  ASSERT_THAT(save(job, "s"), Succeeds());
  const std::set<fs::path> before = files();
  EXPECT_THAT(save(empty, "s"), Reports(PUSHMESH_INVALID_ARGUMENT, "no tables.*\"t\""));
  EXPECT_EQ(files(), before);
  EXPECT_EQ(saved({1}), Floats{5});
}

TEST_F(Snapshot, JobsThatUseOneNameAtOnceTakeTurns) {
  const auto save_and_restore = [&](float mark) {
    const Job job(1, 2, options());
    const Table table(job.workers[0], "t", declare(PUSHMESH_UPDATE_ADD, 1));
    for (int round = 0; round < 25 && !HasFailure(); ++round) {
      EXPECT_THAT(table.assign(range(2000), Floats(2000, mark)), Succeeds());
      EXPECT_THAT(save(job, "s"), Succeeds());
      EXPECT_THAT(restore(job, "s"), Succeeds());
      EXPECT_THAT(table.pull(range(2000)), testing::AnyOf(Floats(2000, 1), Floats(2000, 2)));
    }
  };
  const std::jthread other(save_and_restore, 1);
  save_and_restore(2);
}

TEST_F(Snapshot, ASynchronousStepThatOneServerHasNoRoomForLosesTheTable) {
  Options settings = options();
  settings["memory_limit"] = "1MiB";
  const Job job(3, 2, settings);
  const Declaration declaration = declare(PUSHMESH_UPDATE_ADD, 64, 0, PUSHMESH_CONSISTENCY_SYNC);
  const std::vector<Table> tables = open_all(job, "t", declaration);
  const auto step = [&](const Keys& keys) {
    const Pending first = tables[0].start_push(keys, Floats(keys.size() * 64, 1));
    const Outcome second = tables[1].push({}, {});
    EXPECT_EQ(first.wait().code, second.code);
    return second;
  };
  ASSERT_THAT(tables[2].leave(), Succeeds());
  ASSERT_THAT(step(range(8)), Succeeds());
  ASSERT_THAT(save(job, "s"), Succeeds());

  const Table probe(job.workers[0], "probe", declare(PUSHMESH_UPDATE_ADD, 1));
  Outcome outcome;
  for (std::uint64_t first = 0; outcome.code == PUSHMESH_OK; first += 7) {
    outcome = step(range(7, first));
  }
  EXPECT_THAT(outcome, Reports(PUSHMESH_OUT_OF_MEMORY, "memory_limit.*the table is lost"));
  const auto lost = Reports(PUSHMESH_MISMATCH, "only some servers took a step.*memory_limit");
  for (const Table& table : tables) {
    EXPECT_THAT(table.start_pull({1}).wait(), lost);
    EXPECT_THAT(table.push({1}, Floats(64)), lost);
  }
  EXPECT_THAT(try_open(job.workers[2], "t", &declaration), lost);
  EXPECT_THAT(save(job, "s"), lost);
  EXPECT_THAT(probe.push({1}, {1}), Succeeds());

  ASSERT_THAT(restore(job, "s"), Succeeds());
  EXPECT_THAT(step(range(8)), Succeeds()) << "worker 2 has still left";
  EXPECT_EQ(tables[2].pull(range(8)), Floats(8 * 64, 2));
}

TEST_F(Snapshot, AFullDiskLeavesTheLastIntact) {
  Options settings = options();
  settings["transport"] = "tcp";
  const Job job(1, 2, settings);
  const Table table(job.workers[0], "t", declare(PUSHMESH_UPDATE_ADD, 1));
  ASSERT_THAT(table.push({1}, {1}), Succeeds());
  ASSERT_THAT(save(job, "s"), Succeeds());
  const std::set<fs::path> before = files();
  ASSERT_THAT(table.push(range(8), Floats(8, 1)), Succeeds());

  // The first limit stops the shards, and the second the manifest.
  for (const auto& [bytes, cause] : {std::pair(20, "cannot write .*shard: File too large"),
                                     std::pair(150, "cannot write .*manifest: File too large")}) {
    rlimit usual{};
    ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &usual), 0);
    const rlimit full{static_cast<rlim_t>(bytes), usual.rlim_max};
    ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &full), 0);
    const std::array outcomes{save(job, "s"), save(job, "new")};
    ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &usual), 0);
    EXPECT_THAT(outcomes, testing::Each(Reports(PUSHMESH_UNAVAILABLE, cause)));
    EXPECT_EQ(files(), before);
    EXPECT_FALSE(fs::exists(directory() + "/new"));
  }
  EXPECT_EQ(saved({1, 2}), (Floats{1, 0}));
  ASSERT_THAT(save(job, "s"), Succeeds());
  EXPECT_EQ(saved({1, 2}), (Floats{2, 1}));
}

TEST_F(Snapshot, OnesThatRaceWithPushesAndEachOtherHaveWholePushes) {
  const Job job(4, 3, options());
  const std::vector<Table> tables = open_all(job, "t", declare(PUSHMESH_UPDATE_ADD, 32));
  std::atomic<bool> stop = false;
  const auto keep_pushing = [&](int rank) {
    while (!stop) {
      const Pending ahead = tables[rank].start_push(range(300), Floats(300 * 32, 1));
      EXPECT_THAT(tables[rank].start_push_pull(range(300), Floats(300 * 32, 1)).wait(), Succeeds());
    }
  };
  std::array pushers{std::thread(keep_pushing, 2), std::thread(keep_pushing, 3)};
  for (int round = 0; round < 4; ++round) {
    const float before = tables[0].pull({0}).front();
    std::thread rival([&] {
      EXPECT_THAT(call(pushmesh_worker_save_tables, job.workers[1], "s", nullptr, nullptr),
                  Succeeds());
    });
    EXPECT_THAT(save(job, "s"), Succeeds());
    rival.join();
    const Floats rows = saved(range(300));
    EXPECT_GE(rows.front(), before);
    EXPECT_TRUE(rows == Floats(rows.size(), rows.front()));
  }
  stop = true;
  std::ranges::for_each(pushers, &std::thread::join);
}

/// A worker in this process, and a `pushmesh server` for each of `directories`.
struct Processes {
  explicit Processes(const std::vector<std::string>& directories) {
    Options settings{{"scheduler", "127.0.0.1:0"},
                     {"workers", "1"},
                     {"servers", std::to_string(directories.size())}};
    EXPECT_THAT(call(pushmesh_scheduler_open, make_config(settings).get(), &scheduler), Succeeds());
    const char* address = (settings["scheduler"] = pushmesh_scheduler_address(scheduler)).c_str();
    for (const std::string& directory : directories) {
      std::array<const char*, 7> words{COMMAND, "server",         "--scheduler",
                                       address, "--snapshot-dir", directory.c_str()};
      EXPECT_EQ(posix_spawn(&servers.emplace_back(), COMMAND, nullptr, nullptr,
                            const_cast<char**>(words.data()), environ),
                0);
    }
    EXPECT_THAT(call(pushmesh_worker_open, make_config(settings).get(), &worker), Succeeds());
  }
  Processes(const Processes&) = delete;
  Processes& operator=(const Processes&) = delete;
  ~Processes() {
    pushmesh_worker_release(worker);
    for (const pid_t server : servers) {
      waitpid(server, nullptr, 0);
    }
    pushmesh_scheduler_release(scheduler);
  }

  [[nodiscard]] Pending start_save() const {
    pushmesh_op* op = nullptr;
    EXPECT_THAT(call(pushmesh_worker_save_tables, worker, "s", nullptr, &op), Succeeds());
    return {.op = {op, pushmesh_op_release}};
  }

  pushmesh_scheduler* scheduler = nullptr;
  pushmesh_worker* worker = nullptr;
  std::vector<pid_t> servers;
};

TEST_F(Snapshot, AServerThatIsKilledDuringOneLeavesAWholeSnapshot) {
  const Processes job({directory(), directory()});
  const Table table(job.worker, "t", declare(PUSHMESH_UPDATE_ADD, 256));
  ASSERT_THAT(table.push(range(50), Floats(50 * 256, 1)), Succeeds());
  ASSERT_THAT(job.start_save().wait(), Succeeds());
  ASSERT_THAT(table.push(range(20'000), Floats(20'000 * 256, 1)), Succeeds());
  const Pending saving = job.start_save();
  while (files().size() == 3 && !saving.done()) {
    std::this_thread::yield();
  }
  ASSERT_GT(job.servers.back(), 0);
  kill(job.servers.back(), SIGKILL);
  EXPECT_THAT(saving.wait(), testing::AnyOf(Reports(PUSHMESH_PEER_LOST, "server"), Succeeds()));
  const Floats rows = saved(range(50));
  EXPECT_THAT(rows, testing::AnyOf(testing::Each(1), testing::Each(2)));
}

TEST_F(Snapshot, ServersMustShareTheFolder) {
  const Processes job({directory() + "/one", directory() + "/other"});
  EXPECT_THAT(job.start_save().wait(),
              Reports(PUSHMESH_UNAVAILABLE, "must share one snapshot_dir"));
}

}  // namespace
}  // namespace capi_test

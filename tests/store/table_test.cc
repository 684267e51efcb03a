// Keys, initializers, dtypes, memory and bad input.
#include "store/table.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <functional>

namespace capi_test {
namespace {

using testing::AllOf;
using testing::Each;
using testing::Gt;
using testing::Lt;

TEST(Table, RepeatedKeysAreSummedOrTheLastWins) {
  const Job job(1, 3);
  const Keys keys{UINT64_MAX, 0, 5, UINT64_MAX, 0, UINT64_MAX};
  const Floats values{1, 2, 4, 8, 16, 32};
  const Table sums(job.workers[0], "sums", declare(PUSHMESH_UPDATE_ADD, 1));
  const Table lasts(job.workers[0], "lasts", declare(PUSHMESH_UPDATE_ASSIGN, 1));
  ASSERT_THAT(sums.push(keys, values), Succeeds());
  ASSERT_THAT(lasts.push(keys, values), Succeeds());
  EXPECT_EQ(sums.pull(keys), (Floats{41, 18, 4, 41, 18, 41}));
  EXPECT_EQ(lasts.pull({5, 0, UINT64_MAX, 6}), (Floats{4, 16, 32, 0}));
  ASSERT_THAT(sums.assign(keys, values), Succeeds());
  EXPECT_EQ(sums.pull(keys), lasts.pull(keys));
  EXPECT_EQ(sums.stats().step, 1);
  EXPECT_EQ(lasts.stats().rows, 3);
}

TEST(Table, ListsOfKeysThatDifferOnlyAtTheEndGetTheirOwnRows) {
  const Job job(1, 1);
  const Table table(job.workers[0], "t", declare(PUSHMESH_UPDATE_ADD, 1));
  Keys keys = range(100);
  for (const std::uint64_t last : {200, 201, 200, 202, 203, 204, 200}) {
    keys.back() = last;
    const float before = table.pull(keys).back();
    ASSERT_THAT(table.push(keys, Floats(100, 1)), Succeeds());
    EXPECT_EQ(table.pull(keys).back(), before + 1);
  }
  EXPECT_EQ(table.pull({0, 200, 201, 204}), (Floats{7, 3, 1, 1}));
}

TEST(Table, OneTripPushesSomeKeysAndPullsOthersOfAnyType) {
  const Job job(1, 2);
  const Table table(job.workers[0], "t", declare(PUSHMESH_UPDATE_ADD, 2));
  const std::array<std::int32_t, 4> narrow{-1, 99, 3, 99};
  const std::array<std::int64_t, 2> every_other{2, 1};
  Matrix push_keys(narrow.data(), {PUSHMESH_DTYPE_INT, 32, 1}, 2, 1);
  push_keys.strides = every_other.data();
  const Floats values{1, 2, 3, 4};
  const Matrix pushed(values.data(), float32, 2, 2);
  const std::array<std::int64_t, 3> wide{3, 8, -1};
  const Matrix pull_keys(wide.data(), {PUSHMESH_DTYPE_INT, 64, 1}, 1, 3);
  Floats output(6, -1);
  const std::array<std::int64_t, 2> transposed{1, 3};
  Matrix pulled(output.data(), float32, 3, 2);
  pulled.strides = transposed.data();
  ASSERT_THAT(call(pushmesh_table_push_pull, table.get(), &push_keys, &pushed, &pull_keys, &pulled,
                   nullptr, nullptr),
              Succeeds());
  EXPECT_EQ(output, (Floats{3, 0, 1, 4, 0, 2}));
  EXPECT_EQ(table.pull({}), Floats{});
}

TEST(Table, FirstRowsDependOnSeedAndKeyAloneAndKeysBalance) {
  const Job one(1, 1);
  const Job four(1, 4);
  const Declaration keyed = seeded(declare(PUSHMESH_UPDATE_ADD, 67));
  const Table table(four.workers[0], "b", keyed);
  const Floats rows = table.pull(range(2000));
  EXPECT_EQ(table.stats().bytes, 0) << "a read stores nothing";
  ASSERT_THAT(table.push(range(2000), Floats(rows.size())), Succeeds());
  EXPECT_EQ(table.pull(range(2000)), rows);
  EXPECT_THAT(table.stats().server_rows, Each(AllOf(Gt(420), Lt(580))));
  EXPECT_EQ(Table(one.workers[0], "a", keyed).pull(range(2000)), rows);
  EXPECT_NE(Table(one.workers[0], "c", seeded(keyed, 8)).pull({0}), table.pull({0}));

  const Declaration dense = seeded(declare(PUSHMESH_UPDATE_ADD, 10'001, PUSHMESH_TABLE_DENSE));
  EXPECT_EQ(Table(one.workers[0], "d", dense).pull(), Table(four.workers[0], "d", dense).pull());
}

TEST(Table, ASeedThatIsNotStatedFollowsFromTheName) {
  const Job one(1, 1);
  const Job other(1, 2);
  const auto first_row = [](const Job& job, const char* name, const Declaration& declaration) {
    return Table(job.workers[0], name, declaration).pull({1});
  };
  Declaration normal = seeded(declare(PUSHMESH_UPDATE_ADD, 8), 0);
  EXPECT_NE(first_row(one, "users", normal), first_row(one, "items", normal));
  EXPECT_EQ(first_row(one, "users", normal), first_row(other, "users", normal));
  normal.stated |= PUSHMESH_FIELD_SEED;
  EXPECT_EQ(first_row(one, "a", normal), first_row(one, "b", normal));
  normal.stated = 1U << 30;
  EXPECT_THAT(try_open(one.workers[0], "c", &normal), Reports(PUSHMESH_INVALID_ARGUMENT, "stated"));
}

TEST(Table, DroppingOneFreesItsMemoryAndItsNameAndEndsItsHandles) {
  const Job job(2, 2, {{"memory_limit", "4MiB"}});
  const auto drop = [&] {
    return call(pushmesh_worker_drop_table, job.workers[1], "t", nullptr, nullptr);
  };
  EXPECT_THAT(drop(), Succeeds());
  const Declaration synchronous = declare(PUSHMESH_UPDATE_ADD, 1, 0, PUSHMESH_CONSISTENCY_SYNC);
  const Table old(job.workers[0], "t", synchronous);
  const Pending waiting = old.start_push({1}, {1});
  EXPECT_EQ(Table(job.workers[0], "other", synchronous).stats().step, 0);
  ASSERT_THAT(drop(), Succeeds());
  EXPECT_THAT(waiting.wait(), Reports(PUSHMESH_INVALID_ARGUMENT, "dropped"));
  EXPECT_THAT(try_open(job.workers[0], "t", nullptr),
              Reports(PUSHMESH_INVALID_ARGUMENT, "no such table"));
  for (std::uint64_t columns = 64; columns < 80; ++columns) {
    const Table fresh(job.workers[0], "t", declare(PUSHMESH_UPDATE_ADD, columns));
    ASSERT_THAT(fresh.push(range(4000), Floats(4000 * columns, 1)), Succeeds());
    EXPECT_EQ(fresh.pull({1}), Floats(columns, 1));
    EXPECT_THAT(old.leave(), Reports(PUSHMESH_INVALID_ARGUMENT, "dropped; open it again"));
    ASSERT_THAT(drop(), Succeeds());
  }
}

/// The Kolmogorov-Smirnov statistic, which chance keeps below 2.
double distance(Floats sample, const std::function<double(double)>& distribution) {
  std::ranges::sort(sample);
  const auto count = static_cast<double>(sample.size());
  double most = 0;
  for (std::size_t index = 0; index < sample.size(); ++index) {
    most =
        std::max(most, std::abs(distribution(sample[index]) - static_cast<double>(index) / count));
  }
  return most * std::sqrt(count);
}

TEST(Table, InitializersHaveTheirDistributions) {
  const Job job(1, 1);
  Declaration declaration = seeded(declare(PUSHMESH_UPDATE_ADD, 50));
  declaration.init_mean = 3;
  declaration.init_scale = 2;
  const Floats normal = Table(job.workers[0], "normal", declaration).pull(range(2000));
  EXPECT_LT(distance(normal, [](double x) { return std::erfc((3 - x) / std::sqrt(8)) / 2; }), 2);
  for (const std::size_t lag : {1, 2, 50}) {
    double sum = 0;
    for (std::size_t index = lag; index < normal.size(); ++index) {
      sum += (normal[index] - 3) * (normal[index - lag] - 3) / 4;
    }
    EXPECT_LT(std::abs(sum), 4 * std::sqrt(normal.size())) << "correlated at a lag of " << lag;
  }
  declaration.initializer = PUSHMESH_INIT_UNIFORM;
  const Floats uniform = Table(job.workers[0], "uniform", declaration).pull(range(2000));
  EXPECT_LT(distance(uniform, [](double x) { return (x - 1) / 4; }), 2);
  declaration.initializer = PUSHMESH_INIT_CONSTANT;
  EXPECT_THAT(Table(job.workers[0], "constant", declaration).pull({9}), Each(3));
}

/// Rows of three start at 2, and one gets `one` added twice.
template <typename Element>
void check_adding(const Job& job, const char* dtype, Element one, Element two, Element four) {
  Declaration declaration = declare(PUSHMESH_UPDATE_ADD, 3);
  ASSERT_THAT(call(pushmesh_dtype_parse, dtype, &declaration.dtype), Succeeds());
  declaration.init_mean = 2;
  const Table table(job.workers[0], dtype, declaration);
  const Keys pushed{1, 1};
  const Keys pulled{1, 2};
  const Matrix push_keys(pushed);
  const Matrix pull_keys(pulled);
  std::vector<Element> values(6, one);
  const Matrix rows(values.data(), declaration.dtype, 2, 3);
  ASSERT_THAT(call(pushmesh_table_push_pull, table.get(), &push_keys, &rows, &pull_keys, &rows,
                   nullptr, nullptr),
              Succeeds());
  EXPECT_EQ(values, (std::vector{four, four, four, two, two, two})) << dtype;
}

TEST(Table, EveryDtypeAdds) {
  const Job job(1, 2);
  check_adding<double>(job, "float64", 1, 2, 4);
  check_adding<std::int32_t>(job, "int32", 1, 2, 4);
  check_adding<std::int64_t>(job, "int64", 1LL << 60, 2, (1LL << 61) + 2);
  check_adding<std::uint16_t>(job, "float16", 0x3c00, 0x4000, 0x4400);
  check_adding<std::uint16_t>(job, "bfloat16", 0x3f80, 0x4000, 0x4080);
}

TEST(Table, LargeRequestsKeepTheirOrder) {
  const Job job(1, 1);
  constexpr std::size_t size = 5'000'001;
  const Table table(job.workers[0], "t", declare(PUSHMESH_UPDATE_ADD, size, PUSHMESH_TABLE_DENSE));
  const Pending first = table.start_push({}, Floats(size, 1));
  const Pending second = table.start_push_pull({}, Floats(size, 2));
  EXPECT_EQ(table.stats().step, 2);
  ASSERT_THAT(second.wait(), Succeeds());
  EXPECT_TRUE(second.values == Floats(size, 3));
}

TEST(Table, WrongTensorsAreRefusedAndChangeNothing) {
  const Job job(1, 2);
  const Table keyed(job.workers[0], "keyed", declare(PUSHMESH_UPDATE_ADD, 4));
  const Table dense(job.workers[0], "dense", declare(PUSHMESH_UPDATE_ADD, 8, PUSHMESH_TABLE_DENSE));
  const Keys two{1, 2};
  const Floats data(16, 1);
  const Matrix keys(two);
  const Matrix good(data.data(), float32, 2, 4);
  const auto refused = [](const Table& table, const Matrix* at, const Matrix& rows, auto cause) {
    for (const auto function : {pushmesh_table_push, pushmesh_table_pull, pushmesh_table_assign}) {
      EXPECT_THAT(call(function, table.get(), at, &rows, nullptr, nullptr),
                  Reports(PUSHMESH_INVALID_ARGUMENT, cause));
    }
  };
  refused(keyed, &keys, {data.data(), float32, 4, 2}, "\"keyed\".*width 4.*float32.4, 2.");
  refused(keyed, &keys, {data.data(), float32, 3, 4}, "2 keys need 2 rows");
  refused(keyed, &keys, {data.data(), {PUSHMESH_DTYPE_FLOAT, 64, 1}, 2, 4}, "is float32.*float64");
  refused(keyed, &good, good, "keys must be int64");
  refused(keyed, nullptr, good, "needs keys");
  refused(dense, &keys, good, "takes no keys");
  refused(dense, nullptr, {data.data(), float32, 1, 9}, "has 8 elements");
  EXPECT_THAT(
      call(pushmesh_table_push_pull, keyed.get(), &keys, &good, &keys, nullptr, nullptr, nullptr),
      Reports(PUSHMESH_INVALID_ARGUMENT, "`output` is null"));
  EXPECT_THAT(call(pushmesh_table_set_learning_rate, keyed.get(), 0.1),
              Reports(PUSHMESH_INVALID_ARGUMENT, "no optimizer"));
  EXPECT_EQ(keyed.stats().rows + keyed.stats().step + dense.stats().step, 0);
}

TEST(Table, BadDeclarationsAreRefused) {
  const Job job(1, 1);
  const auto refused = [&](pushmesh_update update, const char* cause, void (*spoil)(Declaration&)) {
    Declaration declaration = declare(update, 4);
    spoil(declaration);
    EXPECT_THAT(try_open(job.workers[0], "t", &declaration),
                Reports(PUSHMESH_INVALID_ARGUMENT, cause));
  };
  refused(PUSHMESH_UPDATE_ADD, "width is 0", [](Declaration& d) { d.width = 0; });
  refused(PUSHMESH_UPDATE_ADD, "size is 8", [](Declaration& d) { d.size = 8; });
  refused(PUSHMESH_UPDATE_ADD, "-1 is not a pushmesh_update",
          [](Declaration& d) { d.update = -1; });
  refused(PUSHMESH_UPDATE_ADD, "unknown flags", [](Declaration& d) { d.flags = 1 << 20; });
  refused(PUSHMESH_UPDATE_ADD, "cannot hold int8", [](Declaration& d) { d.dtype = {0, 8, 1}; });
  refused(PUSHMESH_UPDATE_ADD, "constant that is an int32", [](Declaration& d) {
    d.dtype.code = PUSHMESH_DTYPE_INT;
    d.init_mean = 0x1p31;
  });
  refused(PUSHMESH_UPDATE_SGD, "not float16", [](Declaration& d) { d.dtype.bits = 16; });
  refused(PUSHMESH_UPDATE_SGD, "learning_rate is nan",
          [](Declaration& d) { d.learning_rate = NAN; });
  refused(PUSHMESH_UPDATE_SGD, "needs a momentum",
          [](Declaration& d) { d.flags = PUSHMESH_TABLE_NESTEROV; });
  refused(PUSHMESH_UPDATE_ADAM, "nesterov does not go with",
          [](Declaration& d) { d.flags = PUSHMESH_TABLE_NESTEROV; });
  refused(PUSHMESH_UPDATE_ADAM, "beta2 is 1", [](Declaration& d) { d.beta2 = 1; });

  const Declaration good = declare(PUSHMESH_UPDATE_ADD, 4);
  EXPECT_THAT(try_open(job.workers[0], "", &good), Reports(PUSHMESH_INVALID_ARGUMENT, "1 to 255"));
  EXPECT_THAT(try_open(job.workers[0], "t", nullptr),
              Reports(PUSHMESH_INVALID_ARGUMENT, "no such table"));
  EXPECT_THAT(try_open(Job(1, 0).workers[0], "t", &good),
              Reports(PUSHMESH_INVALID_ARGUMENT, "this job has none"));
}

TEST(Table, OfTwoDeclarationsThatRaceExactlyOneWins) {
  const Job job(2, 3);
  for (int round = 0; round < 20; ++round) {
    const std::string name = "t" + std::to_string(round);
    std::array<pushmesh_table*, 2> tables{};
    std::array<Pending, 2> openings;
    for (const int rank : {round % 2, 1 - round % 2}) {
      const Declaration declaration = declare(PUSHMESH_UPDATE_ADD, 4 + rank);
      pushmesh_op* op = nullptr;
      ASSERT_THAT(call(pushmesh_worker_open_table, job.workers[rank], name.c_str(), &declaration,
                       &tables[rank], nullptr, &op),
                  Succeeds());
      openings[rank].op.reset(op);
    }
    const int loser = openings[0].wait().code == PUSHMESH_OK ? 1 : 0;
    EXPECT_THAT(openings[1 - loser].wait(), Succeeds());
    EXPECT_THAT(openings[loser].wait(),
                Reports(PUSHMESH_MISMATCH, loser == 1 ? "width 4, not 5" : "width 5, not 4"));
    EXPECT_EQ(pushmesh_table_describe(tables[loser]), nullptr);
    EXPECT_THAT(call(pushmesh_table_leave, tables[loser], nullptr, nullptr),
                Reports(PUSHMESH_INVALID_ARGUMENT, "is not open"));
    EXPECT_EQ(Table(job.workers[loser], name.c_str()).pull(range(10)), Floats(10 * (5 - loser)));
    std::ranges::for_each(tables, pushmesh_table_release);
  }
}

TEST(Table, ALargePushLeavesItsRoomToALaterPull) {
  const Job job(1, 1, {{"memory_limit", "8MiB"}});
  const Table table(job.workers[0], "t", declare(PUSHMESH_UPDATE_ADD, 128));
  ASSERT_THAT(table.push(range(1500), Floats(1500 * 128, 1)), Succeeds());
  EXPECT_TRUE(table.pull(range(13'000, 1500)) == Floats(13'000 * 128));
}

TEST(Table, AtTheMemoryLimitARequestIsRefusedWhole) {
  const Job job(1, 1, {{"memory_limit", "1MiB"}});
  const Table table(job.workers[0], "t", declare(PUSHMESH_UPDATE_ADD, 64));
  for (int first = 0; first < 3000; first += 300) {
    ASSERT_THAT(table.push(range(300, first), Floats(300 * 64, 1)), Succeeds());
  }
  const Stats before = table.stats();
  EXPECT_THAT(table.push(range(600, 2950), Floats(600 * 64, 1)),
              Reports(PUSHMESH_OUT_OF_MEMORY, "server 0.*in tables.*memory_limit is 1048576"));
  EXPECT_THAT(table.push(range(5000), Floats(5000 * 64, 1)),
              Reports(PUSHMESH_OUT_OF_MEMORY, "in requests and replies"));
  EXPECT_TRUE(table.pull(range(300, 3000)) == Floats(300 * 64));
  const Declaration dense = declare(PUSHMESH_UPDATE_ADD, 1 << 20, PUSHMESH_TABLE_DENSE);
  EXPECT_THAT(try_open(job.workers[0], "dense", &dense), Reports(PUSHMESH_OUT_OF_MEMORY, "limit"));

  const Stats after = table.stats();
  EXPECT_EQ((Keys{after.rows, after.bytes, after.step}), (Keys{3000, before.bytes, 10}));
  for (int first = 0; first < 3000; first += 300) {
    EXPECT_TRUE(table.pull(range(300, first)) == Floats(300 * 64, 1));
  }
  EXPECT_THAT(table.push({3000}, Floats(64, 1)), Succeeds());
}

// Sanitizers multiply the memory that is resident.
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
double resident_bytes() {
  double pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * static_cast<double>(sysconf(_SC_PAGESIZE));
}

TEST(Table, RowsCostLittleMoreThanTheirOwnSize) {
  const Job job(1, 1);
  const Table table(job.workers[0], "t", declare(PUSHMESH_UPDATE_ADD, 64));
  // Just past a doubling of the index, which is then at its emptiest.
  constexpr std::uint64_t rows = (1 << 20) + 4096;
  const Floats ones(4096 * 64, 1);
  const double before = resident_bytes();
  for (std::uint64_t first = 0; first < rows; first += 4096) {
    ASSERT_THAT(table.push(range(4096, first), ones), Succeeds());
  }
  const double grown = resident_bytes() - before;
  EXPECT_LT(grown, 1.25 * rows * 256);
  EXPECT_NEAR(static_cast<double>(table.stats().bytes) / grown, 1, 0.1);
}
#endif

TEST(Table, AHandleOutlivesItsWorker) {
  const Table table(Job(1, 1).workers[0], "t", declare(PUSHMESH_UPDATE_ADD, 1));
  EXPECT_THAT(table.leave(), Reports(PUSHMESH_CLOSED, "closed"));
  EXPECT_EQ(pushmesh_table_describe(table.get())->width, 1);
}

}  // namespace
}  // namespace capi_test

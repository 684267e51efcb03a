#include "kernels/reduce_pool.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "base/clock.h"
#include "kernels/problem.h"
#include "support/failure.h"

namespace pushmesh {
namespace {

/// A letter for each helper thread of this process, which is S while it sleeps.
std::string helper_states() {
  std::string states;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string id;
    std::string name;
    std::string state;
    std::ifstream(task.path() / "stat") >> id >> name >> state;
    if (name == "(pushmesh-reduce)") {
      states += state;
    }
  }
  return states;
}

std::string await_helper_states(const std::string& wanted) {
  const Time deadline = deadline_in(from_seconds(60));
  std::string states = helper_states();
  while (states != wanted && Clock::now() < deadline) {
    std::this_thread::yield();
    states = helper_states();
  }
  return states;
}

/// Adds ones to totals in place, so that a share done twice, or not at all, shows for good.
class Tally {
 public:
  explicit Tally(std::size_t count) : totals_(count), ones_(count, 1) {}

  void add_one(ReducePool& reduce_pool) {
    constexpr Dtype uint64{PUSHMESH_DTYPE_UINT, 64, 1};
    auto* totals = reinterpret_cast<std::byte*>(totals_.data());
    const std::vector<Term> terms{{totals, uint64},
                                  {reinterpret_cast<std::byte*>(ones_.data()), uint64}};
    reduce_pool.combine({Reduction::sum, terms, totals, uint64, totals_.size()});
  }

  [[nodiscard]] bool all_are(std::uint64_t total) const {
    return totals_ == Codes(totals_.size(), total);
  }

 private:
  Codes totals_;
  Codes ones_;
};

TEST(ReducePool, AgreesWithTheReference) {
  std::mt19937_64 random(1);
  ReducePool reduce_pool(3);
  const auto shared = [&](const Combination& work) { reduce_pool.combine(work); };
  for (const auto& [name, terms] : {std::pair{"f32", 3}, {"bf16", 20}, {"i64", 2}}) {
    const Dtype dtype = parse_dtype(name);
    const std::size_t count = (3 << 20) / ((terms + 1) * dtype.bits / 8) + 77;
    Problem problem{.dtype = dtype, .divisor = 3, .misalignment = 1, .overwrites = 1};
    for (int i = 0; i < terms; ++i) {
      problem.inputs.push_back({dtype, random_codes(dtype, count, random)});
    }
    EXPECT_EQ(problem.fault_of(shared), "");
  }
}

TEST(ReducePool, DoesEachShareOnceWhileSizesAlternate) {
  for (const int threads : {0, 1, 2, 8}) {
    ReducePool reduce_pool(threads);
    std::vector<Tally> tallies{Tally(100'001), Tally(5), Tally(150'000)};
    constexpr int rounds = 40;
    for (int round = 0; round < rounds; ++round) {
      for (Tally& tally : tallies) {
        tally.add_one(reduce_pool);
      }
    }
    for (const Tally& tally : tallies) {
      EXPECT_TRUE(tally.all_are(rounds)) << threads << " threads";
    }
  }
}

TEST(ReducePool, HasHelpersOnlyAfterLargeWorkAndTheySleep) {
  {
    ReducePool reduce_pool(3);
    Tally(1024).add_one(reduce_pool);
    EXPECT_EQ(await_helper_states(""), "");
    Tally(200'000).add_one(reduce_pool);
    EXPECT_EQ(await_helper_states("SS"), "SS");
  }
  EXPECT_EQ(await_helper_states(""), "");
}

TEST(ReducePool, RefusesBadWorkOnTheCallersThread) {
  const Term term{nullptr, parse_dtype("f64")};
  const Combination work{.terms = {&term, 1}, .dtype = parse_dtype("f32"), .count = 1 << 30};
  EXPECT_THAT(thrown_by([&] { ReducePool(2).combine(work); }),
              FailsWith(Code::internal, "float64 into float32"));
}

}  // namespace
}  // namespace pushmesh

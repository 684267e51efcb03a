// `pushmesh bench store`.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "bench/bench.h"

namespace pushmesh::cli {

/// By pushmesh_update.
inline constexpr std::array<const char*, 5> update_names = {"assign", "add", "sgd", "adagrad",
                                                            "adam"};

struct StoreOptions {
  BenchOptions bench;
  std::string rows = "100000,1000000";
  std::int64_t width = 64;
  std::int64_t batch = 4096;  ///< Keys in each call.
  std::uint64_t copies = 1;
  std::string update = "add";
};

/// Returns the exit status.
int bench_store(const StoreOptions& options);

}  // namespace pushmesh::cli

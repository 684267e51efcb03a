// `pushmesh bench allreduce`, and the other collectives.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "bench/bench.h"

namespace pushmesh::cli {

enum class Collective : std::uint8_t { allreduce, allgather, reduce_scatter, broadcast, alltoall };
inline constexpr std::array collective_names = {"allreduce", "allgather", "reduce_scatter",
                                                "broadcast", "alltoall"};

/// In the order of pushmesh_schedule and of pushmesh_compression.
inline constexpr std::array schedule_names = {"auto", "ring"};
inline constexpr std::array compression_names = {"none", "float16", "bfloat16"};

struct CollectiveOptions {
  BenchOptions bench;
  std::optional<std::string> size;
  std::string preset;
  std::string dtype = "float32";
  std::string schedule = schedule_names[0];
  std::string compression = compression_names[0];
};

/// Returns the exit status.
int bench_collective(Collective collective, const CollectiveOptions& options);

}  // namespace pushmesh::cli

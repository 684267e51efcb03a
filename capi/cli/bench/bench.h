// What all benchmarks have in common.
#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <string>

#include "node_options.h"
#include "run/job.h"
#include "signals.h"

namespace pushmesh::cli {

struct BenchOptions {
  NodeOptions node;
  Command command;  ///< This program's own command line.
  std::string role;
  std::string device;
  bool alloc = false;
  bool json = false;
  bool no_bind = false;
  bool prepared = false;
  bool traced = false;
  double seconds = 1;
  std::uint64_t iterations = 0;  ///< 0 stands for as many as fit in `seconds`.

  /// Whether this process is a node of somebody else's job, or is to start its own.
  [[nodiscard]] bool joins() const { return node.find("scheduler").has_value(); }

  /// The GPU of this process, which is a node; nothing for the CPU.
  [[nodiscard]] std::optional<std::int32_t> gpu() const;
  /// "ordinary", "alloc" or "cuda".
  [[nodiscard]] const char* memory() const { return gpu() ? "cuda" : alloc ? "alloc" : "ordinary"; }

  /// Whether a process that joins is a server. `pushmesh run` says so in PUSHMESH_ROLE.
  [[nodiscard]] bool serves() const {
    return (role.empty() ? node.find("role") : role) == "server";
  }
};

/// The job in which every node runs `options.command`.
Job own_job(const BenchOptions& options, std::int32_t default_workers,
            std::int32_t default_servers);

/// Warms up, and returns how many rounds to time. `run_pass` runs some rounds, and returns their
/// duration in seconds, which must be the same number on every worker.
std::uint64_t calibrate(const BenchOptions& options, std::uint64_t most_rounds,
                        const std::function<double(std::uint64_t rounds)>& run_pass);

/// The transports from `node` to its peers of `roles`: "shm", "shm+tcp" if they differ, or "none".
std::string transports_to(pushmesh_node* node, std::initializer_list<pushmesh_role> roles);

/// The C peers of `make bench` read the same clock in the same way.
inline std::int64_t now_ns() {
  return std::chrono::nanoseconds(Clock::now().time_since_epoch()).count();
}

}  // namespace pushmesh::cli

// What the benchmarks among workers have in common.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>

#include "bench/bench.h"

namespace pushmesh::cli {

/// This worker, in step with the others. They all make the same calls.
class BenchWorker {
 public:
  explicit BenchWorker(const BenchOptions& options);

  [[nodiscard]] pushmesh_worker* handle() const { return worker_.get(); }
  [[nodiscard]] pushmesh_node* node() const { return pushmesh_worker_node(handle()); }
  [[nodiscard]] std::int32_t rank() const { return pushmesh_node_rank(node()); }
  [[nodiscard]] std::int32_t workers() const { return pushmesh_node_num_workers(node()); }

  /// Replaces each of `values` by the largest that any worker has there.
  void take_largest(std::span<std::int64_t> values) const;

  /// It is a small allreduce, as in the programs that `make bench` compares with.
  void barrier() const;

  /// Throws unless all workers are about to run the same number of rounds.
  void agree_on(std::uint64_t rounds) const;

  /// The seconds since `start`, a value of now_ns(), on the worker where that is longest.
  [[nodiscard]] double seconds_since(std::int64_t start) const;

  /// The JSON members `workers`, `servers`, `transport`, `alloc` and `memory`, without braces.
  [[nodiscard]] std::string json_members() const;

  /// The same for a table's heading.
  [[nodiscard]] std::string description() const;

  /// On worker 0, prints `json`, or else `row`, with `heading` before the first.
  void report(const std::string& json, const std::string& heading, const std::string& row);

 private:
  [[nodiscard]] std::string transports() const;

  const BenchOptions& options_;
  Worker worker_;
  bool headed_ = false;
};

/// Runs `measure` if this process is a worker of a job, serves if it is a server, and otherwise
/// starts a job in which each worker needs `worker_bytes`. Returns the exit status.
int run_workers(const BenchOptions& options, double worker_bytes,
                const std::function<void(BenchWorker&)>& measure, std::int32_t default_workers = 2,
                std::int32_t default_servers = 0);

}  // namespace pushmesh::cli

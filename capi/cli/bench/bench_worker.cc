#include "bench/bench_worker.h"

#include <array>
#include <utility>

#include "bench/payload.h"
#include "roles.h"

namespace pushmesh::cli {

BenchWorker::BenchWorker(const BenchOptions& options)
    : options_(options), worker_(make<Worker>(pushmesh_worker_open, options.node.config().get())) {}

void BenchWorker::take_largest(std::span<std::int64_t> values) const {
  static constexpr pushmesh_reduce_options largest = {.size = sizeof(pushmesh_reduce_options),
                                                      .reduction = PUSHMESH_REDUCE_MAX};
  const std::int64_t count = std::ssize(values);
  const pushmesh_tensor tensor = vector_of({PUSHMESH_DTYPE_INT, 64, 1}, values.data(), &count);
  call(pushmesh_worker_allreduce, handle(), &tensor, nullptr, &largest, nullptr, nullptr);
}

void BenchWorker::barrier() const {
  std::array<std::int64_t, 1> nothing{};
  take_largest(nothing);
}

void BenchWorker::agree_on(std::uint64_t rounds) const {
  const auto own = static_cast<std::int64_t>(rounds);
  std::array bounds = {own, -own};
  take_largest(bounds);
  if (bounds[0] != -bounds[1]) {
    throw Failure(
        fmt::format("one worker wants {} rounds and another {}; give all the same arguments",
                    -bounds[1], bounds[0]));
  }
}

double BenchWorker::seconds_since(std::int64_t start) const {
  std::array span = {now_ns() - start};
  take_largest(span);
  return static_cast<double>(span[0]) / 1e9;
}

std::string BenchWorker::transports() const {
  return transports_to(node(), {PUSHMESH_ROLE_WORKER, PUSHMESH_ROLE_SERVER});
}

std::string BenchWorker::json_members() const {
  return fmt::format(R"("workers":{},"servers":{},"transport":"{}","alloc":{},"memory":"{}")",
                     workers(), pushmesh_node_num_servers(node()), transports(), options_.alloc,
                     options_.memory());
}

std::string BenchWorker::description() const {
  return fmt::format("workers {}, servers {}, transport {}, memory {}", workers(),
                     pushmesh_node_num_servers(node()), transports(), options_.memory());
}

void BenchWorker::report(const std::string& json, const std::string& heading,
                         const std::string& row) {
  barrier();  // Every worker's check has passed.
  if (rank() != 0) {
    return;
  }
  if (options_.json) {
    print(json);
  } else {
    print(std::exchange(headed_, true) ? row : heading + row);
  }
}

int run_workers(const BenchOptions& options, double worker_bytes,
                const std::function<void(BenchWorker&)>& measure, std::int32_t default_workers,
                std::int32_t default_servers) {
  if (!options.joins()) {
    const Job job = own_job(options, default_workers, default_servers);
    require_memory(worker_bytes * job.workers);
    return launch(job);
  }
  if (options.serves()) {
    return run_server(options.node);
  }
  require_memory(worker_bytes);
  BenchWorker worker(options);
  measure(worker);
  return 0;
}

}  // namespace pushmesh::cli

#include "bench/sendrecv.h"

#include <algorithm>
#include <utility>

#include "bench/bench_worker.h"
#include "bench/payload.h"
#include "bench/sizes.h"
#include "bench/summary.h"

namespace pushmesh::cli {
namespace {

constexpr std::uint64_t most_sendrecv_rounds = 4'000'000;

struct Result {
  std::uint64_t rounds = 0;
  Summary one_way;
  double bytes_per_second = 0;
};

void require_pair(std::int32_t workers) {
  if (workers != 2) {
    throw Failure(fmt::format("sendrecv needs 2 workers, not {}", workers), usage_status);
  }
}

/// Measures one size. Worker 0 starts each ping-pong, and sends the stream.
class SendrecvMeasurement {
 public:
  SendrecvMeasurement(const BenchWorker& worker, const SendrecvOptions& options, std::uint64_t size,
                      std::uint64_t& passes)
      : worker_(worker),
        options_(options),
        leads_(worker.rank() == 0),
        other_(1 - worker.rank()),
        size_(size),
        passes_(passes),
        outgoing_(worker.node(), size, options.bench.alloc, options.bench.gpu()) {
    for (std::uint64_t slot = 0; slot < (leads_ ? 1 : options.window); ++slot) {
      incoming_.emplace_back(worker.node(), size, options.bench.alloc, options.bench.gpu());
    }
  }

  /// Only worker 0's figures count.
  Result run() {
    const BenchOptions& bench = options_.bench;
    const std::uint64_t rounds = calibrate(
        bench, most_sendrecv_rounds, [this](std::uint64_t count) { return ping_pong(count); });
    ping_pong(rounds);
    const std::uint64_t sends = calibrate(bench, most_sendrecv_rounds,
                                          [this](std::uint64_t count) { return stream(count); });
    const double seconds = stream(sends);
    return {rounds, summarize(std::move(times_)),
            static_cast<double>(size_) * static_cast<double>(sends) / seconds};
  }

 private:
  double ping_pong(std::uint64_t rounds) {
    const pushmesh_tensor out = outgoing_.tensor();
    const pushmesh_tensor in = incoming_.front().tensor();
    const auto first = leads_ ? pushmesh_worker_send : pushmesh_worker_recv;
    const auto second = leads_ ? pushmesh_worker_recv : pushmesh_worker_send;
    times_.resize(rounds);
    const std::int64_t start = begin_pass(rounds);
    std::int64_t last = start;
    for (std::int64_t& time : times_) {
      call(first, worker_.handle(), leads_ ? &out : &in, other_, nullptr, nullptr);
      call(second, worker_.handle(), leads_ ? &in : &out, other_, nullptr, nullptr);
      const std::int64_t now = now_ns();
      time = (now - std::exchange(last, now)) / 2;
    }
    return end_pass(start, 1);
  }

  double stream(std::uint64_t sends) {
    std::vector<Op> flying(std::min(options_.window, sends));
    const std::int64_t start = begin_pass(sends);
    for (std::uint64_t index = 0; index < sends + flying.size(); ++index) {
      const std::size_t slot = index % flying.size();
      if (flying[slot]) {
        call(pushmesh_op_wait, flying[slot].get(), no_limit);
      }
      if (index < sends) {
        const pushmesh_tensor tensor = (leads_ ? outgoing_ : incoming_[slot]).tensor();
        flying[slot] = make<Op>(leads_ ? pushmesh_worker_send : pushmesh_worker_recv,
                                worker_.handle(), &tensor, other_, nullptr);
      }
    }
    return end_pass(start, leads_ ? 0 : flying.size());
  }

  std::int64_t begin_pass(std::uint64_t rounds) {
    outgoing_.fill(++passes_, {PUSHMESH_ROLE_WORKER, worker_.rank()});
    worker_.agree_on(rounds);
    return now_ns();
  }

  /// Returns the pass's seconds, and checks the buffers that it filled.
  double end_pass(std::int64_t start, std::size_t filled) {
    const double seconds = worker_.seconds_since(start);
    for (std::size_t slot = 0; slot < filled; ++slot) {
      check_payload(incoming_[slot].download().data(), size_, passes_,
                    {PUSHMESH_ROLE_WORKER, other_});
    }
    return seconds;
  }

  const BenchWorker& worker_;
  const SendrecvOptions& options_;
  bool leads_;
  std::int32_t other_;
  std::uint64_t size_;
  std::uint64_t& passes_;
  Payload outgoing_;
  std::vector<Payload> incoming_;
  std::vector<std::int64_t> times_;
};

void report(BenchWorker& worker, std::uint64_t window, std::uint64_t size, const Result& result) {
  const double rate = result.bytes_per_second;
  const double gigabits = rate * 8 / 1e9;
  worker.report(
      fmt::format(R"({{"benchmark":"sendrecv","size":{},"window":{},{},"iterations":{},{},)"
                  R"("algbw_bytes_per_second":{:.0f},"busbw_bytes_per_second":{:.0f},)"
                  R"("gbit_per_second":{:.6f}}})"
                  "\n",
                  size, window, worker.json_members(), result.rounds, json_members(result.one_way),
                  rate, rate, gigabits),
      fmt::format("sendrecv: {}\n\n"
                  "Half a ping-pong, in microseconds, and a stream with {} sends in flight\n"
                  "{:>11} {:>10} {} {:>9} {:>9}\n",
                  worker.description(), window, "size B", "iterations", summary_heading(), "GB/s",
                  "Gbit/s"),
      fmt::format("{:>11} {:>10} {} {:>9.3f} {:>9.3f}\n", size, result.rounds,
                  summary_cells(result.one_way), rate / 1e9, gigabits));
}

}  // namespace

int bench_sendrecv(const SendrecvOptions& options) {
  const std::vector<std::uint64_t> sizes = parse_sizes("--size", options.size);
  require_pair(options.bench.node.find_count("workers").value_or(2));
  const double bytes =
      static_cast<double>(std::ranges::max(sizes)) * static_cast<double>(options.window + 1);
  return run_workers(options.bench, bytes, [&](BenchWorker& worker) {
    require_pair(worker.workers());
    std::uint64_t passes = 0;  // Across sizes, since freed memory comes back with its bytes.
    for (const std::uint64_t size : sizes) {
      report(worker, options.window, size,
             SendrecvMeasurement(worker, options, size, passes).run());
    }
  });
}

}  // namespace pushmesh::cli

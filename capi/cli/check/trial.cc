#include "check/trial.h"

#include <cstdlib>

#include "bench/bench_worker.h"
#include "bench/gpu.h"
#include "bench/payload.h"
#include "check/child.h"

namespace pushmesh::cli {
namespace {

constexpr std::uint64_t most_trial_rounds = 10'000;

/// Moves a tensor from one side to the other, many times.
class Transfers {
 public:
  Transfers(const BenchWorker& worker, const CheckOptions& options, std::optional<std::int32_t> gpu,
            TrialResult& result)
      : worker_(worker),
        options_(options),
        payload_(worker.node(), options.bytes(), true, gpu),
        result_(result) {}

  /// Returns the bytes per second.
  double measure(std::int32_t sender) {
    sender_ = {PUSHMESH_ROLE_WORKER, sender};
    fill();
    const std::uint64_t rounds = calibrate(options_.bench, most_trial_rounds,
                                           [this](std::uint64_t count) { return repeat(count); });
    verify();
    fill();
    const double seconds = repeat(rounds);
    verify();
    return static_cast<double>(payload_.bytes().size() * rounds) / seconds;
  }

 private:
  [[nodiscard]] bool sends() const { return worker_.rank() == sender_.rank; }

  void fill() {
    ++pass_;
    if (sends()) {
      payload_.fill(pass_, sender_);
    }
  }

  double repeat(std::uint64_t rounds) {
    const pushmesh_tensor tensor = payload_.tensor();
    worker_.agree_on(rounds);
    const std::int64_t start = now_ns();
    for (std::uint64_t round = 0; round < rounds; ++round) {
      const auto op = make<Op>(sends() ? pushmesh_worker_send : pushmesh_worker_recv,
                               worker_.handle(), &tensor, 1 - worker_.rank(), nullptr);
      call(pushmesh_op_wait, op.get(), no_limit);
      result_.paths |= pushmesh_op_paths(op.get());
    }
    return worker_.seconds_since(start);
  }

  /// It does not throw, since the other side would then report only that this one has gone.
  void verify() {
    if (sends() || !result_.error.empty()) {
      return;
    }
    try {
      check_payload(payload_.download().data(), payload_.bytes().size(), pass_, sender_);
    } catch (const Failure& failure) {
      result_.error = failure.what();
      result_.ending = Ending::failed;
    }
  }

  const BenchWorker& worker_;
  const CheckOptions& options_;
  Payload payload_;
  TrialResult& result_;
  NodeId sender_;
  std::uint64_t pass_ = 0;
};

Trial read_trial() {
  const nlohmann::json request = nlohmann::json::parse(stdin, nullptr, false);
  if (request.is_discarded()) {
    throw Failure("--trial is for the processes that `pushmesh check` starts", usage_status);
  }
  return request;
}

}  // namespace

std::string to_line(const nlohmann::json& value) {
  return value.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + '\n';
}

NodeOptions trial_options(const CheckOptions& options, const Trial& trial) {
  // The library's account of a missing side is better than ours, so it comes first.
  const double join_timeout = 0.9 * options.deadline;
  NodeOptions node(options.bench.node);
  node.set("scheduler", trial.scheduler)
      .set("host_scheduler", "false")
      .set("token", trial.token)
      .set("job_name", "check")
      .set("teams", "1")
      .set("team", "check")
      .set("workers", "2")
      .set("servers", "0")
      .set("rank", std::to_string(trial.side))
      .set("transport", trial.transport)
      .set("join_timeout", std::to_string(join_timeout));
  if (trial.transport == "rdma") {
    node.set("gpu_ipc", "false");  // Or two GPUs of one host would leave their cards untried.
  }
  return node;
}

TrialResult run_trial(const CheckOptions& options, const Trial& trial) {
  Command arguments(options.bench.command.begin() + 1, options.bench.command.end());
  arguments.insert(arguments.begin() + 1, "--trial");
  Child child(arguments, to_line(trial), options.patience());
  TrialResult result;
  try {
    result = nlohmann::json::parse(child.read_line("connecting"));
    if (result.error.empty()) {
      result = nlohmann::json::parse(child.read_line("transferring"));
    }
    child.finish();
  } catch (const Failure& failure) {
    result.error = failure.what();
    result.ending = Ending::hung_or_crashed;
  }
  result.warnings = child.warnings();
  return result;
}

void perform_trial(const CheckOptions& options) {
  const Trial trial = read_trial();
  if (trial.local_rank != 0) {
    // With no launcher's word the library would count the trial's two workers, and so try two
    // cards.
    setenv("LOCAL_RANK", std::to_string(trial.local_rank).c_str(), 0);
  }
  BenchOptions bench = options.bench;
  bench.node = trial_options(options, trial);
  TrialResult result;
  std::optional<BenchWorker> worker;  // Closing it may hang, so it outlasts the last report.
  try {
    std::optional<std::int32_t> gpu;
    if (trial.on_gpu) {
      // First, as in an application, so that the library takes the card that is near this GPU.
      gpu = choose_gpu(bench.device.empty() ? "cuda" : bench.device, trial.local_rank);
      use_gpu(*gpu);
    }
    worker.emplace(bench);
    // Before the barrier, since the peer may crash after it, and then has no transport.
    const std::string transport = transports_to(worker->node(), {PUSHMESH_ROLE_WORKER});
    worker->barrier();  // A worker opens even if its peer has left without a link.
    result.transport = transport;
    print(to_line(result));
    Transfers transfers(*worker, options, gpu, result);
    result.bytes_per_second = {transfers.measure(0), transfers.measure(1)};
  } catch (const PeerLost& loss) {
    result.error = loss.what();
    result.ending = worker ? Ending::peer_lost : Ending::failed;
  } catch (const Failure& failure) {
    result.error = failure.what();
    result.ending = Ending::failed;
  }
  print(to_line(result));
}

}  // namespace pushmesh::cli

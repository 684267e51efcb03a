#include "bench/allreduce.h"

#include <algorithm>
#include <utility>

#include "bench/addends.h"
#include "bench/bench_worker.h"
#include "bench/payload.h"
#include "bench/resnet.h"
#include "bench/sizes.h"
#include "bench/summary.h"

namespace pushmesh::cli {
namespace {

constexpr std::uint64_t most_allreduce_rounds = 1'000'000;

/// The tensors of one round. They lie end to end.
using Model = std::vector<Gradient>;

struct Plan {
  pushmesh_dtype dtype{};
  pushmesh_reduce_options reduce{.size = sizeof reduce};
  bool prepared = false;
  std::vector<Model> models;

  [[nodiscard]] std::uint64_t bytes(const Model& model) const {
    std::uint64_t elements = 0;
    for (const Gradient& gradient : model) {
      elements += gradient.elements;
    }
    return elements * Addends::element_size(dtype);
  }
};

/// `name` may be any spelling of a dtype, such as "bf16".
std::int32_t parse_compression(std::string name) {
  if (pushmesh_dtype dtype{}; attempt(pushmesh_dtype_parse, name.c_str(), &dtype).ok()) {
    name = to_string(dtype);
  }
  const auto* found = std::ranges::find(compression_names, name);
  if (found == compression_names.end()) {
    throw Failure(fmt::format("--compression: \"{}\" is not none, float16 or bfloat16", name),
                  usage_status);
  }
  return static_cast<std::int32_t>(found - compression_names.begin());
}

Plan make_plan(const AllreduceOptions& options) {
  Plan plan{.prepared = options.bench.prepared};
  call(pushmesh_dtype_parse, options.dtype.c_str(), &plan.dtype);
  const std::uint64_t width = Addends::element_size(plan.dtype);
  plan.reduce.schedule = static_cast<std::int32_t>(
      std::ranges::find(schedule_names, options.schedule) - schedule_names.begin());
  plan.reduce.compression = parse_compression(options.compression);
  if (!options.preset.empty()) {
    plan.models = {resnet50()};
    return plan;
  }
  for (const std::uint64_t size : parse_sizes("--size", options.size.value_or("64:16M:8"))) {
    if (size % width != 0) {
      throw Failure(fmt::format("--size: {} bytes are not a whole number of {} elements", size,
                                to_string(plan.dtype)),
                    usage_status);
    }
    plan.models.push_back({{"", static_cast<std::int64_t>(size / width)}});
  }
  return plan;
}

class AllreduceMeasurement {
 public:
  AllreduceMeasurement(const BenchWorker& worker, const Plan& plan, const Model& model,
                       const BenchOptions& options)
      : worker_(worker),
        plan_(plan),
        model_(model),
        memory_(worker.node(), plan.bytes(model), options.alloc, options.gpu()),
        addends_(plan.dtype, worker.rank(), worker.workers()) {
    auto* data = static_cast<std::uint8_t*>(memory_.tensor().data);
    for (const Gradient& gradient : model) {
      data += size_of(tensors_.emplace_back(vector_of(plan.dtype, data, &gradient.elements)));
      tensors_.back().device = memory_.tensor().device;
    }
    if (plan.prepared) {
      prepared_ = submit_all(PUSHMESH_OP_PREPARE);
    }
  }

  /// Returns the slowest worker's nanoseconds in each round.
  std::vector<std::int64_t> run(const BenchOptions& options) {
    run_pass(calibrate(options, most_allreduce_rounds,
                       [this](std::uint64_t rounds) { return run_pass(rounds); }));
    worker_.take_largest(times_);
    return std::move(times_);
  }

 private:
  double run_pass(std::uint64_t rounds) {
    times_.resize(rounds);
    worker_.agree_on(rounds);
    const std::int64_t began = now_ns();
    for (std::int64_t& time : times_) {
      addends_.fill_next(memory_.bytes());
      memory_.upload();
      worker_.barrier();
      const std::int64_t start = now_ns();
      sum();
      time = now_ns() - start;
      worker_.barrier();  // The check must not take a core from a worker that is still being timed.
      addends_.check(memory_.download().bytes());
    }
    return worker_.seconds_since(began);
  }

  void sum() {
    if (tensors_.size() == 1 && plan_.prepared) {
      call(pushmesh_op_start_and_wait, prepared_[0].get(), nullptr, 0, no_limit);
    } else if (tensors_.size() == 1) {
      call(pushmesh_worker_allreduce, worker_.handle(), tensors_.data(), nullptr, &plan_.reduce,
           nullptr, nullptr);
    } else if (plan_.prepared) {
      for (const Op& op : prepared_) {
        call(pushmesh_op_start, op.get(), nullptr, 0);
      }
      wait_for_all(prepared_);
    } else {
      wait_for_all(submit_all(0));
    }
  }

  std::vector<Op> submit_all(std::uint32_t flags) {
    std::vector<Op> ops;
    ops.reserve(tensors_.size());
    for (std::size_t index = tensors_.size(); index-- > 0;) {  // As a backward pass yields them.
      const std::string& name = model_[index].name;
      const pushmesh_op_options options = {
          .size = sizeof options, .flags = flags, .name = name.empty() ? nullptr : name.c_str()};
      ops.push_back(make<Op>(pushmesh_worker_allreduce, worker_.handle(), &tensors_[index], nullptr,
                             &plan_.reduce, &options));
    }
    return ops;
  }

  static void wait_for_all(const std::vector<Op>& ops) {
    for (const Op& op : ops) {
      call(pushmesh_op_wait, op.get(), no_limit);
    }
  }

  const BenchWorker& worker_;
  const Plan& plan_;
  const Model& model_;
  Payload memory_;
  Addends addends_;
  std::vector<pushmesh_tensor> tensors_;
  std::vector<Op> prepared_;
  std::vector<std::int64_t> times_;
};

void report(BenchWorker& worker, const Plan& plan, const Model& model,
            std::vector<std::int64_t> times) {
  const std::size_t rounds = times.size();
  const Summary time = summarize(std::move(times));
  const std::uint64_t size = plan.bytes(model);
  const double algorithm = static_cast<double>(size) / time.mean * 1e6;
  const double bus = algorithm * 2 * (worker.workers() - 1) / worker.workers();
  const std::string dtype = to_string(plan.dtype);
  const char* schedule = schedule_names.at(plan.reduce.schedule);
  const char* compression = compression_names.at(plan.reduce.compression);
  worker.report(
      fmt::format(R"({{"benchmark":"allreduce","size":{},"tensors":{},"dtype":"{}",)"
                  R"("schedule":"{}","compression":"{}","prepared":{},{},"iterations":{},{},)"
                  R"("algbw_bytes_per_second":{:.0f},"busbw_bytes_per_second":{:.0f}}})"
                  "\n",
                  size, model.size(), dtype, schedule, compression, plan.prepared,
                  worker.json_members(), rounds, json_members(time), algorithm, bus),
      fmt::format("allreduce: {}, dtype {}, schedule {}, compression {}, calls {}\n\n"
                  "The slowest worker's time, in microseconds\n"
                  "{:>11} {:>7} {:>10} {} {:>11} {:>11}\n",
                  worker.description(), dtype, schedule, compression,
                  plan.prepared ? "prepared" : "ordinary", "size B", "tensors", "iterations",
                  summary_heading(), "algbw GB/s", "busbw GB/s"),
      fmt::format("{:>11} {:>7} {:>10} {} {:>11.3f} {:>11.3f}\n", size, model.size(), rounds,
                  summary_cells(time), algorithm / 1e9, bus / 1e9));
}

}  // namespace

int bench_allreduce(const AllreduceOptions& options) {
  const Plan plan = make_plan(options);
  std::uint64_t largest = 0;
  for (const Model& model : plan.models) {
    largest = std::max(largest, plan.bytes(model));
  }
  return run_workers(options.bench, static_cast<double>(largest), [&](BenchWorker& worker) {
    for (const Model& model : plan.models) {
      report(worker, plan, model,
             AllreduceMeasurement(worker, plan, model, options.bench).run(options.bench));
    }
  });
}

}  // namespace pushmesh::cli

#include "bench/collective.h"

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

constexpr std::uint64_t most_collective_rounds = 1'000'000;

/// The tensors of one round. They lie end to end.
using Model = std::vector<Gradient>;

struct Plan {
  Collective collective = Collective::allreduce;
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

  /// Whether it has an output beside its input, and a piece of the whole for each worker.
  [[nodiscard]] bool has_pieces() const {
    return collective != Collective::allreduce && collective != Collective::broadcast;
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

Plan make_plan(Collective collective, const CollectiveOptions& options) {
  Plan plan{.collective = collective, .prepared = options.bench.prepared};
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

class CollectiveMeasurement {
 public:
  CollectiveMeasurement(const BenchWorker& worker, const Plan& plan, const Model& model,
                        const BenchOptions& options)
      : worker_(worker),
        plan_(plan),
        model_(model),
        whole_(plan.bytes(model)),
        piece_(whole_ / worker.workers()),
        input_(worker.node(), plan.collective == Collective::allgather ? piece_ : whole_,
               options.alloc, options.gpu()),
        output_(worker.node(), output_bytes(), options.alloc, options.gpu()),
        addends_(plan.dtype, worker.rank(), worker.workers()) {
    if (plan.has_pieces()) {
      const auto width = static_cast<std::int64_t>(Addends::element_size(plan.dtype));
      input_elements_ = std::ssize(input_.bytes()) / width;
      output_elements_ = std::ssize(output_.bytes()) / width;
      tensors_ = {view(input_, 0, input_elements_)};
      output_tensor_ = view(output_, 0, output_elements_);
    } else {
      std::uint64_t offset = 0;
      for (const Gradient& gradient : model) {
        offset += size_of(tensors_.emplace_back(view(input_, offset, gradient.elements)));
      }
    }
    if (plan.prepared) {
      prepared_ = submit_all(PUSHMESH_OP_PREPARE);
    }
  }

  /// Returns the slowest worker's nanoseconds in each round.
  std::vector<std::int64_t> run(const BenchOptions& options) {
    run_pass(calibrate(options, most_collective_rounds,
                       [this](std::uint64_t rounds) { return run_pass(rounds); }));
    worker_.take_largest(times_);
    return std::move(times_);
  }

 private:
  [[nodiscard]] std::uint64_t output_bytes() const {
    if (plan_.collective == Collective::reduce_scatter) {
      return piece_;
    }
    return plan_.has_pieces() ? whole_ : 0;
  }

  /// The tensor points at `elements`.
  [[nodiscard]] pushmesh_tensor view(const Payload& memory, std::uint64_t offset,
                                     const std::int64_t& elements) const {
    const pushmesh_tensor all = memory.tensor();
    pushmesh_tensor tensor =
        vector_of(plan_.dtype, static_cast<std::uint8_t*>(all.data) + offset, &elements);
    tensor.device = all.device;
    return tensor;
  }

  double run_pass(std::uint64_t rounds) {
    times_.resize(rounds);
    worker_.agree_on(rounds);
    const std::int64_t began = now_ns();
    for (std::int64_t& time : times_) {
      fill();
      worker_.barrier();
      const std::int64_t start = now_ns();
      perform();
      time = now_ns() - start;
      worker_.barrier();  // The check must not take a core from a worker that is still being timed.
      check();
    }
    return worker_.seconds_since(began);
  }

  void fill() {
    addends_.next_round();
    const std::span data = input_.bytes();
    if (plan_.collective == Collective::allreduce ||
        plan_.collective == Collective::reduce_scatter) {
      addends_.fill(data);
    } else {
      addends_.fill_with_sums(data, worker_.rank() * data.size());  // The inputs lie end to end.
    }
    input_.upload();
  }

  void check() {
    const std::span data = (plan_.has_pieces() ? output_ : input_).download().bytes();
    const std::uint64_t own_piece = worker_.rank() * piece_;
    switch (plan_.collective) {
      case Collective::allreduce:
        return addends_.check(data, 0, "sum");
      case Collective::reduce_scatter:
        return addends_.check(data, own_piece, "sum");
      case Collective::allgather:
      case Collective::broadcast:
        return addends_.check(data, 0, "data");
      case Collective::alltoall:
        for (std::int32_t sender = 0; sender < worker_.workers(); ++sender) {
          addends_.check(data.subspan(sender * piece_, piece_), (sender * whole_) + own_piece,
                         fmt::format("data from worker {}", sender));
        }
    }
  }

  void perform() {
    if (tensors_.size() == 1 && plan_.prepared) {
      call(pushmesh_op_start_and_wait, prepared_[0].get(), nullptr, 0, no_limit);
    } else if (tensors_.size() == 1) {
      call(submit, this, tensors_.data(), nullptr, nullptr);
    } else if (plan_.prepared) {
      for (const Op& op : prepared_) {
        call(pushmesh_op_start, op.get(), nullptr, 0);
      }
      wait_for_all(prepared_);
    } else {
      wait_for_all(submit_all(0));
    }
  }

  /// It has the form of the library's functions, for call() and make().
  static pushmesh_status submit(const CollectiveMeasurement* self, const pushmesh_tensor* input,
                                const pushmesh_op_options* options, pushmesh_op** op,
                                pushmesh_error** error) {
    pushmesh_worker* const worker = self->worker_.handle();
    const pushmesh_tensor* const output = &self->output_tensor_;
    const pushmesh_reduce_options* const reduce = &self->plan_.reduce;
    switch (self->plan_.collective) {
      case Collective::allgather:
        return pushmesh_worker_allgather(worker, input, output, options, op, error);
      case Collective::reduce_scatter:
        return pushmesh_worker_reduce_scatter(worker, input, output, reduce, options, op, error);
      case Collective::broadcast:
        return pushmesh_worker_broadcast(worker, input, 0, options, op, error);
      case Collective::alltoall:
        return pushmesh_worker_alltoall(worker, input, output, nullptr, 0, options, op, error);
      default:
        return pushmesh_worker_allreduce(worker, input, nullptr, reduce, options, op, error);
    }
  }

  std::vector<Op> submit_all(std::uint32_t flags) {
    std::vector<Op> ops;
    ops.reserve(tensors_.size());
    for (std::size_t index = tensors_.size(); index-- > 0;) {  // As a backward pass yields them.
      const std::string& name = model_[index].name;
      const pushmesh_op_options options = {
          .size = sizeof options, .flags = flags, .name = name.empty() ? nullptr : name.c_str()};
      ops.push_back(make<Op>(submit, this, &tensors_[index], &options));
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
  std::uint64_t whole_;  ///< Bytes, as is the next.
  std::uint64_t piece_;
  Payload input_;
  Payload output_;
  Addends addends_;
  std::vector<pushmesh_tensor> tensors_;
  pushmesh_tensor output_tensor_{};
  std::int64_t input_elements_ = 0;
  std::int64_t output_elements_ = 0;
  std::vector<Op> prepared_;
  std::vector<std::int64_t> times_;
};

/// What each worker of a ring would send, over the size.
double bus_factor(Collective collective, double workers) {
  if (collective == Collective::broadcast) {
    return 1;
  }
  return (collective == Collective::allreduce ? 2 : 1) * (workers - 1) / workers;
}

void report(BenchWorker& worker, const Plan& plan, const Model& model,
            std::vector<std::int64_t> times) {
  const std::size_t rounds = times.size();
  const Summary time = summarize(std::move(times));
  const std::uint64_t size = plan.bytes(model);
  const double algorithm = static_cast<double>(size) / time.mean * 1e6;
  const double bus = algorithm * bus_factor(plan.collective, worker.workers());
  const char* name = collective_names.at(static_cast<std::size_t>(plan.collective));
  const std::string dtype = to_string(plan.dtype);
  const char* schedule = schedule_names.at(plan.reduce.schedule);
  const char* compression = compression_names.at(plan.reduce.compression);
  worker.report(
      fmt::format(R"({{"benchmark":"{}","size":{},"tensors":{},"dtype":"{}",)"
                  R"("schedule":"{}","compression":"{}","prepared":{},{},"iterations":{},{},)"
                  R"("algbw_bytes_per_second":{:.0f},"busbw_bytes_per_second":{:.0f}}})"
                  "\n",
                  name, size, model.size(), dtype, schedule, compression, plan.prepared,
                  worker.json_members(), rounds, json_members(time), algorithm, bus),
      fmt::format("{}: {}, dtype {}, schedule {}, compression {}, calls {}\n\n"
                  "The slowest worker's time, in microseconds\n"
                  "{:>11} {:>7} {:>10} {} {:>11} {:>11}\n",
                  name, worker.description(), dtype, schedule, compression,
                  plan.prepared ? "prepared" : "ordinary", "size B", "tensors", "iterations",
                  summary_heading(), "algbw GB/s", "busbw GB/s"),
      fmt::format("{:>11} {:>7} {:>10} {} {:>11.3f} {:>11.3f}\n", size, model.size(), rounds,
                  summary_cells(time), algorithm / 1e9, bus / 1e9));
}

}  // namespace

int bench_collective(Collective collective, const CollectiveOptions& options) {
  const Plan plan = make_plan(collective, options);
  std::uint64_t largest = 0;
  for (const Model& model : plan.models) {
    largest = std::max(largest, plan.bytes(model));
  }
  const double memory = static_cast<double>(largest) * (plan.has_pieces() ? 2 : 1);
  return run_workers(options.bench, memory, [&](BenchWorker& worker) {
    for (Model model : plan.models) {
      if (plan.has_pieces()) {
        model[0].elements -= model[0].elements % worker.workers();
      }
      report(worker, plan, model,
             CollectiveMeasurement(worker, plan, model, options.bench).run(options.bench));
    }
  });
}

}  // namespace pushmesh::cli

#include <algorithm>
#include <utility>
#include <vector>

#include "bench/exchange_protocol.h"
#include "bench/exchange_report.h"
#include "bench/payload.h"

namespace pushmesh::cli {
namespace {

using Samples = std::vector<std::int64_t>;

/// Bounds on the samples of all workers together.
constexpr std::uint64_t most_timed = 4'000'000;
constexpr std::uint64_t most_traced = 50'000;

constexpr pushmesh_op_options will_wait = {.size = sizeof(pushmesh_op_options),
                                           .flags = PUSHMESH_OP_WILL_WAIT};
constexpr pushmesh_op_options to_prepare = {.size = sizeof(pushmesh_op_options),
                                            .flags = PUSHMESH_OP_PREPARE};

/// As the C peers of `make bench` do, it reads the clock once a round, and does nothing else
/// between two rounds. Returns the time at the end.
std::int64_t time_rounds(std::span<std::int64_t> times, std::int64_t start, const auto& round) {
  std::int64_t last = start;
  for (std::int64_t& time : times) {
    round();
    const std::int64_t now = now_ns();
    time = now - std::exchange(last, now);
  }
  return last;
}

/// Measures one workload. A round is one operation with an exchange for every server.
class ExchangeMeasurement {
 public:
  ExchangeMeasurement(pushmesh_worker* worker, const Workload& workload,
                      std::optional<std::int32_t> gpu, std::uint64_t& passes)
      : worker_(worker),
        node_(pushmesh_worker_node(worker)),
        self_{PUSHMESH_ROLE_WORKER, pushmesh_node_rank(node_)},
        workers_(pushmesh_node_num_workers(node_)),
        servers_(pushmesh_node_num_servers(node_)),
        workload_(workload),
        passes_(passes),
        push_(node_, workload.push, workload.alloc != 0, gpu),
        push_tensor_(push_.tensor()) {
    pulls_.reserve(servers_);
    pull_tensors_.reserve(servers_);
    for (std::int32_t server = 0; server < servers_; ++server) {
      pull_tensors_.push_back(
          pulls_.emplace_back(node_, workload.pull, workload.alloc != 0, gpu).tensor());
      exchanges_.push_back({.server = server,
                            .push = &push_tensor_,
                            .push_count = workload.push != 0 ? 1U : 0U,
                            .pull = &pull_tensors_.back(),
                            .pull_count = workload.pull != 0 ? 1U : 0U});
    }
    if (workload.prepared != 0) {
      prepared_ = make<Op>(pushmesh_worker_push_pull, worker_, exchanges_.data(), exchanges_.size(),
                           &to_prepare);
    }
  }

  /// Only worker 0 gets the figures.
  ExchangeResult run(const BenchOptions& options) {
    ExchangeResult result{workload_, workers_, servers_};
    pushmesh_node_set_tracing(node_, options.traced ? 1 : 0);
    result.rounds = calibrate(options, most_timed / workers_,
                              [this](std::uint64_t rounds) { return timed_pass(rounds).seconds; });
    Timed timed = timed_pass(result.rounds);
    result.round_trip = summarize_all(std::move(timed.round_trips));
    result.bytes_per_second = static_cast<double>(workload_.push + workload_.pull) * workers_ *
                              servers_ * static_cast<double>(result.rounds) / timed.seconds;

    const std::uint64_t traced = std::min(result.rounds / 4, most_traced / workers_ / servers_);
    auto stages = traced_pass(std::max<std::uint64_t>(traced, 1));
    for (std::size_t i = 0; i < stages.size(); ++i) {
      result.stages[i] = summarize_all(std::move(stages[i]));
    }
    result.transport = transports_to(node_, {PUSHMESH_ROLE_SERVER});
    return result;
  }

 private:
  struct Timed {
    Samples round_trips;
    double seconds;  ///< Until the slowest worker had finished.
  };

  void ordinary_round() {
    call(pushmesh_worker_push_pull, worker_, exchanges_.data(), exchanges_.size(), nullptr,
         nullptr);
  }

  void prepared_round() { call(pushmesh_op_start_and_wait, prepared_.get(), nullptr, 0, no_limit); }

  Timed timed_pass(std::uint64_t rounds) {
    Samples times(rounds);
    begin_pass(rounds);
    const std::int64_t start = now_ns();
    const std::int64_t last = prepared_ ? time_rounds(times, start, [this] { prepared_round(); })
                                        : time_rounds(times, start, [this] { ordinary_round(); });
    const std::int64_t all_finished = end_pass();
    const Samples spans = gather({(workers_ == 1 ? last : all_finished) - start}, true);
    return {std::move(times), static_cast<double>(std::ranges::max(spans)) / 1e9};
  }

  std::array<Samples, stage_names.size()> traced_pass(std::uint64_t rounds) {
    std::array<Samples, stage_names.size()> stages;
    pushmesh_node_set_tracing(node_, 1);
    begin_pass(rounds);
    for (std::uint64_t round = 0; round < rounds; ++round) {
      const std::uint64_t start = pushmesh_clock_ns();
      Op ordinary;
      if (prepared_) {
        prepared_round();
      } else {
        ordinary = exchange(exchanges_);
      }
      const std::uint64_t end = pushmesh_clock_ns();
      const Op& op = prepared_ ? prepared_ : ordinary;
      for (std::int32_t server = 0; server < servers_; ++server) {
        const auto times = stage_times(start, *pushmesh_op_reply(op.get(), server), end);
        for (std::size_t i = 0; i < times.size(); ++i) {
          stages[i].push_back(times[i]);
        }
      }
    }
    end_pass();
    return stages;
  }

  void begin_pass(std::uint64_t rounds) {
    push_.fill(++passes_, self_);
    order_all(rounds);
  }

  /// Returns the time at which every node had finished.
  std::int64_t end_pass() {
    call(pushmesh_node_barrier, node_, PUSHMESH_SCOPE_ALL, nullptr, nullptr);
    const std::int64_t finished = now_ns();
    for (std::int32_t server = 0; server < servers_; ++server) {
      check_payload(
          pulls_[server].download().data(), workload_.pull, passes_,
          workload_.serving == Serving::echo ? self_ : NodeId{PUSHMESH_ROLE_SERVER, server});
    }
    order_all(0);  // Once this is confirmed, the servers have checked their side too.
    return finished;
  }

  /// Returns the samples of all workers if they are `wanted` here.
  Samples gather(Samples own, bool wanted) {
    Samples all(wanted ? own.size() * workers_ : 0);
    const auto own_size = static_cast<std::int64_t>(std::span(own).size_bytes());
    const auto all_size = static_cast<std::int64_t>(std::span(all).size_bytes());
    const pushmesh_tensor push = byte_tensor(own.data(), &own_size);
    const pushmesh_tensor pull = byte_tensor(all.data(), &all_size);
    send_order(0,
               {{.push = &push, .push_count = 1, .pull = &pull, .pull_count = wanted ? 1U : 0U}});
    return all;
  }

  Summary summarize_all(Samples own) {
    Samples all = gather(std::move(own), self_.rank == 0);
    return all.empty() ? Summary{} : summarize(std::move(all));
  }

  void order_all(std::uint64_t rounds) {
    std::vector<pushmesh_exchange> orders(servers_);
    for (std::int32_t server = 0; server < servers_; ++server) {
      orders[server].server = server;
    }
    send_order(rounds, std::move(orders));
  }

  void send_order(std::uint64_t rounds, std::vector<pushmesh_exchange> exchanges) {
    const Order order{.workload = workload_, .pass = passes_, .rounds = rounds};
    constexpr std::uint64_t unregistered_key = 1;
    for (pushmesh_exchange& one : exchanges) {
      one.push_keys = &unregistered_key;
      one.meta = &order;
      one.meta_size = sizeof order;
    }
    const Op op = exchange(exchanges);
    for (std::size_t i = 0; i < exchanges.size(); ++i) {
      const pushmesh_reply& reply = *pushmesh_op_reply(op.get(), i);
      if (Order::read(reply.meta, reply.meta_size) != order.confirmed()) {
        throw Failure(fmt::format("server {} must run `pushmesh bench exchange --role server`",
                                  reply.server));
      }
    }
  }

  Op exchange(std::span<const pushmesh_exchange> exchanges) {
    Op op = make<Op>(pushmesh_worker_push_pull, worker_, exchanges.data(), exchanges.size(),
                     &will_wait);
    call(pushmesh_op_wait, op.get(), no_limit);
    return op;
  }

  pushmesh_worker* worker_;
  pushmesh_node* node_;
  NodeId self_;
  std::int32_t workers_;
  std::int32_t servers_;
  Workload workload_;
  /// Counts across workloads, since freed memory comes back with its bytes.
  std::uint64_t& passes_;
  Payload push_;
  pushmesh_tensor push_tensor_;
  std::vector<Payload> pulls_;
  std::vector<pushmesh_tensor> pull_tensors_;
  std::vector<pushmesh_exchange> exchanges_;
  Op prepared_;  ///< Null for ordinary calls.
};

}  // namespace

void measure_exchanges(const BenchOptions& options, std::span<const Workload> workloads) {
  const auto worker = make<Worker>(pushmesh_worker_open, options.node.config().get());
  const pushmesh_node* node = pushmesh_worker_node(worker.get());
  if (pushmesh_node_num_servers(node) == 0) {
    throw Failure("an exchange needs a server, and this job has none", usage_status);
  }
  const bool reports = pushmesh_node_rank(node) == 0;
  std::uint64_t passes = 0;
  std::vector<ExchangeResult> results;
  for (const Workload& workload : workloads) {
    ExchangeResult& result = results.emplace_back(
        ExchangeMeasurement(worker.get(), workload, options.gpu(), passes).run(options));
    result.memory = options.memory();
    if (reports && options.json) {
      print(json_line(result));
    } else if (reports) {
      print((results.size() == 1 ? table_heading(result) : "") + table_row(result));
    }
  }
  if (reports && !options.json) {
    print(stage_table(results));
  }
}

}  // namespace pushmesh::cli

#include <algorithm>
#include <numeric>
#include <optional>
#include <vector>

#include "bench/exchange_protocol.h"
#include "bench/payload.h"

namespace pushmesh::cli {
namespace {

const pushmesh_request_info& describe(const Request& request) {
  return *pushmesh_request_describe(request.get());
}

NodeOptions receiving_on(std::optional<std::int32_t> gpu, NodeOptions options) {
  return gpu ? options.set("receive_device", fmt::format("cuda:{}", *gpu)) : options;
}

class BenchServer {
 public:
  explicit BenchServer(const BenchOptions& options)
      : gpu_(options.gpu()),
        server_(
            make<Server>(pushmesh_server_open, receiving_on(gpu_, options.node).config().get())),
        node_(pushmesh_server_node(server_.get())),
        taken_(pushmesh_node_num_workers(node_)),
        requests_(taken_.size()) {}

  BenchServer(const BenchServer&) = delete;
  BenchServer& operator=(const BenchServer&) = delete;
  ~BenchServer() { pushmesh_server_close(server_.get()); }  // Before a registered buffer is freed.

  void run() {
    while (take_batch()) {
      const Order order = agreed_order();
      if (order.rounds == 0) {
        gather(order);
      } else {
        serve_pass(order);
      }
    }
  }

 private:
  /// Puts one request of each worker into `requests_`. Returns false once all workers have left.
  bool take_batch() {
    std::uint64_t count = 0;
    const Outcome outcome = attempt(pushmesh_server_get_batch, server_.get(), nullptr, no_limit,
                                    taken_.data(), taken_.size(), &count);
    if (outcome.code == PUSHMESH_FINISHED) {
      return false;
    }
    outcome.check();
    for (std::size_t i = 0; i < count; ++i) {
      requests_[i].reset(taken_[i]);
    }
    if (count != requests_.size()) {
      refuse("a worker left in the middle of the benchmark");
    }
    return true;
  }

  [[noreturn]] void refuse(const char* why) {
    for (const Request& request : requests_) {
      pushmesh_request_fail(request.get(), why, nullptr);
    }
    throw Failure(why);
  }

  Order agreed_order() {
    const Order order = Order::read(describe(requests_[0]).meta, describe(requests_[0]).meta_size);
    for (const Request& request : requests_) {
      const pushmesh_request_info& info = describe(request);
      if (order.mark != Order().mark || Order::read(info.meta, info.meta_size) != order) {
        refuse("every worker must run `pushmesh bench exchange`, with the same arguments");
      }
    }
    return order;
  }

  void confirm(const Order& order, const pushmesh_tensor* pull) {
    const Order reply = order.confirmed();
    for (Request& request : requests_) {
      call(pushmesh_request_respond, request.get(), pull,
           pull != nullptr && describe(request).pull_count != 0 ? 1 : 0, &reply, sizeof reply,
           nullptr, nullptr);
      request.reset();
    }
  }

  void gather(const Order& order) {
    std::vector<std::uint8_t> all;
    for (const Request& request : requests_) {
      const pushmesh_request_info& info = describe(request);
      for (const pushmesh_tensor& push : std::span(info.push, info.push_count)) {
        const std::vector<std::uint8_t> bytes = contents_of(push);
        all.insert(all.end(), bytes.begin(), bytes.end());
      }
    }
    const auto size = static_cast<std::int64_t>(all.size());
    const pushmesh_tensor tensor = byte_tensor(all.data(), &size);
    confirm(order, &tensor);
  }

  void serve_pass(const Order& order) {
    prepare(order.workload);
    reply_->fill(order.pass, {PUSHMESH_ROLE_SERVER, pushmesh_node_rank(node_)});
    confirm(order, nullptr);
    if (workload_.serving == Serving::registered) {
      serve_batches(order.rounds);
    } else {
      serve_singly(order.rounds);
    }
    call(pushmesh_node_barrier, node_, PUSHMESH_SCOPE_ALL, nullptr, nullptr);
    for (std::size_t worker = 0; worker < requests_.size(); ++worker) {
      check_last_push(worker, order.pass);
      requests_[worker].reset();
    }
  }

  void prepare(const Workload& workload) {
    if (reply_ && workload == workload_) {
      return;
    }
    if (slots_) {
      const pushmesh_tensor tensor = slots_->tensor();
      call(pushmesh_server_unregister_buffer, server_.get(), &tensor);
      slots_.reset();
    }
    workload_ = workload;
    reply_.emplace(node_, workload.serving == Serving::echo ? 0 : workload.pull,
                   workload.alloc != 0, gpu_);
    if (workload.serving == Serving::registered && workload.push != 0) {
      slots_.emplace(node_, workload.push * requests_.size(), workload.alloc != 0, gpu_);
      std::vector<std::int32_t> workers(requests_.size());
      std::iota(workers.begin(), workers.end(), 0);
      const std::vector<std::uint64_t> keys(workers.size(), 0);
      const pushmesh_tensor tensor = slots_->tensor();
      call(pushmesh_server_register_buffer, server_.get(), &tensor, workers.data(), keys.data(),
           keys.size());
    }
  }

  /// Like serve_batches(), it leaves each worker's last request in `requests_`.
  void serve_singly(std::uint64_t rounds) {
    const pushmesh_tensor reply = reply_->tensor();
    const bool echo = workload_.serving == Serving::echo;
    std::vector<std::uint64_t> left(requests_.size(), rounds);
    Request request;
    for (std::uint64_t count = rounds * left.size(); count != 0; --count) {
      if (!request) {
        request = make<Request>(pushmesh_server_receive, server_.get(), nullptr, no_limit);
      }
      const pushmesh_request_info& info = describe(request);
      const pushmesh_tensor* tensors = echo ? info.push : &reply;
      const bool last = --left[info.worker] == 0;
      if (workload_.prepared != 0 && !last) {
        respond_and_receive(request, tensors, info.pull_count);
        continue;
      }
      call(pushmesh_request_respond, request.get(), tensors, info.pull_count, nullptr, 0, nullptr,
           nullptr);
      if (last) {
        requests_[info.worker].swap(request);
      }
      request.reset();
    }
  }

  void respond_and_receive(Request& request, const pushmesh_tensor* tensors, std::uint64_t count) {
    pushmesh_request* handle = request.release();
    pushmesh_error* error = nullptr;
    const pushmesh_status code = pushmesh_server_respond_and_receive(
        server_.get(), &handle, tensors, count, nullptr, 0, nullptr, no_limit, nullptr, &error);
    request.reset(handle);
    if (code != PUSHMESH_OK) {
      take_error(code, error).check();
    }
  }

  void serve_batches(std::uint64_t rounds) {
    const pushmesh_tensor reply = reply_->tensor();
    const pushmesh_op_options soon{.size = sizeof soon, .flags = PUSHMESH_OP_WILL_WAIT};
    std::vector<Op> answers(requests_.size());
    for (std::uint64_t round = 0; round < rounds; ++round) {
      std::ranges::fill(requests_, nullptr);
      if (!take_batch()) {
        throw Failure("the workers left in the middle of the benchmark");
      }
      for (std::size_t worker = 0; worker < answers.size(); ++worker) {
        answers[worker] = make<Op>(pushmesh_request_respond, requests_[worker].get(), &reply,
                                   workload_.pull != 0 ? 1 : 0, nullptr, 0, &soon);
      }
      for (const Op& answer : answers) {
        call(pushmesh_op_wait, answer.get(), no_limit);
      }
    }
  }

  void check_last_push(std::size_t worker, std::uint64_t pass) {
    if (workload_.push == 0) {
      return;
    }
    const NodeId sender{PUSHMESH_ROLE_WORKER, static_cast<std::int32_t>(worker)};
    if (slots_) {
      check_payload(slots_->download().data() + (worker * workload_.push), workload_.push, pass,
                    sender);
      return;
    }
    const pushmesh_request_info& info = describe(requests_[worker]);
    if (info.push_count != 1 || size_of(*info.push) != workload_.push) {
      throw Failure(fmt::format("{} did not push {} bytes", to_string(sender), workload_.push));
    }
    check_payload(contents_of(*info.push).data(), workload_.push, pass, sender);
  }

  std::optional<std::int32_t> gpu_;
  Server server_;
  pushmesh_node* node_;
  Workload workload_;
  std::optional<Payload> reply_;
  std::optional<Payload> slots_;
  std::vector<pushmesh_request*> taken_;
  std::vector<Request> requests_;  ///< By worker.
};

}  // namespace

void serve_exchanges(const BenchOptions& options) { BenchServer(options).run(); }

}  // namespace pushmesh::cli

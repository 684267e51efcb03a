#include <cstddef>

#include "submit.h"

using namespace pushmesh;
using namespace pushmesh::capi;
using exchange::Request;

namespace {

const Submission waiting{.will_wait = true};

Request& from_handle(pushmesh_request* request) {
  return reinterpret_cast<Request&>(require(request, "request"));
}

pushmesh_request* lend(Request& request, std::shared_ptr<Engine>&& holder) {
  request.holder = std::move(holder);
  return reinterpret_cast<pushmesh_request*>(&request);
}

std::uint64_t sum_time(pushmesh_server* server, Duration SumTimes::* which) {
  Duration time{};
  if (server != nullptr && server->node->ready()) {
    guarded(nullptr, [&] {
      const Engine::Lock lock(server->engine());
      time = server->node->sum_times().*which;
    });
  }
  return static_cast<std::uint64_t>(std::chrono::nanoseconds(time).count());
}

void look_up_reply(GpuCall& gpu, std::span<const Tensor> tensors) {
  gpu.use.pattern = DeviceUse::Pattern::exchange;
  gpu.add(tensors.data(), tensors.size());
}

/// An answer without options, from before the lock is taken.
class PlainAnswer {
 public:
  PlainAnswer(Engine& engine, std::span<const Tensor> tensors, Bytes meta)
      : tensors_(tensors), meta_(meta) {
    if (engine.context().memory().driver() != nullptr && !tensors.empty()) {
      look_up(engine);
    }
  }

  /// Returns null if it has been sent already.
  Operation* send(Request& request) {
    if (request.server.respond_at_once(request, tensors_, meta_)) {
      return nullptr;
    }
    Operation& operation = request.server.respond(request, tensors_, meta_, waiting);
    if (gpu_) {
      gpu_->attach(operation);
    }
    return &operation;
  }

 private:
  [[gnu::noinline]] void look_up(Engine& engine) {
    gpu_ = std::make_unique<GpuCall>(engine);
    look_up_reply(*gpu_, tensors_);
    gpu_->queue();
  }

  std::span<const Tensor> tensors_;
  Bytes meta_;
  std::unique_ptr<GpuCall> gpu_;
};

/// The checked arguments of one call that receives.
class Receiving {
 public:
  Receiving(const pushmesh_server& server, const pushmesh_receive_options* options, double timeout)
      : engine_(server.engine()),
        service_(server.node->exchange_server()),
        limit_(to_timeout(timeout)) {
    if (options != nullptr) {
      select(*options);
    }
  }

  /// Waits until `take(service, selection)` succeeds.
  template <typename Take>
  Status wait(const Take& take) {
    return engine_.wait(limit_, [&] { return take(service_, selection_); }) ? Status() : give_up();
  }

  Status one(pushmesh_request*& result, std::shared_ptr<Engine>&& holder) {
    return wait([&](exchange::Server& service, const exchange::Selection& selection) {
      Request* taken = service.try_receive(selection);
      result = taken != nullptr ? lend(*taken, std::move(holder)) : nullptr;
      return taken != nullptr;
    });
  }

 private:
  [[gnu::noinline]] void select(const pushmesh_receive_options& given) {
    constexpr std::size_t first_size =
        offsetof(pushmesh_receive_options, min_workers) + sizeof(int32_t);
    const auto options = read_options(&given, first_size, "pushmesh_receive_options");
    if (const int32_t workers = engine_.context().roster().workers;
        options.min_workers < 0 || options.min_workers > workers) {
      fail(Code::invalid_argument, "min_workers is {}, but the job has {} workers",
           options.min_workers, workers);
    }
    selection_ = {options.match_tag != 0 ? std::optional(options.tag) : std::nullopt,
                  options.min_workers};
    wake_ = options.wake;
    if (wake_ != nullptr) {
      check_owner(*wake_->engine, engine_, "queue");
    }
  }

  [[gnu::noinline]] Status give_up() {
    if (wake_ != nullptr) {
      engine_.wake_at_event(wake_->queue);
    }
    return {Code::timeout,
            fmt::format("no request{} came from {} within {:g} s",
                        selection_.tag ? fmt::format(" with tag {}", *selection_.tag) : "",
                        to_string(service_.awaited(selection_)), to_seconds(limit_))};
  }

  Engine& engine_;
  exchange::Server& service_;
  Duration limit_;
  exchange::Selection selection_;
  const pushmesh_queue* wake_ = nullptr;
};

}  // namespace

pushmesh_status pushmesh_server_open(const pushmesh_config* config, pushmesh_server** server,
                                     pushmesh_error** error) {
  return create_node(Role::server, config, true, server, error);
}

pushmesh_status pushmesh_server_start(const pushmesh_config* config, pushmesh_server** server,
                                      pushmesh_error** error) {
  return create_node(Role::server, config, false, server, error);
}

pushmesh_node* pushmesh_server_node(pushmesh_server* server) { return server; }

[[gnu::flatten]] pushmesh_status pushmesh_server_receive(pushmesh_server* server,
                                                         const pushmesh_receive_options* options,
                                                         double timeout, pushmesh_request** request,
                                                         pushmesh_error** error) {
  return guarded(error, [&] {
    pushmesh_request*& result = output(request, "request");
    const Engine::Lock lock(require(server, "server").engine(), Engine::CallKind::receive);
    return Receiving(*server, options, timeout).one(result, server->holder());
  });
}

[[gnu::flatten]] pushmesh_status pushmesh_server_respond_and_receive(
    pushmesh_server* server, pushmesh_request** request, const pushmesh_tensor* tensors,
    uint64_t count, const void* meta, uint64_t meta_size, const pushmesh_receive_options* options,
    double timeout, pushmesh_op** op, pushmesh_error** error) {
  clear(op);
  return guarded(error, [&]() -> Status {
    pushmesh_request*& current = require(request, "request");
    Engine& engine = require(server, "server").engine();
    const bool answers = current != nullptr;
    PlainAnswer reply(engine, exchange::checked_tensors(tensors, answers ? count : 0, "reply"),
                      exchange::checked_meta(meta, answers ? meta_size : 0));
    const Engine::Lock lock(engine, Engine::CallKind::receive);
    Receiving receiving(*server, options, timeout);
    if (!answers) {
      return receiving.one(current, server->holder());
    }
    Request& answered = from_handle(current);
    check_owner(*answered.holder, engine, "request");
    exchange::Server& service = answered.server;
    Operation* answer = reply.send(answered);
    std::shared_ptr<Engine> holder = std::move(answered.holder);  // It passes to the next.
    current = nullptr;
    service.release(answered);
    if (answer != nullptr) {
      if (op != nullptr && !answer->done()) {
        answer->holder = std::move(holder);
        *op = to_handle(*answer);
        return {};
      }
      if (Status outcome = run_to_end(engine, *answer); !outcome.ok()) {
        return outcome;
      }
    }
    return receiving.one(current, std::move(holder));
  });
}

pushmesh_status pushmesh_server_get_batch(pushmesh_server* server,
                                          const pushmesh_receive_options* options, double timeout,
                                          pushmesh_request** requests, uint64_t capacity,
                                          uint64_t* count, pushmesh_error** error) {
  return guarded(error, [&] {
    uint64_t& taken = output(count, "count");
    const auto room = require_list(requests, capacity, "requests");
    const Engine::Lock lock(require(server, "server").engine(), Engine::CallKind::receive);
    return Receiving(*server, options, timeout).wait([&](auto& service, const auto& selection) {
      if (const int32_t workers = service.context().roster().workers;
          std::cmp_less(capacity, workers)) {
        fail(Code::invalid_argument, "`capacity` is {}, but the job has {} workers", capacity,
             workers);
      }
      for (Request* request : service.try_batch(selection)) {
        room[taken++] = lend(*request, server->holder());
      }
      return taken != 0;
    });
  });
}

pushmesh_status pushmesh_server_register_buffer(pushmesh_server* server,
                                                const pushmesh_tensor* tensor,
                                                const int32_t* workers, const uint64_t* keys,
                                                uint64_t count, pushmesh_error** error) {
  return guarded(error, [&] {
    GpuCall gpu(require(server, "server").engine());
    gpu.add(tensor);
    const Engine::Lock lock(server->engine());
    server->node->exchange_server().register_buffer(require(tensor, "tensor"),
                                                    require_list(workers, count, "workers"),
                                                    require_list(keys, count, "keys"));
  });
}

pushmesh_status pushmesh_server_unregister_buffer(pushmesh_server* server,
                                                  const pushmesh_tensor* tensor,
                                                  pushmesh_error** error) {
  return guarded(error, [&] {
    GpuCall gpu(require(server, "server").engine());
    gpu.add(tensor);
    const Engine::Lock lock(server->engine());
    exchange::Server& service = server->node->exchange_server();
    const Duration patience = server->engine().context().settings().cancel_timeout;
    std::vector<NodeId> holders;
    const auto removed = [&] {
      holders = service.try_unregister_buffer(require(tensor, "tensor"));
      return holders.empty();
    };
    if (server->engine().wait(patience, removed) || removed()) {
      return Status();
    }
    return Status(Code::timeout,
                  fmt::format("{} could still push into the buffer after {:g} s (cancel_timeout), "
                              "so it stays registered; try again",
                              to_string(holders), to_seconds(patience)),
                  holders.front());
  });
}

uint64_t pushmesh_server_straggler_ns(pushmesh_server* server) {
  return sum_time(server, &SumTimes::straggler);
}

uint64_t pushmesh_server_summation_ns(pushmesh_server* server) {
  return sum_time(server, &SumTimes::summation);
}

pushmesh_status pushmesh_server_drain(pushmesh_server* server, pushmesh_error** error) {
  return guarded(error, [&] {
    const Engine::Lock lock(require(server, "server").engine());
    server->node->drain();
  });
}

void pushmesh_server_close(pushmesh_server* server) {
  if (server != nullptr) {
    server->node->close();
  }
}

void pushmesh_server_release(pushmesh_server* server) { release_node(server); }

const pushmesh_request_info* pushmesh_request_describe(const pushmesh_request* request) {
  return request == nullptr ? nullptr : &reinterpret_cast<const Request*>(request)->info;
}

pushmesh_status pushmesh_request_respond(pushmesh_request* request, const pushmesh_tensor* tensors,
                                         uint64_t count, const void* meta, uint64_t meta_size,
                                         const pushmesh_op_options* options, pushmesh_op** op,
                                         pushmesh_error** error) {
  clear(op);
  return guarded(error, [&] {
    Request& target = from_handle(request);
    Engine& engine = *target.holder;
    const auto list = exchange::checked_tensors(tensors, count, "reply");
    const Bytes text = exchange::checked_meta(meta, meta_size);
    if (options == nullptr && op == nullptr) {
      PlainAnswer reply(engine, list, text);
      const Engine::Lock lock(engine, Engine::CallKind::wait);
      Operation* answer = reply.send(target);
      return answer != nullptr ? run_to_end(engine, *answer) : Status();
    }
    return submit(
        engine, [&] { return target.holder; }, options, op,
        [&](GpuCall& gpu, const CheckedOptions& /*checked*/) { look_up_reply(gpu, list); },
        [&](const CheckedOptions& checked) -> Operation& {
          return target.server.respond(target, list, text, checked.submission);
        });
  });
}

pushmesh_status pushmesh_request_fail(pushmesh_request* request, const char* message,
                                      pushmesh_error** error) {
  return guarded(error, [&] {
    Request& target = from_handle(request);
    const Engine::Lock lock(*target.holder);
    target.server.fail_request(
        target, message != nullptr ? std::optional<std::string_view>(message) : std::nullopt);
  });
}

void pushmesh_request_release(pushmesh_request* request) {
  if (request != nullptr) {
    guarded(nullptr, [&] {
      Request& target = from_handle(request);
      std::shared_ptr<Engine> holder;  // It may be the last, so it must outlive the lock.
      const Engine::Lock lock(*target.holder);
      holder = std::move(target.holder);
      target.server.release(target);
    });
  }
}

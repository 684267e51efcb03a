#include "submit.h"

using namespace pushmesh;
using namespace pushmesh::capi;

namespace {

/// Makes what progress needs no waiting, since a caller that only asks never waits.
bool done_by_now(Operation& operation) {
  if (!operation.done()) {
    const Engine::Lock lock(*operation.holder, Engine::CallKind::wait);
    operation.holder->wait({}, [&] { return operation.done(); });
  }
  return operation.done();
}

/// The caller holds the lock.
void cancel(Engine& engine, Operation& operation) {
  operation.cancel(Code::cancelled, "it was cancelled");
  engine.wait(forever, [&] { return operation.done(); });
}

/// The caller holds the lock.
Status wait(Engine& engine, const Operation& operation, Duration limit) {
  if (engine.wait(limit, [&] { return operation.done(); })) {
    return operation.status();
  }
  return {Code::timeout, fmt::format("{} is still waiting for {} after {:g} s", operation.title(),
                                     operation.delay(), to_seconds(limit))};
}

/// With a `limit`, it also waits.
Status start(pushmesh_op* op, const int64_t* rows, uint64_t count, std::optional<Duration> limit) {
  Operation& operation = from_handle(require(op, "op"));
  if (!operation.prepared) {
    fail(Code::invalid_argument, "{} was not prepared, so it cannot be started", operation.title());
  }
  Prepared& prepared = *operation.prepared;
  Engine& engine = *operation.holder;
  const auto list = require_list(rows, count, "rows");
  std::optional<StreamOrder> order;
  std::shared_ptr<StartCondition> condition;
  if (prepared.stream_flags != 0) {
    engine.check_not_inherited();
    condition = order.emplace().begin(prepared.stream_flags, prepared.stream);
  }
  const Engine::Lock lock(engine, limit ? Engine::CallKind::wait : Engine::CallKind::other);
  engine.context().check_open();
  if (!operation.done()) {
    fail(Code::invalid_argument, "{} has been started already; wait for it first",
         operation.title());
  }
  prepared.start(list, std::move(condition), limit.has_value());
  if (order) {
    order->end(operation);
  }
  if (limit) {
    return wait(engine, operation, *limit);
  }
  keep_moving(engine, operation, prepared.submission(), order.has_value());
  return {};
}

}  // namespace

pushmesh_status pushmesh_op_start(pushmesh_op* op, const int64_t* rows, uint64_t count,
                                  pushmesh_error** error) {
  return guarded(error, [&] { return start(op, rows, count, std::nullopt); });
}

pushmesh_status pushmesh_op_start_and_wait(pushmesh_op* op, const int64_t* rows, uint64_t count,
                                           double timeout, pushmesh_error** error) {
  return guarded(error, [&] { return start(op, rows, count, to_timeout(timeout)); });
}

pushmesh_status pushmesh_op_wait(pushmesh_op* op, double timeout, pushmesh_error** error) {
  return guarded(error, [&]() -> Status {
    Operation& operation = from_handle(require(op, "op"));
    const Duration limit = to_timeout(timeout);
    if (!operation.done()) {
      const Engine::Lock lock(*operation.holder, Engine::CallKind::wait);
      return wait(*operation.holder, operation, limit);
    }
    return operation.status();
  });
}

pushmesh_status pushmesh_op_wait_any(pushmesh_op* const* ops, uint64_t count, double timeout,
                                     uint64_t* index, pushmesh_error** error) {
  return guarded(error, [&]() -> Status {
    uint64_t& first = output(index, "index");
    const auto list = require_list(ops, count, "ops");
    if (list.empty()) {
      fail(Code::invalid_argument, "there is no operation to wait for");
    }
    Engine& engine = *from_handle(require(list.front(), "ops[0]")).holder;
    for (pushmesh_op* op : list) {
      if (from_handle(require(op, "an entry of ops")).holder.get() != &engine) {
        fail(Code::invalid_argument, "the operations belong to different nodes");
      }
    }
    const Engine::Lock lock(engine, Engine::CallKind::wait);
    const bool found = engine.wait(to_timeout(timeout), [&] {
      const auto done =
          std::ranges::find_if(list, [](pushmesh_op* op) { return from_handle(*op).done(); });
      first = done == list.end() ? 0 : static_cast<uint64_t>(done - list.begin());
      return done != list.end();
    });
    if (found) {
      return {};
    }
    return {Code::timeout,
            fmt::format("none of {} operations ended within {:g} s", count, timeout)};
  });
}

int32_t pushmesh_op_done(pushmesh_op* op) {
  // In a forked child this fails, which counts as done: a wait would return at once.
  bool done = op != nullptr;
  guarded(nullptr, [&] { done = done && done_by_now(from_handle(*op)); });
  return done ? 1 : 0;
}

void pushmesh_op_cancel(pushmesh_op* op) {
  if (op != nullptr) {
    Operation& operation = from_handle(*op);
    guarded(nullptr, [&] {
      const Engine::Lock lock(*operation.holder);
      cancel(*operation.holder, operation);
    });
  }
}

void pushmesh_op_release(pushmesh_op* op) {
  if (op != nullptr) {
    Operation& operation = from_handle(*op);
    guarded(nullptr, [&] {
      std::shared_ptr<Engine> holder;  // It may be the last, so it must outlive the lock.
      const Engine::Lock lock(*operation.holder);
      holder = std::move(operation.holder);
      cancel(*holder, operation);
      operation.prepared.reset();
      operation.recycle();
    });
  }
}

#include "handles.h"

using namespace pushmesh;
using namespace pushmesh::capi;

namespace {

/// Makes what progress needs no waiting, since a caller that only asks never waits.
bool done_by_now(Operation& operation) {
  if (!operation.done()) {
    const Engine::Lock lock(*operation.holder, Engine::Call::wait);
    operation.holder->wait({}, [&] { return operation.done(); });
  }
  return operation.done();
}

/// The caller holds the lock.
void cancel(Engine& engine, Operation& operation) {
  operation.cancel(Code::cancelled, "it was cancelled");
  engine.wait(forever, [&] { return operation.done(); });
}

}  // namespace

pushmesh_status pushmesh_op_wait(pushmesh_op* op, double timeout, pushmesh_error** error) {
  return guarded(error, [&]() -> Status {
    Operation& operation = from_handle(require(op, "op"));
    const Duration limit = to_timeout(timeout);
    if (!operation.done()) {
      const Engine::Lock lock(*operation.holder, Engine::Call::wait);
      if (!operation.holder->wait(limit, [&] { return operation.done(); })) {
        return {Code::timeout, fmt::format("{} is still waiting for {} after {:g} s",
                                           operation.title(), operation.delay(), timeout)};
      }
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
    const Engine::Lock lock(engine, Engine::Call::wait);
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
      operation.recycle();
    });
  }
}

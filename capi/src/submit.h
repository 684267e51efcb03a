// The one way in which every operation is submitted.
#pragma once

#include <memory>
#include <optional>

#include "handles.h"
#include "stream_lock.h"

namespace pushmesh::capi {

struct CheckedOptions {
  Submission submission;
  std::shared_ptr<const collective::Group> group;
  /// Lets its stream go if the submission is refused.
  std::shared_ptr<void> hold;
  std::optional<StreamLock> stream_lock;
};

/// Call it without the engine's lock. A call on a stream blocks while that is full, and what fills
/// it may be waiting for an operation that only this engine can end.
void check_options(const pushmesh_op_options& given, const Engine& engine, CheckedOptions& checked);

/// Waits for `operation` with the lock held, recycles it and returns its status.
Status run_to_end(Engine& engine, Operation& operation);

/// Calls `start(CheckedOptions)` under the lock. Then hands the operation out through `op`, to be
/// kept alive by `holder()`, or else waits for it.
template <typename Holder, typename Start>
Status submit(Engine& engine, const Holder& holder, const pushmesh_op_options* options,
              pushmesh_op** op, const Start& start) {
  CheckedOptions checked;
  if (options != nullptr) {
    check_options(*options, engine, checked);
  }
  const Engine::Lock lock(engine, op == nullptr ? Engine::Call::wait : Engine::Call::other);
  if (checked.submission.queue) {
    checked.submission.queue->check_room();
  }
  checked.submission.will_wait = checked.submission.will_wait || op == nullptr;
  Operation& operation = start(checked);
  checked.stream_lock.reset();
  const bool held = checked.hold != nullptr;
  if (held) {
    operation.keep_until_done(std::move(checked.hold));
  }
  if (op == nullptr) {
    return run_to_end(engine, operation);
  }
  operation.holder = holder();
  *op = to_handle(operation);
  // Whoever sleeps on a queue's descriptor or leaves the waiting to a stream does not poll, and
  // large tensors move only by polling.
  const Submission& submission = checked.submission;
  if (!submission.will_wait && !operation.done() &&
      (engine.mesh().pulse().bulk > 0 || held || submission.start ||
       (submission.queue && submission.queue->has_descriptor()))) {
    engine.call_background();
  }
  return {};
}

/// Clears an optional `op` output, before anything can fail.
inline void clear(pushmesh_op** op) {
  if (op != nullptr) {
    *op = nullptr;
  }
}

}  // namespace pushmesh::capi

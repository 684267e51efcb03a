// The one way in which every operation is submitted.
#pragma once

#include <memory>
#include <optional>

#include "engine/prepared.h"
#include "handles.h"
#include "stream_lock.h"

namespace pushmesh::capi {

/// Orders one submission with a CUDA stream.
class StreamOrder {
 public:
  /// Call it without the engine's lock. A call on a stream blocks while that is full, and what
  /// fills it may be waiting for an operation that only this engine can end. Returns what the
  /// operation is to wait for, or null.
  std::shared_ptr<StartCondition> begin(std::uint32_t flags, const pushmesh_stream& stream);
  /// `operation` has been submitted. Otherwise the destructor lets the stream go.
  void end(Operation& operation);

 private:
  std::shared_ptr<void> hold_;
  std::optional<StreamLock> lock_;
};

/// Whether a function takes PUSHMESH_OP_PREPARE.
enum class Preparable : std::uint8_t { no, yes };

struct CheckedOptions {
  bool prepare = false;
  Submission submission;
  std::shared_ptr<const collective::Group> group;
  std::uint32_t stream_flags = 0;
  pushmesh_stream stream{};
};

void check_options(const pushmesh_op_options& given, const Engine& engine, CheckedOptions& checked);
/// Throws unless such a call may be prepared.
void check_preparable(Preparable preparable, pushmesh_op* const* op);

/// For a caller that leaves `operation` behind. Whoever sleeps on a queue's descriptor or leaves
/// the waiting to a stream does not poll, and large tensors move only by polling.
inline void keep_moving(Engine& engine, const Operation& operation, const Submission& submission,
                        bool on_stream) {
  if (!submission.will_wait && !operation.done() &&
      (engine.context().activity().bulk > 0 || on_stream ||
       (submission.queue && submission.queue->has_descriptor()))) {
    engine.call_background();
  }
}

/// Waits for `operation` with the lock held, recycles it and returns its status.
Status run_to_end(Engine& engine, Operation& operation);

/// Calls `start(CheckedOptions)` under the lock. Then hands the operation out through `op`, to be
/// kept alive by `holder()`, or else waits for it.
template <typename Holder, typename Start>
Status submit(Engine& engine, const Holder& holder, const pushmesh_op_options* options,
              pushmesh_op** op, const Start& start, Preparable preparable = Preparable::no) {
  CheckedOptions checked;
  Submission& submission = checked.submission;
  std::optional<StreamOrder> order;
  if (options != nullptr) {
    check_options(*options, engine, checked);
    if (checked.prepare) {
      check_preparable(preparable, op);
    } else if (checked.stream_flags != 0) {
      submission.start = order.emplace().begin(checked.stream_flags, checked.stream);
    }
  }
  const Engine::Lock lock(engine, op == nullptr ? Engine::CallKind::wait : Engine::CallKind::other);
  if (submission.queue) {
    submission.queue->check_room();
  }
  submission.will_wait = submission.will_wait || op == nullptr;
  Operation& operation = start(checked);
  if (order) {
    order->end(operation);
  }
  if (op == nullptr) {
    return run_to_end(engine, operation);
  }
  operation.holder = holder();
  *op = to_handle(operation);
  if (checked.prepare) {
    operation.prepared->stream_flags = checked.stream_flags;
    operation.prepared->stream = checked.stream;
  }
  keep_moving(engine, operation, submission, order.has_value());
  return {};
}

/// Clears an optional `op` output, before anything can fail.
inline void clear(pushmesh_op** op) {
  if (op != nullptr) {
    *op = nullptr;
  }
}

}  // namespace pushmesh::capi

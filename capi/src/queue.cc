#include "handles.h"

using namespace pushmesh;
using namespace pushmesh::capi;

pushmesh_status pushmesh_queue_create(pushmesh_node* node, pushmesh_queue** queue,
                                      pushmesh_error** error) {
  return guarded(error, [&] {
    pushmesh_queue*& result = output(queue, "queue");
    Engine& engine = require(node, "node").engine();
    const Engine::Lock lock(engine);
    result = new pushmesh_queue{node->holder(), engine.context().operations().create_queue()};
  });
}

pushmesh_status pushmesh_queue_watch(pushmesh_queue* queue, pushmesh_op* op, uint64_t tag,
                                     pushmesh_error** error) {
  return guarded(error, [&] {
    Engine& engine = *require(queue, "queue").engine;
    Operation& operation = from_handle(require(op, "op"));
    check_owner(engine, *operation.holder, "queue");
    const Engine::Lock lock(engine);
    queue->queue->check_room();
    operation.report_to(queue->queue, tag);
    if (queue->queue->has_descriptor() && !operation.done()) {
      engine.call_background();
    }
  });
}

pushmesh_status pushmesh_queue_poll(pushmesh_queue* queue, double timeout,
                                    pushmesh_completion* completions, uint64_t capacity,
                                    uint64_t* count, pushmesh_error** error) {
  return guarded(error, [&] {
    uint64_t& taken = output(count, "count");
    Engine& engine = *require(queue, "queue").engine;
    const auto room = require_list(completions, capacity, "completions");
    if (room.empty()) {
      fail(Code::invalid_argument, "`capacity` is 0");
    }
    const Engine::Lock lock(engine, Engine::CallKind::wait);
    engine.wait(to_timeout(timeout), [&] { return queue->queue->ready(); });
    taken = queue->queue->take(room);
    if (taken == 0 && queue->queue->ready()) {
      engine.context().check_open();
    }
    if (queue->queue->has_descriptor() && !engine.context().quiet()) {
      engine.call_background();
    }
  });
}

void pushmesh_queue_wake(pushmesh_queue* queue) {
  guarded(nullptr, [&] {
    const Engine::Lock lock(*require(queue, "queue").engine);
    queue->queue->wake();
  });
}

pushmesh_status pushmesh_queue_descriptor(pushmesh_queue* queue, int32_t* descriptor,
                                          pushmesh_error** error) {
  return guarded(error, [&] {
    int32_t& result = require(descriptor, "descriptor") = -1;
    const Engine::Lock lock(*require(queue, "queue").engine);
    result = queue->queue->descriptor();
  });
}

void pushmesh_queue_release(pushmesh_queue* queue) {
  if (queue != nullptr && !queue->engine->inherited()) {
    delete queue;
  }
}

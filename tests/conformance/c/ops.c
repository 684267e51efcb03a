/* Submitting operations, and the verbs that act on those in flight. */
#include <inttypes.h>
#include <poll.h>
#include <string.h>

#include "call.h"

enum { QUEUE_TAG = 77 };

pushmesh_status read_options(Call* call, pushmesh_op_options* options, pushmesh_error** error) {
  const Object* on = target(call);
  uint64_t count = 0;
  const int32_t* members = ranks(call, "group", &count);
  if (text(call, "group") != NULL) {
    const char* name = text(call, "group_name");
    TRY(pushmesh_group_create(on->handle, members, count, name, &call->group, error));
  }
  if (text(call, "as") != NULL) {
    TRY(pushmesh_queue_create(on->node, &call->queue, error));
  }
  *options = (pushmesh_op_options){
      .size = sizeof *options,
      .flags = integer(call, "allow_short") ? PUSHMESH_OP_ALLOW_SHORT : 0,
      .priority = (int32_t)integer(call, "priority"),
      .timeout = real(call, "timeout", 0),
      .tag = (uint64_t)integer(call, "tag"),
      .name = text(call, "name"),
      .queue = call->queue,
      .queue_tag = QUEUE_TAG,
      .group = call->group,
      .stream = {.handle = (uint64_t)integer(call, "stream")},
  };
  if (integer(call, "prepare") != 0) {
    options->flags |= PUSHMESH_OP_PREPARE;
  }
  if (text(call, "stream") != NULL) {
    options->flags |= PUSHMESH_OP_AFTER_STREAM | PUSHMESH_OP_HOLD_STREAM;
  }
  return PUSHMESH_OK;
}

pushmesh_op** handle_if_asynchronous(Call* call) { return call->queue != NULL ? &call->op : NULL; }

static pushmesh_status finish(Call* call, double timeout, pushmesh_error** error) {
  if (call->op != NULL) {
    TRY(pushmesh_op_wait(call->op, timeout, error));
  }
  if (call->report != NULL) {
    call->report(call);
  }
  return PUSHMESH_OK;
}

pushmesh_status conclude(Call* call, void (*report)(Call* call), pushmesh_error** error) {
  call->report = report;
  if (call->queue == NULL) {
    return finish(call, -1, error);
  }
  keep(call, text(call, "as"), call->op, NULL);
  return PUSHMESH_OK;
}

static pushmesh_status start(Call* call, pushmesh_error** error) {
  Call* prepared = target(call)->call;
  const Tensors contents = tensors(call, "fill");
  for (uint64_t i = 0; i < contents.count; ++i) {
    memcpy(prepared->in.views[i].data, contents.views[i].data, contents.sizes[i]);
  }
  uint64_t row_count = 0;
  uint64_t split_count = 0;
  const int64_t* rows = integers(call, "rows", &row_count);
  const int64_t* splits = integers(call, "splits", &split_count);
  const uint64_t count = row_count + split_count;
  int64_t* both = allocate(call, count * sizeof *both);
  for (uint64_t i = 0; i < count; ++i) {
    both[i] = i < row_count ? rows[i] : splits[i - row_count];
  }
  if (is(call, "start")) {
    return pushmesh_op_start(prepared->op, both, count, error);
  }
  TRY(pushmesh_op_start_and_wait(prepared->op, both, count, -1, error));
  prepared->report(prepared);
  return PUSHMESH_OK;
}

static pushmesh_status wait_for(Call* call, pushmesh_error** error) {
  return finish(target(call)->call, real(call, "timeout", -1), error);
}

static pushmesh_status await(Call* call, pushmesh_error** error) {
  Call* pending = target(call)->call;
  struct pollfd watched = {.events = POLLIN};
  TRY(pushmesh_queue_descriptor(pending->queue, &watched.fd, error));
  pushmesh_completion completion;
  for (uint64_t count = 0; count == 0;) {
    poll(&watched, 1, -1);
    TRY(pushmesh_queue_poll(pending->queue, 0, &completion, 1, &count, error));
  }
  const pushmesh_status status = finish(pending, 0, error);
  if (completion.tag != QUEUE_TAG || completion.status != status) {
    give_up("the queue disagrees with the operation", pushmesh_status_name(completion.status));
  }
  return status;
}

static pushmesh_status done(Call* call, pushmesh_error** error) {
  (void)error;
  say(" done=%d", pushmesh_op_done(target(call)->handle));
  return PUSHMESH_OK;
}

static pushmesh_status cancel(Call* call, pushmesh_error** error) {
  (void)error;
  pushmesh_op_cancel(target(call)->handle);
  return PUSHMESH_OK;
}

static pushmesh_status wait_any(Call* call, pushmesh_error** error) {
  const List names = list(call, "ops");
  pushmesh_op** ops = (pushmesh_op**)allocate(call, names.count * sizeof(pushmesh_op*));
  for (uint64_t i = 0; i < names.count; ++i) {
    ops[i] = named(names.items[i])->handle;
  }
  uint64_t index = 0;
  TRY(pushmesh_op_wait_any(ops, names.count, real(call, "timeout", -1), &index, error));
  say(" index=%" PRIu64, index);
  return PUSHMESH_OK;
}

const Verb op_verbs[] = {{"wait", wait_for},
                         {"await", await},
                         {"done", done},
                         {"cancel", cancel},
                         {"wait_any", wait_any},
                         {"start", start},
                         {"start_and_wait", start},
                         {NULL}};

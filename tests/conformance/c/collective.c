/* The verbs of collectives, send and recv. */
#include "call.h"

static pushmesh_reduce_options recipe(const Call* call) {
  static const char* const reductions[] = {"sum", "mean", "min", "max", "product", NULL};
  static const char* const schedules[] = {"auto", "ring", NULL};
  static const char* const compressions[] = {"none", "float16", "bfloat16", NULL};
  return (pushmesh_reduce_options){
      .size = sizeof(pushmesh_reduce_options),
      .reduction = choice(call, "op", reductions),
      .schedule = choice(call, "schedule", schedules),
      .compression = choice(call, "compression", compressions),
      .flags = (text(call, "prescale") != NULL ? PUSHMESH_REDUCE_PRESCALE : 0) |
               (text(call, "postscale") != NULL ? PUSHMESH_REDUCE_POSTSCALE : 0),
      .prescale = real(call, "prescale", 0),
      .postscale = real(call, "postscale", 0)};
}

static void report(Call* call) {
  say_memory("out", call->out);
  const pushmesh_result* result = pushmesh_op_result(call->op);
  if (result != NULL) {
    say(" rank=%d", result->rank);
    say_integers("rows", result->rows, result->row_count);
    say_tensors("result", result->tensor, result->tensor != NULL, 1);
  }
}

static pushmesh_status submit(Call* call, const pushmesh_tensor* in, const pushmesh_tensor* out,
                              const pushmesh_op_options* options, pushmesh_error** error) {
  pushmesh_worker* worker = target(call)->handle;
  const int32_t root = (int32_t)integer(call, "root");
  const pushmesh_reduce_options reduce = recipe(call);
  pushmesh_op** op = handle_if_asynchronous(call);
  if (is(call, "allreduce")) {
    return pushmesh_worker_allreduce(worker, in, out, &reduce, options, op, error);
  }
  if (is(call, "reduce")) {
    return pushmesh_worker_reduce(worker, in, out, root, &reduce, options, op, error);
  }
  if (is(call, "reduce_scatter")) {
    return pushmesh_worker_reduce_scatter(worker, in, out, &reduce, options, op, error);
  }
  if (is(call, "broadcast")) {
    return pushmesh_worker_broadcast(worker, in, root, options, op, error);
  }
  if (is(call, "scatter")) {
    return pushmesh_worker_scatter(worker, in, out, root, options, op, error);
  }
  if (is(call, "send")) {
    return pushmesh_worker_send(worker, in, (int32_t)integer(call, "to"), options, op, error);
  }
  op = &call->op; /* The rest have results. */
  if (is(call, "allgather")) {
    return pushmesh_worker_allgather(worker, in, out, options, op, error);
  }
  if (is(call, "gather")) {
    return pushmesh_worker_gather(worker, in, out, root, options, op, error);
  }
  if (is(call, "alltoall")) {
    uint64_t count = 0;
    const int64_t* splits = integers(call, "splits", &count);
    return pushmesh_worker_alltoall(worker, in, out, splits, count, options, op, error);
  }
  if (is(call, "join")) {
    return pushmesh_worker_join(worker, options, op, error);
  }
  if (is(call, "regroup")) {
    return pushmesh_worker_regroup(worker, (int32_t)integer(call, "min_workers"), options, op,
                                   error);
  }
  const int32_t source = (int32_t)real(call, "from", PUSHMESH_ANY_RANK);
  return pushmesh_worker_recv(worker, out, source, options, op, error);
}

static pushmesh_status collective(Call* call, pushmesh_error** error) {
  call->in = tensors(call, "in");
  const Tensors out = tensors(call, "out");
  call->out = out.count != 0 ? out : call->in;
  pushmesh_op_options options;
  TRY(read_options(call, &options, error));
  TRY(submit(call, call->in.views, out.views, &options, error));
  return conclude(call, report, error);
}

const Verb collective_verbs[] = {{"allreduce", collective},
                                 {"reduce", collective},
                                 {"reduce_scatter", collective},
                                 {"broadcast", collective},
                                 {"scatter", collective},
                                 {"send", collective},
                                 {"allgather", collective},
                                 {"gather", collective},
                                 {"alltoall", collective},
                                 {"join", collective},
                                 {"recv", collective},
                                 {"regroup", collective},
                                 {NULL}};

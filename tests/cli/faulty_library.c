/* Preloaded into `pushmesh bench`, it spoils the data in the way that FAULT names, to prove that
 * the benchmark notices. It acts only on tensors of SIZE bytes, which leaves control messages
 * alone. A FAULT that names a function ends the program that calls it.
 */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "pushmesh/pushmesh.h"

enum { SIZE = 1001 };

#define REAL(function) ((__typeof__(&(function)))dlsym(RTLD_NEXT, #function))

static pushmesh_tensor spoiled(const pushmesh_tensor* tensor, const char* direction) {
  static uint8_t copy[SIZE];
  static int calls;
  const char* fault = getenv("FAULT");
  pushmesh_tensor result = *tensor;
  if (tensor->shape[0] == SIZE && strstr(fault, direction) != NULL) {
    const int stale = strstr(fault, "stale") != NULL;
    if (!stale || calls++ == 0) {
      memcpy(copy, tensor->data, SIZE);
    }
    copy[SIZE - 1] ^= stale ? 0 : 1;
    result.data = copy;
  }
  return result;
}

pushmesh_status pushmesh_worker_push_pull(pushmesh_worker* worker,
                                          const pushmesh_exchange* exchanges, uint64_t count,
                                          const pushmesh_op_options* options, pushmesh_op** op,
                                          pushmesh_error** error) {
  pushmesh_exchange exchange = *exchanges;
  pushmesh_tensor push;
  if (exchange.push_count == 1) {
    push = spoiled(exchange.push, "push");
    exchange.push = &push;
  }
  return REAL(pushmesh_worker_push_pull)(worker, count == 1 ? &exchange : exchanges, count, options,
                                         op, error);
}

pushmesh_status pushmesh_request_respond(pushmesh_request* request, const pushmesh_tensor* tensors,
                                         uint64_t count, const void* meta, uint64_t meta_size,
                                         const pushmesh_op_options* options, pushmesh_op** op,
                                         pushmesh_error** error) {
  pushmesh_tensor reply;
  if (count == 1) {
    reply = spoiled(tensors, "pull");
    tensors = &reply;
  }
  return REAL(pushmesh_request_respond)(request, tensors, count, meta, meta_size, options, op,
                                        error);
}

pushmesh_status pushmesh_worker_allreduce(pushmesh_worker* worker, const pushmesh_tensor* input,
                                          const pushmesh_tensor* output,
                                          const pushmesh_reduce_options* reduce,
                                          const pushmesh_op_options* options, pushmesh_op** op,
                                          pushmesh_error** error) {
  const pushmesh_status status =
      REAL(pushmesh_worker_allreduce)(worker, input, output, reduce, options, op, error);
  const pushmesh_tensor sum = spoiled(input, "sum");
  if (sum.data != input->data) {
    memcpy(input->data, sum.data, SIZE);
  }
  return status;
}

pushmesh_status pushmesh_worker_broadcast(pushmesh_worker* worker, const pushmesh_tensor* tensor,
                                          int32_t root, const pushmesh_op_options* options,
                                          pushmesh_op** op, pushmesh_error** error) {
  const pushmesh_tensor sent = spoiled(tensor, "broadcast");
  return REAL(pushmesh_worker_broadcast)(worker, &sent, root, options, op, error);
}

pushmesh_status pushmesh_worker_allgather(pushmesh_worker* worker, const pushmesh_tensor* input,
                                          const pushmesh_tensor* output,
                                          const pushmesh_op_options* options, pushmesh_op** op,
                                          pushmesh_error** error) {
  const pushmesh_tensor sent = spoiled(input, "allgather");
  return REAL(pushmesh_worker_allgather)(worker, &sent, output, options, op, error);
}

pushmesh_status pushmesh_worker_reduce_scatter(pushmesh_worker* worker,
                                               const pushmesh_tensor* input,
                                               const pushmesh_tensor* output,
                                               const pushmesh_reduce_options* reduce,
                                               const pushmesh_op_options* options, pushmesh_op** op,
                                               pushmesh_error** error) {
  const pushmesh_tensor sent = spoiled(input, "reduce_scatter");
  return REAL(pushmesh_worker_reduce_scatter)(worker, &sent, output, reduce, options, op, error);
}

pushmesh_status pushmesh_worker_alltoall(pushmesh_worker* worker, const pushmesh_tensor* input,
                                         const pushmesh_tensor* output, const int64_t* splits,
                                         uint64_t split_count, const pushmesh_op_options* options,
                                         pushmesh_op** op, pushmesh_error** error) {
  const pushmesh_tensor sent = spoiled(input, "alltoall");
  return REAL(pushmesh_worker_alltoall)(worker, &sent, output, splits, split_count, options, op,
                                        error);
}

pushmesh_status pushmesh_table_push(pushmesh_table* table, const pushmesh_tensor* keys,
                                    const pushmesh_tensor* values,
                                    const pushmesh_op_options* options, pushmesh_op** op,
                                    pushmesh_error** error) {
  *(float*)values->data = strstr(getenv("FAULT"), "table push") != NULL ? 0 : 1;
  return REAL(pushmesh_table_push)(table, keys, values, options, op, error);
}

pushmesh_status pushmesh_table_pull(pushmesh_table* table, const pushmesh_tensor* keys,
                                    const pushmesh_tensor* output,
                                    const pushmesh_op_options* options, pushmesh_op** op,
                                    pushmesh_error** error) {
  const pushmesh_status status = REAL(pushmesh_table_pull)(table, keys, output, options, op, error);
  *(float*)output->data += strstr(getenv("FAULT"), "table pull") != NULL ? 1 : 0;
  return status;
}

/* Whether FAULT is "`what` over TRANSPORT", with the transport that leads to `destination`. */
static int strikes(const char* what, pushmesh_worker* worker, int32_t destination) {
  char fault[64];
  snprintf(
      fault, sizeof fault, "%s over %s", what,
      pushmesh_node_transport(pushmesh_worker_node(worker), PUSHMESH_ROLE_WORKER, destination));
  return strcmp(fault, getenv("FAULT")) == 0;
}

pushmesh_status pushmesh_worker_send(pushmesh_worker* worker, const pushmesh_tensor* tensor,
                                     int32_t destination, const pushmesh_op_options* options,
                                     pushmesh_op** op, pushmesh_error** error) {
  if (strikes("hang", worker, destination)) {
    pause();
  } else if (strikes("crash", worker, destination)) {
    raise(SIGKILL);
  } else if (strikes("crawl", worker, destination)) {
    usleep(700 * 1000); /* Far slower than a sound pair that is descheduled while it is timed. */
  }
  const pushmesh_tensor message = spoiled(tensor, "send");
  return REAL(pushmesh_worker_send)(worker, &message, destination, options, op, error);
}

static void require(const char* function) {
  const char* fault = getenv("FAULT");
  if (strstr(fault, function) != NULL) {
    fprintf(stderr, "%s\n", fault);
    _Exit(EXIT_FAILURE);
  }
}

pushmesh_status pushmesh_op_start_and_wait(pushmesh_op* op, const int64_t* rows, uint64_t count,
                                           double timeout, pushmesh_error** error) {
  require(__func__);
  return REAL(pushmesh_op_start_and_wait)(op, rows, count, timeout, error);
}

pushmesh_status pushmesh_server_respond_and_receive(
    pushmesh_server* server, pushmesh_request** request, const pushmesh_tensor* tensors,
    uint64_t count, const void* meta, uint64_t meta_size, const pushmesh_receive_options* options,
    double timeout, pushmesh_op** op, pushmesh_error** error) {
  if (*request != NULL) {
    require(__func__);
  }
  return REAL(pushmesh_server_respond_and_receive)(server, request, tensors, count, meta, meta_size,
                                                   options, timeout, op, error);
}

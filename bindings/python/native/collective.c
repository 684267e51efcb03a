// Collectives, send and recv: which of their tensors are read, and which are filled.
#include "arguments.h"
#include "call.h"
#include "calls.h"
#include "error.h"

static bool borrow_input(PmpyCall* call, PyObject* tensor, bool writable) {
  call->input = pmpy_call_lend(call, tensor, "tensor", writable);
  return call->input != NULL;
}

// Without `out` the result replaces the tensor.
static bool borrow_for_reducing(PmpyCall* call, PyObject* tensor, PyObject* out) {
  const bool in_place = out == Py_None || out == tensor;
  return borrow_input(call, tensor, in_place) && (in_place || pmpy_call_output(call, out));
}

// Without `out` the library allocates the result, which a prepared operation must copy.
static bool borrow_for_joining(PmpyCall* call, PyObject* tensor, PyObject* out) {
  if (!borrow_input(call, tensor, false)) {
    return false;
  }
  if (out != Py_None) {
    return pmpy_call_output(call, out);
  }
  const bool prepared = (call->options->given.flags & PUSHMESH_OP_PREPARE) != 0;
  return !prepared || call->input->device.type != PUSHMESH_DEVICE_CUDA ||
         pmpy_refuse("on a GPU, a prepared gather, allgather or alltoall needs `out`");
}

static bool is_caller(pushmesh_worker* worker, int32_t rank) {
  return pushmesh_node_rank(pushmesh_worker_node(worker)) == rank;
}

PyObject* pmpy_allreduce(pushmesh_worker* worker, PyObject* tensor, PyObject* out,
                         const pushmesh_reduce_options* reduce, PmpyOptions* options) {
  PmpyCall call = {.options = options};
  if (borrow_for_reducing(&call, tensor, out) && pmpy_call_begin(&call)) {
    call.status = pushmesh_worker_allreduce(worker, call.input, call.output, reduce,
                                            &options->given, &call.handle, &call.error);
  }
  return pmpy_call_end(&call);
}

PyObject* pmpy_reduce(pushmesh_worker* worker, PyObject* tensor, PyObject* out, int32_t root,
                      const pushmesh_reduce_options* reduce, PmpyOptions* options) {
  PmpyCall call = {.options = options};
  const bool borrowed = is_caller(worker, root) ? borrow_for_reducing(&call, tensor, out)
                                                : borrow_input(&call, tensor, false);
  if (borrowed && pmpy_call_begin(&call)) {
    call.status = pushmesh_worker_reduce(worker, call.input, call.output, root, reduce,
                                         &options->given, &call.handle, &call.error);
  }
  return pmpy_call_end(&call);
}

PyObject* pmpy_reduce_scatter(pushmesh_worker* worker, PyObject* tensor, PyObject* out,
                              const pushmesh_reduce_options* reduce, PmpyOptions* options) {
  PmpyCall call = {.options = options};
  if (borrow_input(&call, tensor, false) && pmpy_call_output(&call, out) &&
      pmpy_call_begin(&call)) {
    call.status = pushmesh_worker_reduce_scatter(worker, call.input, call.output, reduce,
                                                 &options->given, &call.handle, &call.error);
  }
  return pmpy_call_end(&call);
}

PyObject* pmpy_broadcast(pushmesh_worker* worker, PyObject* tensor, int32_t root,
                         PmpyOptions* options) {
  PmpyCall call = {.options = options};
  if (borrow_input(&call, tensor, !is_caller(worker, root)) && pmpy_call_begin(&call)) {
    call.status = pushmesh_worker_broadcast(worker, call.input, root, &options->given, &call.handle,
                                            &call.error);
  }
  return pmpy_call_end(&call);
}

PyObject* pmpy_allgather(pushmesh_worker* worker, PyObject* tensor, PyObject* out,
                         PmpyOptions* options) {
  PmpyCall call = {.options = options};
  if (borrow_for_joining(&call, tensor, out) && pmpy_call_begin(&call)) {
    call.status = pushmesh_worker_allgather(worker, call.input, call.output, &options->given,
                                            &call.handle, &call.error);
  }
  return pmpy_call_end(&call);
}

PyObject* pmpy_gather(pushmesh_worker* worker, PyObject* tensor, PyObject* out, int32_t root,
                      PmpyOptions* options) {
  PmpyCall call = {.options = options};
  const bool borrowed = is_caller(worker, root) ? borrow_for_joining(&call, tensor, out)
                                                : borrow_input(&call, tensor, false);
  if (borrowed && pmpy_call_begin(&call)) {
    call.status = pushmesh_worker_gather(worker, call.input, call.output, root, &options->given,
                                         &call.handle, &call.error);
  }
  return pmpy_call_end(&call);
}

PyObject* pmpy_scatter(pushmesh_worker* worker, PyObject* tensor, PyObject* out, int32_t root,
                       PmpyOptions* options) {
  PmpyCall call = {.options = options};
  if ((!is_caller(worker, root) || borrow_input(&call, tensor, false)) &&
      pmpy_call_output(&call, out) && pmpy_call_begin(&call)) {
    call.status = pushmesh_worker_scatter(worker, call.input, call.output, root, &options->given,
                                          &call.handle, &call.error);
  }
  return pmpy_call_end(&call);
}

PyObject* pmpy_alltoall(pushmesh_worker* worker, PyObject* tensor, PyObject* out,
                        const int64_t* splits, uint64_t split_count, PmpyOptions* options) {
  PmpyCall call = {.options = options};
  if (borrow_for_joining(&call, tensor, out) && pmpy_call_begin(&call)) {
    call.status = pushmesh_worker_alltoall(worker, call.input, call.output, splits, split_count,
                                           &options->given, &call.handle, &call.error);
  }
  return pmpy_call_end(&call);
}

PyObject* pmpy_send(pushmesh_worker* worker, PyObject* tensor, int32_t dst, PmpyOptions* options) {
  PmpyCall call = {.options = options};
  if (borrow_input(&call, tensor, false) && pmpy_call_begin(&call)) {
    call.status =
        pushmesh_worker_send(worker, call.input, dst, &options->given, &call.handle, &call.error);
  }
  return pmpy_call_end(&call);
}

PyObject* pmpy_recv(pushmesh_worker* worker, PyObject* tensor, PyObject* src,
                    PmpyOptions* options) {
  int32_t source = PUSHMESH_ANY_RANK;
  // A `rank - 1` at rank 0 must not come to mean anyone.
  if (src != Py_None && (!pmpy_read_int32(src, "src", &source) || source < 0)) {
    return pmpy_refuse("src must be a worker's rank, or None for any, not %.80R", src);
  }
  PmpyCall call = {.options = options};
  if (borrow_input(&call, tensor, true) && pmpy_call_begin(&call)) {
    call.status = pushmesh_worker_recv(worker, call.input, source, &options->given, &call.handle,
                                       &call.error);
  }
  return pmpy_call_end(&call);
}

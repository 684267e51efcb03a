#include "call.h"

#include "calls.h"
#include "error.h"
#include "stream.h"

const pushmesh_tensor* pmpy_call_lend(PmpyCall* call, PyObject* object, const char* name,
                                      bool writable) {
  PyObject* tensor = pmpy_borrow(object, name, writable);
  if (!tensor) {
    return NULL;
  }
  call->tensors[call->tensor_count++] = tensor;
  return &((PmpyTensor*)tensor)->view;
}

bool pmpy_call_output(PmpyCall* call, PyObject* out) {
  call->output = pmpy_call_lend(call, out, "out", true);
  return call->output != NULL;
}

bool pmpy_call_begin(PmpyCall* call) {
  PyObject* const* tensors = call->tensors;
  PyObject* list = PyTuple_Pack(call->tensor_count, tensors[0], tensors[1], tensors[2], tensors[3]);
  call->loans = list ? PyTuple_Pack(1, list) : NULL;
  Py_XDECREF(list);
  if (call->loans && pmpy_follow_stream(call->options, call->loans, NULL)) {
    call->thread = PyEval_SaveThread();
  }
  return call->thread != NULL;
}

PyObject* pmpy_call_end(PmpyCall* call) {
  PyObject* op = NULL;
  if (call->thread) {
    PyEval_RestoreThread(call->thread);
    op = call->status == PUSHMESH_OK ? pmpy_op_adopt(call->handle, call->options, call->loans)
                                     : pmpy_raise(call->status, call->error);
  }
  Py_XDECREF(call->loans);
  for (int i = 0; i < call->tensor_count; ++i) {
    Py_DECREF(call->tensors[i]);
  }
  return op;
}

// What collectives and recv give back.
#include "calls.h"
#include "error.h"
#include "op.h"
#include "tensor.h"

static const pushmesh_result* find_result(const PmpyOp* op) {
  const pushmesh_result* result = op ? pushmesh_op_result(op->handle) : NULL;
  if (!result) {
    pmpy_raise(PUSHMESH_CLOSED, NULL);  // Results are only read after success, or after a fork.
  }
  return result;
}

PyObject* pmpy_result_rank(PmpyOp* op) {
  const pushmesh_result* result = find_result(op);
  return result ? PyLong_FromLong(result->rank) : NULL;
}

PyObject* pmpy_result_rows(PmpyOp* op) {
  const pushmesh_result* result = find_result(op);
  return result ? pmpy_number_list(result->rows, result->row_count) : NULL;
}

PyObject* pmpy_result_tensor(PyObject* capsule) {
  const PmpyOp* op = pmpy_op_get(capsule);
  const pushmesh_result* result = find_result(op);
  if (!result || !result->tensor) {
    return result ? Py_NewRef(Py_None) : NULL;
  }
  PmpyTensor* tensor = pmpy_tensor_new(result->tensor, capsule);
  if (!tensor || !op->prepared) {
    return (PyObject*)tensor;
  }
  PmpyTensor* copy = pmpy_tensor_copy(tensor);  // The next start frees the library's.
  Py_DECREF((PyObject*)tensor);
  return (PyObject*)copy;
}

// The worker's side of an exchange.
#include "arguments.h"
#include "borrow.h"
#include "calls.h"
#include "error.h"
#include "op.h"
#include "stream.h"

// What a pushmesh_exchange points into.
typedef struct ExchangeParts {
  PmpyTensorList push;
  PmpyTensorList pull;
  PyObject* meta;
} ExchangeParts;

enum { SERVER, PUSH, PULL, META };

static bool read_exchange(PyObject* tuple, ExchangeParts* parts, pushmesh_exchange* exchange) {
  PyObject* meta = PyTuple_GetItem(tuple, META);
  parts->meta = meta ? pmpy_read_meta(meta) : NULL;
  if (!parts->meta ||
      !pmpy_read_int32(PyTuple_GetItem(tuple, SERVER), "server", &exchange->server) ||
      !pmpy_borrow_all(PyTuple_GetItem(tuple, PUSH), "push", false, &parts->push) ||
      !pmpy_borrow_all(PyTuple_GetItem(tuple, PULL), "pull", true, &parts->pull)) {
    return false;
  }
  exchange->push = parts->push.tensors;
  exchange->push_keys = parts->push.keys;
  exchange->push_count = parts->push.count;
  exchange->pull = parts->pull.tensors;
  exchange->pull_keys = parts->pull.keys;
  exchange->pull_count = parts->pull.count;
  exchange->meta = PyBytes_AsString(parts->meta);
  exchange->meta_size = (uint64_t)PyBytes_Size(parts->meta);
  return true;
}

// Exchange i lends its pushes at 2 * i, and its pulls next to them.
static PyObject* submit(pushmesh_worker* worker, const pushmesh_exchange* exchanges,
                        const ExchangeParts* parts, Py_ssize_t count, PmpyOptions* options) {
  PyObject* loans = PyTuple_New(2 * count);
  if (!loans) {
    return NULL;
  }
  for (Py_ssize_t i = 0; i < count; ++i) {
    PyTuple_SetItem(loans, 2 * i, Py_NewRef(parts[i].push.loans));
    PyTuple_SetItem(loans, (2 * i) + 1, Py_NewRef(parts[i].pull.loans));
  }
  if (!pmpy_follow_stream(options, loans, NULL)) {
    Py_DECREF(loans);
    return NULL;
  }
  pushmesh_op* handle = NULL;
  pushmesh_error* error = NULL;
  PyThreadState* thread = PyEval_SaveThread();
  const pushmesh_status status = pushmesh_worker_push_pull(worker, exchanges, (uint64_t)count,
                                                           &options->given, &handle, &error);
  PyEval_RestoreThread(thread);
  PyObject* op =
      status == PUSHMESH_OK ? pmpy_op_adopt(handle, options, loans) : pmpy_raise(status, error);
  Py_DECREF(loans);
  return op;
}

PyObject* pmpy_push_pull(uint64_t called, pushmesh_worker* worker, PyObject* requests,
                         PmpyOptions* options) {
  const Py_ssize_t count = PyTuple_Size(requests);
  if (count < 0) {
    return NULL;
  }
  pushmesh_exchange* exchanges = PyMem_Calloc((size_t)count, sizeof *exchanges);
  ExchangeParts* parts = exchanges ? PyMem_Calloc((size_t)count, sizeof *parts) : NULL;
  if (!parts) {
    PyMem_Free(exchanges);
    return PyErr_NoMemory();
  }
  bool good = true;
  for (Py_ssize_t i = 0; good && i < count; ++i) {
    good = read_exchange(PyTuple_GetItem(requests, i), &parts[i], &exchanges[i]);
  }
  PyObject* op = good ? submit(worker, exchanges, parts, count, options) : NULL;
  if (op && !(options->given.flags & PUSHMESH_OP_PREPARE)) {
    pmpy_op_get(op)->started_ns = called;
  }
  for (Py_ssize_t i = 0; i < count; ++i) {
    pmpy_tensor_list_clear(&parts[i].push);
    pmpy_tensor_list_clear(&parts[i].pull);
    Py_XDECREF(parts[i].meta);
  }
  PyMem_Free(parts);
  PyMem_Free(exchanges);
  return op;
}

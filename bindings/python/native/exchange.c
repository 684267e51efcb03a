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

PyObject* pmpy_push_pull(pushmesh_worker* worker, PyObject* requests, PmpyOptions* options) {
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
  for (Py_ssize_t i = 0; i < count; ++i) {
    pmpy_tensor_list_clear(&parts[i].push);
    pmpy_tensor_list_clear(&parts[i].pull);
    Py_XDECREF(parts[i].meta);
  }
  PyMem_Free(parts);
  PyMem_Free(exchanges);
  return op;
}

static const pushmesh_reply* find_reply(const PmpyOp* op, uint64_t index) {
  const pushmesh_reply* reply = pushmesh_op_reply(op->handle, index);
  if (!reply) {
    pmpy_raise(PUSHMESH_CLOSED, NULL);  // Replies are only read after success, or after a fork.
  }
  return reply;
}

PyObject* pmpy_reply_meta(PmpyOp* op, uint64_t index) {
  const pushmesh_reply* reply = find_reply(op, index);
  return reply ? PyBytes_FromStringAndSize(reply->meta, (Py_ssize_t)reply->meta_size) : NULL;
}

PyObject* pmpy_reply_shapes(PmpyOp* op, uint64_t index) {
  const pushmesh_reply* reply = find_reply(op, index);
  PyObject* shapes = reply ? PyList_New((Py_ssize_t)reply->pull_count) : NULL;
  for (Py_ssize_t i = 0; shapes && i < (Py_ssize_t)reply->pull_count; ++i) {
    PyObject* pulls = PyTuple_GetItem(op->loans, (2 * (Py_ssize_t)index) + 1);
    PmpyTensor* pull = (PmpyTensor*)PyTuple_GetItem(pulls, i);
    if (pull->view.ndim > 0) {
      pull->extents[0] = reply->rows[i];  // The operation has ended, and the loan is ours alone.
    }
    PyObject* shape = pmpy_shape_tuple(&pull->view);
    if (!shape || PyList_SetItem(shapes, i, shape) < 0) {
      Py_CLEAR(shapes);
    }
  }
  return shapes;
}

PyObject* pmpy_reply_timestamps(PmpyOp* op, uint64_t index) {
  const pushmesh_reply* reply = find_reply(op, index);
  if (!reply || !reply->traced) {
    return reply ? Py_NewRef(Py_None) : NULL;
  }
  const uint64_t* t = reply->trace;
  return Py_BuildValue("kkkkkkkk", t[0], t[1], t[2], t[3], t[4], t[5], t[6], t[7]);
}

PyObject* pmpy_reply_paths(PmpyOp* op, uint64_t index) {
  const pushmesh_reply* reply = find_reply(op, index);
  return reply ? PyLong_FromUnsignedLong(reply->paths) : NULL;
}

// The server's side of an exchange.
#include "arguments.h"
#include "borrow.h"
#include "calls.h"
#include "error.h"
#include "handle.h"
#include "held_request.h"
#include "op.h"
#include "stream.h"
#include "wait.h"

// Makes item `index` of a list that describes a request.
typedef PyObject* (*ItemMaker)(const pushmesh_request_info* info, Py_ssize_t index,
                               PyObject* owner);

static PyObject* make_list(const pushmesh_request_info* info, uint64_t count, ItemMaker make,
                           PyObject* owner) {
  PyObject* list = PyList_New((Py_ssize_t)count);
  for (Py_ssize_t i = 0; list && i < (Py_ssize_t)count; ++i) {
    PyObject* item = make(info, i, owner);
    if (!item || PyList_SetItem(list, i, item) < 0) {
      Py_CLEAR(list);
    }
  }
  return list;
}

static PyObject* make_tensor(const pushmesh_request_info* info, Py_ssize_t index, PyObject* owner) {
  return (PyObject*)pmpy_tensor_new(&info->push[index], owner);
}

static PyObject* make_key(const pushmesh_request_info* info, Py_ssize_t index,
                          PyObject* Py_UNUSED(owner)) {
  return PyLong_FromUnsignedLongLong(info->push_keys[index]);
}

static PyObject* make_pull(const pushmesh_request_info* info, Py_ssize_t index,
                           PyObject* Py_UNUSED(owner)) {
  return Py_BuildValue("kNN", info->pull_keys[index], pmpy_shape_tuple(&info->pull[index]),
                       pmpy_dtype_text(info->pull[index].dtype));
}

PyObject* pmpy_request_tensors(pushmesh_request* request, PyObject* owner) {
  const pushmesh_request_info* info = pushmesh_request_describe(request);
  return make_list(info, info->push_count, make_tensor, owner);
}

PyObject* pmpy_request_keys(pushmesh_request* request) {
  const pushmesh_request_info* info = pushmesh_request_describe(request);
  return make_list(info, info->push_count, make_key, NULL);
}

PyObject* pmpy_request_pulls(pushmesh_request* request) {
  const pushmesh_request_info* info = pushmesh_request_describe(request);
  return make_list(info, info->pull_count, make_pull, NULL);
}

// The answer frees a request's memory, so it must follow the work that is queued on that.
static const pushmesh_tensor* pushed_to_gpu(const pushmesh_request* request) {
  const pushmesh_request_info* info = pushmesh_request_describe(request);
  for (uint64_t i = 0; i < info->push_count; ++i) {
    if (info->push[i].device.type == PUSHMESH_DEVICE_CUDA) {
      return &info->push[i];
    }
  }
  return NULL;
}

typedef struct Answer {
  PmpyTensorList list;
  PyObject* loans;  // As PmpyOp.loans.
  PyObject* meta;
  const char* meta_data;
  uint64_t meta_size;
} Answer;

// Fills a zeroed `answer`, which the caller clears, also after a failure.
static bool read_answer(PyObject* request, PyObject* tensors, PyObject* meta, PmpyOptions* options,
                        Answer* answer) {
  const pushmesh_request* handle = pmpy_handle_get(PMPY_REQUEST, request);
  answer->meta = handle ? pmpy_read_meta(meta) : NULL;
  if (!answer->meta || !pmpy_borrow_all(tensors, "tensors", false, &answer->list)) {
    return false;
  }
  answer->meta_data = PyBytes_AsString(answer->meta);
  answer->meta_size = (uint64_t)Py_SIZE(answer->meta);
  answer->loans = PyTuple_Pack(1, answer->list.loans);
  return answer->loans && pmpy_follow_stream(options, answer->loans, pushed_to_gpu(handle));
}

static void clear_answer(Answer* answer) {
  Py_XDECREF(answer->loans);
  Py_XDECREF(answer->meta);
  pmpy_tensor_list_clear(&answer->list);
}

static PyObject* submit(PyObject* request, const Answer* answer, const PmpyOptions* options) {
  pushmesh_request* handle = pmpy_handle_get(PMPY_REQUEST, request);
  if (!handle) {
    return NULL;
  }
  pushmesh_op* op = NULL;
  pushmesh_error* error = NULL;
  PyThreadState* thread = PyEval_SaveThread();
  const pushmesh_status status =
      pushmesh_request_respond(handle, answer->list.tensors, answer->list.count, answer->meta_data,
                               answer->meta_size, &options->given, &op, &error);
  PyEval_RestoreThread(thread);
  return status == PUSHMESH_OK ? pmpy_op_adopt(op, options, answer->loans)
                               : pmpy_raise(status, error);
}

PyObject* pmpy_respond(PyObject* request, PyObject* tensors, PyObject* meta, PmpyOptions* options) {
  Answer answer = {0};
  PyObject* op = read_answer(request, tensors, meta, options, &answer)
                     ? submit(request, &answer, options)
                     : NULL;
  clear_answer(&answer);
  return op;
}

// The receiving half of pmpy_respond_and_receive().
typedef struct Receipt {
  pushmesh_server* server;
  const pushmesh_receive_options* options;
  PmpyWait wait;
  pushmesh_status status;
  pushmesh_error* error;
  pushmesh_request* request;
} Receipt;

// Takes the operation of an answer that has ended, or NULL if it failed.
static bool answered(PyObject* op) {
  Py_XDECREF(op);
  return op != NULL;
}

static bool answer_alone(PyObject* request, PyObject* unanswered, const Answer* answer,
                         const PmpyOptions* options) {
  if (!answered(submit(request, answer, options))) {
    return false;
  }
  pmpy_handle_recast(request, PMPY_SPENT_REQUEST);
  return PySet_Discard(unanswered, request) >= 0;
}

// The library frees the request, so `request` must be out of every other thread's reach first.
static bool answer_and_receive(PyObject* request, PyObject* unanswered, const Answer* answer,
                               const PmpyOptions* options, Receipt* receipt) {
  receipt->request = pmpy_handle_get(PMPY_REQUEST, request);
  pmpy_handle_recast(request, PMPY_SPENT_REQUEST);
  pushmesh_op* op = NULL;
  PyThreadState* thread = PyEval_SaveThread();
  receipt->status = pushmesh_server_respond_and_receive(
      receipt->server, &receipt->request, answer->list.tensors, answer->list.count,
      answer->meta_data, answer->meta_size, receipt->options, receipt->wait.slice, &op,
      &receipt->error);
  PyEval_RestoreThread(thread);
  if (receipt->status != PUSHMESH_OK && receipt->request) {
    pmpy_handle_recast(request, PMPY_REQUEST);
    PySet_Add(unanswered, request);
    pmpy_raise(receipt->status, receipt->error);
    return false;
  }
  PyCapsule_SetDestructor(request, NULL);
  return !op || answered(pmpy_op_adopt(op, options, answer->loans));
}

static PyObject* receive(Receipt* receipt) {
  while (!receipt->request && (receipt->status == PUSHMESH_OK ||
                               pmpy_wait_again(&receipt->wait, receipt->status, &receipt->error))) {
    PyThreadState* thread = PyEval_SaveThread();
    receipt->status = pushmesh_server_receive(
        receipt->server, receipt->options, receipt->wait.slice, &receipt->request, &receipt->error);
    PyEval_RestoreThread(thread);
  }
  return receipt->request ? pmpy_handle_wrap(PMPY_REQUEST, receipt->request)
                          : pmpy_raise(receipt->status, receipt->error);
}

// The references to the capsule of an unanswered request whose memory nothing views or is using:
// the Request's, the set's and this call's.
enum { UNSHARED_REFERENCES = 3 };

static bool respond(PmpyHeldRequest* request, const Answer* answer, const PmpyOptions* options,
                    Receipt* receipt) {
  PyObject* cached = request->tensors;  // They go, unless the caller has them too.
  request->tensors = Py_NewRef(Py_None);
  Py_XDECREF(cached);
  const bool at_once = !(options->given.flags & PUSHMESH_OP_AFTER_STREAM) &&
                       Py_REFCNT(request->handle) == UNSHARED_REFERENCES &&
                       PySet_Discard(request->unanswered, request->handle) > 0;
  return at_once
             ? answer_and_receive(request->handle, request->unanswered, answer, options, receipt)
             : answer_alone(request->handle, request->unanswered, answer, options);
}

PyObject* pmpy_respond_and_receive(PyObject* server, pushmesh_server* handle, PyObject* request,
                                   PyObject* tensors, PyObject* meta, PyObject* stream,
                                   const pushmesh_receive_options* options, double timeout) {
  PmpyHeldRequest* held = pmpy_held_request_of(server, request);
  PmpyOptions how = {{.size = sizeof how.given, .flags = PUSHMESH_OP_WILL_WAIT}, stream};
  Receipt receipt = {handle, options, pmpy_wait_begin(timeout), PUSHMESH_OK, NULL, NULL};
  Answer answer = {0};
  PyObject* answered_capsule = held ? Py_NewRef(held->handle) : NULL;
  const bool good = held && read_answer(answered_capsule, tensors, meta, &how, &answer) &&
                    respond(held, &answer, &how, &receipt);
  clear_answer(&answer);
  Py_XDECREF(answered_capsule);
  PyObject* capsule = good ? receive(&receipt) : NULL;
  PyObject* next = capsule ? pmpy_held_request_new(Py_TYPE(request), server, capsule) : NULL;
  Py_XDECREF(capsule);
  return next;
}

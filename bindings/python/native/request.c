// The server's side of an exchange.
#include "arguments.h"
#include "borrow.h"
#include "calls.h"
#include "error.h"
#include "handle.h"
#include "op.h"
#include "stream.h"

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

PyObject* pmpy_request_meta(pushmesh_request* request) {
  const pushmesh_request_info* info = pushmesh_request_describe(request);
  return PyBytes_FromStringAndSize(info->meta, (Py_ssize_t)info->meta_size);
}

PyObject* pmpy_request_header(pushmesh_request* request) {
  const pushmesh_request_info* info = pushmesh_request_describe(request);
  return Py_BuildValue("ikiI", info->worker, info->tag, info->priority, info->flags);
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

PyObject* pmpy_respond(PyObject* request, PyObject* tensors, PyObject* meta, PmpyOptions* options) {
  pushmesh_request* handle = pmpy_handle_get(PMPY_REQUEST, request);
  PyObject* bytes = handle ? pmpy_read_meta(meta) : NULL;
  PmpyTensorList list = {0};
  PyObject* loans = bytes && pmpy_borrow_all(tensors, "tensors", false, &list)
                        ? PyTuple_Pack(1, list.loans)
                        : NULL;
  PyObject* op = NULL;
  if (loans && pmpy_follow_stream(options, loans, pushed_to_gpu(handle))) {
    const char* meta_data = PyBytes_AsString(bytes);
    const uint64_t meta_size = (uint64_t)PyBytes_Size(bytes);
    pushmesh_op* answer = NULL;
    pushmesh_error* error = NULL;
    PyThreadState* thread = PyEval_SaveThread();
    const pushmesh_status status = pushmesh_request_respond(
        handle, list.tensors, list.count, meta_data, meta_size, &options->given, &answer, &error);
    PyEval_RestoreThread(thread);
    op = status == PUSHMESH_OK ? pmpy_op_adopt(answer, options, loans) : pmpy_raise(status, error);
  }
  Py_XDECREF(loans);
  Py_XDECREF(bytes);
  pmpy_tensor_list_clear(&list);
  return op;
}

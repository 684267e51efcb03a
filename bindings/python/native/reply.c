// pushmesh.Reply: a copy of what a server answered, since a prepared operation reuses its own.
#include "reply.h"

#include <stddef.h>

#include "calls.h"
#include "error.h"
#include "tensor.h"

typedef struct Reply {
  PyVarObject base;
  pushmesh_reply fields;  // Its pointers are not valid.
  PyObject* meta;
  PyObject* pulls;  // Their loans, for the shapes.
  uint64_t called;
  uint64_t returned;
  int64_t rows[];
} Reply;

static PyTypeObject* reply_type;

PyObject* pmpy_make_reply(PmpyOp* op, uint64_t index) {
  const pushmesh_reply* given = pushmesh_op_reply(op->handle, index);
  if (!given) {
    return pmpy_raise(PUSHMESH_CLOSED, NULL);  // Replies are read after success, or after a fork.
  }
  PyObject* meta = PyBytes_FromStringAndSize(given->meta, (Py_ssize_t)given->meta_size);
  Reply* reply = meta ? PyObject_NewVar(Reply, reply_type, (Py_ssize_t)given->pull_count) : NULL;
  if (!reply) {
    Py_XDECREF(meta);
    return NULL;
  }
  reply->fields = *given;
  reply->meta = meta;
  reply->pulls = Py_NewRef(PyTuple_GetItem(op->loans, (2 * (Py_ssize_t)index) + 1));
  reply->called = op->started_ns;
  reply->returned = given->traced ? pushmesh_clock_ns() : 0;
  for (uint64_t i = 0; i < given->pull_count; ++i) {
    reply->rows[i] = given->rows[i];
  }
  return (PyObject*)reply;
}

static PyObject* get_meta(PyObject* self, void* Py_UNUSED(closure)) {
  return Py_NewRef(((Reply*)self)->meta);
}

static PyObject* get_shapes(PyObject* self, void* Py_UNUSED(closure)) {
  const Reply* reply = (Reply*)self;
  const Py_ssize_t count = Py_SIZE(self);
  PyObject* shapes = PyList_New(count);
  for (Py_ssize_t i = 0; shapes && i < count; ++i) {
    pushmesh_tensor filled = ((PmpyTensor*)PyTuple_GetItem(reply->pulls, i))->view;
    int64_t sizes[PMPY_MAX_DIMENSIONS];
    for (int axis = 0; axis < filled.ndim; ++axis) {
      sizes[axis] = axis == 0 ? reply->rows[i] : filled.shape[axis];
    }
    filled.shape = sizes;
    PyObject* shape = pmpy_shape_tuple(&filled);
    if (!shape || PyList_SetItem(shapes, i, shape) < 0) {
      Py_CLEAR(shapes);
    }
  }
  return shapes;
}

// pushmesh._reply imports this module, so its names are looked up when they are first needed.
static PyObject* look_up(PyObject** found, const char* name) {
  if (!*found) {
    *found = pmpy_import("pushmesh._reply", name);
  }
  return *found;
}

static PyObject* get_paths(PyObject* self, void* Py_UNUSED(closure)) {
  static PyObject* path_names;
  return look_up(&path_names, "path_names")
             ? PyObject_CallFunction(path_names, "I", ((Reply*)self)->fields.paths)
             : NULL;
}

static PyObject* get_trace(PyObject* self, void* Py_UNUSED(closure)) {
  static PyObject* trace_class;
  const Reply* reply = (Reply*)self;
  if (!reply->fields.traced) {
    return Py_NewRef(Py_None);
  }
  const uint64_t* t = reply->fields.trace;
  PyObject* paths = look_up(&trace_class, "Trace") ? get_paths(self, NULL) : NULL;
  return paths ? PyObject_CallFunction(trace_class, "(kkkkkkkk)kkN", t[0], t[1], t[2], t[3], t[4],
                                       t[5], t[6], t[7], reply->called, reply->returned, paths)
               : NULL;
}

static PyObject* describe(PyObject* self) {
  PyObject* shapes = get_shapes(self, NULL);
  PyObject* text = shapes ? PyUnicode_FromFormat("<pushmesh.Reply shapes=%R meta=%.80R>", shapes,
                                                 ((Reply*)self)->meta)
                          : NULL;
  Py_XDECREF(shapes);
  return text;
}

static void destroy(PyObject* self) {
  Py_DECREF(((Reply*)self)->meta);
  Py_DECREF(((Reply*)self)->pulls);
  PyObject_Free(self);
  Py_DECREF((PyObject*)reply_type);
}

int pmpy_reply_init(PyObject* module) {
  static PyGetSetDef properties[] = {
      {"meta", get_meta, NULL, "What the server passed as `meta`.", NULL},
      {"shapes", get_shapes, NULL,
       "The shape of the filled part of each pull: with `allow_short`, maybe fewer rows.", NULL},
      {"paths", get_paths, NULL,
       "How bytes left or reached a GPU: any of 'ipc', 'gpudirect' and 'staged'.", NULL},
      {"trace", get_trace, NULL, "The request's timing, or None if tracing was off.", NULL},
      {NULL}};
  static PyType_Slot slots[] = {
      {Py_tp_doc, "One server's answer to a `push_pull`, apart from the tensors that it filled."},
      {Py_tp_dealloc, (void*)destroy},
      {Py_tp_repr, (void*)describe},
      {Py_tp_getset, properties},
      {0, NULL}};
  static PyType_Spec spec = {
      "pushmesh.Reply", offsetof(Reply, rows), sizeof(int64_t),
      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION | Py_TPFLAGS_IMMUTABLETYPE, slots};
  reply_type = (PyTypeObject*)PyType_FromSpec(&spec);
  return reply_type ? PyModule_AddType(module, reply_type) : -1;
}

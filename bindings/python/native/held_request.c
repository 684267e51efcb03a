#include "held_request.h"

#include <structmember.h>

#include "error.h"
#include "handle.h"
#include "pushmesh/server.h"

static PyTypeObject* held_type;
static PyObject* unanswered_name;
static PyObject* slots_name;

PyObject* pmpy_held_request_new(PyTypeObject* type, PyObject* server, PyObject* handle) {
  PmpyHeldRequest* request = (PmpyHeldRequest*)PyType_GenericAlloc(type, 0);
  if (!request) {
    return NULL;
  }
  request->handle = Py_NewRef(handle);
  request->server = Py_NewRef(server);
  request->tensors = Py_NewRef(Py_None);
  request->slots = PyObject_GetAttr(server, slots_name);
  request->unanswered = request->slots ? PyObject_GetAttr(server, unanswered_name) : NULL;
  if (!request->unanswered || PySet_Add(request->unanswered, handle) < 0) {
    Py_CLEAR(request->unanswered);
    Py_CLEAR(request);
  }
  return (PyObject*)request;
}

PmpyHeldRequest* pmpy_held_request_of(PyObject* server, PyObject* object) {
  if (!PyObject_TypeCheck(object, held_type) || ((PmpyHeldRequest*)object)->server != server) {
    pmpy_refuse("request must be one that this server has received, not %.80R", object);
    return NULL;
  }
  return (PmpyHeldRequest*)object;
}

static PyObject* create(PyTypeObject* type, PyObject* arguments, PyObject* Py_UNUSED(keywords)) {
  PyObject* server = NULL;
  PyObject* handle = NULL;
  return PyArg_UnpackTuple(arguments, "Request", 2, 2, &server, &handle)
             ? pmpy_held_request_new(type, server, handle)
             : NULL;
}

static int traverse(PyObject* self, visitproc visit, void* arg) {
  const PmpyHeldRequest* request = (PmpyHeldRequest*)self;
  Py_VISIT(Py_TYPE(self));
  Py_VISIT(request->server);
  Py_VISIT(request->tensors);
  return 0;
}

// The worker is told first, while the server is still open.
static int clear(PyObject* self) {
  PmpyHeldRequest* request = (PmpyHeldRequest*)self;
  if (request->unanswered && PySet_Discard(request->unanswered, request->handle) > 0) {
    pushmesh_request_fail(pmpy_handle_get(PMPY_REQUEST, request->handle), NULL, NULL);
  }
  Py_CLEAR(request->tensors);
  Py_CLEAR(request->server);
  return 0;
}

static void destroy(PyObject* self) {
  PmpyHeldRequest* request = (PmpyHeldRequest*)self;
  PyTypeObject* type = Py_TYPE(self);
  PyObject_GC_UnTrack(self);
  clear(self);
  Py_DECREF(request->handle);
  Py_XDECREF(request->unanswered);
  Py_XDECREF(request->slots);
  PyObject_GC_Del(self);
  Py_DECREF((PyObject*)type);
}

static const pushmesh_request_info* info_of(PyObject* self) {
  return pushmesh_request_describe(pmpy_handle_get(PMPY_REQUEST, ((PmpyHeldRequest*)self)->handle));
}

static PyObject* get_worker(PyObject* self, void* Py_UNUSED(closure)) {
  const pushmesh_request_info* info = info_of(self);
  return info ? PyLong_FromLong(info->worker) : NULL;
}

static PyObject* get_tag(PyObject* self, void* Py_UNUSED(closure)) {
  const pushmesh_request_info* info = info_of(self);
  return info ? PyLong_FromUnsignedLongLong(info->tag) : NULL;
}

static PyObject* get_priority(PyObject* self, void* Py_UNUSED(closure)) {
  const pushmesh_request_info* info = info_of(self);
  return info ? PyLong_FromLong(info->priority) : NULL;
}

static PyObject* get_allow_short(PyObject* self, void* Py_UNUSED(closure)) {
  const pushmesh_request_info* info = info_of(self);
  return info ? PyBool_FromLong(info->flags & PUSHMESH_OP_ALLOW_SHORT) : NULL;
}

static PyObject* get_meta(PyObject* self, void* Py_UNUSED(closure)) {
  const pushmesh_request_info* info = info_of(self);
  return info ? PyBytes_FromStringAndSize(info->meta, (Py_ssize_t)info->meta_size) : NULL;
}

int pmpy_held_request_init(PyObject* module) {
  static PyMemberDef members[] = {
      {"_handle", T_OBJECT_EX, offsetof(PmpyHeldRequest, handle), READONLY, NULL},
      {"_server", T_OBJECT_EX, offsetof(PmpyHeldRequest, server), READONLY, NULL},
      {"_slots", T_OBJECT_EX, offsetof(PmpyHeldRequest, slots), READONLY, NULL},
      {"_tensors", T_OBJECT_EX, offsetof(PmpyHeldRequest, tensors), 0, NULL},
      {NULL}};
  static PyGetSetDef properties[] = {
      {"worker", get_worker, NULL, "The sender's rank.", NULL},
      {"tag", get_tag, NULL, "What the worker passed as `tag`.", NULL},
      {"priority", get_priority, NULL, "What the worker passed as `priority`.", NULL},
      {"meta", get_meta, NULL, "What the worker passed as `meta`.", NULL},
      {"allow_short", get_allow_short, NULL,
       "Whether the answer may have fewer rows than `pulls` do.", NULL},
      {NULL}};
  static PyType_Slot slots[] = {{Py_tp_new, (void*)create},
                                {Py_tp_traverse, (void*)traverse},
                                {Py_tp_clear, (void*)clear},
                                {Py_tp_dealloc, (void*)destroy},
                                {Py_tp_members, members},
                                {Py_tp_getset, properties},
                                {0, NULL}};
  static PyType_Spec spec = {"pushmesh._native.HeldRequest", sizeof(PmpyHeldRequest), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC, slots};
  unanswered_name = PyUnicode_InternFromString("_unanswered");
  slots_name = PyUnicode_InternFromString("_slots");
  held_type = unanswered_name && slots_name ? (PyTypeObject*)PyType_FromSpec(&spec) : NULL;
  return held_type ? PyModule_AddType(module, held_type) : -1;
}

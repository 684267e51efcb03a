#include "tensor.h"

#include <stddef.h>

#include "error.h"
#include "stream.h"

static PyTypeObject* tensor_type;

PmpyTensor* pmpy_tensor_new(const pushmesh_tensor* view, PyObject* owner) {
  const Py_ssize_t ndim = view->ndim;
  if (ndim < 0 || ndim > PMPY_MAX_DIMENSIONS || (ndim > 0 && !view->shape)) {
    pmpy_refuse("a tensor has at most %d dimensions, not %zd", PMPY_MAX_DIMENSIONS, ndim);
    return NULL;
  }
  PmpyTensor* tensor = (PmpyTensor*)PyType_GenericAlloc(tensor_type, 3 * ndim);
  if (!tensor) {
    return NULL;
  }
  int64_t* shape = tensor->extents;
  int64_t* strides = shape + ndim;
  uint64_t step = 1;  // Unsigned, since the sizes have not been checked yet.
  for (Py_ssize_t axis = ndim - 1; axis >= 0; --axis) {
    shape[axis] = view->shape[axis];
    strides[axis] = view->strides ? view->strides[axis] : (int64_t)step;
    step *= (uint64_t)shape[axis];
  }
  tensor->view = *view;
  tensor->view.data = view->data ? (char*)view->data + view->byte_offset : NULL;
  tensor->view.byte_offset = 0;
  tensor->view.shape = shape;
  tensor->view.strides = strides;
  tensor->owner = Py_NewRef(owner);
  return tensor;
}

PmpyTensor* pmpy_tensor_copy(const PmpyTensor* tensor) {
  PyObject* bytes = PyByteArray_FromStringAndSize(tensor->view.data, pmpy_tensor_bytes(tensor));
  if (!bytes) {
    return NULL;
  }
  pushmesh_tensor view = tensor->view;
  view.data = PyByteArray_AsString(bytes);
  view.device = (pushmesh_device){PUSHMESH_DEVICE_CPU, 0};
  PmpyTensor* copy = pmpy_tensor_new(&view, bytes);
  Py_DECREF(bytes);
  return copy;
}

bool pmpy_tensor_check(PyObject* object) { return Py_TYPE(object) == tensor_type; }

Py_ssize_t pmpy_tensor_bytes(const PmpyTensor* tensor) {
  uint64_t bytes = 0;
  return pushmesh_tensor_bytes(&tensor->view, &bytes, NULL) == PUSHMESH_OK ? (Py_ssize_t)bytes : 0;
}

PyObject* pmpy_shape_tuple(const pushmesh_tensor* view) {
  PyObject* shape = PyTuple_New(view->ndim);
  for (Py_ssize_t axis = 0; shape && axis < view->ndim; ++axis) {
    PyObject* size = PyLong_FromLongLong(view->shape[axis]);
    if (!size || PyTuple_SetItem(shape, axis, size) < 0) {
      Py_CLEAR(shape);
    }
  }
  return shape;
}

PyObject* pmpy_number_list(const int64_t* numbers, uint64_t count) {
  PyObject* list = PyList_New((Py_ssize_t)count);
  for (Py_ssize_t i = 0; list && i < (Py_ssize_t)count; ++i) {
    PyObject* number = PyLong_FromLongLong(numbers[i]);
    if (!number || PyList_SetItem(list, i, number) < 0) {
      Py_CLEAR(list);
    }
  }
  return list;
}

PyObject* pmpy_dtype_text(pushmesh_dtype dtype) {
  char name[32];
  pushmesh_dtype_name(dtype, name, sizeof name);
  return PyUnicode_FromString(name);
}

static const pushmesh_tensor* view_of(PyObject* self) { return &((PmpyTensor*)self)->view; }

static PyObject* get_shape(PyObject* self, void* Py_UNUSED(closure)) {
  return pmpy_shape_tuple(view_of(self));
}

static PyObject* get_dtype(PyObject* self, void* Py_UNUSED(closure)) {
  return pmpy_dtype_text(view_of(self)->dtype);
}

static PyObject* get_nbytes(PyObject* self, void* Py_UNUSED(closure)) {
  return PyLong_FromSsize_t(pmpy_tensor_bytes((PmpyTensor*)self));
}

static PyObject* get_device(PyObject* self, void* Py_UNUSED(closure)) {
  const pushmesh_device device = view_of(self)->device;
  if (device.type == PUSHMESH_DEVICE_CUDA) {
    return PyUnicode_FromFormat("cuda:%d", device.id);
  }
  return PyUnicode_FromString(device.type == PUSHMESH_DEVICE_CUDA_HOST ? "pinned" : "cpu");
}

static PyObject* get_address(PyObject* self, void* Py_UNUSED(closure)) {
  return PyLong_FromVoidPtr(view_of(self)->data);
}

static PyObject* dlpack_device(PyObject* self, PyObject* Py_UNUSED(arguments)) {
  const pushmesh_device device = pmpy_export_device((PmpyTensor*)self);
  return Py_BuildValue("ii", device.type, device.id);
}

static PyObject* describe(PyObject* self) {
  PyObject* shape = get_shape(self, NULL);
  PyObject* dtype = shape ? get_dtype(self, NULL) : NULL;
  PyObject* device = dtype ? get_device(self, NULL) : NULL;
  const char* format = view_of(self)->device.type == PUSHMESH_DEVICE_CPU
                           ? "pushmesh.Tensor(shape=%R, dtype=%R)"
                           : "pushmesh.Tensor(shape=%R, dtype=%R, device=%R)";
  PyObject* text = device ? PyUnicode_FromFormat(format, shape, dtype, device) : NULL;
  Py_XDECREF(device);
  Py_XDECREF(shape);
  Py_XDECREF(dtype);
  return text;
}

static void destroy(PyObject* self) {
  PmpyTensor* tensor = (PmpyTensor*)self;
  if (tensor->interface_user.keeper) {
    pmpy_consumer_end(&tensor->interface_user, tensor);
  }
  if (tensor->fill_error) {
    pushmesh_error_release(tensor->fill_error);
  }
  Py_XDECREF(tensor->owner);
  Py_XDECREF(tensor->source);
  PyObject_Free(self);
  Py_DECREF((PyObject*)tensor_type);
}

int pmpy_tensor_init(PyObject* module) {
  static PyGetSetDef properties[] = {
      {"shape", get_shape, NULL, "The size of each dimension.", NULL},
      {"dtype", get_dtype, NULL, "The element type's name, such as 'bfloat16'.", NULL},
      {"nbytes", get_nbytes, NULL, "The size of all the elements, in bytes.", NULL},
      {"device", get_device, NULL, "'cpu', 'pinned', or a GPU such as 'cuda:0'.", NULL},
      {"__cuda_array_interface__", pmpy_export_cuda_array, NULL, "Only on a GPU.", NULL},
      {"_address", get_address, NULL, NULL, NULL},
      {NULL}};
  static PyMethodDef methods[] = {
      {"__dlpack__", (PyCFunction)(void (*)(void))pmpy_export_dlpack, METH_FASTCALL | METH_KEYWORDS,
       "Exports the tensor as a DLPack capsule."},
      {"__array__", (PyCFunction)(void (*)(void))pmpy_export_array, METH_VARARGS | METH_KEYWORDS,
       "Returns a NumPy view, unless the tensor is on a GPU."},
      {"__dlpack_device__", dlpack_device, METH_NOARGS, "Returns DLPack's device type and index."},
      {NULL}};
  static PyType_Slot slots[] = {
      {Py_tp_doc,
       "Contiguous memory from alloc(), a request or a collective.\n\n"
       "View it without a copy by torch.from_dlpack(), numpy.from_dlpack() or memoryview().\n"
       "The memory lasts as long as the tensor or any view of it."},
      {Py_tp_dealloc, (void*)destroy},
      {Py_tp_repr, (void*)describe},
      {Py_tp_getset, properties},
      {Py_tp_methods, methods},
      {Py_bf_getbuffer, (void*)pmpy_export_buffer},
      {0, NULL}};
  static PyType_Spec spec = {
      "pushmesh.Tensor", offsetof(PmpyTensor, extents), sizeof(int64_t),
      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION | Py_TPFLAGS_IMMUTABLETYPE, slots};
  tensor_type = (PyTypeObject*)PyType_FromSpec(&spec);
  return tensor_type ? PyModule_AddType(module, tensor_type) : -1;
}

// Hands a pushmesh.Tensor to other libraries, by DLPack, the buffer protocol and the CUDA Array
// Interface.
#include "dlpack.h"
#include "error.h"
#include "stream.h"
#include "tensor.h"

// In DLPack's numbering.
enum { NO_STREAM = -1, DEFAULT_STREAM = 1 };

static bool on_gpu(const PmpyTensor* tensor) {
  return tensor->view.device.type == PUSHMESH_DEVICE_CUDA;
}

// Consumers of host memory take NULL data to mean that they must allocate.
static void* data_of(PmpyTensor* tensor) {
  return tensor->view.data || on_gpu(tensor) ? tensor->view.data : tensor->extents;
}

// Not every consumer takes DLPack's type for pinned memory, and CUDA recognizes it by itself.
pushmesh_device pmpy_export_device(const PmpyTensor* tensor) {
  return on_gpu(tensor) ? tensor->view.device : (pushmesh_device){PUSHMESH_DEVICE_CPU, 0};
}

static bool check_on_host(const PmpyTensor* tensor, PyObject* error_type) {
  if (on_gpu(tensor)) {
    PyErr_Format(error_type,
                 "the tensor is on cuda:%d: view it with a GPU library, such as by "
                 "torch.from_dlpack(), and copy it there",
                 tensor->view.device.id);
  }
  return !on_gpu(tensor);
}

typedef struct Export {
  union {
    PmpyDlpackLegacy legacy;
    PmpyDlpackVersioned versioned;
  } managed;
  PmpyTensor* tensor;
  PmpyConsumer consumer;
} Export;

static void free_export(Export* export) {
  Py_XDECREF(export->consumer.keeper);
  Py_DECREF((PyObject*)export->tensor);
  PyMem_Free(export);
}

// A consumer may let go on any thread, and even after the interpreter has ended.
static void let_go(Export* export) {
  if (Py_IsInitialized()) {
    const PyGILState_STATE state = PyGILState_Ensure();
    if (export->consumer.keeper) {
      pmpy_consumer_end(&export->consumer, export->tensor);
    }
    free_export(export);
    PyGILState_Release(state);
  }
}

static void delete_legacy(PmpyDlpackLegacy* managed) { let_go((Export*)managed); }

static void delete_versioned(PmpyDlpackVersioned* managed) { let_go((Export*)managed); }

// A consumer renames the capsule when it takes over.
static void destroy_unconsumed(PyObject* capsule) {
  if (PyCapsule_IsValid(capsule, PMPY_DLPACK_VERSIONED) ||
      PyCapsule_IsValid(capsule, PMPY_DLPACK_LEGACY)) {
    free_export(PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule)));
  }
}

static PyObject* to_capsule(PmpyTensor* tensor, bool versioned, uint64_t flags, long long stream) {
  Export* export = PyMem_Malloc(sizeof *export);
  if (!export) {
    return PyErr_NoMemory();
  }
  Py_INCREF((PyObject*)tensor);
  export->tensor = tensor;
  export->consumer = (PmpyConsumer){0};
  pushmesh_tensor view = tensor->view;
  view.data = data_of(tensor);
  view.device = pmpy_export_device(tensor);
  if (versioned) {
    export->managed.versioned = (PmpyDlpackVersioned){
        PMPY_DLPACK_MAJOR, PMPY_DLPACK_MINOR, tensor, delete_versioned, flags, view};
  } else {
    export->managed.legacy = (PmpyDlpackLegacy){view, tensor, delete_legacy};
  }
  const char* name = versioned ? PMPY_DLPACK_VERSIONED : PMPY_DLPACK_LEGACY;
  const bool ready = !on_gpu(tensor) || pmpy_consumer_begin(&export->consumer, tensor, stream);
  PyObject* capsule = ready ? PyCapsule_New(export, name, destroy_unconsumed) : NULL;
  if (!capsule) {
    free_export(export);
  }
  return capsule;
}

static PyObject* copy_to_capsule(PmpyTensor* tensor, bool versioned) {
  if (!check_on_host(tensor, PyExc_BufferError)) {
    return NULL;
  }
  PmpyTensor* copy = pmpy_tensor_copy(tensor);
  PyObject* capsule = copy ? to_capsule(copy, versioned, PMPY_DLPACK_COPIED, NO_STREAM) : NULL;
  Py_XDECREF((PyObject*)copy);
  return capsule;
}

typedef struct DlpackWishes {
  bool versioned;
  bool copy;
  long long stream;  // The consumer's, or -1 if it orders its work by itself.
} DlpackWishes;

static bool is_named(PyObject* keyword, const char* name) {
  return PyUnicode_CompareWithASCIIString(keyword, name) == 0;
}

static void read_consumer_stream(PyObject* value, long long* stream) {
  *stream = PyLong_AsLongLong(value);
  if (!PyErr_Occurred() && (*stream == 0 || *stream < -1)) {
    PyErr_Format(PyExc_ValueError,
                 "stream must be a stream's handle, 1 for the legacy default stream, 2 for the "
                 "per-thread one or -1 for none, not %R",
                 value);
  }
}

static bool read_wish(const PmpyTensor* tensor, PyObject* keyword, PyObject* value,
                      DlpackWishes* wishes) {
  int first = 0;
  int second = 0;
  if (is_named(keyword, "max_version")) {
    wishes->versioned = value != Py_None && PyArg_Parse(value, "(ii)", &first, &second) &&
                        first >= PMPY_DLPACK_MAJOR;
  } else if (is_named(keyword, "dl_device")) {
    const pushmesh_device device = pmpy_export_device(tensor);
    if (value != Py_None && PyArg_Parse(value, "(ii)", &first, &second) &&
        (first != device.type || second != device.id)) {
      PyErr_Format(PyExc_BufferError, "the tensor is not on DLPack device %R", value);
    }
  } else if (is_named(keyword, "copy")) {
    wishes->copy = PyObject_IsTrue(value) > 0;
  } else if (is_named(keyword, "stream")) {
    if (value != Py_None && on_gpu(tensor)) {  // Host memory is ready for every stream.
      read_consumer_stream(value, &wishes->stream);
    }
  } else {
    PyErr_Format(PyExc_TypeError, "__dlpack__() got an unexpected keyword argument %R", keyword);
  }
  return !PyErr_Occurred();
}

PyObject* pmpy_export_dlpack(PyObject* self, PyObject* const* arguments, Py_ssize_t count,
                             PyObject* keywords) {
  if (count != 0) {
    return PyErr_Format(PyExc_TypeError, "__dlpack__() takes only keyword arguments");
  }
  PmpyTensor* tensor = (PmpyTensor*)self;
  DlpackWishes wishes = {false, false, DEFAULT_STREAM};
  const Py_ssize_t given = keywords ? PyTuple_Size(keywords) : 0;
  for (Py_ssize_t i = 0; i < given; ++i) {
    if (!read_wish(tensor, PyTuple_GetItem(keywords, i), arguments[i], &wishes)) {
      return NULL;
    }
  }
  if (wishes.stream != NO_STREAM && !pmpy_await_filled(tensor)) {
    return NULL;
  }
  return wishes.copy ? copy_to_capsule(tensor, wishes.versioned)
                     : to_capsule(tensor, wishes.versioned, 0, wishes.stream);
}

// The struct module's format for `dtype`. A type that it lacks, such as bfloat16, appears as
// unsigned integers of the same width, and one of no such width has no format.
static const char* format_of(pushmesh_dtype dtype) {
  static const struct {
    uint8_t code;
    uint8_t bits;
    const char* format;
  } formats[] = {
      {PUSHMESH_DTYPE_FLOAT, 16, "e"},     {PUSHMESH_DTYPE_FLOAT, 32, "f"},
      {PUSHMESH_DTYPE_FLOAT, 64, "d"},     {PUSHMESH_DTYPE_INT, 8, "b"},
      {PUSHMESH_DTYPE_INT, 16, "h"},       {PUSHMESH_DTYPE_INT, 32, "i"},
      {PUSHMESH_DTYPE_INT, 64, "l"},       {PUSHMESH_DTYPE_COMPLEX, 64, "Zf"},
      {PUSHMESH_DTYPE_COMPLEX, 128, "Zd"}, {PUSHMESH_DTYPE_BOOL, 8, "?"},
  };
  for (size_t i = 0; dtype.lanes == 1 && i < sizeof formats / sizeof *formats; ++i) {
    if (formats[i].code == dtype.code && formats[i].bits == dtype.bits) {
      return formats[i].format;
    }
  }
  switch (dtype.bits * dtype.lanes) {
    case 8:
      return "B";
    case 16:
      return "H";
    case 32:
      return "I";
    case 64:
      return "L";
    default:
      return NULL;
  }
}

int pmpy_export_buffer(PyObject* self, Py_buffer* buffer, int flags) {
  PmpyTensor* tensor = (PmpyTensor*)self;
  buffer->obj = NULL;
  if (!check_on_host(tensor, PyExc_BufferError) ||
      PyBuffer_FillInfo(buffer, self, data_of(tensor), pmpy_tensor_bytes(tensor), 0, flags) < 0) {
    return -1;
  }
  const pushmesh_tensor* view = &tensor->view;
  const char* format = format_of(view->dtype);
  if (!format || (flags & PyBUF_ND) != PyBUF_ND) {
    return 0;  // Plain bytes.
  }
  buffer->itemsize = view->dtype.bits * view->dtype.lanes / 8;
  buffer->ndim = view->ndim;
  buffer->shape = tensor->extents;
  if (buffer->format) {
    buffer->format = (char*)format;
  }
  if (buffer->strides) {
    buffer->strides = tensor->extents + (2 * (Py_ssize_t)view->ndim);
    for (int axis = 0; axis < view->ndim; ++axis) {
      buffer->strides[axis] = (Py_ssize_t)((size_t)view->strides[axis] * (size_t)buffer->itemsize);
    }
  }
  if ((flags & PyBUF_F_CONTIGUOUS) == PyBUF_F_CONTIGUOUS && !PyBuffer_IsContiguous(buffer, 'F')) {
    Py_CLEAR(buffer->obj);
    PyErr_SetString(PyExc_BufferError, "the tensor is in row-major order");
    return -1;
  }
  return 0;
}

PyObject* pmpy_export_array(PyObject* self, PyObject* arguments, PyObject* keywords) {
  PyObject* convert =
      check_on_host((PmpyTensor*)self, PyExc_TypeError) ? pmpy_import("numpy", "asarray") : NULL;
  PyObject* array = convert ? PyObject_CallFunctionObjArgs(convert, self, NULL) : NULL;
  PyObject* method = array ? PyObject_GetAttrString(array, "__array__") : NULL;
  PyObject* result = method ? PyObject_Call(method, arguments, keywords) : NULL;
  Py_XDECREF(method);
  Py_XDECREF(array);
  Py_XDECREF(convert);
  return result;
}

// NumPy's letter for the kind of `dtype`. As in format_of(), one that it lacks is unsigned.
static char kind_of(pushmesh_dtype dtype) {
  switch (dtype.lanes == 1 ? dtype.code : PUSHMESH_DTYPE_UINT) {
    case PUSHMESH_DTYPE_INT:
      return 'i';
    case PUSHMESH_DTYPE_FLOAT:
      return 'f';
    case PUSHMESH_DTYPE_COMPLEX:
      return dtype.bits >= 64 ? 'c' : 'u';
    case PUSHMESH_DTYPE_BOOL:
      return 'b';
    default:
      return 'u';
  }
}

PyObject* pmpy_export_cuda_array(PyObject* self, void* Py_UNUSED(closure)) {
  PmpyTensor* tensor = (PmpyTensor*)self;
  const pushmesh_tensor* view = &tensor->view;
  if (!on_gpu(tensor) || !format_of(view->dtype)) {
    return PyErr_Format(PyExc_AttributeError, "%R has no __cuda_array_interface__", self);
  }
  if (!pmpy_await_filled(tensor) ||
      !pmpy_consumer_begin(&tensor->interface_user, tensor, NO_STREAM)) {
    return NULL;
  }
  PyObject* type =
      PyUnicode_FromFormat("%c%c%d", PY_LITTLE_ENDIAN ? '<' : '>', kind_of(view->dtype),
                           view->dtype.bits * view->dtype.lanes / 8);
  void* data = pmpy_tensor_bytes(tensor) > 0 ? view->data : NULL;
  return Py_BuildValue("{sisNsNs(NO)sOsO}", "version", 3, "shape", pmpy_shape_tuple(view),
                       "typestr", type, "data", PyLong_FromVoidPtr(data), Py_False, "strides",
                       Py_None, "stream", Py_None);
}

#include "import.h"

#include <string.h>

#include "calls.h"
#include "dlpack.h"
#include "error.h"

// The fields of pushmesh._adapt.Protocols.
enum { EXCHANGE_API, HAS_DLPACK, IS_TORCH, IS_NUMPY };

enum { MAX_KNOWN_TYPES = 256 };

static PyObject* protocols_of_type;
static PyObject* known_types;
static PyObject* no_arguments;
static PyObject* versioned_please;
static PyObject* dlpack_name;
static PyObject* is_neg_name;
static PyObject* is_conj_name;

int pmpy_import_init(void) {
  known_types = PyDict_New();
  no_arguments = PyTuple_New(0);
  versioned_please = Py_BuildValue("{N(ii)}", PyUnicode_InternFromString("max_version"),
                                   PMPY_DLPACK_MAJOR, PMPY_DLPACK_MINOR);
  dlpack_name = PyUnicode_InternFromString("__dlpack__");
  is_neg_name = PyUnicode_InternFromString("is_neg");
  is_conj_name = PyUnicode_InternFromString("is_conj");
  protocols_of_type = PyErr_Occurred() ? NULL : pmpy_import("pushmesh._adapt", "protocols");
  return protocols_of_type ? 0 : -1;
}

// Looking for an attribute that is not there costs more than a whole import, so ask once per type.
static PyObject* protocols_of(PyObject* object) {
  PyObject* type = (PyObject*)Py_TYPE(object);
  PyObject* protocols = Py_XNewRef(PyDict_GetItem(known_types, type));
  if (!protocols) {
    if (PyDict_Size(known_types) >= MAX_KNOWN_TYPES) {
      PyDict_Clear(known_types);
    }
    protocols = PyObject_CallFunctionObjArgs(protocols_of_type, type, NULL);
    if (protocols && PyDict_SetItem(known_types, type, protocols) < 0) {
      Py_CLEAR(protocols);
    }
  }
  return protocols;
}

int pmpy_is_tensor(PyObject* object) {
  PyObject* protocols = protocols_of(object);
  if (!protocols) {
    return -1;
  }
  const bool has_dlpack = PyTuple_GetItem(protocols, HAS_DLPACK) == Py_True;
  Py_DECREF(protocols);
  return has_dlpack || PyObject_CheckBuffer(object);
}

static PmpyTensor* view_versioned(const PmpyDlpackVersioned* managed, PyObject* owner) {
  if (managed->major != PMPY_DLPACK_MAJOR) {
    pmpy_refuse("its DLPack version is %u, not %d", managed->major, PMPY_DLPACK_MAJOR);
    return NULL;
  }
  if (managed->flags & PMPY_DLPACK_PADDED) {
    pmpy_refuse("its elements are padded to whole bytes: pack them, or view them as uint8");
    return NULL;
  }
  PmpyTensor* tensor = pmpy_tensor_new(&managed->tensor, owner);
  if (tensor) {
    // What is written to a copy would never reach the original.
    tensor->read_only = (managed->flags & (PMPY_DLPACK_READ_ONLY | PMPY_DLPACK_COPIED)) != 0;
    tensor->copied = (managed->flags & PMPY_DLPACK_COPIED) != 0;
  }
  return tensor;
}

// The capsule stays unconsumed, so that its own destructor frees the export.
static PmpyTensor* view_dlpack(PyObject* object) {
  PyObject* method = PyObject_GetAttr(object, dlpack_name);
  PyObject* capsule = method ? PyObject_Call(method, no_arguments, versioned_please) : NULL;
  if (method && !capsule && PyErr_ExceptionMatches(PyExc_TypeError)) {
    PyErr_Clear();
    capsule = PyObject_CallNoArgs(method);
  }
  Py_XDECREF(method);
  PmpyTensor* tensor = NULL;
  if (PyCapsule_IsValid(capsule, PMPY_DLPACK_VERSIONED)) {
    tensor = view_versioned(PyCapsule_GetPointer(capsule, PMPY_DLPACK_VERSIONED), capsule);
  } else if (PyCapsule_IsValid(capsule, PMPY_DLPACK_LEGACY)) {
    const PmpyDlpackLegacy* managed = PyCapsule_GetPointer(capsule, PMPY_DLPACK_LEGACY);
    tensor = pmpy_tensor_new(&managed->tensor, capsule);
  } else if (capsule) {
    pmpy_refuse("its __dlpack__() returned %.80R, not an unused DLPack capsule", capsule);
  }
  Py_XDECREF(capsule);
  return tensor;
}

static void delete_export(PmpyDlpackVersioned* managed) {
  if (managed->deleter) {
    managed->deleter(managed);
  }
}

static void destroy_export(PyObject* capsule) {
  delete_export(PyCapsule_GetPointer(capsule, NULL));
}

// Returns NULL if `table` has no version that we know.
static const PmpyDlpackExchange* exchange_api(PyObject* table) {
  const PmpyDlpackExchange* api = PyCapsule_GetPointer(table, PMPY_DLPACK_EXCHANGE);
  while (api && api->major != PMPY_DLPACK_MAJOR) {
    api = api->older;
  }
  if (!api) {
    PyErr_Clear();
  }
  return api;
}

// Ten times as fast as torch's __dlpack__(), which also refuses tensors that require gradients.
static PmpyTensor* view_exchange(PyObject* object, PyObject* table) {
  const PmpyDlpackExchange* api = exchange_api(table);
  if (!api) {
    return view_dlpack(object);
  }
  PmpyDlpackVersioned* managed = NULL;
  if (api->export_tensor(object, &managed) != 0) {
    return NULL;
  }
  PyObject* owner = PyCapsule_New(managed, NULL, destroy_export);
  if (!owner) {
    delete_export(managed);
    return NULL;
  }
  PmpyTensor* tensor = view_versioned(managed, owner);
  Py_DECREF(owner);
  return tensor;
}

static bool is_one_of(const char* format, const char* letters) {
  return format[0] != '\0' && format[1] == '\0' && strchr(letters, format[0]) != NULL;
}

// Returns the pushmesh_dtype_code of a format of the struct module, or -1.
static int dtype_code(const char* format) {
  if (*format == '@' || *format == '=' || *format == (PY_LITTLE_ENDIAN ? '<' : '>')) {
    ++format;
  }
  if (is_one_of(format, "BHILQNc")) {
    return PUSHMESH_DTYPE_UINT;
  }
  if (is_one_of(format, "bhilqn")) {
    return PUSHMESH_DTYPE_INT;
  }
  if (is_one_of(format, "efd")) {
    return PUSHMESH_DTYPE_FLOAT;
  }
  if (*format == 'Z' && is_one_of(format + 1, "fd")) {
    return PUSHMESH_DTYPE_COMPLEX;
  }
  return is_one_of(format, "?") ? PUSHMESH_DTYPE_BOOL : -1;
}

static PmpyTensor* describe_buffer(const Py_buffer* buffer, PyObject* owner) {
  const int code = dtype_code(buffer->format);
  if (code < 0 || buffer->itemsize <= 0) {
    pmpy_refuse("its elements (format '%s') are not numbers in this machine's byte order",
                buffer->format);
    return NULL;
  }
  int64_t strides[PyBUF_MAX_NDIM];
  for (int axis = 0; axis < buffer->ndim; ++axis) {
    if (buffer->shape[axis] > 1 && buffer->strides[axis] % buffer->itemsize != 0) {
      pmpy_refuse("its strides are not whole elements: use a contiguous copy");
      return NULL;
    }
    strides[axis] = buffer->strides[axis] / buffer->itemsize;
  }
  const pushmesh_tensor view = {.data = buffer->buf,
                                .device = {PUSHMESH_DEVICE_CPU, 0},
                                .ndim = buffer->ndim,
                                .dtype = {(uint8_t)code, (uint8_t)(buffer->itemsize * 8), 1},
                                .shape = buffer->shape,
                                .strides = strides};
  PmpyTensor* tensor = pmpy_tensor_new(&view, owner);
  if (tensor) {
    tensor->read_only = buffer->readonly != 0;
  }
  return tensor;
}

// A memoryview of our own holds the export, so that a bytearray cannot be resized under us.
static PmpyTensor* view_buffer(PyObject* object) {
  PyObject* owner = PyMemoryView_FromObject(object);
  PmpyTensor* tensor = NULL;
  Py_buffer buffer;
  if (owner && PyObject_GetBuffer(owner, &buffer, PyBUF_RECORDS_RO) == 0) {
    tensor = describe_buffer(&buffer, owner);
    PyBuffer_Release(&buffer);
  }
  Py_XDECREF(owner);
  return tensor;
}

// The start of PyArray_Descr and of PyArrayObject, as they are compiled into every extension for
// NumPy 1 and 2.
typedef struct NumpyDtype {
  PyObject base;
  PyObject* scalar_type;
  char kind;
  char letter;
  char byte_order;
  char unused;
  int number;
} NumpyDtype;

typedef struct NumpyArray {
  PyObject base;
  void* data;
  int ndim;
  int64_t* shape;
  int64_t* strides;  // In bytes.
  PyObject* viewed;
  const NumpyDtype* dtype;
  int flags;
} NumpyArray;

enum { NUMPY_C_CONTIGUOUS = 0x1, NUMPY_WRITEABLE = 0x400, NUMPY_LAST_BUILT_IN = 23 };

// Returns 0 bits for all but plain integers and floats.
static pushmesh_dtype array_dtype(const NumpyDtype* dtype) {
  static const uint8_t bits[128] = {['b'] = 8,  ['B'] = 8,  ['h'] = 16, ['H'] = 16, ['e'] = 16,
                                    ['i'] = 32, ['I'] = 32, ['f'] = 32, ['l'] = 64, ['L'] = 64,
                                    ['q'] = 64, ['Q'] = 64, ['d'] = 64};
  const int code = dtype->kind == 'f'   ? PUSHMESH_DTYPE_FLOAT
                   : dtype->kind == 'i' ? PUSHMESH_DTYPE_INT
                                        : PUSHMESH_DTYPE_UINT;
  const bool plain = (unsigned)dtype->number <= NUMPY_LAST_BUILT_IN &&
                     (dtype->byte_order == '=' || dtype->byte_order == '|');
  return (pushmesh_dtype){(uint8_t)code, plain ? bits[dtype->letter & 127] : 0, 1};
}

// NumPy remembers the device of memory that it took from DLPack, such as a pinned tensor's.
static bool views_foreign_memory(const NumpyArray* array) {
  while (array->viewed && Py_TYPE(array->viewed) == array->base.ob_type) {
    array = (NumpyArray*)array->viewed;
  }
  return array->viewed && PyCapsule_CheckExact(array->viewed);
}

// Five times as fast as __dlpack__(), to which it leaves all but contiguous arrays of plain
// numbers.
static PmpyTensor* view_array(PyObject* object) {
  const NumpyArray* array = (NumpyArray*)object;
  const pushmesh_tensor view = {.data = array->data,
                                .device = {PUSHMESH_DEVICE_CPU, 0},
                                .ndim = array->ndim,
                                .dtype = array_dtype(array->dtype),
                                .shape = array->shape};
  if (view.dtype.bits == 0 || !(array->flags & NUMPY_C_CONTIGUOUS) || views_foreign_memory(array)) {
    return view_dlpack(object);
  }
  PmpyTensor* tensor = pmpy_tensor_new(&view, object);
  if (tensor) {
    tensor->read_only = !(array->flags & NUMPY_WRITEABLE);
  }
  return tensor;
}

static bool answers_no(PyObject* object, PyObject* method) {
  PyObject* answer = PyObject_CallMethodObjArgs(object, method, NULL);
  const bool no = answer == Py_False;
  Py_XDECREF(answer);
  return no;
}

// torch negates and conjugates lazily, by bits that DLPack cannot express.
static bool memory_holds_values(PyObject* object, const PmpyTensor* tensor) {
  return answers_no(object, is_neg_name) &&
         (tensor->view.dtype.code != PUSHMESH_DTYPE_COMPLEX || answers_no(object, is_conj_name));
}

static PmpyTensor* view_by(PyObject* object, PyObject* protocols) {
  PyObject* table = PyTuple_GetItem(protocols, EXCHANGE_API);
  PmpyTensor* tensor = NULL;
  if (PyTuple_GetItem(protocols, IS_NUMPY) == Py_True) {
    tensor = view_array(object);
  } else if (table != Py_None) {
    tensor = view_exchange(object, table);
  } else if (PyTuple_GetItem(protocols, HAS_DLPACK) == Py_True) {
    tensor = view_dlpack(object);
  }
  if (tensor && PyTuple_GetItem(protocols, IS_TORCH) == Py_True &&
      !memory_holds_values(object, tensor)) {
    Py_DECREF((PyObject*)tensor);
    return NULL;
  }
  const bool interrupted = !tensor && PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception);
  if (tensor || interrupted || !PyObject_CheckBuffer(object)) {
    return tensor;
  }
  PyErr_Clear();
  return view_buffer(object);
}

PmpyTensor* pmpy_view(PyObject* object) {
  if (pmpy_tensor_check(object)) {
    return pmpy_tensor_new(&((PmpyTensor*)object)->view, object);
  }
  PyObject* protocols = protocols_of(object);
  PmpyTensor* tensor = protocols ? view_by(object, protocols) : NULL;
  Py_XDECREF(protocols);
  return tensor;
}

// Whether `now` has other elements than the loan. Its strides count in units of 1 / `scale`
// elements.
static bool differs(const PmpyTensor* loan, const pushmesh_tensor* now, int64_t scale) {
  const pushmesh_tensor* then = &loan->view;
  if (now->ndim != then->ndim) {
    return true;
  }
  bool empty = false;
  bool elsewhere = (uintptr_t)now->data + now->byte_offset != (uintptr_t)then->data;
  for (int axis = 0; axis < then->ndim; ++axis) {
    if (now->shape[axis] != then->shape[axis]) {
      return true;
    }
    empty = empty || then->shape[axis] == 0;
    elsewhere |= then->shape[axis] > 1 && now->strides[axis] != scale * then->strides[axis];
  }
  return elsewhere && !empty;
}

static bool array_has_moved(const PmpyTensor* loan) {
  const NumpyArray* array = (NumpyArray*)loan->source;
  const pushmesh_tensor now = {
      .data = array->data, .ndim = array->ndim, .shape = array->shape, .strides = array->strides};
  return differs(loan, &now, loan->view.dtype.bits / 8);
}

static bool tensor_differs(const PmpyTensor* loan, const pushmesh_tensor* now) {
  return memcmp(&now->dtype, &loan->view.dtype, sizeof now->dtype) != 0 || differs(loan, now, 1);
}

static bool tensor_has_moved(const PmpyTensor* loan) {
  pushmesh_tensor now;
  if (loan->describe_source) {
    return loan->describe_source(loan->source, &now) != 0 || tensor_differs(loan, &now);
  }
  PmpyTensor* again = (PmpyTensor*)pmpy_borrow(loan->source, "tensor", false);
  const bool moved = !again || tensor_differs(loan, &again->view);
  Py_XDECREF((PyObject*)again);
  return moved;
}

bool pmpy_watch_for_moves(PmpyTensor* loan) {
  PyObject* protocols = protocols_of(loan->source);
  if (!protocols) {
    return false;
  }
  if (PyTuple_GetItem(protocols, IS_NUMPY) == Py_True) {
    loan->has_moved = array_has_moved;
  } else if (PyTuple_GetItem(protocols, IS_TORCH) == Py_True) {
    const PmpyDlpackExchange* api = exchange_api(PyTuple_GetItem(protocols, EXCHANGE_API));
    loan->describe_source = api ? api->describe_tensor : NULL;
    loan->has_moved = tensor_has_moved;
  }
  Py_DECREF(protocols);
  return true;
}

// pushmesh.Tensor: a description of memory, and a reference that keeps the memory alive.
//
// Tensors that users see (from alloc, requests and collectives) are contiguous and writable. The
// binding also makes one for each argument that it borrows; those may be neither.
#ifndef PMPY_TENSOR_H
#define PMPY_TENSOR_H

#include <Python.h>
#include <stdbool.h>

#include "pushmesh/status.h"
#include "pushmesh/tensor.h"

enum { PMPY_MAX_DIMENSIONS = 64 };

/// The stream on which another library uses a GPU tensor.
typedef struct PmpyConsumer {
  uint64_t stream;
  PyObject* keeper;  ///< Keeps the stream alive, or is None. NULL if there is no consumer.
} PmpyConsumer;

typedef struct PmpyTensor {
  PyVarObject base;
  pushmesh_tensor view;  ///< With explicit strides, and no byte offset.
  PyObject* owner;
  PyObject* source;  ///< For a loan, the argument, which knows its stream and may be resized.
  /// For a prepared loan whose source can give its memory up; see pmpy_watch_for_moves().
  bool (*has_moved)(const struct PmpyTensor* loan);
  int (*describe_source)(void* source, pushmesh_tensor* view);  ///< For has_moved, or NULL.
  struct PmpyOp* filler;  ///< For GPU memory, the operation in flight that it is a destination of.
  pushmesh_status fill_status;  ///< Of a filler that was dropped, for the next consumer.
  pushmesh_error* fill_error;
  PmpyConsumer interface_user;  ///< The last to read its CUDA Array Interface.
  bool read_only;
  bool copied;        ///< For a loan, that it has a copy of its source's values.
  bool destination;   ///< For a loan of GPU memory, whether the operation fills it.
  int64_t extents[];  ///< The shape, the strides, and room for the strides in bytes.
} PmpyTensor;

/// Adds the type to `module`. Returns -1 on failure.
int pmpy_tensor_init(PyObject* module);

/// Returns a Tensor with a copy of `view` and a new reference to `owner`.
PmpyTensor* pmpy_tensor_new(const pushmesh_tensor* view, PyObject* owner);

/// Returns a Tensor with a copy of the elements of a contiguous one on the host.
PmpyTensor* pmpy_tensor_copy(const PmpyTensor* tensor);

bool pmpy_tensor_check(PyObject* object);

/// Returns the size of the tensor's elements in bytes.
Py_ssize_t pmpy_tensor_bytes(const PmpyTensor* tensor);

/// Returns the shape of `view` as a tuple.
PyObject* pmpy_shape_tuple(const pushmesh_tensor* view);

PyObject* pmpy_number_list(const int64_t* numbers, uint64_t count);

PyObject* pmpy_dtype_text(pushmesh_dtype dtype);

/// Tensor.__dlpack__; see export.c.
PyObject* pmpy_export_dlpack(PyObject* self, PyObject* const* arguments, Py_ssize_t count,
                             PyObject* keywords);

/// The device that consumers are told.
pushmesh_device pmpy_export_device(const PmpyTensor* tensor);

/// Tensor.__cuda_array_interface__.
PyObject* pmpy_export_cuda_array(PyObject* self, void* closure);

/// Tensor.__array__. NumPy prefers the buffer protocol, but would wrap a GPU tensor as an object.
PyObject* pmpy_export_array(PyObject* self, PyObject* arguments, PyObject* keywords);

/// The buffer protocol; see export.c.
int pmpy_export_buffer(PyObject* self, Py_buffer* buffer, int flags);

#endif

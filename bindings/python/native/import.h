// Views other libraries' tensors without copying them.
#ifndef PMPY_IMPORT_H
#define PMPY_IMPORT_H

#include "tensor.h"

/// Returns -1 on failure.
int pmpy_import_init(void);

/// Returns 1 if `object` offers DLPack or the buffer protocol, 0 if not, and -1 on failure.
int pmpy_is_tensor(PyObject* object);

/// Returns a new Tensor that views `object` and keeps its memory alive. If `object` cannot be
/// viewed as it is, the result is NULL, with an exception set if its exporter gave a reason.
PmpyTensor* pmpy_view(PyObject* object);

/// Sets the `has_moved` of a loan from torch or NumPy, whose tensors can be resized or given other
/// memory even while they are exported. It may return true with an exception set.
bool pmpy_watch_for_moves(PmpyTensor* loan);

#endif

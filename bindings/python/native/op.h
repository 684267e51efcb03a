// Operations as capsules that keep their tensors alive for as long as the library may touch them.
#ifndef PMPY_OP_H
#define PMPY_OP_H

#include <Python.h>
#include <stdbool.h>

#include "pushmesh/op.h"

typedef struct PmpyOp {
  pushmesh_op* handle;
  PyObject* loans;  ///< A tuple of PmpyTensorList.loans, or NULL. Their shapes outlast the end.
  pushmesh_stream stream;  ///< What it follows; the device is -1 if nothing.
  bool returned;           ///< It has ended, and let go of the loans' memory.
  struct PmpyOp* next_orphan;
} PmpyOp;

typedef struct PmpyOptions {
  pushmesh_op_options given;  ///< To the library.
  PyObject* stream;           ///< The call's argument, for pmpy_follow_stream().
} PmpyOptions;

/// Reads (flags, priority, timeout, tag, name, group, stream), optionally followed by (queue,
/// queue_tag).
bool pmpy_read_op_options(PyObject* tuple, PmpyOptions* read);

/// Takes over an operation that has just been submitted, and returns its capsule. With
/// PUSHMESH_OP_WILL_WAIT it first waits for the end, and cancels the operation if interrupted.
PyObject* pmpy_op_adopt(pushmesh_op* handle, const PmpyOptions* options, PyObject* loans);

/// Returns the operation in `capsule`, or NULL with an exception set.
PmpyOp* pmpy_op_get(PyObject* capsule);

#endif

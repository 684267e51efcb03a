// Operations as capsules that keep their tensors alive for as long as the library may touch them.
#ifndef PMPY_OP_H
#define PMPY_OP_H

#include <Python.h>
#include <stdbool.h>

#include "pushmesh/node.h"
#include "pushmesh/op.h"

typedef struct PmpyOp {
  pushmesh_op* handle;
  PyObject* loans;  ///< A tuple of PmpyTensorList.loans, or NULL. Their shapes outlast the end.
  pushmesh_stream stream;  ///< What it follows; the device is -1 if nothing.
  bool returned;           ///< It has ended, and let go of the loans' memory.
  bool fills;              ///< It has been the `filler` of a Tensor.
  bool told;               ///< The application has been given its outcome, or has cancelled it.
  bool dropped;            ///< Its capsule has gone.
  int waiters;             ///< Threads that use it without the GIL. It is not freed meanwhile.
  struct PmpyOp* next_orphan;
  const pushmesh_node* sender;  ///< For a delivery; see delivery.h. It is only compared.
  struct PmpyOp* previous_delivery;
  struct PmpyOp* next_delivery;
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

/// Returns false with an exception set if the operation failed or has not ended. The caller need
/// not hold its capsule.
bool pmpy_op_succeeds(PmpyOp* op, double timeout);

/// Returns the operation in `capsule`, or NULL with an exception set.
PmpyOp* pmpy_op_get(PyObject* capsule);

#endif

// Cuts a wait into slices, between which Python's signal handlers run:
//
//   PmpyWait wait = pmpy_wait_begin(timeout);
//   do {
//     status = a call with wait.slice as its time-out, made without the GIL;
//   } while (pmpy_wait_again(&wait, status, &error));
#ifndef PMPY_WAIT_H
#define PMPY_WAIT_H

#include <Python.h>
#include <stdbool.h>

#include "pushmesh/status.h"

/// How long Ctrl-C may go unnoticed. The library spins at the start of every slice, so much shorter
/// ones would keep an idle node busy.
#define PMPY_SLICE_SECONDS 0.2

typedef struct PmpyWait {
  double whole;     ///< The time-out that the caller asked for.
  double slice;     ///< The time-out for the next call.
  double deadline;  ///< Seconds on the library's clock, or negative for none.
} PmpyWait;

PmpyWait pmpy_wait_begin(double timeout);

/// Returns true, having cleared `error`, if only the slice ran out. If the whole wait did, or a
/// signal handler raised, it returns false with an exception set.
bool pmpy_wait_again(PmpyWait* wait, pushmesh_status status, pushmesh_error** error);

/// Lets other threads run for a moment.
void pmpy_nap(long microseconds);

#endif

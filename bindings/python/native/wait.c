#include "wait.h"

#include <time.h>

#include "error.h"
#include "pushmesh/system.h"

static double now(void) { return (double)pushmesh_clock_ns() * 1e-9; }

static double slice_of(double left) {
  return left < 0 || left > PMPY_SLICE_SECONDS ? PMPY_SLICE_SECONDS : left;
}

PmpyWait pmpy_wait_begin(double timeout) {
  return (PmpyWait){
      .whole = timeout, .slice = slice_of(timeout), .deadline = timeout < 0 ? -1 : now() + timeout};
}

bool pmpy_wait_again(PmpyWait* wait, pushmesh_status status, pushmesh_error** error) {
  if (status != PUSHMESH_TIMEOUT || PyErr_CheckSignals() < 0) {
    return false;
  }
  if (wait->deadline >= 0) {
    const double left = wait->deadline - now();
    if (left <= 0) {
      pmpy_raise_timeout(*error, wait->whole);
      return false;
    }
    wait->slice = slice_of(left);
  }
  pushmesh_error_release(*error);
  *error = NULL;
  return true;
}

void pmpy_nap(long microseconds) {
  PyThreadState* thread = PyEval_SaveThread();
  nanosleep(&(struct timespec){.tv_nsec = 1000 * microseconds}, NULL);
  PyEval_RestoreThread(thread);
}

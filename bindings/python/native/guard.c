// Objects whose destruction means that a request will get no answer.
#include "calls.h"
#include "handle.h"

// In C, since a __del__ that ran for every request would now and then swallow a KeyboardInterrupt.
static void fail_if_unanswered(PyObject* capsule) {
  PyObject* request = PyCapsule_GetPointer(capsule, NULL);
  PyObject* unanswered = PyCapsule_GetContext(capsule);
  if (PySet_Discard(unanswered, request) > 0) {
    pushmesh_request_fail(pmpy_handle_get(PMPY_REQUEST, request), NULL, NULL);
  }
  Py_DECREF(unanswered);
  Py_DECREF(request);
}

PyObject* pmpy_request_guard(PyObject* request, PyObject* unanswered) {
  if (!pmpy_handle_get(PMPY_REQUEST, request) || PySet_Add(unanswered, request) < 0) {
    return NULL;
  }
  PyObject* capsule = PyCapsule_New(request, NULL, fail_if_unanswered);
  if (capsule) {
    Py_INCREF(request);
    PyCapsule_SetContext(capsule, Py_NewRef(unanswered));
  }
  return capsule;
}

// The interpreter drops a `for` loop's iterator while the exception that ends the loop is still
// set. Only a destructor in C sees it: Python hides it from __del__ and from generators.
static void report_unwinding(PyObject* capsule) {
  PyObject* callback = PyCapsule_GetPointer(capsule, NULL);
  if (PyErr_Occurred()) {
    PyObject* type = NULL;
    PyObject* value = NULL;
    PyObject* traceback = NULL;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    PyObject* result = PyObject_CallFunctionObjArgs(callback, value, NULL);
    if (!result) {
      PyErr_WriteUnraisable(callback);
    }
    Py_XDECREF(result);
    PyErr_Restore(type, value, traceback);
  }
  Py_DECREF(callback);
}

PyObject* pmpy_on_unwind(PyObject* callback) {
  PyObject* capsule = PyCapsule_New(callback, NULL, report_unwinding);
  if (capsule) {
    Py_INCREF(callback);
  }
  return capsule;
}

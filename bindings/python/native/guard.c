// An object whose destruction shows that an exception has ended a server's loop.
#include "calls.h"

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

#include "error.h"

#include <stdarg.h>

static PyObject* from_status;
static PyObject* from_slice;
static PyObject* invalid_argument;

PyObject* pmpy_import(const char* module, const char* name) {
  PyObject* imported = PyImport_ImportModule(module);
  if (!imported) {
    return NULL;
  }
  PyObject* attribute = PyObject_GetAttrString(imported, name);
  Py_DECREF(imported);
  return attribute;
}

int pmpy_error_init(void) {
  from_status = pmpy_import("pushmesh._errors", "from_status");
  from_slice = from_status ? pmpy_import("pushmesh._errors", "from_slice") : NULL;
  invalid_argument = from_slice ? pmpy_import("pushmesh._errors", "InvalidArgument") : NULL;
  return invalid_argument ? 0 : -1;
}

static void raise_made(PyObject* exception) {
  if (exception) {
    PyErr_SetObject((PyObject*)Py_TYPE(exception), exception);
    Py_DECREF(exception);
  }
}

void pmpy_raise_timeout(const pushmesh_error* error, double whole) {
  raise_made(PyObject_CallFunction(from_slice, "yd", pushmesh_error_message(error), whole));
}

PyObject* pmpy_raise(pushmesh_status status, pushmesh_error* error) {
  if (!PyErr_Occurred()) {
    const pushmesh_role role = pushmesh_error_peer_role(error);
    raise_made(
        PyObject_CallFunction(from_status, "iyzi", status,
                              error ? pushmesh_error_message(error) : pushmesh_status_name(status),
                              role == PUSHMESH_ROLE_NONE ? NULL : pushmesh_role_name(role),
                              pushmesh_error_peer_rank(error)));
  }
  pushmesh_error_release(error);
  return NULL;
}

void pmpy_raise_closed(const char* message) {
  raise_made(PyObject_CallFunction(from_status, "iyzi", PUSHMESH_CLOSED, message, NULL, -1));
}

PyObject* pmpy_refuse(const char* format, ...) {
  PyErr_Clear();
  va_list arguments;
  va_start(arguments, format);
  PyErr_FormatV(invalid_argument, format, arguments);
  va_end(arguments);
  return NULL;
}

PyObject* pmpy_take_exception(void) {
  PyObject* type = NULL;
  PyObject* value = NULL;
  PyObject* traceback = NULL;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  Py_XDECREF(type);
  Py_XDECREF(traceback);
  return value ? value : Py_NewRef(Py_None);
}

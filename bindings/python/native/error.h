// Turns the library's errors, and the binding's own, into Python exceptions.
#ifndef PMPY_ERROR_H
#define PMPY_ERROR_H

#include <Python.h>

#include "pushmesh/status.h"

/// Returns `name` from one of the package's Python modules, or NULL with an exception set.
PyObject* pmpy_import(const char* module, const char* name);

/// Looks up the exception classes. Returns -1 on failure.
int pmpy_error_init(void);

/// Raises `error`, unless an exception (an interrupt) is set already. Frees it and returns NULL.
PyObject* pmpy_raise(pushmesh_status status, pushmesh_error* error);

/// Raises the `error` that ended the last slice of a wait as the time-out of the `whole` wait.
void pmpy_raise_timeout(const pushmesh_error* error, double whole);

/// Raises Closed with a message of the binding's own.
void pmpy_raise_closed(const char* message);

/// Raises InvalidArgument in place of any exception that is set, and returns NULL. The format is
/// that of PyUnicode_FromFormat().
PyObject* pmpy_refuse(const char* format, ...);

/// Clears the exception that is set and returns it, or returns None if there is none.
PyObject* pmpy_take_exception(void);

#endif

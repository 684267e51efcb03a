// The type pushmesh.Reply; pmpy_make_reply() in calls.h makes one.
#ifndef PMPY_REPLY_H
#define PMPY_REPLY_H

#include <Python.h>

/// Adds the type to `module`. Returns -1 on failure.
int pmpy_reply_init(PyObject* module);

#endif

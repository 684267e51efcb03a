// The base of pushmesh.Request, whose destruction means that a request will get no answer. It is in
// C for speed, and since a __del__ that ran for every request would now and then swallow a
// KeyboardInterrupt.
#ifndef PMPY_HELD_REQUEST_H
#define PMPY_HELD_REQUEST_H

#include <Python.h>

typedef struct PmpyHeldRequest {
  PyObject base;
  PyObject* handle;      ///< The request's capsule.
  PyObject* server;      ///< The pushmesh.Server.
  PyObject* unanswered;  ///< The server's set, which has `handle` until the request is answered.
  PyObject* slots;       ///< The server's registered buffers, into which the tensors may point.
  PyObject* tensors;     ///< Their list, once it has been asked for.
} PmpyHeldRequest;

/// Adds the type to `module`. Returns -1 on failure.
int pmpy_held_request_init(PyObject* module);

/// Returns an instance of `type`, a subclass, for a capsule that `server` has just received.
PyObject* pmpy_held_request_new(PyTypeObject* type, PyObject* server, PyObject* handle);

/// Returns `object` if it is a request of `server`, or else raises InvalidArgument.
PmpyHeldRequest* pmpy_held_request_of(PyObject* server, PyObject* object);

#endif

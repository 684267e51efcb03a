// Statuses, numbers, text and option structs.

// A failure raises. Success returns None, or the function's one output.
%typemap(in, numinputs=0) pushmesh_error** error (pushmesh_error* _global_error = NULL) {
  $1 = &_global_error;
}
%typemap(out) pushmesh_status {
  if ($1 != PUSHMESH_OK) {
    pmpy_raise($1, _global_error);
    SWIG_fail;
  }
  $result = Py_NewRef(Py_None);
}

%define RETURN(value)
  Py_DECREF($result);
  $result = value;
  if (!$result) SWIG_fail;
%enddef

%define OUTPUT(type, parameter, make)
%typemap(in, numinputs=0) type* parameter (type output = 0) { $1 = &output; }
%typemap(argout) type* parameter { RETURN(make) }
%enddef

OUTPUT(uint64_t, index, PyLong_FromUnsignedLongLong(*$1))
OUTPUT(uint64_t, bytes, PyLong_FromUnsignedLongLong(*$1))
OUTPUT(int32_t, descriptor, PyLong_FromLong(*$1))
OUTPUT(char*, json, PyUnicode_FromString(*$1); pushmesh_string_release(*$1))
OUTPUT(char*, report, PyUnicode_FromString(*$1); pushmesh_string_release(*$1))

// SWIG's own conversions raise TypeError or OverflowError, and do not name the argument.
%typemap(in) int32_t {
  if (!pmpy_read_int32($input, "$1_name", &$1)) SWIG_fail;
}
%typemap(in) uint64_t {
  if (!pmpy_read_uint64($input, "$1_name", &$1)) SWIG_fail;
}
%typemap(in) double learning_rate {
  if (!pmpy_read_double($input, "lr", &$1)) SWIG_fail;
}
%typemap(in) double timeout {
  if (!pmpy_read_timeout($input, &$1)) SWIG_fail;
}
%typemap(in) const char* {
  if (!pmpy_read_text($input, "$1_name", (const char**)&$1)) SWIG_fail;
}
%typemap(in) const char* message {
  $1 = NULL;
  if ($input != Py_None && !pmpy_read_text($input, "message", (const char**)&$1)) SWIG_fail;
}
%typemap(freearg) const char*, const char* message "";

%typemap(in) const pushmesh_op_options* options (PmpyOptions _global_options) {
  if (!pmpy_read_op_options($input, &_global_options)) SWIG_fail;
  $1 = &_global_options.given;
}
%typemap(in) PmpyOptions* (PmpyOptions read) {
  if (!pmpy_read_op_options($input, &read)) SWIG_fail;
  $1 = &read;
}

// (type, index).
%typemap(in) pushmesh_device {
  if (!PyArg_ParseTuple($input, "ii", &$1.type, &$1.id)) SWIG_fail;
}

%typemap(in) const pushmesh_stream* (pushmesh_stream stream) {
  if (!pmpy_read_stream($input, &stream)) SWIG_fail;
  $1 = &stream;
}

// Addresses.
%typemap(in) void* flag, const void* flag, void* sequence, const void* sequence {
  $1 = PyLong_AsVoidPtr($input);
  if (PyErr_Occurred()) SWIG_fail;
}

// (reduction, schedule, compression, prescale, postscale).
%typemap(in) const pushmesh_reduce_options* reduce (pushmesh_reduce_options how) {
  PyObject* prescale = NULL;
  PyObject* postscale = NULL;
  how = (pushmesh_reduce_options){.size = sizeof how,
                                  .flags = PUSHMESH_REDUCE_PRESCALE | PUSHMESH_REDUCE_POSTSCALE};
  if (!PyArg_ParseTuple($input, "iiiOO", &how.reduction, &how.schedule, &how.compression, &prescale,
                        &postscale) ||
      !pmpy_read_double(prescale, "prescale", &how.prescale) ||
      !pmpy_read_double(postscale, "postscale", &how.postscale)) {
    SWIG_fail;
  }
  $1 = &how;
}

// None, or (tag or None, min_workers), optionally followed by the queue to wake.
%typemap(in) const pushmesh_receive_options* options (pushmesh_receive_options options) {
  if ($input != Py_None) {
    PyObject* tag = NULL;
    PyObject* min_workers = NULL;
    PyObject* wake = NULL;
    if (!PyArg_UnpackTuple($input, "options", 2, 3, &tag, &min_workers, &wake)) SWIG_fail;
    options = (pushmesh_receive_options){.size = sizeof options, .match_tag = tag != Py_None};
    if (options.match_tag && !pmpy_read_uint64(tag, "tag", &options.tag)) SWIG_fail;
    if (!pmpy_read_int32(min_workers, "min_workers", &options.min_workers)) SWIG_fail;
    if (wake && !(options.wake = pmpy_handle_get(PMPY_QUEUE, wake))) SWIG_fail;
    $1 = &options;
  }
}

// A Tensor from pmpy_borrow(), which the caller keeps for as long as the library needs it.
%typemap(in) const pushmesh_tensor* tensor {
  if (!pmpy_tensor_check($input)) SWIG_exception_fail(SWIG_TypeError, "expected a Tensor");
  $1 = &((PmpyTensor*)$input)->view;
}

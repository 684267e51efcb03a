// Arrays. An input is a tuple, which no other thread can change while the GIL is released. For an
// output Python gives the capacity, and gets a list.

%define ALLOCATE(array, count)
  array = PyMem_Calloc(count, sizeof *array);
  if (!array) {
    PyErr_NoMemory();
    SWIG_fail;
  }
%enddef

%define READ_TUPLE(array, count, read_item)
  if (PyTuple_Size($input) < 0) SWIG_fail;
  count = (uint64_t)PyTuple_Size($input);
  ALLOCATE(array, count)
  for (uint64_t i = 0; i < count; ++i) {
    PyObject* item = PyTuple_GetItem($input, (Py_ssize_t)i);
    if (!(read_item)) SWIG_fail;
  }
%enddef

%typemap(in) (pushmesh_op* const* ops, uint64_t count) (PyObject* given = NULL) {
  given = $input;
  READ_TUPLE($1, $2, pmpy_op_get(item) && pmpy_op_enter(pmpy_op_get(item)) &&
                         ($1[i] = pmpy_op_get(item)->handle))
}
%typemap(freearg) (pushmesh_op* const* ops, uint64_t count) {
  for (uint64_t i = 0; $1 && i < $2 && $1[i]; ++i) {
    pmpy_op_leave(pmpy_op_get(PyTuple_GetItem(given$argnum, (Py_ssize_t)i)));
  }
  PyMem_Free($1);
}
%typemap(in) const int32_t* workers (uint64_t _global_workers = 0) {
  READ_TUPLE($1, _global_workers, pmpy_read_int32(item, "a worker", &$1[i]))
}
%typemap(in) (const uint64_t* keys, uint64_t count) {
  READ_TUPLE($1, $2, pmpy_read_uint64(item, "a key", &$1[i]))
  if ($2 != _global_workers) {
    pmpy_refuse("each slot needs a worker and a key, but there are %zu workers and %zu keys",
                (size_t)_global_workers, (size_t)$2);
    SWIG_fail;
  }
}
%typemap(in) (const int32_t* ranks, uint64_t count) {
  READ_TUPLE($1, $2, pmpy_read_int32(item, "a rank", &$1[i]))
}
%typemap(in) (const int64_t* splits, uint64_t split_count) {
  READ_TUPLE($1, $2, pmpy_read_int64(item, "a split", &$1[i]))
}
%typemap(freearg) const int32_t* workers, (const uint64_t* keys, uint64_t count),
    (const int32_t* ranks, uint64_t count), (const int64_t* splits, uint64_t split_count) {
  PyMem_Free($1);
}

%typemap(in) (int32_t* ranks, uint64_t capacity) {
  if (!pmpy_read_uint64($input, "capacity", &$2)) SWIG_fail;
  ALLOCATE($1, $2)
}
%typemap(argout) (int32_t* ranks, uint64_t capacity) {
  PyObject* list = PyList_New(0);
  for (uint64_t i = 0; list && i < result && i < $2; ++i) {
    PyObject* item = PyLong_FromLong($1[i]);
    if (!item || PyList_Append(list, item) < 0) Py_CLEAR(list);
    Py_XDECREF(item);
  }
  RETURN(list)
}
%typemap(freearg) (int32_t* ranks, uint64_t capacity) { PyMem_Free($1); }

%define OUTPUT_ARRAY(parameter, make_item)
%typemap(in) (parameter, uint64_t capacity, uint64_t* count) (uint64_t count = 0) {
  if (!pmpy_read_uint64($input, "capacity", &$2)) SWIG_fail;
  ALLOCATE($1, $2)
  $3 = &count;
}
%typemap(argout) (parameter, uint64_t capacity, uint64_t* count) {
  PyObject* list = PyList_New(0);
  for (uint64_t i = 0; i < *$3; ++i) {
    // Every item is made even after a failure, since making it is what takes ownership.
    PyObject* item = make_item;
    if (list && (!item || PyList_Append(list, item) < 0)) Py_CLEAR(list);
    Py_XDECREF(item);
  }
  RETURN(list)
}
%typemap(freearg) (parameter, uint64_t capacity, uint64_t* count) { PyMem_Free($1); }
%enddef

OUTPUT_ARRAY(pushmesh_request** requests, pmpy_handle_wrap(PMPY_REQUEST, $1[i]))
OUTPUT_ARRAY(pushmesh_completion* completions, PyLong_FromUnsignedLongLong($1[i].tag))

// Tables: their declarations as dicts, and the operations that take tensors.
#include <stddef.h>

#include "arguments.h"
#include "call.h"
#include "calls.h"
#include "error.h"
#include "handle.h"

typedef enum FieldType { UINT64, INT32, DOUBLE, DTYPE } FieldType;

typedef struct Field {
  const char* name;  // As Python spells it.
  FieldType type;
  size_t offset;
} Field;

static const Field fields[] = {
    {"width", UINT64, offsetof(pushmesh_table_options, width)},
    {"dtype", DTYPE, offsetof(pushmesh_table_options, dtype)},
    {"flags", INT32, offsetof(pushmesh_table_options, flags)},
    {"update", INT32, offsetof(pushmesh_table_options, update)},
    {"consistency", INT32, offsetof(pushmesh_table_options, consistency)},
    {"staleness", INT32, offsetof(pushmesh_table_options, staleness)},
    {"init", INT32, offsetof(pushmesh_table_options, initializer)},
    {"seed", UINT64, offsetof(pushmesh_table_options, seed)},
    {"init_mean", DOUBLE, offsetof(pushmesh_table_options, init_mean)},
    {"init_scale", DOUBLE, offsetof(pushmesh_table_options, init_scale)},
    {"lr", DOUBLE, offsetof(pushmesh_table_options, learning_rate)},
    {"weight_decay", DOUBLE, offsetof(pushmesh_table_options, weight_decay)},
    {"momentum", DOUBLE, offsetof(pushmesh_table_options, momentum)},
    {"dampening", DOUBLE, offsetof(pushmesh_table_options, dampening)},
    {"lr_decay", DOUBLE, offsetof(pushmesh_table_options, learning_rate_decay)},
    {"initial_accumulator_value", DOUBLE, offsetof(pushmesh_table_options, initial_accumulator)},
    {"beta1", DOUBLE, offsetof(pushmesh_table_options, beta1)},
    {"beta2", DOUBLE, offsetof(pushmesh_table_options, beta2)},
    {"eps", DOUBLE, offsetof(pushmesh_table_options, epsilon)},
    {"stated", INT32, offsetof(pushmesh_table_options, stated)},
    {"stated_flags", INT32, offsetof(pushmesh_table_options, stated_flags)},
    {"copies", UINT64, offsetof(pushmesh_table_options, copies)},
};

enum { FIELD_COUNT = sizeof fields / sizeof *fields };

static PyObject* field_value(const Field* field, const pushmesh_table_options* declaration) {
  const void* at = (const char*)declaration + field->offset;
  switch (field->type) {
    case UINT64:
      return PyLong_FromUnsignedLongLong(*(const uint64_t*)at);
    case INT32:
      return PyLong_FromLong(*(const int32_t*)at);
    case DOUBLE:
      return PyFloat_FromDouble(*(const double*)at);
    default:
      return pmpy_dtype_text(*(const pushmesh_dtype*)at);
  }
}

static bool read_field(const Field* field, PyObject* value, pushmesh_table_options* declaration) {
  void* at = (char*)declaration + field->offset;
  const char* text = NULL;
  switch (field->type) {
    case UINT64:
      return pmpy_read_uint64(value, field->name, at);
    case INT32:
      return pmpy_read_int32(value, field->name, at);
    case DOUBLE:
      return pmpy_read_double(value, field->name, at);
    default:
      return pmpy_read_text(value, field->name, &text) && pmpy_read_dtype(text, at);
  }
}

static PyObject* to_dict(const pushmesh_table_options* declaration) {
  PyObject* dict = PyDict_New();
  for (int i = 0; dict && i < FIELD_COUNT; ++i) {
    PyObject* value = field_value(&fields[i], declaration);
    if (!value || PyDict_SetItemString(dict, fields[i].name, value) < 0) {
      Py_CLEAR(dict);
    }
    Py_XDECREF(value);
  }
  return dict;
}

static bool from_dict(PyObject* dict, pushmesh_table_options* declaration) {
  bool good = true;
  for (int i = 0; good && i < FIELD_COUNT; ++i) {
    PyObject* value = PyMapping_GetItemString(dict, fields[i].name);
    good = value && read_field(&fields[i], value, declaration);
    Py_XDECREF(value);
  }
  return good;
}

PyObject* pmpy_table_defaults(int32_t update) {
  pushmesh_table_options declaration = {.size = sizeof declaration};
  pushmesh_error* error = NULL;
  const pushmesh_status status = pushmesh_table_defaults(update, &declaration, &error);
  return status == PUSHMESH_OK ? to_dict(&declaration) : pmpy_raise(status, error);
}

PyObject* pmpy_table_declaration(pushmesh_table* table) {
  const pushmesh_table_options* declaration = pushmesh_table_describe(table);
  // It is only read after the opening has succeeded, or after a fork.
  return declaration ? to_dict(declaration) : pmpy_raise(PUSHMESH_CLOSED, NULL);
}

PyObject* pmpy_open_table(pushmesh_worker* worker, const char* name, PyObject* declaration,
                          PmpyOptions* options) {
  pushmesh_table_options declared = {.size = sizeof declared};
  pushmesh_table* handle = NULL;
  PmpyCall call = {.options = options};
  if ((declaration == Py_None || from_dict(declaration, &declared)) && pmpy_call_begin(&call)) {
    call.status =
        pushmesh_worker_open_table(worker, name, declaration == Py_None ? NULL : &declared, &handle,
                                   &options->given, &call.handle, &call.error);
  }
  PyObject* op = pmpy_call_end(&call);
  if (!op) {
    pushmesh_table_release(handle);
    return NULL;
  }
  return Py_BuildValue("NN", pmpy_handle_wrap(PMPY_TABLE, handle), op);
}

// A dense table has None for keys.
static bool lend_keys(PmpyCall* call, PyObject* keys, const char* name,
                      const pushmesh_tensor** view) {
  *view = keys == Py_None ? NULL : pmpy_call_lend(call, keys, name, false);
  return keys == Py_None || *view != NULL;
}

static bool lend_rows(PmpyCall* call, PyObject* keys, PyObject* values,
                      const pushmesh_tensor** key_view) {
  if (lend_keys(call, keys, "keys", key_view)) {
    call->input = pmpy_call_lend(call, values, "values", false);
  }
  return call->input != NULL;
}

PyObject* pmpy_table_pull(pushmesh_table* table, PyObject* keys, PyObject* out,
                          PmpyOptions* options) {
  PmpyCall call = {.options = options};
  const pushmesh_tensor* pulled = NULL;
  if (lend_keys(&call, keys, "keys", &pulled) && pmpy_call_output(&call, out) &&
      pmpy_call_begin(&call)) {
    call.status =
        pushmesh_table_pull(table, pulled, call.output, &options->given, &call.handle, &call.error);
  }
  return pmpy_call_end(&call);
}

typedef pushmesh_status (*Writer)(pushmesh_table*, const pushmesh_tensor*, const pushmesh_tensor*,
                                  const pushmesh_op_options*, pushmesh_op**, pushmesh_error**);

static PyObject* write_rows(Writer writer, pushmesh_table* table, PyObject* keys, PyObject* values,
                            PmpyOptions* options) {
  PmpyCall call = {.options = options};
  const pushmesh_tensor* pushed = NULL;
  if (lend_rows(&call, keys, values, &pushed) && pmpy_call_begin(&call)) {
    call.status = writer(table, pushed, call.input, &options->given, &call.handle, &call.error);
  }
  return pmpy_call_end(&call);
}

PyObject* pmpy_table_push(pushmesh_table* table, PyObject* keys, PyObject* values,
                          PmpyOptions* options) {
  return write_rows(pushmesh_table_push, table, keys, values, options);
}

PyObject* pmpy_table_assign(pushmesh_table* table, PyObject* keys, PyObject* values,
                            PmpyOptions* options) {
  return write_rows(pushmesh_table_assign, table, keys, values, options);
}

PyObject* pmpy_table_push_pull(pushmesh_table* table, PyObject* keys, PyObject* values,
                               PyObject* pull_keys, PyObject* out, PmpyOptions* options) {
  PmpyCall call = {.options = options};
  const pushmesh_tensor* pushed = NULL;
  const pushmesh_tensor* pulled = NULL;
  if (lend_rows(&call, keys, values, &pushed) &&
      lend_keys(&call, pull_keys, "pull_keys", &pulled) && pmpy_call_output(&call, out) &&
      pmpy_call_begin(&call)) {
    call.status = pushmesh_table_push_pull(table, pushed, call.input, pulled, call.output,
                                           &options->given, &call.handle, &call.error);
  }
  return pmpy_call_end(&call);
}

PyObject* pmpy_query_result(PmpyOp* op) {
  const pushmesh_table_stats* stats = pushmesh_op_table_stats(op->handle);
  if (!stats) {
    return pmpy_raise(PUSHMESH_CLOSED, NULL);  // It is only read after success, or after a fork.
  }
  // No server has 2^63 rows.
  PyObject* rows = pmpy_number_list((const int64_t*)stats->server_rows, stats->server_count);
  return Py_BuildValue("kkkNk", stats->rows, stats->bytes, stats->step, rows, stats->copies);
}

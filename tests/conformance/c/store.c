/* The verbs of the store. */
#include <inttypes.h>

#include "call.h"

static pushmesh_status declare(const Call* call, pushmesh_table_options* table,
                               pushmesh_error** error) {
  static const char* const updates[] = {"assign", "add", "sgd", "adagrad", "adam", NULL};
  static const char* const consistencies[] = {"async", "sync", "bounded", NULL};
  static const char* const initializers[] = {"constant", "uniform", "normal", NULL};
  static const char* const flags[] = {"dense",   "mean",      "maximize", "nesterov",
                                      "amsgrad", "decoupled", NULL};
  /* In the order of pushmesh_table_field. */
  static const char* const fields[] = {"width",
                                       "dtype",
                                       "update",
                                       "consistency",
                                       "staleness",
                                       "initializer",
                                       "seed",
                                       "init_mean",
                                       "init_scale",
                                       "weight_decay",
                                       "momentum",
                                       "dampening",
                                       "learning_rate_decay",
                                       "initial_accumulator",
                                       "beta1",
                                       "beta2",
                                       "epsilon",
                                       "copies",
                                       NULL};
  TRY(pushmesh_table_defaults(choice(call, "update", updates), table, error));
  for (int bit = 0; flags[bit] != NULL; ++bit) {
    table->flags |= (uint32_t)integer(call, flags[bit]) << bit;
    table->stated_flags |= (uint32_t)(text(call, flags[bit]) != NULL) << bit;
  }
  for (int bit = 0; fields[bit] != NULL; ++bit) {
    table->stated |= (uint32_t)(text(call, fields[bit]) != NULL) << bit;
  }
  table->width = (uint64_t)integer(call, "width");
  table->consistency = choice(call, "consistency", consistencies);
  table->staleness = (int32_t)integer(call, "staleness");
  table->initializer = choice(call, "initializer", initializers);
  table->seed = (uint64_t)integer(call, "seed");
  table->copies = (uint64_t)integer(call, "copies");
#define READ(field) table->field = real(call, #field, table->field)
  READ(init_mean);
  READ(init_scale);
  READ(learning_rate);
  READ(weight_decay);
  READ(momentum);
  READ(dampening);
  READ(learning_rate_decay);
  READ(initial_accumulator);
  READ(beta1);
  READ(beta2);
  READ(epsilon);
  const char* dtype = text(call, "dtype");
  return dtype != NULL ? pushmesh_dtype_parse(dtype, &table->dtype, error) : PUSHMESH_OK;
}

static const char* name_of(Call* call) {
  uint64_t size = 0;
  return bytes(call, "name", &size);
}

static pushmesh_op_options options_of(const Call* call) {
  return (pushmesh_op_options){.size = sizeof(pushmesh_op_options),
                               .timeout = real(call, "timeout", 0)};
}

static void release_table(Object* object) { pushmesh_table_release(object->handle); }

static pushmesh_status open_table(Call* call, pushmesh_error** error) {
  pushmesh_table_options declaration = {.size = sizeof declaration};
  const int declared = text(call, "update") != NULL;
  TRY(declare(call, &declaration, error));
  const pushmesh_op_options options = options_of(call);
  pushmesh_table* table = NULL;
  TRY(pushmesh_worker_open_table(target(call)->handle, name_of(call),
                                 declared ? &declaration : NULL, &table, &options, NULL, error));
  keep(call, text(call, "as"), table, release_table);
  char dtype[32];
  pushmesh_dtype_name(pushmesh_table_describe(table)->dtype, dtype, sizeof dtype);
  say(" width=%" PRIu64 " dtype=%s", pushmesh_table_describe(table)->width, dtype);
  return PUSHMESH_OK;
}

static pushmesh_status move_rows(Call* call, pushmesh_error** error) {
  pushmesh_table* table = target(call)->handle;
  const pushmesh_op_options options = options_of(call);
  const pushmesh_tensor* keys = tensors(call, "keys").views;
  const pushmesh_tensor* values = tensors(call, "values").views;
  const Tensors out = tensors(call, "out");
  if (is(call, "table_push")) {
    TRY(pushmesh_table_push(table, keys, values, &options, NULL, error));
  } else if (is(call, "table_assign")) {
    TRY(pushmesh_table_assign(table, keys, values, &options, NULL, error));
  } else if (is(call, "table_pull")) {
    TRY(pushmesh_table_pull(table, keys, out.views, &options, NULL, error));
  } else {
    const pushmesh_tensor* pull_keys = tensors(call, "pull_keys").views;
    TRY(pushmesh_table_push_pull(table, keys, values, pull_keys, out.views, &options, NULL, error));
  }
  say_memory("out", out);
  return PUSHMESH_OK;
}

static pushmesh_status set_learning_rate(Call* call, pushmesh_error** error) {
  return pushmesh_table_set_learning_rate(target(call)->handle, real(call, "learning_rate", 0),
                                          error);
}

static pushmesh_status describe(Call* call, pushmesh_error** error) {
  (void)error;
  const pushmesh_table* table = target(call)->handle;
  const pushmesh_table_options* declaration = pushmesh_table_describe(table);
  say(" seed=%" PRIu64 " maximize=%d", declaration->seed,
      (declaration->flags & PUSHMESH_TABLE_MAXIMIZE) != 0);
  say(" learning_rate=%.6f weight_decay=%.6f", pushmesh_table_learning_rate(table),
      declaration->weight_decay);
  say(" copies=%" PRIu64, declaration->copies);
  return PUSHMESH_OK;
}

static pushmesh_status leave(Call* call, pushmesh_error** error) {
  const pushmesh_op_options options = options_of(call);
  return pushmesh_table_leave(target(call)->handle, &options, NULL, error);
}

static void report_stats(Call* call) {
  const pushmesh_table_stats* stats = pushmesh_op_table_stats(call->op);
  say(" rows=%" PRIu64 " step=%" PRIu64 " copies=%" PRIu64, stats->rows, stats->step,
      stats->copies);
  say_integers("server_rows", stats->server_rows, stats->server_count);
}

static pushmesh_status query(Call* call, pushmesh_error** error) {
  const pushmesh_op_options options = options_of(call);
  TRY(pushmesh_table_query(target(call)->handle, &options, &call->op, error));
  return conclude(call, report_stats, error);
}

static pushmesh_status drop_table(Call* call, pushmesh_error** error) {
  const pushmesh_op_options options = options_of(call);
  return pushmesh_worker_drop_table(target(call)->handle, name_of(call), &options, NULL, error);
}

static pushmesh_status snapshot(Call* call, pushmesh_error** error) {
  const pushmesh_op_options options = options_of(call);
  return (is(call, "save_tables") ? pushmesh_worker_save_tables : pushmesh_worker_restore_tables)(
      target(call)->handle, name_of(call), &options, NULL, error);
}

const Verb store_verbs[] = {{"open_table", open_table},
                            {"table_push", move_rows},
                            {"table_assign", move_rows},
                            {"table_pull", move_rows},
                            {"table_push_pull", move_rows},
                            {"set_learning_rate", set_learning_rate},
                            {"table_describe", describe},
                            {"table_leave", leave},
                            {"table_query", query},
                            {"drop_table", drop_table},
                            {"save_tables", snapshot},
                            {"restore_tables", snapshot},
                            {NULL}};

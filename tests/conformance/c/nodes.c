/* The verbs of schedulers and nodes. */
#include <string.h>

#include "call.h"

static void release_scheduler(Object* object) { pushmesh_scheduler_release(object->handle); }
static void release_worker(Object* object) { pushmesh_worker_release(object->handle); }
static void release_server(Object* object) { pushmesh_server_release(object->handle); }
static void release_buffer(Object* object) { pushmesh_buffer_release(object->handle); }
static void release_hold(Object* object) { pushmesh_hold_release(object->handle); }
static void close_scheduler(Object* object) { pushmesh_scheduler_close(object->handle); }
static void close_worker(Object* object) { pushmesh_worker_close(object->handle); }
static void close_server(Object* object) { pushmesh_server_close(object->handle); }

static pushmesh_status open_with(pushmesh_config* config, Call* call, pushmesh_error** error) {
  for (int i = 0; i < call->count; ++i) {
    if (strcmp(call->keys[i], "as") != 0) {
      TRY(pushmesh_config_set(config, call->keys[i], call->values[i], error));
    }
  }
  if (is(call, "scheduler")) {
    pushmesh_scheduler* scheduler = NULL;
    TRY(pushmesh_scheduler_open(config, &scheduler, error));
    keep(call, text(call, "as"), scheduler, release_scheduler)->close = close_scheduler;
    say(" address=%s", pushmesh_scheduler_address(scheduler));
    return PUSHMESH_OK;
  }
  Object* made = NULL;
  if (is(call, "worker")) {
    pushmesh_worker* worker = NULL;
    TRY(pushmesh_worker_open(config, &worker, error));
    made = keep(call, text(call, "as"), worker, release_worker);
    made->close = close_worker;
    made->node = pushmesh_worker_node(worker);
  } else {
    pushmesh_server* server = NULL;
    TRY(pushmesh_server_open(config, &server, error));
    made = keep(call, text(call, "as"), server, release_server);
    made->close = close_server;
    made->node = pushmesh_server_node(server);
  }
  say(" rank=%d workers=%d servers=%d", pushmesh_node_rank(made->node),
      pushmesh_node_num_workers(made->node), pushmesh_node_num_servers(made->node));
  return PUSHMESH_OK;
}

static pushmesh_status open_any(Call* call, pushmesh_error** error) {
  pushmesh_config* config = NULL;
  TRY(pushmesh_config_create(&config, error));
  const pushmesh_status status = open_with(config, call, error);
  pushmesh_config_release(config);
  return status;
}

static pushmesh_status close_any(Call* call, pushmesh_error** error) {
  (void)error;
  target(call)->close(target(call));
  return PUSHMESH_OK;
}

static pushmesh_status scheduler_wait(Call* call, pushmesh_error** error) {
  return pushmesh_scheduler_wait(target(call)->handle, real(call, "timeout", -1), error);
}

static pushmesh_status transport(Call* call, pushmesh_error** error) {
  (void)error;
  static const char* const roles[] = {"none", "worker", "server", NULL};
  const char* name = pushmesh_node_transport(target(call)->node, choice(call, "role", roles),
                                             (int32_t)integer(call, "rank"));
  say(" name=%s", name != NULL ? name : "none");
  return PUSHMESH_OK;
}

static pushmesh_status tracing(Call* call, pushmesh_error** error) {
  (void)error;
  pushmesh_node_set_tracing(target(call)->node, (int32_t)integer(call, "enabled"));
  return PUSHMESH_OK;
}

static pushmesh_status barrier(Call* call, pushmesh_error** error) {
  static const char* const scopes[] = {"workers", "servers", "all", NULL};
  pushmesh_op_options options;
  TRY(read_options(call, &options, error));
  const int32_t scope = PUSHMESH_SCOPE_WORKERS + choice(call, "scope", scopes);
  return pushmesh_node_barrier(target(call)->node, scope, &options, NULL, error);
}

static pushmesh_status alloc(Call* call, pushmesh_error** error) {
  static const char* const devices[] = {"cpu", "cuda", NULL};
  call->out = tensors(call, "tensor");
  pushmesh_tensor* view = call->out.views;
  view->device.type = PUSHMESH_DEVICE_CPU + choice(call, "device", devices);
  pushmesh_buffer* buffer = NULL;
  TRY(pushmesh_node_alloc(target(call)->node, *call->out.sizes, view->device, &buffer, error));
  if (view->device.type == PUSHMESH_DEVICE_CPU) {
    memcpy(pushmesh_buffer_data(buffer), view->data, pushmesh_buffer_size(buffer));
  }
  view->data = pushmesh_buffer_data(buffer);
  keep(call, text(call, "as"), buffer, release_buffer);
  return PUSHMESH_OK;
}

static pushmesh_status read_back(Call* call, pushmesh_error** error) {
  (void)error;
  say_memory("bytes", target(call)->call->out);
  return PUSHMESH_OK;
}

static pushmesh_status hold_stream(Call* call, pushmesh_error** error) {
  const pushmesh_stream stream = {.handle = (uint64_t)integer(call, "stream")};
  pushmesh_hold* hold = NULL;
  TRY(pushmesh_stream_hold(&stream, &hold, error));
  keep(call, text(call, "as"), hold, release_hold);
  return PUSHMESH_OK;
}

const Verb node_verbs[] = {{"scheduler", open_any},
                           {"worker", open_any},
                           {"server", open_any},
                           {"close", close_any},
                           {"scheduler_wait", scheduler_wait},
                           {"transport", transport},
                           {"tracing", tracing},
                           {"barrier", barrier},
                           {"alloc", alloc},
                           {"read", read_back},
                           {"hold_stream", hold_stream},
                           {NULL}};

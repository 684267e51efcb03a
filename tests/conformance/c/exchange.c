/* The verbs of an exchange, on both sides. */
#include <inttypes.h>

#include "call.h"

static void report_replies(Call* call) {
  say_memory("pull", call->out);
  say(" meta=");
  const pushmesh_reply* reply = NULL;
  for (uint64_t i = 0; (reply = pushmesh_op_reply(call->op, i)) != NULL; ++i) {
    say("%s", i == 0 ? "" : ",");
    say_bytes(reply->meta, reply->meta_size);
  }
  reply = pushmesh_op_reply(call->op, 0);
  say_integers("rows", reply->rows, reply->pull_count);
  say_integers("trace", reply->trace, reply->traced ? 8 : 0);
}

static pushmesh_status push_pull(Call* call, pushmesh_error** error) {
  uint64_t count = 0;
  const int32_t* servers = ranks(call, text(call, "server") != NULL ? "server" : "servers", &count);
  call->in = tensors(call, "push");
  const uint64_t pull_count = list(call, "pull").count;
  Tensors* out = &call->out;
  out->views = allocate(call, count * pull_count * sizeof *out->views);
  out->sizes = allocate(call, count * pull_count * sizeof *out->sizes);
  pushmesh_exchange* exchanges = allocate(call, count * sizeof *exchanges);
  for (uint64_t i = 0; i < count; ++i) {
    pushmesh_exchange* one = &exchanges[i];
    *one = (pushmesh_exchange){.server = servers[i], .push = call->in.views};
    one->push_keys = (const uint64_t*)integers(call, "push_keys", &one->push_count);
    one->pull_keys = (const uint64_t*)integers(call, "pull_keys", &one->pull_count);
    one->meta = bytes(call, "meta", &one->meta_size);
    one->push_count = call->in.count;
    one->pull_count = pull_count;
    one->pull = out->views + out->count;
    const Tensors pull = tensors(call, "pull");
    for (uint64_t j = 0; j < pull_count; ++j, ++out->count) {
      out->views[out->count] = pull.views[j];
      out->sizes[out->count] = pull.sizes[j];
    }
  }
  pushmesh_op_options options;
  TRY(read_options(call, &options, error));
  TRY(pushmesh_worker_push_pull(target(call)->handle, exchanges, count, &options, &call->op,
                                error));
  return conclude(call, report_replies, error);
}

static void release_request(Object* object) { pushmesh_request_release(object->handle); }

static pushmesh_receive_options selection(const Call* call) {
  return (pushmesh_receive_options){.size = sizeof(pushmesh_receive_options),
                                    .tag = (uint64_t)integer(call, "tag"),
                                    .match_tag = text(call, "tag") != NULL,
                                    .min_workers = (int32_t)integer(call, "min_workers")};
}

static void report_request(Call* call, pushmesh_request* request) {
  keep(call, text(call, "as"), request, release_request);
  const pushmesh_request_info* info = pushmesh_request_describe(request);
  say(" worker=%d tag=%" PRIu64 " priority=%d allow_short=%d meta=", info->worker, info->tag,
      info->priority, (info->flags & PUSHMESH_OP_ALLOW_SHORT) != 0);
  say_bytes(info->meta, info->meta_size);
  say_tensors("push", info->push, info->push_count, 1);
  say_integers("push_keys", info->push_keys, info->push_count);
  say_tensors("pull", info->pull, info->pull_count, 0);
  say_integers("pull_keys", info->pull_keys, info->pull_count);
}

static pushmesh_status receive(Call* call, pushmesh_error** error) {
  const pushmesh_receive_options options = selection(call);
  pushmesh_request* request = NULL;
  TRY(pushmesh_server_receive(target(call)->handle, &options, real(call, "timeout", -1), &request,
                              error));
  report_request(call, request);
  return PUSHMESH_OK;
}

static pushmesh_status respond_and_receive(Call* call, pushmesh_error** error) {
  const pushmesh_receive_options options = selection(call);
  Object* answered = named(text(call, "request"));
  pushmesh_request* request = answered->handle;
  const Tensors given = tensors(call, "tensors");
  pushmesh_request_info reply = {.push = given.views, .push_count = given.count};
  reply.meta = bytes(call, "meta", &reply.meta_size);
  if (integer(call, "echo") != 0) {
    reply = *pushmesh_request_describe(request);
  }
  const pushmesh_status status = pushmesh_server_respond_and_receive(
      target(call)->handle, &request, reply.push, reply.push_count, reply.meta, reply.meta_size,
      &options, real(call, "timeout", -1), NULL, error);
  answered->handle = status == PUSHMESH_OK ? NULL : request;
  TRY(status);
  report_request(call, request);
  return PUSHMESH_OK;
}

static pushmesh_status get_batch(Call* call, pushmesh_error** error) {
  const pushmesh_receive_options options = selection(call);
  const List names = list(call, "as");
  pushmesh_request** requests =
      (pushmesh_request**)allocate(call, names.count * sizeof(pushmesh_request*));
  uint64_t count = 0;
  TRY(pushmesh_server_get_batch(target(call)->handle, &options, real(call, "timeout", -1), requests,
                                names.count, &count, error));
  say(" workers=");
  for (uint64_t i = 0; i < count; ++i) {
    keep(call, names.items[i], requests[i], release_request);
    say("%s%d", i == 0 ? "" : ",", pushmesh_request_describe(requests[i])->worker);
  }
  return PUSHMESH_OK;
}

static pushmesh_status respond(Call* call, pushmesh_error** error) {
  const Tensors reply = tensors(call, "tensors");
  uint64_t size = 0;
  const char* meta = bytes(call, "meta", &size);
  return pushmesh_request_respond(target(call)->handle, reply.views, reply.count, meta, size, NULL,
                                  NULL, error);
}

static pushmesh_status echo(Call* call, pushmesh_error** error) {
  const pushmesh_request_info* info = pushmesh_request_describe(target(call)->handle);
  return pushmesh_request_respond(target(call)->handle, info->push, info->push_count, info->meta,
                                  info->meta_size, NULL, NULL, error);
}

static pushmesh_status fail(Call* call, pushmesh_error** error) {
  uint64_t size = 0;
  return pushmesh_request_fail(target(call)->handle, bytes(call, "message", &size), error);
}

static pushmesh_status register_buffer(Call* call, pushmesh_error** error) {
  uint64_t count = 0;
  const int32_t* workers = ranks(call, "workers", &count);
  const uint64_t* keys = (const uint64_t*)integers(call, "keys", &count);
  call->out = tensors(call, "tensor");
  TRY(pushmesh_server_register_buffer(target(call)->handle, call->out.views, workers, keys, count,
                                      error));
  keep(call, text(call, "as"), NULL, NULL);
  return PUSHMESH_OK;
}

static pushmesh_status unregister_buffer(Call* call, pushmesh_error** error) {
  const Tensors buffer = named(text(call, "buffer"))->call->out;
  TRY(pushmesh_server_unregister_buffer(target(call)->handle, buffer.views, error));
  say_memory("bytes", buffer);
  return PUSHMESH_OK;
}

const Verb exchange_verbs[] = {{"push_pull", push_pull},
                               {"push_pull_many", push_pull},
                               {"receive", receive},
                               {"get_batch", get_batch},
                               {"respond", respond},
                               {"respond_and_receive", respond_and_receive},
                               {"echo", echo},
                               {"fail", fail},
                               {"register_buffer", register_buffer},
                               {"unregister_buffer", unregister_buffer},
                               {NULL}};

#include <algorithm>

#include "ops/pool/server_pool.h"
#include "submit.h"

using namespace pushmesh;
using namespace pushmesh::capi;

pushmesh_status pushmesh_worker_open(const pushmesh_config* config, pushmesh_worker** worker,
                                     pushmesh_error** error) {
  return create_node(Role::worker, config, true, worker, error);
}

pushmesh_status pushmesh_worker_start(const pushmesh_config* config, pushmesh_worker** worker,
                                      pushmesh_error** error) {
  return create_node(Role::worker, config, false, worker, error);
}

pushmesh_node* pushmesh_worker_node(pushmesh_worker* worker) { return worker; }

pushmesh_status pushmesh_worker_push_pull(pushmesh_worker* worker,
                                          const pushmesh_exchange* exchanges, uint64_t count,
                                          const pushmesh_op_options* options, pushmesh_op** op,
                                          pushmesh_error** error) {
  clear(op);
  return guarded(error, [&] {
    Node& node = *require(worker, "worker").node;
    const auto list = require_list(exchanges, count, "exchanges");
    return submit(
        node.engine(), [&] { return worker->holder(); }, options, op,
        [&](GpuCall& gpu, const CheckedOptions& /*checked*/) {
          gpu.use.pattern = DeviceUse::Pattern::exchange;
          for (const pushmesh_exchange& each : list) {
            exchange::checked_tensors(each.push, each.push_count, "push");
            exchange::checked_tensors(each.pull, each.pull_count, "pull");
            gpu.add(each.push, each.push_count);
            gpu.add(each.pull, each.pull_count);
          }
        },
        [&](const CheckedOptions& checked) -> Operation& {
          exchange::Client& client = node.exchange_client();
          return checked.prepare ? client.prepare(list, checked.submission, node.tracing())
                                 : client.submit(list, checked.submission, node.tracing());
        },
        Preparable::yes);
  });
}

const pushmesh_reply* pushmesh_op_reply(const pushmesh_op* op, uint64_t index) {
  const auto* operation =
      dynamic_cast<const exchange::PushPull*>(reinterpret_cast<const Operation*>(op));
  return operation == nullptr ? nullptr : operation->reply(index);
}

uint64_t pushmesh_worker_server_ranks(pushmesh_worker* worker, int32_t* ranks, uint64_t capacity) {
  std::vector<std::int32_t> live;
  guarded(nullptr, [&] {
    const Engine::Lock lock(require(worker, "worker").engine());
    live = worker->node->server_pool().ranks();
  });
  std::copy_n(live.begin(), ranks == nullptr ? 0 : std::min(live.size(), capacity), ranks);
  return live.size();
}

uint64_t pushmesh_worker_server_incarnation(pushmesh_worker* worker, int32_t rank) {
  std::uint64_t incarnation = 0;
  guarded(nullptr, [&] {
    const Engine::Lock lock(require(worker, "worker").engine());
    incarnation = worker->node->server_pool().incarnation(rank);
  });
  return incarnation;
}

pushmesh_status pushmesh_worker_watch_servers(pushmesh_worker* worker, const int32_t* ranks,
                                              uint64_t count, const pushmesh_op_options* options,
                                              pushmesh_op** op, pushmesh_error** error) {
  clear(op);
  return guarded(error, [&] {
    Node& node = *require(worker, "worker").node;
    const auto known = require_list(ranks, count, "ranks");
    return submit(
        node.engine(), [&] { return worker->holder(); }, options, op, no_tensors,
        [&](const CheckedOptions& checked) -> Operation& {
          if (checked.group || checked.submission.start) {
            fail(Code::invalid_argument, "watch_servers takes neither a group nor a stream");
          }
          return node.server_pool().watch(known, checked.submission);
        });
  });
}

void pushmesh_worker_close(pushmesh_worker* worker) {
  if (worker != nullptr) {
    worker->node->close();
  }
}

void pushmesh_worker_release(pushmesh_worker* worker) { release_node(worker); }

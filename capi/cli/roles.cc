#include "roles.h"

#include <algorithm>
#include <span>

#include "signals.h"

namespace pushmesh::cli {
namespace {

bool fills(const pushmesh_tensor& push, const pushmesh_tensor& pull) {
  return push.dtype.code == pull.dtype.code && push.dtype.bits == pull.dtype.bits &&
         push.dtype.lanes == pull.dtype.lanes && size_of(push) == size_of(pull);
}

Outcome answer(pushmesh_request* request) {
  const pushmesh_request_info& info = *pushmesh_request_describe(request);
  const std::span pushes(info.push, info.push_count);
  const std::span pulls(info.pull, info.pull_count);
  if (pulls.empty() || std::ranges::equal(pushes, pulls, fills)) {
    return attempt(pushmesh_request_respond, request, info.push, info.pull_count, info.meta,
                   info.meta_size, nullptr, nullptr);
  }
  return attempt(
      pushmesh_request_fail, request,
      "the built-in server sums for allreduce and otherwise echoes, so each pull needs a push of "
      "the same dtype and size; start a server of your own with `pushmesh run --serve 'COMMAND'`");
}

/// A server that is refused goes on serving, and can be asked again.
void drain(pushmesh_server* server) {
  const Outcome outcome = attempt(pushmesh_server_drain, server);
  complain(outcome.ok() ? "draining" : outcome.message + "; the server goes on");
}

}  // namespace

int run_scheduler(const NodeOptions& options) {
  const auto scheduler = make<Scheduler>(pushmesh_scheduler_open, options.config().get());
  const Interruption interruption([&] { pushmesh_scheduler_close(scheduler.get()); });
  print(fmt::format("listening at {}\n", pushmesh_scheduler_address(scheduler.get())));
  const Outcome outcome = attempt(pushmesh_scheduler_wait, scheduler.get(), no_limit);
  interruption.check();
  outcome.check();
  return 0;
}

int run_server(const NodeOptions& options) {
  const Signals held({SIGINT, SIGTERM, SIGUSR1});  // One may come before it can be acted on.
  const auto server = make<Server>(pushmesh_server_start, options.config().get());
  const Interruption interruption([&] { pushmesh_server_close(server.get()); });
  const Outcome joined =
      attempt(pushmesh_node_wait_ready, pushmesh_server_node(server.get()), no_limit);
  interruption.check();
  joined.check();
  const SignalThread draining({SIGUSR1}, [&](int /*number*/) { drain(server.get()); });

  // The library sums for allreduce by itself, for as long as the server is open.
  int status = 0;
  while (true) {
    pushmesh_request* request = nullptr;
    Outcome outcome = attempt(pushmesh_server_receive, server.get(), nullptr, no_limit, &request);
    if (outcome.ok()) {
      outcome = answer(Request(request).get());
    }
    interruption.check();
    switch (outcome.code) {
      case PUSHMESH_FINISHED:
        return status;
      case PUSHMESH_PEER_LOST:
        if (outcome.peer.role == PUSHMESH_ROLE_SCHEDULER) {
          outcome.check();  // The job has given this server up.
        }
        // receive() reports each lost worker once. One that closed before its answer is no failure.
        if (request == nullptr) {
          complain(outcome.message);
          status = failed_status;
        }
        break;
      case PUSHMESH_MISMATCH:
      case PUSHMESH_OUT_OF_MEMORY:
      case PUSHMESH_TIMEOUT:
        complain(outcome.message);  // It cost one request; the other workers still need us.
        break;
      default:
        outcome.check();
    }
  }
}

}  // namespace pushmesh::cli

// The part of Server that tells an observer who holds whom up.
#include <algorithm>

#include "ops/exchange/server.h"

namespace pushmesh::exchange {

/// A worker is late by the time that the application had to wait for it, after another had come.
void Server::note_lateness() {
  const auto arrival = [](const Request* request) { return Time(Duration(request->trace[0])); };
  if (!std::ranges::all_of(batch_, &Request::traced)) {
    return;
  }
  const Time first = arrival(std::ranges::min(batch_, {}, arrival));
  for (const Request* request : batch_) {
    context_.journal().note_arrival(
        request->worker->id(), gathering_ ? std::max(first, gathering_->since) : arrival(request),
        arrival(request));
  }
}

void Server::add_waits(Time now, monitor::Report& report) const {
  const auto age = [now](Time since) {
    return monitor::excess(monitor::nanoseconds(now), monitor::nanoseconds(since));
  };
  // The oldest in each of the stages arriving, ready and delivered.
  std::array<const Request*, 3> oldest{};
  for (const WorkerState& worker : workers_) {
    for (const Request* request : worker.open) {
      if (request->stage <= Request::Stage::delivered && !request->abandoned) {
        ++report.pending;
        const Request*& known = oldest.at(static_cast<std::size_t>(request->stage));
        known = known == nullptr || request->arrival < known->arrival ? request : known;
      }
    }
  }
  const auto add = [&](const Request* request, std::string_view reason, monitor::Stage stage) {
    if (request != nullptr) {
      report.waits.push_back(
          {.verb = "request",
           .age = age(request->since),
           .reason = fmt::format("{}; it is from {}", reason, to_string(request->worker->id())),
           .stage = stage});
    }
  };
  const auto [arriving, ready, delivered] = oldest;
  add(delivered, "the application to respond", monitor::Stage::process);
  add(ready, "the application to receive it", monitor::Stage::queue);
  if (arriving != nullptr && arriving->granted()) {
    add(arriving, "its tensors", monitor::Stage::network);
  } else {
    add(arriving, "room for its tensors", monitor::Stage::queue);
  }

  // With no request at all the server is idle, and holds nobody up.
  if (gathering_ && ready != nullptr) {
    if (std::vector<NodeId> workers = awaited(gathering_->selection); !workers.empty()) {
      report.waits.push_back({.verb = "get_batch",
                              .age = age(std::max(gathering_->since, ready->since)),
                              .reason = "a request from " + to_string(workers),
                              .nodes = std::move(workers)});
    }
  }
}

}  // namespace pushmesh::exchange

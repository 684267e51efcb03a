#include "ops/pool/drain.h"

#include <algorithm>

#include "ops/pool/messages.h"

namespace pushmesh::pool {
namespace {

void tell(Peer& worker) {
  worker.send(Service::pool, Message::draining, 0, [](Writer& /*out*/) {});
}

}  // namespace

Drain::Drain(Context& context)
    : context_(context), awaited_(static_cast<std::size_t>(context.roster().workers)) {
  context.serve(Service::pool, *this);
}

void Drain::begin() {
  context_.check_open();
  if (began_ != never) {
    return;
  }
  if (const Status objection = context_.objection_to_drain(); !objection.ok()) {
    throw Error(objection);
  }
  for (NodeId id{Role::worker, 0}; id.rank < context_.roster().workers; ++id.rank) {
    if (Peer& worker = context_.peer(id); !worker.gone() && !awaited_[id.rank]) {
      tell(worker);
      awaited_[id.rank] = true;
    }
  }
  began_ = context_.now();
  context_.note_draining(context_.peer(context_.self()));
  ++context_.activity().events;
}

bool Drain::complete() const {
  if (std::ranges::find(awaited_, true) != awaited_.end()) {
    return false;
  }
  for (NodeId id{Role::worker, 0}; id.rank < context_.roster().workers; ++id.rank) {
    if (context_.busy_with(context_.peer(id))) {
      return false;
    }
  }
  return true;
}

void Drain::on_message(Peer& from, std::uint8_t type, Reader /*body*/) {
  if (from.id().role != Role::worker || static_cast<Message>(type) != Message::released) {
    fail_malformed("a server was told that another drains");
  }
  release(from);
}

void Drain::on_departure(Peer& peer) {
  if (peer.id().role == Role::worker) {
    release(peer);
  }
}

void Drain::release(const Peer& worker) {
  awaited_[worker.id().rank] = false;
  ++context_.activity().events;
}

/// A newcomer hears of it with the link that its start-up waits for, so it never chooses this
/// server. Waiting for each would keep a server of a busy service from ever finishing.
void Drain::on_arrival(Peer& peer) {
  if (began_ != never && peer.id().role == Role::worker) {
    tell(peer);
  }
}

void Drain::add_waits(Time now, monitor::Report& report) const {
  if (began_ == never || complete()) {
    return;
  }
  std::vector<NodeId> workers;
  for (NodeId id{Role::worker, 0}; id.rank < context_.roster().workers; ++id.rank) {
    if (awaited_[id.rank]) {
      workers.push_back(id);
    }
  }
  ++report.pending;
  report.waits.push_back(
      {"drain", "", monitor::excess(monitor::nanoseconds(now), monitor::nanoseconds(began_)),
       workers.empty() ? "its last requests to be answered" : to_string(workers), workers});
}

}  // namespace pushmesh::pool

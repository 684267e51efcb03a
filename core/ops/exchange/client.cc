#include "ops/exchange/client.h"

#include <algorithm>
#include <functional>
#include <limits>

#include "ops/exchange/messages.h"

namespace pushmesh::exchange {

Client::Client(Context& context)
    : context_(context), servers_(static_cast<std::size_t>(context.roster().servers)) {
  context.serve(Service::exchange, *this);
}

PushPull& Client::submit(std::span<const pushmesh_exchange> exchanges, const Submission& submission,
                         bool traced) {
  context_.check_open();
  std::unique_ptr<PushPull> operation = spares_.take(*this);
  operation->submit(exchanges, submission, traced);
  return *operation.release();
}

PushPull& Client::prepare(std::span<const pushmesh_exchange> exchanges,
                          const Submission& submission, const std::atomic<bool>& traced) {
  context_.check_open();
  std::unique_ptr<PushPull> operation = spares_.take(*this);
  operation->prepare(exchanges, submission, traced);
  return *operation.release();
}

bool Client::can_send(const ServerState& state_of, Call& call) {
  // While the link is congested calls wait here, where an urgent one can still pass them.
  return state_of.window.open() && !call.server().congested() && call.loaded();
}

void Client::send(ServerState& state_of, Call& call, std::uint32_t id) {
  state_of.window.charge(Window::cost(call.send(id, state_of.offers)));
}

void Client::enqueue(Call& call) {
  ServerState& to = state_of(call.server());
  if (to.queued.empty() && can_send(to, call)) {
    send(to, call, sent_.insert(&call));
    return;
  }
  to.queued.insert(
      std::ranges::upper_bound(to.queued, call.priority(), std::greater{}, &Call::priority), &call);
  send_queued(call.server());
}

void Client::withdraw(Call& call) {
  std::deque<Call*>& queued = state_of(call.server()).queued;
  if (const auto entry = std::ranges::find(queued, &call); entry != queued.end()) {
    queued.erase(entry);
  }
  if (!context_.closed()) {
    send_queued(call.server());
  }
}

void Client::send_queued(Peer& server) {
  ServerState& to = state_of(server);
  while (!to.queued.empty() && can_send(to, *to.queued.front())) {
    // In this order it is in just one of the two, whatever throws.
    Call& call = *to.queued.front();
    const std::uint32_t id = sent_.insert(&call);
    to.queued.pop_front();
    send(to, call, id);
  }
}

/// Null for a call that has been cancelled and forgotten.
Call* Client::find(const Peer& server, Reader& body) {
  const auto id =
      static_cast<std::uint32_t>(body.varint(std::numeric_limits<std::uint32_t>::max()));
  Call* const* call = sent_.find(id);
  return call != nullptr && &(*call)->server() == &server ? *call : nullptr;
}

void Client::on_message(Peer& from, std::uint8_t type, Reader& body) {
  if (from.id().role != Role::server) {
    fail_malformed("a worker answered a request");
  }
  switch (static_cast<Message>(type)) {
    case Message::grant:
      if (Call* call = find(from, body)) {
        call->on_grant(body);
      }
      return;
    case Message::reply: {
      Call* call = find(from, body);
      state_of(from).window.refund(body.varint());
      state_of(from).offers.read(from, body, call != nullptr ? call->id() : 0);
      if (call != nullptr) {
        call->on_reply(body);
      }
      return send_queued(from);
    }
    case Message::recall:
      return state_of(from).offers.on_recall(from, body.varint());
    case Message::credit:
      state_of(from).window.refund(body.varint());
      return send_queued(from);
    default:
      fail_malformed("a worker was sent a server's message");
  }
}

void Client::on_arrival(Peer& peer) {
  if (peer.id().role == Role::server) {
    state_of(peer) = {};
  }
}

void Client::on_room(Peer& peer) {
  if (peer.id().role == Role::server) {
    send_queued(peer);
  }
}

void Client::on_departure(Peer& peer) {
  if (peer.id().role != Role::server) {
    return;
  }
  std::vector<Call*> calls = sent_.values();
  calls.insert(calls.end(), state_of(peer).queued.begin(), state_of(peer).queued.end());
  for (Call* call : calls) {
    if (&call->server() == &peer && !call->ended()) {
      call->on_server_gone();
    }
  }
}

}  // namespace pushmesh::exchange

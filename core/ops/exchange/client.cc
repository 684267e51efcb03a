#include "ops/exchange/client.h"

namespace pushmesh::exchange {

Client::Client(Context& context)
    : context_(context), servers_(static_cast<std::size_t>(context.roster().servers)) {
  context.serve(Service::exchange, *this);
}

[[gnu::flatten]] PushPull& Client::submit(std::span<const pushmesh_exchange> exchanges,
                                          const Submission& submission, bool traced) {
  context_.check_open();
  std::unique_ptr<PushPull> operation = spares_.take(*this);
  operation->bind(exchanges, submission);
  operation->start(submission, traced);
  return *operation.release();
}

PushPull& Client::prepare(std::span<const pushmesh_exchange> exchanges,
                          const Submission& submission, const std::atomic<bool>& traced) {
  context_.check_open();
  std::unique_ptr<PushPull> operation = spares_.take(*this);
  operation->prepare(exchanges, submission, traced);
  return *operation.release();
}

void Client::withdraw(Call& call) {
  state_of(call.server()).queued.erase(call);
  if (!context_.closed()) {
    send_queued(call.server());
  }
}

[[gnu::noinline]] void Client::send_queued(Peer& server) {
  ServerState& to = state_of(server);
  // While the link is congested calls wait here, where an urgent one can still pass them.
  while (!to.queued.empty() && to.window.open() && !server.congested() &&
         to.queued.front().loaded()) {
    // In this order it is in just one of the two, whatever throws.
    Call& call = to.queued.front();
    const std::uint32_t id = sent_.insert(&call);
    to.queued.pop_front();
    call.send(id);
  }
}

[[gnu::flatten]] void Client::on_message(Peer& from, std::uint8_t type, Reader body) {
  if (from.id().role != Role::server) {
    fail_malformed("a worker answered a request");
  }
  ServerState& state = state_of(from);
  if (static_cast<Message>(type) == Message::reply) {
    const auto header = body.fixed<ReplyHeader>();
    state.window.refund(header.credit);
    // It finds none that has been cancelled and forgotten.
    if (Call* const* call = sent_.find(header.id); call != nullptr && &(*call)->server() == &from) {
      (*call)->on_reply(header, body);
    }
  } else if (static_cast<Message>(type) == Message::credit) {
    state.window.refund(body.fixed<std::uint32_t>());
  } else {
    fail_malformed("a worker was sent a server's message");
  }
  if (!state.queued.empty()) {
    send_queued(from);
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

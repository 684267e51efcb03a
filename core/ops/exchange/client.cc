#include "ops/exchange/client.h"

#include <algorithm>

#include "engine/prepared.h"

namespace pushmesh::exchange {

PushPull::PushPull(Client& client) : Operation(client.context(), "push_pull"), client_(client) {}

void PushPull::bind(std::span<const pushmesh_exchange> exchanges, const Submission& submission) {
  lost_ = nullptr;
  calls_.resize(exchanges.size());
  for (std::size_t index = 0; index < exchanges.size(); ++index) {
    std::unique_ptr<Call>& call = calls_[index];
    if (!call) {
      call = std::make_unique<Call>(client_, *this);
    }
    call->bind(exchanges[index], submission);
    lost_ = call->server().out_of_service() ? &call->server() : lost_;
  }
}

void PushPull::start(const Submission& submission, bool traced) {
  begin(submission);
  // One extra, so that the operation cannot end while its calls are being started.
  unfinished_ = 1;
  shielded([&] {
    if (lost_ != nullptr) [[unlikely]] {
      refuse();
      return;
    }
    for (const auto& call : calls_) {
      ++unfinished_;
      call->start(traced, gated());
    }
  });
  call_ended(0);
}

[[gnu::noinline]] void PushPull::refuse() {
  note_failure(lost_->gone() ? lost_->close_status()
                             : Status(Code::peer_lost,
                                      lost_->name() + " is draining, and takes no new requests",
                                      lost_->id()));
  std::ranges::for_each(calls_, &Call::release);
}

class PushPull::PreparedCalls final : public Prepared {
 public:
  PreparedCalls(PushPull& operation, std::span<const pushmesh_exchange> exchanges,
                const Submission& submission, const std::atomic<bool>& traced)
      : Prepared(submission),
        operation_(operation),
        traced_(traced),
        exchanges_(exchanges.begin(), exchanges.end()) {
    for (pushmesh_exchange& each : exchanges_) {
      each.push = keep({each.push, each.push_count});
      each.pull = keep({each.pull, each.pull_count});
      each.push_keys = keep_list(each.push_keys, each.push_count);
      each.pull_keys = keep_list(each.pull_keys, each.pull_count);
      each.meta = keep_list(static_cast<const std::byte*>(each.meta), each.meta_size);
    }
  }

 private:
  [[gnu::flatten]] void launch() override {
    if (changed_ || !std::ranges::all_of(operation_.calls_, &Call::stays_bound)) {
      bind();
    }
    operation_.start(submission(), traced_.load(std::memory_order_relaxed));
  }
  [[gnu::noinline]] void bind() {
    changed_ = true;
    operation_.bind(exchanges_, submission());
    changed_ = false;
  }

  PushPull& operation_;
  const std::atomic<bool>& traced_;
  std::vector<pushmesh_exchange> exchanges_;
};

void PushPull::prepare(std::span<const pushmesh_exchange> exchanges, const Submission& submission,
                       const std::atomic<bool>& traced) {
  bind(exchanges, submission);
  std::ranges::for_each(calls_, &Call::release);
  prepared = std::make_unique<PreparedCalls>(*this, exchanges, submission, traced);
  forget_outcome();
}

void PushPull::proceed() {
  for (const auto& call : calls_) {
    call->proceed();
  }
}

const pushmesh_reply* PushPull::reply(std::size_t index) const {
  return succeeded() && index < calls_.size() ? &calls_[index]->reply() : nullptr;
}

std::vector<NodeId> PushPull::awaited_nodes() const {
  std::vector<NodeId> servers;
  for (const auto& call : calls_) {
    if (!call->ended() && std::ranges::find(servers, call->server().id()) == servers.end()) {
      servers.push_back(call->server().id());
    }
  }
  return servers;
}

std::string PushPull::awaited() const {
  const std::vector<NodeId> servers = awaited_nodes();
  return servers.size() == 1 ? context().peer(servers.front()).name() : to_string(servers);
}

void PushPull::call_lost(const Status& cause) {
  note_failure(cause);
  cancel(cause.code(), cause.message());
}

void PushPull::call_ended(std::uint32_t paths) {
  note_paths(paths);
  if (--unfinished_ != 0) {
    return;
  }
  if (calls_.size() != 0 && calls_[0]->timed()) {
    end_traces();
  }
  finish();
}

[[gnu::noinline]] void PushPull::end_traces() {
  const std::uint64_t now = clock_ns();
  for (const auto& call : calls_) {
    call->end_trace(now);
  }
}

void PushPull::abort() {
  for (const auto& call : calls_) {
    call->abandon();
  }
}

void PushPull::force() {
  for (const auto& call : calls_) {
    if (!call->ended()) {
      give_up_on(call->server());
    }
  }
}

void PushPull::recycle() noexcept {
  client_.take_back(std::unique_ptr<PushPull>(this),
                    std::ranges::any_of(calls_, [](const auto& call) { return call->bulky(); }));
}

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
  while (!to.queued.empty() && to.window.open() && !server.congested()) {
    auto next = to.queued.begin();
    if ((*next)->gated() && !context_.replays().empty()) {
      next = std::ranges::find_if(to.queued, &Call::replayed);
    }
    if (next == to.queued.end() || !(*next)->loaded()) {
      return;
    }
    // In this order it is in just one of the two, whatever throws.
    Call& call = **next;
    const std::uint32_t id = sent_.insert(&call);
    to.queued.erase(call);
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

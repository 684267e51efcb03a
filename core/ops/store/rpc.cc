#include "ops/store/rpc.h"

#include <utility>

#include "memory/tensor.h"
#include "transfer/preposted.h"

namespace pushmesh::store {

void MessageStream::send(const Head& head, const Payload& payload, std::int32_t priority) {
  if (peer_.gone()) {
    return;
  }
  if (peer_.awaits_link()) {
    peer_.connect();
    unsent_.push_back({{head, payload}, priority});
    return;
  }
  const std::uint64_t size = payload.size();
  if (size <= Payload::max_eager) {
    peer_.send(Service::store, Type::eager, sizeof head + size, [&](Writer& out) {
      out.fixed(head);
      out.raw(payload.bytes());
    });
    return;
  }
  Rendezvous& rendezvous = peer_.rendezvous();
  Outgoing& outgoing = sending_.emplace_back(*this, payload);
  outgoing.place = std::prev(sending_.end());
  mark_bulk();
  // What has gone wrong halfway through cannot be told to the peer.
  peer_.with_link([&](Link&) {
    outgoing.request.add(outgoing.payload.buffer());
    const Announcement announcement =
        rendezvous.announce(outgoing.request, priority,
                            rendezvous.preposted().best_fit(Service::store, outgoing.request));
    peer_.send(Service::store, Type::announced, sizeof head + 2 * max_varint_size,
               [&](Writer& out) {
                 out.fixed(head);
                 out.varint(size);
                 out.varint(announcement);
               });
  });
}

void MessageStream::on_link() {
  // Their senders were told that these have gone, so the link cannot go on without them.
  peer_.with_link([&](Link&) {
    for (const auto& [message, priority] : std::exchange(unsent_, {})) {
      send(message.head, message.payload, priority);
    }
  });
}

void MessageStream::Outgoing::advance() {
  if (MessageStream& owner = stream; !request.pending()) {
    owner.sending_.erase(place);
    owner.mark_bulk();
  }
}

void MessageStream::on_message(std::uint8_t type, Reader& body) {
  const auto head = body.fixed<Head>();
  if (static_cast<Type>(type) == Type::announced) {
    const std::uint64_t size = body.varint(max_tensor_bytes);
    on_announced(arriving_.emplace_back(static_cast<Task&>(*this), head), size, body.varint());
  } else if (static_cast<Type>(type) != Type::eager || body.left() > Payload::max_eager) {
    fail_malformed("a message of the store makes no sense");
  } else if (Payload payload(body.raw(body.left())); arriving_.empty()) {
    deliver_({head, std::move(payload)});
  } else {
    arriving_.emplace_back(static_cast<Task&>(*this), head).message.payload = std::move(payload);
  }
  advance();
}

void MessageStream::on_announced(Incoming& incoming, std::uint64_t size,
                                 Announcement announcement) {
  Rendezvous& rendezvous = peer_.rendezvous();
  RecvRequest& request = incoming.request;
  Heap& heap = context_.memory().heap();
  incoming.size = size;
  rendezvous.accept(request, Service::store, announcement, size);
  if (size <= Payload::max_eager) {
    fail_malformed("a small payload is not eager");
  }
  // A little more, since the number of distinct keys varies from batch to batch.
  std::uint64_t next = size + size / 8;
  if (request.awaits_grant()) {
    incoming.message.refusal = attempt([&] {
      request.charge = Charge(context_.memory().budget(), size);
      Block block = heap.allocate(size);
      const Buffer buffer = block.buffer();
      rendezvous.post(request, buffer, std::move(block));
    });
    if (!incoming.message.refusal.ok()) {
      rendezvous.cancel(request);
      request.clear();
      incoming.size = 0;
      return;
    }
    rendezvous.grant(request);
  } else if (const std::uint64_t capacity = request.parts[0].buffer.size; size < capacity / 4) {
    next = capacity - capacity / 8;
  } else {
    next = capacity;
  }
  // No request waits for room, so offers, in use or standing, take a sixteenth of it at most.
  if (next <= context_.memory().budget().limit() / 32 / context_.roster().workers) {
    const PrepostedBuffers::Wanted wanted{{.size = next}};
    rendezvous.preposted().offer(Service::store, {&wanted, 1}, heap, 1);
  }
}

void MessageStream::advance() {
  while (!arriving_.empty() && !arriving_.front().request.pending()) {
    auto& [message, request, size] = arriving_.front();
    if (size != 0) {
      if (!request.complete()) {
        fail_malformed("a payload has ended early");
      }
      message.payload = Payload(std::move(request.parts[0].block), size, std::move(request.charge));
    }
    Message whole = std::move(message);
    arriving_.pop_front();
    deliver_(std::move(whole));
  }
  mark_bulk();
}

void MessageStream::on_departure() {
  unsent_.clear();
  arriving_.clear();
  sending_.clear();
  mark_bulk();
}

Rpc::Rpc(Context& context)
    : context_(context),
      parts_(context.roster().founding_servers()),
      streams_(context.roster().members.size()) {
  context.serve(Service::store, *this);
}

std::vector<std::int32_t> Rpc::holders(std::int32_t part) const {
  return parts_ == 1 ? std::vector{part} : std::vector{part, other_holder(part, part)};
}

std::vector<std::int32_t> Rpc::parts_of(std::int32_t server) const {
  if (server >= parts_) {
    return {};
  }
  return parts_ == 1 ? std::vector{server}
                     : std::vector{server, (server + parts_ - parts_ / 2) % parts_};
}

bool Rpc::deals_with(const Peer& peer) const {
  const auto [role, rank] = peer.id();
  return role == Role::server ? rank < parts_
                              : role == Role::worker && context_.self().role == Role::server;
}

MessageStream& Rpc::stream_of(Peer& peer) {
  std::unique_ptr<MessageStream>& stream = slot_of(peer);
  if (!stream) {
    stream = std::make_unique<MessageStream>(context_, peer, [this, &peer](Message message) {
      const std::int32_t part = message.head.part;
      const auto [role, rank] = peer.id();
      if (part < 0 || part >= parts_ ||
          (role == Role::server && rank != part && rank != other_holder(part, part))) {
        fail_malformed("a message of the store is about the wrong part");
      }
      on_delivery(peer, std::move(message));
    });
  }
  return *stream;
}

void Rpc::on_arrival(Peer& peer) {
  if (deals_with(peer)) {
    slot_of(peer).reset();
    on_newcomer(peer);
  }
}

void Rpc::on_room(Peer& peer) {
  if (deals_with(peer) && slot_of(peer)) {
    slot_of(peer)->on_link();
  }
}

void Rpc::on_message(Peer& from, std::uint8_t type, Reader body) {
  if (!deals_with(from)) {
    fail_malformed("a store message is out of place");
  }
  stream_of(from).on_message(type, body);
}

void Rpc::on_departure(Peer& peer) {
  if (!deals_with(peer)) {
    return;
  }
  if (slot_of(peer)) {
    slot_of(peer)->on_departure();
  }
  on_gone(peer);
}

void Rpc::send_or_disconnect(Peer& to, const Head& head, Bytes payload) {
  if (const Status sent = attempt([&] { send(to, head, copy_of(payload)); }); !sent.ok()) {
    give_up(to, sent);
  }
}

void Rpc::give_up(Peer& peer, const Status& why) {
  peer.disconnect(fmt::format("this node could not send to it: {}", why.message()));
}

Head Rpc::head_of(const Status& status, Head head) const {
  const NodeId culprit = status.peer();
  head.code = status.code();
  if (context_.members().is_member(culprit)) {
    head.culprit = culprit.rank + (culprit.role == Role::server ? context_.roster().workers : 0);
  }
  return head;
}

Status Rpc::status_of(const Message& message) const {
  const Head& head = message.head;
  const std::vector<Member>& members = context_.roster().members;
  if (head.code == Code::ok || head.code > Code::internal || head.culprit >= std::ssize(members)) {
    fail_malformed("an error about a table makes no sense");
  }
  return {head.code, message.payload.text(),
          head.culprit < 0 ? NodeId{} : members[head.culprit].id};
}

Payload Rpc::copy_of(Bytes bytes) {
  Payload payload = allocate(bytes.size());
  copy_bytes(payload.data(), bytes.data(), bytes.size());
  return payload;
}

}  // namespace pushmesh::store

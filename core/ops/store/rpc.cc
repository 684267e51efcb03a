#include "ops/store/rpc.h"

#include <algorithm>
#include <utility>

#include "memory/tensor.h"

namespace pushmesh::store {
namespace {

/// Beyond this a trip to ask for a place costs too little to set memory aside for each peer.
constexpr std::uint64_t largest_useful_offer = std::uint64_t{5} << 20;

/// Offers take at most one part in so many of the budget.
constexpr std::uint64_t offers_share = 16;

/// An offer is halved after so many payloads that filled less than a quarter of it.
constexpr int small_uses_to_shrink = 8;

}  // namespace

MessageStream::MessageStream(Context& context, Peer& peer, std::uint64_t largest_offer,
                             Deliver deliver)
    : context_(context), peer_(peer), largest_offer_(largest_offer), deliver_(std::move(deliver)) {}

void MessageStream::send(const Head& head, Payload payload, std::int32_t priority) {
  if (peer_.gone()) {
    return;
  }
  if (waiting_.empty() && payload.size() <= Payload::max_eager) {
    send_eager(head, payload);
    return;
  }
  waiting_.push_back({head, std::move(payload), priority});
  send_waiting();
}

void MessageStream::send_eager(const Head& head, const Payload& payload) {
  peer_.send(Service::store, Type::eager, sizeof head + payload.size(), [&](Writer& out) {
    out.fixed(head);
    out.raw(payload.bytes());
  });
}

void MessageStream::send_waiting() {
  while (!waiting_.empty()) {
    Outgoing& next = waiting_.front();
    const std::uint64_t size = next.payload.size();
    if (size <= Payload::max_eager) {
      send_eager(next.head, next.payload);
      waiting_.pop_front();
    } else if (!target_) {
      break;
    } else if (size <= target_->size) {
      next.transfer = std::make_unique<SendRequest>(static_cast<Task&>(*this));
      next.transfer->add(next.payload.buffer(), *std::exchange(target_, std::nullopt));
      peer_.send(Service::store, Type::placed, sizeof(Head) + max_varint_size, [&](Writer& out) {
        out.fixed(next.head);
        out.varint(size);
      });
      peer_.start(*next.transfer, next.priority);
      sending_.splice(sending_.end(), waiting_, waiting_.begin());
      asked_ = false;
    } else if (std::exchange(asked_, !asked_)) {
      peer_.send(Service::store, Type::dropped, sizeof(Head),
                 [&](Writer& out) { out.fixed(next.head); });
      waiting_.pop_front();
    } else {
      target_.reset();
      peer_.send(Service::store, Type::ask, max_varint_size,
                 [&](Writer& out) { out.varint(size); });
    }
  }
  mark_bulk();
}

void MessageStream::on_message(std::uint8_t type, Reader& body) {
  switch (static_cast<Type>(type)) {
    case Type::eager: {
      const auto head = body.fixed<Head>();
      if (body.left() > Payload::max_eager) {
        fail_malformed("a message carries too much");
      }
      arriving_.push_back({{head, Payload(body.raw(body.left()))}});
      break;
    }
    case Type::placed: {
      const auto head = body.fixed<Head>();
      on_placed(head, body.varint());
      break;
    }
    case Type::dropped:
      if (refusal_.ok()) {
        fail_malformed("a payload was dropped without cause");
      }
      arriving_.push_back({{body.fixed<Head>(), {}, std::exchange(refusal_, {})}});
      break;
    case Type::ask: {
      const std::uint64_t size = body.varint(max_tensor_bytes);
      // A little more, since the number of distinct keys varies from batch to batch.
      give_place(size > largest_offer_ ? size : size + size / 8);
      break;
    }
    case Type::place:
      target_ = body.fixed<Region>();
      send_waiting();
      break;
    default:
      fail_malformed("a message has an unknown type");
  }
  advance();
}

void MessageStream::on_placed(const Head& head, std::uint64_t size) {
  const std::uint64_t capacity = offered_ ? offered_->block.buffer().size : 0;
  if (size <= Payload::max_eager || size > capacity) {
    fail_malformed("a payload does not fit its place");
  }
  arriving_.emplace_back(Message{head}, std::move(offered_), size);
  small_uses_ = size < capacity / 4 ? (small_uses_ + 1) % small_uses_to_shrink : 1;
  give_place(capacity > largest_offer_ ? 0 : small_uses_ == 0 ? capacity / 2 : capacity);
}

void MessageStream::give_place(std::uint64_t capacity) {
  if (offered_) {
    peer_.revoke(offered_->recv);
    offered_.reset();
  }
  Region region;
  try {
    if (capacity != 0) {
      auto place = std::make_unique<Place>(static_cast<Task&>(*this));
      place->charge = Charge(context_.memory().budget(), capacity);
      place->block = context_.memory().heap().allocate(capacity);
      peer_.expose(place->recv, place->block.buffer());
      region = place->recv.regions().front();
      offered_ = std::move(place);
    }
  } catch (const Error& error) {
    refusal_ = error.status();
  }
  peer_.send(Service::store, Type::place, sizeof region, [&](Writer& out) { out.fixed(region); });
}

void MessageStream::advance() {
  sending_.remove_if([](const Outgoing& each) { return !each.transfer->holds_sources(); });
  while (!arriving_.empty()) {
    auto& [message, place, size] = arriving_.front();
    if (place) {
      if (place->recv.landed() < size) {
        break;
      }
      peer_.revoke(place->recv);
      message.payload = Payload(std::move(place->block), size, std::move(place->charge));
    }
    Message whole = std::move(message);
    arriving_.pop_front();
    deliver_(std::move(whole));
  }
  mark_bulk();
}

void MessageStream::on_departure() {
  for (Incoming& incoming : arriving_) {
    if (incoming.place) {
      peer_.revoke(incoming.place->recv);
    }
  }
  if (offered_) {
    peer_.revoke(offered_->recv);
  }
  offered_.reset();
  arriving_.clear();
  waiting_.clear();
  sending_.clear();
  mark_bulk();
}

void MessageStream::mark_bulk() {
  bulk_.set(context_.activity(), !waiting_.empty() || !sending_.empty() || !arriving_.empty());
}

Rpc::Rpc(Context& context)
    : context_(context),
      peer_role_(context.self().role == Role::worker ? Role::server : Role::worker) {
  const Roster& roster = context.roster();
  for (std::int32_t rank = 0; rank < (peer_role_ == Role::server ? roster.servers : roster.workers);
       ++rank) {
    streams_.push_back(make_stream(rank));
  }
  context.serve(Service::store, *this);
}

std::unique_ptr<MessageStream> Rpc::make_stream(std::int32_t rank) {
  const std::uint64_t share = budget().limit() / offers_share / context_.roster().workers;
  return std::make_unique<MessageStream>(
      context_, peer(rank), std::min(share, largest_useful_offer),
      [this, rank](Message message) { on_delivery(rank, std::move(message)); });
}

void Rpc::on_arrival(Peer& peer) {
  if (peer.id().role == peer_role_) {
    streams_[peer.id().rank] = make_stream(peer.id().rank);
    on_newcomer(peer.id().rank);
  }
}

void Rpc::on_message(Peer& from, std::uint8_t type, Reader& body) {
  if (from.id().role != peer_role_) {
    fail_malformed("a store message is out of place");
  }
  streams_[from.id().rank]->on_message(type, body);
}

void Rpc::on_departure(Peer& peer) {
  if (peer.id().role == peer_role_) {
    streams_[peer.id().rank]->on_departure();
    on_gone(peer.id().rank);
  }
}

void Rpc::send_or_disconnect(std::int32_t rank, const Head& head, Bytes payload) {
  if (const Status sent = attempt([&] { send(rank, head, copy_of(payload)); }); !sent.ok()) {
    peer(rank).disconnect(fmt::format("this node could not send to it: {}", sent.message()));
  }
}

Head Rpc::head_of(const Status& status, Head head) const {
  const NodeId culprit = status.peer();
  head.code = status.code();
  if (context_.is_member(culprit)) {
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

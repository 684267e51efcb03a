#include "ops/store/line.h"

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

Line::Line(Mesh& mesh, Channel& peer, std::uint64_t largest_offer, Deliver deliver)
    : mesh_(mesh), peer_(peer), largest_offer_(largest_offer), deliver_(std::move(deliver)) {}

void Line::send(const Head& head, Payload payload, std::int32_t priority) {
  if (peer_.gone()) {
    return;
  }
  if (waiting_.empty() && payload.size() <= Payload::max_carried) {
    send_carried(head, payload);
    return;
  }
  waiting_.push_back({head, std::move(payload), priority});
  send_waiting();
}

void Line::send_carried(const Head& head, const Payload& payload) {
  peer_.send(Service::store, Type::carried, sizeof head + payload.size(), [&](Writer& out) {
    out.fixed(head);
    out.raw(payload.bytes());
  });
}

void Line::send_waiting() {
  while (!waiting_.empty()) {
    Outgoing& next = waiting_.front();
    const std::uint64_t size = next.payload.size();
    if (size <= Payload::max_carried) {
      send_carried(next.head, next.payload);
      waiting_.pop_front();
    } else if (!target_) {
      break;
    } else if (size <= target_->size) {
      next.transfer = std::make_unique<Transfer>(static_cast<Task&>(*this));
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

void Line::on_message(std::uint8_t type, Reader& body) {
  switch (static_cast<Type>(type)) {
    case Type::carried: {
      const auto head = body.fixed<Head>();
      if (body.left() > Payload::max_carried) {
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

void Line::on_placed(const Head& head, std::uint64_t size) {
  const std::uint64_t capacity = offered_ ? offered_->block.buffer().size : 0;
  if (size <= Payload::max_carried || size > capacity) {
    fail_malformed("a payload does not fit its place");
  }
  arriving_.emplace_back(Parcel{head}, std::move(offered_), size);
  small_uses_ = size < capacity / 4 ? (small_uses_ + 1) % small_uses_to_shrink : 1;
  give_place(capacity > largest_offer_ ? 0 : small_uses_ == 0 ? capacity / 2 : capacity);
}

void Line::give_place(std::uint64_t capacity) {
  if (offered_) {
    peer_.revoke(offered_->landing);
    offered_.reset();
  }
  Region region;
  try {
    if (capacity != 0) {
      auto place = std::make_unique<Place>(static_cast<Task&>(*this));
      place->charge = Charge(mesh_.memory().budget(), capacity);
      place->block = mesh_.memory().heap().allocate(capacity);
      peer_.expose(place->landing, place->block.buffer());
      region = place->landing.regions().front();
      offered_ = std::move(place);
    }
  } catch (const Error& error) {
    refusal_ = error.status();
  }
  peer_.send(Service::store, Type::place, sizeof region, [&](Writer& out) { out.fixed(region); });
}

void Line::advance() {
  sending_.remove_if([](const Outgoing& each) { return !each.transfer->holds_sources(); });
  while (!arriving_.empty()) {
    auto& [parcel, place, size] = arriving_.front();
    if (place) {
      if (place->landing.landed() < size) {
        break;
      }
      peer_.revoke(place->landing);
      parcel.payload = Payload(std::move(place->block), size, std::move(place->charge));
    }
    Parcel whole = std::move(parcel);
    arriving_.pop_front();
    deliver_(std::move(whole));
  }
  mark_bulk();
}

void Line::on_departure() {
  for (Incoming& incoming : arriving_) {
    if (incoming.place) {
      peer_.revoke(incoming.place->landing);
    }
  }
  if (offered_) {
    peer_.revoke(offered_->landing);
  }
  offered_.reset();
  arriving_.clear();
  waiting_.clear();
  sending_.clear();
  mark_bulk();
}

void Line::mark_bulk() {
  bulk_.set(mesh_.pulse(), !waiting_.empty() || !sending_.empty() || !arriving_.empty());
}

Endpoint::Endpoint(Mesh& mesh)
    : mesh_(mesh), peer_role_(mesh.self().role == Role::worker ? Role::server : Role::worker) {
  const Roster& roster = mesh.roster();
  for (std::int32_t rank = 0; rank < (peer_role_ == Role::server ? roster.servers : roster.workers);
       ++rank) {
    lines_.push_back(make_line(rank));
  }
  mesh.serve(Service::store, *this);
}

std::unique_ptr<Line> Endpoint::make_line(std::int32_t rank) {
  const std::uint64_t share = budget().limit() / offers_share / mesh_.roster().workers;
  return std::make_unique<Line>(
      mesh_, peer(rank), std::min(share, largest_useful_offer),
      [this, rank](Parcel parcel) { on_parcel(rank, std::move(parcel)); });
}

void Endpoint::on_arrival(Channel& peer) {
  if (peer.id().role == peer_role_) {
    lines_[peer.id().rank] = make_line(peer.id().rank);
    on_newcomer(peer.id().rank);
  }
}

void Endpoint::on_message(Channel& from, std::uint8_t type, Reader& body) {
  if (from.id().role != peer_role_) {
    fail_malformed("a store message is out of place");
  }
  lines_[from.id().rank]->on_message(type, body);
}

void Endpoint::on_departure(Channel& peer) {
  if (peer.id().role == peer_role_) {
    lines_[peer.id().rank]->on_departure();
    on_gone(peer.id().rank);
  }
}

void Endpoint::send_or_sever(std::int32_t rank, const Head& head, Bytes payload) {
  if (const Status sent = attempt([&] { send(rank, head, copy_of(payload)); }); !sent.ok()) {
    peer(rank).sever(fmt::format("this node could not send to it: {}", sent.message()));
  }
}

Head Endpoint::head_of(const Status& status, Head head) const {
  const NodeId culprit = status.peer();
  head.code = status.code();
  if (mesh_.is_member(culprit)) {
    head.culprit = culprit.rank + (culprit.role == Role::server ? mesh_.roster().workers : 0);
  }
  return head;
}

Status Endpoint::status_of(const Parcel& parcel) const {
  const Head& head = parcel.head;
  const std::vector<Member>& members = mesh_.roster().members;
  if (head.code == Code::ok || head.code > Code::internal || head.culprit >= std::ssize(members)) {
    fail_malformed("an error about a table makes no sense");
  }
  return {head.code, parcel.payload.text(), head.culprit < 0 ? NodeId{} : members[head.culprit].id};
}

Payload Endpoint::copy_of(Bytes bytes) {
  Payload payload = allocate(bytes.size());
  copy_bytes(payload.data(), bytes.data(), bytes.size());
  return payload;
}

}  // namespace pushmesh::store

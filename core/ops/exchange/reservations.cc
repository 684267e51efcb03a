#include "ops/exchange/reservations.h"

#include <algorithm>

#include "ops/exchange/messages.h"

namespace pushmesh::exchange {
namespace {

/// Beside the time that more than this takes to send, a trip does not matter.
constexpr std::uint64_t largest_pooled = std::uint64_t{16} << 20;

/// Row counts vary, so a place keeps the size of the largest push that it has had.
std::uint64_t capacity_of(const Request::Push& push) {
  return std::max(push.place.size, push.block.buffer().size);
}

}  // namespace

std::size_t Reservations::Reservation::bound() const {
  return 4 * max_varint_size + places.size() * (max_varint_size + sizeof(Region));
}

void Reservations::Reservation::write(Writer& out, std::uint64_t requests_seen) const {
  out.varint(id);
  out.fixed(static_cast<std::uint8_t>(exclusive));
  out.varint(requests_seen);
  out.varint(places.size());
  for (std::size_t index = 0; index < places.size(); ++index) {
    out.varint(places[index].key);
    out.fixed(recv.regions()[index]);
  }
}

Reservations::Reservations(Context& context, Heap& pool)
    : context_(context), pool_(pool), lists_(static_cast<std::size_t>(context.roster().workers)) {}

const Reservations::Reservation* Reservations::make(const Request& answered, std::uint64_t room) {
  std::size_t count = 0;
  std::uint64_t needed = 0;
  for (const Request::Push& push : answered.pushes) {
    count += push.eager ? 0 : 1;
    needed += push.eager || push.slot != nullptr ? 0 : capacity_of(push);
  }
  List& list = list_of(*answered.worker);
  if (count == 0 || list.size() == max_offers || needed > largest_pooled ||
      (needed != 0 && pooled_ + needed > room)) {
    return nullptr;
  }
  Reservation& made = *list.emplace_back(spares_.take());
  made.id = ++last_id_;
  made.worker = answered.worker;
  made.exclusive = made.recalled = false;
  made.places.resize(count);
  try {
    made.charge = Charge(context_.memory().budget(), needed);
    pooled_ += needed;
    Reservation::Place* place = made.places.begin();
    for (std::size_t index = 0; index < answered.pushes.size(); ++index) {
      const Request::Push& push = answered.pushes[index];
      if (push.eager) {
        continue;
      }
      if (push.slot != nullptr) {
        place->slot = push.slot;
        place->slot->offered = made.exclusive = true;
      } else {
        place->block = pool_.allocate(capacity_of(push));
      }
      place->key = answered.keys[index];
      place->buffer = place->slot != nullptr ? place->slot->buffer : place->block.buffer();
      made.worker->expose(made.recv, place++->buffer);
    }
  } catch (const Error&) {
    // The next request can ask for room, and will hear why if there is none.
    discard(list, list.end() - 1);
    return nullptr;
  }
  return &made;
}

Reservations::List::iterator Reservations::find(const Peer& worker, std::uint64_t id) {
  List& list = list_of(worker);
  const auto entry = std::ranges::find_if(list, [&](const auto& each) { return each->id == id; });
  if (entry == list.end()) {
    fail_malformed("no such offer was made");
  }
  return entry;
}

void Reservations::redeem(std::uint64_t id, Request& request) {
  const auto entry = find(*request.worker, id);
  Reservation& reservation = **entry;
  std::size_t used = 0;
  for (std::size_t index = 0; index < request.pushes.size(); ++index) {
    if (const Request::Push& push = request.pushes[index]; !push.eager) {
      const auto* place = used < reservation.places.size() ? &reservation.places[used++] : nullptr;
      if (place == nullptr || push.place.size > place->buffer.size ||
          (place->slot != nullptr && place->key != request.keys[index])) {
        fail_malformed("a request does not fit its offer");
      }
    }
  }
  if (used != reservation.places.size()) {
    fail_malformed("a request does not fill its offer");
  }
  Reservation::Place* place = reservation.places.begin();
  for (Request::Push& push : request.pushes) {
    if (!push.eager) {
      push.place = place->buffer.slice(0, push.place.size);
      push.block = std::move(place->block);
      push.slot = place++->slot;
      if (push.slot != nullptr) {
        ++push.slot->holders;
      }
    }
  }
  pooled_ -= reservation.charge.bytes();
  request.charge = std::move(reservation.charge);
  request.granted = true;
  request.worker->hand_over(reservation.recv, request.recv);
  discard(list_of(*request.worker), entry);
}

void Reservations::on_decline(const Peer& worker, std::uint64_t id) {
  discard(list_of(worker), find(worker, id));
}

void Reservations::on_departure(const Peer& worker) {
  for (List& list = list_of(worker); !list.empty();) {
    discard(list, list.end() - 1);
  }
}

void Reservations::discard(List& list, List::iterator entry) {
  Reservation& reservation = **entry;
  reservation.worker->revoke(reservation.recv);
  for (Reservation::Place& place : reservation.places) {
    place.block.reset();
    if (place.slot != nullptr) {
      std::exchange(place.slot, nullptr)->offered = false;
    }
  }
  pooled_ -= std::exchange(reservation.charge, {}).bytes();
  spares_.give(std::move(*entry));
  list.erase(entry);
  ++context_.activity().events;
}

bool Reservations::recall(const std::byte* origin) {
  bool all_back = true;
  for (const List& list : lists_) {
    for (const auto& reservation : list) {
      if (std::ranges::none_of(reservation->places, [&](const Reservation::Place& place) {
            return place.slot != nullptr && place.slot->origin == origin;
          })) {
        continue;
      }
      all_back = false;
      send_recall(*reservation);
    }
  }
  return all_back;
}

void Reservations::recall_pooled() {
  for (const List& list : lists_) {
    for (const auto& reservation : list) {
      if (reservation->charge.bytes() != 0) {
        send_recall(*reservation);
      }
    }
  }
}

void Reservations::send_recall(Reservation& reservation) {
  if (!reservation.recalled) {
    reservation.worker->send(Service::exchange, Message::recall, fixed_bound,
                             [&](Writer& out) { out.varint(reservation.id); });
    reservation.recalled = true;
  }
}

std::vector<NodeId> Reservations::recalled_from() const {
  std::vector<NodeId> workers;
  for (const List& list : lists_) {
    if (std::ranges::any_of(list, [](const auto& reservation) { return reservation->recalled; })) {
      workers.push_back(list.front()->worker->id());
    }
  }
  return workers;
}

}  // namespace pushmesh::exchange

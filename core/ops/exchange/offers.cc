#include "ops/exchange/offers.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "ops/exchange/messages.h"

namespace pushmesh::exchange {
namespace {

/// Enough for the requests that a pipeline has in flight.
constexpr std::ptrdiff_t max_pool_offers = 8;

}  // namespace

void Offers::read(Peer& server, Reader& body, std::uint32_t after) {
  const std::uint64_t id = body.varint();
  if (id == 0) {
    return;
  }
  auto vacant = std::ranges::find(offers_, 0, &Offer::id);
  if (vacant == offers_.end() && offers_.size() == max_offers) {
    fail_malformed("too many places are on offer");
  }
  Offer& offer = vacant != offers_.end() ? *vacant : offers_.emplace_back();
  offer.id = id;
  offer.after = after;
  offer.exclusive = body.fixed<std::uint8_t>() != 0;
  const std::uint64_t seen = body.varint();
  offer.keys.resize(body.varint(max_tensors));
  offer.regions.resize(offer.keys.size());
  bool overtaken = false;
  for (std::size_t index = 0; index < offer.keys.size(); ++index) {
    offer.keys[index] = body.varint();
    offer.regions[index] = body.fixed<Region>();
    overtaken = overtaken || last_use_[bucket(offer.keys[index])] > seen;
  }
  if (!offer.exclusive) {
    trim(server);
  } else if (overtaken) {
    decline(server, offer);
  }
}

/// Gives back the oldest of the server's pool memory, which no push has fitted for longest.
void Offers::trim(Peer& server) {
  const auto age = [](const Offer& offer) {
    return offer.id != 0 && !offer.exclusive ? offer.id : UINT64_MAX;
  };
  if (std::ranges::count_if(offers_, [&](const Offer& offer) { return age(offer) != UINT64_MAX; }) >
      max_pool_offers) {
    decline(server, *std::ranges::min_element(offers_, {}, age));
  }
}

void Offers::on_call_ended(std::uint32_t call) {
  for (Offer& offer : offers_) {
    offer.after = offer.after == call ? 0 : offer.after;
  }
}

void Offers::decline(Peer& server, Offer& offer) {
  server.send(Service::exchange, Message::decline, fixed_bound,
              [&](Writer& out) { out.varint(offer.id); });
  offer.id = 0;
}

void Offers::on_recall(Peer& server, std::uint64_t id) {
  const auto found = std::ranges::find(offers_, id, &Offer::id);
  if (id != 0 && found != offers_.end()) {
    decline(server, *found);
  }
}

std::uint64_t Offers::take(std::span<const Push> pushes, std::vector<Region>& regions) {
  Offer* best = nullptr;
  for (Offer& offer : offers_) {
    if (offer.id == 0 || !std::ranges::equal(offer.regions, pushes, std::greater_equal{},
                                             &Region::size, &Push::size)) {
      continue;
    }
    if (!offer.exclusive) {
      best = best == nullptr || offer.regions[0].size < best->regions[0].size ? &offer : best;
    } else if (std::ranges::equal(offer.keys, pushes, {}, {}, &Push::key)) {
      // Until its call has ended, the reply may still be read from the very slot that is on offer.
      best = offer.after == 0 ? &offer : nullptr;
      break;
    }
  }
  if (best == nullptr) {
    return 0;
  }
  regions = best->regions;
  return std::exchange(best->id, 0);
}

void Offers::note_key(Peer& server, std::uint64_t key) {
  last_use_[bucket(key)] = sent_ + 1;
  for (Offer& offer : offers_) {
    if (offer.id != 0 && offer.exclusive && std::ranges::count(offer.keys, key) != 0) {
      decline(server, offer);
    }
  }
}

}  // namespace pushmesh::exchange

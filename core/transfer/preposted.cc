#include "transfer/preposted.h"

namespace pushmesh {
namespace {

/// Beside the time that more than this takes to send, a trip does not matter.
constexpr std::uint64_t largest_offer = std::uint64_t{16} << 20;
/// Memory that a peer has left unused for so long is better given to others.
constexpr Duration longest_idle = std::chrono::seconds(10);

}  // namespace

/// What is offered cannot be taken back at once, so most of the budget is kept from offers.
std::uint64_t PrepostedBuffers::room() const {
  const std::uint64_t share = std::min(
      {prefetch_ / 2, (budget_.limit() - budget_.in_tables()) / 8, budget_.spare_room() / 2});
  return std::min(share - std::min(budget_.preposted(), share), largest_offer);
}

std::size_t PrepostedBuffers::count(Service service) const {
  return std::ranges::count_if(made_, [&](const auto& entry) { return entry->service == service; });
}

/// Returns false if the offers that stand will do.
bool PrepostedBuffers::make_way(Service service, std::span<const Wanted> wanted, std::size_t most) {
  Entry* oldest = nullptr;
  std::size_t standing = 0;
  bool covered = false;
  for (const auto& entry : made_) {
    if (entry->service == service && !entry->stamped && !entry->recalled) {
      oldest = standing++ == 0 ? entry.get() : oldest;
      covered = covered || std::ranges::equal(entry->request.parts, wanted,
                                              [](const auto& part, const Wanted& each) {
                                                return part.buffer.size >= each.buffer.size;
                                              });
    }
  }
  if (standing >= most && !covered) {
    recall(*oldest);
  }
  return standing < most || !covered;
}

void PrepostedBuffers::offer(Service service, std::span<const Wanted> wanted, Heap& heap,
                             std::size_t most, std::uint64_t stamp) {
  std::uint64_t needed = 0;
  for (const Wanted& each : wanted) {
    needed += each.buffer.data == nullptr ? each.buffer.size : 0;
  }
  Channel& channel = rendezvous_.channel_;
  if (!channel.connected() || withheld_ || made_.size() == max_offers || needed > room() ||
      (stamp == 0 && !make_way(service, wanted, most))) {
    return;
  }
  Entry* entry = nullptr;
  try {
    if (spare_.empty()) {
      made_.reserve(made_.size() + 1);
      spare_.reserve(made_.size() + 1);
      spare_.push_back(std::make_unique<Entry>(*this));
    }
    entry = made_.emplace_back(std::move(spare_.back())).get();
    spare_.pop_back();
    entry->service = service;
    entry->stamped = stamp != 0;
    entry->recalled = false;
    entry->idle = {};
    RecvRequest& request = entry->request;
    request.charge = Charge(budget_, needed, Budget::Use::preposted);
    for (const Wanted& each : wanted) {
      Block block = each.buffer.data == nullptr ? heap.try_allocate(each.buffer.size) : Block();
      const Buffer buffer = block ? block.buffer() : each.buffer;
      if (buffer.data == nullptr) {
        discard(*entry);
        return;
      }
      rendezvous_.post(request, buffer, std::move(block));
    }
    channel.send_soon(Service::transfer, TransferMessage::offer,
                      1 + (wanted.size() + 1) * (max_varint_size + sizeof(Region)),
                      [&](Writer& out) {
                        out.fixed(service);
                        out.varint(stamp);
                        for (std::size_t index = 0; index < wanted.size(); ++index) {
                          out.varint(wanted[index].key);
                          out.fixed(request.grant()[index]);
                        }
                      });
  } catch (const std::exception&) {
    // The next transfer can ask for room, and will hear why if there is none.
    if (entry != nullptr) {
      discard(*entry);
    }
  }
}

void PrepostedBuffers::recall(Entry& entry) {
  if (!std::exchange(entry.recalled, true)) {
    rendezvous_.tell(TransferMessage::recall, {entry.request.grant().front().id});
  }
}

void PrepostedBuffers::recall_all(Service service) {
  for (const auto& entry : made_) {
    if (entry->service == service) {
      recall(*entry);
    }
  }
}

void PrepostedBuffers::discard(Entry& entry) noexcept {
  rendezvous_.revoke(entry.request);
  entry.request.clear();
  const auto place = std::ranges::find(made_, &entry, &std::unique_ptr<Entry>::get);
  spare_.push_back(std::move(*place));
  made_.erase(place);
}

/// Bytes may fill it before their announcement arrives. Only a release ends it with none.
void PrepostedBuffers::Entry::advance() {
  if (request.landed() == 0) {
    owner.released_ = true;
    ++owner.rendezvous_.channel_.activity().events;
    owner.discard(*this);
  }
}

void PrepostedBuffers::claim(Service service, RegionId id, std::uint64_t size,
                             RecvRequest& request) {
  const auto found = std::ranges::find_if(
      made_, [&](const auto& entry) { return entry->request.grant().front().id == id; });
  if (found == made_.end() || (*found)->service != service || size > (*found)->request.size_) {
    fail_malformed("a transfer does not fit its offer");
  }
  rendezvous_.hand_over((*found)->request, request);
  request.charge.put_to_use();
  rendezvous_.channel_.activity().events += (*found)->recalled ? 1 : 0;
  discard(**found);
}

void PrepostedBuffers::tick(Duration elapsed) {
  withheld_ = false;
  for (const auto& entry : made_) {
    entry->idle += elapsed;
    if (entry->idle >= longest_idle && entry->request.charge.bytes() != 0) {
      recall(*entry);
    }
  }
}

void PrepostedBuffers::close() noexcept {
  made_.clear();
  spare_.clear();
  held_.clear();
}

void PrepostedBuffers::on_offer(Reader& body) {
  const auto vacant = std::ranges::find(held_, 0U, &Offer::id);
  if (vacant == held_.end() && held_.size() == max_offers) {
    fail_malformed("too many buffers are on offer");
  }
  Offer& offer = vacant != held_.end() ? *vacant : held_.emplace_back();
  offer.service = body.fixed<Service>();
  offer.stamp = body.varint();
  offer.keys.clear();
  offer.regions.clear();
  while (offer.regions.empty() || body.left() != 0) {
    offer.keys.push_back(body.varint());
    offer.regions.push_back(body.fixed<Region>());
  }
  offer.id = offer.regions.front().id;
}

bool PrepostedBuffers::fits(const Offer& offer, const SendRequest& request) {
  return std::ranges::equal(
      offer.regions, request.pieces_,
      [](const Region& region, const auto& piece) { return region.size >= piece.source.size; });
}

RegionId PrepostedBuffers::best_fit(Service service, const SendRequest& request) const {
  const Offer* best = nullptr;
  for (const Offer& offer : held_) {
    if (offer.id != 0 && offer.service == service && offer.stamp == 0 && fits(offer, request) &&
        (best == nullptr || offer.regions[0].size < best->regions[0].size)) {
      best = &offer;
    }
  }
  return best != nullptr ? best->id : 0;
}

void PrepostedBuffers::release(RegionId id) {
  if (const auto found = std::ranges::find(held_, id, &Offer::id);
      id != 0 && found != held_.end()) {
    found->id = 0;
    rendezvous_.decline(found->regions.front());
  }
}

}  // namespace pushmesh

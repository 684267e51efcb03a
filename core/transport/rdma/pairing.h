// Which of two nodes' ports a link joins. Both ends work it out from the same two lists.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "transport/rdma/ports.h"
#include "transport/transport.h"

namespace pushmesh::rdma {

/// What one end brings to a link.
struct RailOffer {
  std::span<const RailAddress> rails;
  /// Differs from link to link, so that ports which are equally good take turns.
  std::uint32_t turn = 0;
};

struct RailPair {
  std::size_t own = 0;
  std::size_t peer = 0;
};

struct Pairing {
  /// From 1 to max_rails. The first carries the link's frames.
  std::vector<RailPair> pairs;
  /// Nothing says that these ports reach each other. They do unless the network has rails.
  bool guessed = false;
};

/// Each offer has from 1 to max_ports rails. Ports of different kinds are paired only if no others
/// can be, and plan_route() then refuses them.
Pairing pair_rails(const RailOffer& own, const RailOffer& peer, Side side);

}  // namespace pushmesh::rdma

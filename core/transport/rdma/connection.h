#pragma once

#include <deque>
#include <memory>
#include <span>

#include "transport/rdma/queue_pair.h"
#include "transport/rdma/registrar.h"
#include "transport/rdma/ring.h"

namespace pushmesh::rdma {

/// All that one end of a link holds on its cards. The setup builds it, and the link uses it.
struct Connection : Immovable {
  /// With a route for each rail that the link uses.
  Connection(std::shared_ptr<Hub> node, std::span<const Route> routes)
      : hub(std::move(node)), rings(hub->device(0)), registrar(*hub, routes.size(), counters) {
    queue_pairs.emplace_back(*hub, 0, routes[0], counters);
    for (std::size_t rail = 0; rail < routes.size(); ++rail) {
      for (std::uint32_t count = 0; count < routes[rail].queue_pairs; ++count) {
        queue_pairs.emplace_back(*hub, rail, routes[rail], counters);
      }
    }
  }

  /// Records have a queue pair to themselves, so that a frame never waits for a large write.
  QueuePair& record_lane() { return queue_pairs.front(); }

  std::shared_ptr<Hub> hub;
  LinkCounters counters;
  Rings rings;
  Registrar registrar;
  std::deque<QueuePair>
      queue_pairs;  ///< After the first come those for direct writes, rail by rail.
  RemoteMemory peer_inbox;
};

}  // namespace pushmesh::rdma

#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <span>

#include "base/descriptor.h"
#include "transport/rdma/device.h"
#include "transport/rdma/hub.h"
#include "transport/rdma/protocol.h"
#include "transport/rdma/queue_pair.h"
#include "transport/rdma/registrar.h"
#include "transport/transport.h"

namespace pushmesh::rdma {

/// Which bytes of a ring are in use. Positions only grow.
struct RingSpace {
  [[nodiscard]] bool fits(std::size_t size) const {
    return head + padded(size) - tail <= ring_size;
  }

  /// Where the next record starts.
  [[nodiscard]] std::size_t offset() const { return head % ring_size; }

  std::uint64_t head = 0;
  std::uint64_t tail = 0;
};

/// A link's two rings, registered: one that the peer writes records to, and the stage, where
/// outgoing bytes wait for the card.
class Rings : Immovable {
 public:
  static constexpr std::size_t size = 2 * ring_memory;

  /// Throws, naming the limit on locked memory if that is the cause.
  explicit Rings(Device& device);

  [[nodiscard]] const std::byte* inbox() const { return memory_.get(); }
  [[nodiscard]] RemoteMemory inbox_for_peer() const;

  [[nodiscard]] std::byte* stage() const { return memory_.get() + ring_memory; }
  [[nodiscard]] ibv_sge staged(std::size_t offset, std::size_t length) const;

 private:
  struct Unmap {
    void operator()(std::byte* memory) const;
  };

  std::unique_ptr<std::byte, Unmap> memory_;
  Registration inbox_;
  Registration stage_;
};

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

/// Nothing more is said on `socket`. A card tells nobody that its peer's process has died, but the
/// end of the socket does.
std::unique_ptr<Link> make_link(std::unique_ptr<Connection> connection, Descriptor socket);

/// How long a node waits for a new link's first answers. It shrinks while none come, so that a
/// network without RDMA does not use up the join time-out, peer by peer.
class ProbePatience {
 public:
  [[nodiscard]] Duration get() const { return value_; }
  void answered() { value_ = longest; }
  void unanswered() { value_ = std::max(get() / 2, shortest); }

 private:
  static constexpr Duration longest = std::chrono::seconds(3);
  static constexpr Duration shortest = std::chrono::milliseconds(200);

  std::atomic<Duration> value_ = longest;
};

/// Connects queue pairs, and proves that each carries a write. `patience` must outlive the result.
std::unique_ptr<LinkSetup> make_setup(std::shared_ptr<Hub> hub, Side side, ProbePatience& patience);

}  // namespace pushmesh::rdma

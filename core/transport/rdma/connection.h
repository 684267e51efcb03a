#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <span>

#include "base/descriptor.h"
#include "transport/rdma/device.h"
#include "transport/rdma/hub.h"
#include "transport/rdma/protocol.h"
#include "transport/rdma/queue_pair.h"
#include "transport/rdma/registrar.h"
#include "transport/rdma/ring.h"
#include "transport/transport.h"

namespace pushmesh::rdma {

/// All that one end of a link holds on its cards. The setup builds it, and the link uses it.
struct Connection : Immovable {
  /// With a path for each rail that the link uses. The rings are registered on the first only.
  Connection(std::shared_ptr<Hub> node, std::span<const LinkRail> paths);

  /// Records have a queue pair to themselves, so that a frame never waits for a large write.
  QueuePair& record_lane() { return queue_pairs.front(); }

  /// Sets `ring` up as a large one. If memory is short, the node warns and it stays empty.
  void grow(std::optional<Ring>& ring, Access access);

  std::shared_ptr<Hub> hub;
  Device& device;  ///< Of the first rail.
  LinkCounters counters;
  Notifier notifier;
  Ring inbox{device, small_inbox, Access::destination};
  Ring stage{device, small_stage, Access::source};
  std::optional<Ring> large_inbox;
  std::optional<Ring> large_stage;
  Registrar registrar;
  /// After the first come those for direct writes, rail by rail.
  std::deque<QueuePair> queue_pairs;
  RemoteMemory peer_inbox;
};

/// Nothing more is said on `socket`. A card tells nobody that its peer's process has died, but the
/// end of the socket does.
std::unique_ptr<Link> make_link(std::unique_ptr<Connection> connection, Descriptor socket);

/// How long a node waits for a new link's first answers. It shrinks while none come, so that a
/// network without RDMA does not use up the join time-out, peer by peer.
class ProbePatience {
 public:
  explicit ProbePatience(Duration longest) : longest_(longest), value_(longest) {}

  [[nodiscard]] Duration get() const { return value_; }
  void answered() { value_ = longest_; }
  void unanswered() { value_ = std::max(get() / 2, shortest); }

 private:
  static constexpr Duration shortest = std::chrono::milliseconds(200);

  Duration longest_;
  std::atomic<Duration> value_;
};

/// What a node keeps from one link's setup to the next.
struct SetupHistory {
  std::atomic<std::uint32_t> turn = 0;
  ProbePatience matched{std::chrono::seconds(3)};
  /// For ports that are paired by a guess. On a network with rails those never answer, which must
  /// not shorten the wait for ports of one rail. It starts by outlasting one lost packet.
  ProbePatience guessed{std::chrono::milliseconds(1500)};
};

/// Connects queue pairs, and proves that each carries a write. `history` must outlive the result.
std::unique_ptr<LinkSetup> make_setup(std::shared_ptr<Hub> hub, Side side, SetupHistory& history);

}  // namespace pushmesh::rdma

#pragma once

#include <poll.h>

#include <atomic>
#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "base/descriptor.h"
#include "engine/peer.h"

namespace pushmesh {

/// Polls the linked peers of a node, at a cost that follows those which have work.
///
/// A *direct* peer is asked at every poll: one over shared memory, or over one of very few sockets.
/// Any other is visited only while it is in Activity::active. It gets there when something is sent
/// to it, when the epoll set reports its socket, or when its link gives notice; and it leaves when
/// its link has nothing more and it has no backlog and no transfer to move on.
class Poller : Immovable {
 public:
  explicit Poller(Activity& activity) : activity_(activity) {}

  [[nodiscard]] std::span<Peer* const> peers() const { return peers_; }

  /// Gives `link` to `peer`, unless memory runs out first. It is not called from inside poll().
  void add(Peer& peer, std::unique_ptr<Link> link);
  /// Must come before the peer's link starts to close, which frees its descriptor for others.
  void unwatch(Peer& peer) noexcept;
  /// Drops the peers whose links have gone. It is not called from inside poll().
  void forget_unlinked() noexcept;

  /// Returns whether anything moved.
  bool poll() {
    bool moved = false;
    for (Peer* peer : direct_) {
      moved = peer->poll(true) || moved;
    }
    return (any_indirect_ && poll_active()) || moved;
  }

  /// These two are as those of Context.
  bool arm(std::vector<pollfd>& interests);
  void disarm(std::span<const pollfd> results);

  /// Slow housekeeping for all peers.
  void tick(Duration elapsed);

 private:
  friend class PollEntry;

  /// An index in what arm() has appended, or else `no_slot`.
  using Slot = std::size_t;
  static constexpr Slot no_slot = SIZE_MAX;

  struct Source {
    std::shared_ptr<CompletionSource> source;
    std::size_t links = 0;
    Slot slot = no_slot;
  };
  struct Armed {
    PeerRef peer;
    Slot slot = no_slot;
  };

  void watch_if_many(bool sockets);
  bool watch(Peer& peer);
  void follow_interest(Peer& peer);
  void read_epoll();
  void read_notices();
  bool poll_active();

  Activity& activity_;
  std::vector<Peer*> peers_;
  std::vector<Peer*> direct_;
  bool any_indirect_ = false;

  Descriptor epoll_;                 ///< Empty until there are many descriptors.
  std::size_t watched_sockets_ = 0;  ///< Those of its members that are not direct.
  std::vector<Source> sources_;
  std::size_t sourceless_ = 0;                 ///< Links that give notice, but have no source.
  std::atomic<PollEntry*> notices_ = nullptr;  ///< A stack, on which any thread pushes.

  std::vector<Armed> armed_;
  Slot epoll_slot_ = no_slot;
};

}  // namespace pushmesh

#pragma once

#include <poll.h>

#include <cstddef>
#include <list>
#include <span>
#include <vector>

#include "base/log.h"
#include "transport/connector.h"
#include "transport/handshake.h"

namespace pushmesh {

/// Answers a node's listening sockets, and never blocks. It runs all handshakes side by side, so
/// that whatever else connects delays no peer.
class Acceptor : Immovable {
 public:
  static constexpr std::size_t max_pending = 128;

  /// `welcomes` is asked once a peer has proven itself.
  Acceptor(const Settings& settings, std::vector<const Transport*> transports, const Identity& self,
           Connector::Expects welcomes, Connector::OnLink on_link);

  /// Appends what to poll() for, and returns when to advance even if none of it is ready.
  Time watch(std::vector<pollfd>& watched) const;
  /// `results` starts with what watch() appended, after poll().
  void advance(std::span<const pollfd> results);

  /// Whether `peer` has been welcomed, and its link is not finished.
  [[nodiscard]] bool sets_up(const Identity& peer) const;
  /// Goes on only with the peers that have been welcomed.
  void stop_accepting();
  [[nodiscard]] bool idle() const { return pending_.empty(); }

 private:
  struct Pending {
    Handshake handshake;
    Time deadline;

    [[nodiscard]] bool proven() const { return handshake.stage() == Handshake::Stage::proven; }
  };

  /// Whether further connections must wait, since only proven peers could make room for them.
  [[nodiscard]] bool full() const;
  void admit(const Transport& transport);
  bool evict_unauthenticated();
  bool advance(Handshake& handshake);

  Log log_;
  Duration patience_;
  Digest key_;
  std::vector<const Transport*> transports_;
  Identity self_;
  Connector::Expects welcomes_;
  Connector::OnLink on_link_;
  std::list<Pending> pending_;  ///< Oldest first.
  Time paused_until_;
  bool warned_ = false;
};

}  // namespace pushmesh

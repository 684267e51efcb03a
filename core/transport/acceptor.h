#pragma once

#include <cstddef>
#include <list>
#include <thread>
#include <vector>

#include "transport/connector.h"
#include "transport/handshake.h"

namespace pushmesh {

/// The thread that answers a node's listening sockets. It runs all handshakes side by side, so that
/// whatever else connects delays no peer.
class Acceptor : Immovable {
 public:
  static constexpr std::size_t max_pending = 128;

  Acceptor(const Settings& settings, std::vector<const Transport*> transports, const Identity& self,
           Connector::OnLink on_link);
  ~Acceptor();

 private:
  struct Pending {
    Handshake handshake;
    Time deadline;
  };

  void run();
  void serve_round();
  void admit(const Transport& transport);
  bool evict_unauthenticated();
  bool advance(Handshake& handshake);

  Log log_;
  Duration patience_;
  Digest key_;
  std::vector<const Transport*> transports_;
  Identity self_;
  Connector::OnLink on_link_;
  std::list<Pending> pending_;  ///< Oldest first.
  Time paused_until_;
  bool warned_ = false;
  Signal stop_;
  std::thread thread_;
};

}  // namespace pushmesh

#pragma once

#include <poll.h>

#include <atomic>
#include <list>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/log.h"
#include "transport/connector.h"
#include "transport/transport.h"
#include "wire/secrets.h"

namespace pushmesh {

/// What all the dials of one node share.
struct DialResources {
  /// A transport that this node listens on.
  struct Offer {
    Offer(const char* kind, std::unique_ptr<Transport> opened)
        : name(kind), transport(std::move(opened)) {}

    const char* name;
    std::unique_ptr<Transport> transport;
    std::atomic<bool> warned = false;
  };

  Settings settings;
  Log log;
  Digest key;
  std::string reachable;               ///< A peer that has this address is dialled there first.
  std::atomic<bool> diverted = false;  ///< The last link was not made at the first address.
  std::list<Offer> offers;             ///< Best first.
};

/// The transport that reaches only nodes of this host.
inline constexpr std::string_view host_transport = "shm";

class ConnectAttempt;

/// Opens the best link to one peer that works, and never blocks.
class Dial : Immovable {
 public:
  /// `resources` and `target` must outlive it.
  Dial(DialResources& resources, const Identity& self, const Connector::Target& target);
  ~Dial();

  /// Appends what to poll() for, and returns when to advance even if none of it is ready.
  Time watch(std::vector<pollfd>& watched);
  /// `results` starts with what watch() appended, after poll(). Returns null to be watched again.
  /// Throws, with each transport's reason, if none works by the target's deadline.
  std::unique_ptr<Link> advance(std::span<const pollfd> results);

  /// Both ends have proven themselves, so the other may have its link already.
  [[nodiscard]] bool proven() const;

 private:
  /// Starts on the first transport from `offer_` on that may reach the peer.
  void try_next();
  void note_failure(const Status& why);

  DialResources& resources_;
  Identity self_;
  const Connector::Target& target_;
  std::list<DialResources::Offer>::iterator offer_;
  std::unique_ptr<ConnectAttempt> attempt_;
  Code code_ = Code::unavailable;
  std::string message_;
};

}  // namespace pushmesh

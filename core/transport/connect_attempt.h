#pragma once

#include <list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/status.h"
#include "transport/handshake.h"

namespace pushmesh {

/// One try to reach a peer over one transport. The peer's first address is the one to use, and the
/// others are dialled as well once it has failed or stayed silent. Whichever answers the handshake
/// first gets the link; the rest are dropped before they can become one.
class ConnectAttempt {
 public:
  struct Parties {
    const Transport& transport;
    const Digest& key;
    const Identity& self;
    const Identity& peer;
  };

  /// `head_start` is how long the first address may take to connect before the others are tried.
  ConnectAttempt(const Parties& parties, const std::vector<std::string>& addresses,
                 Duration head_start);

  /// Throws with each address's reason, timeout at `deadline`, or closed when `stop` is raised.
  std::unique_ptr<Link> run(Time deadline, const Signal& stop);

  /// The peer was reached, so a failure is the transport's own.
  [[nodiscard]] bool proven() const { return proven_; }
  /// It was reached at another address than its first.
  [[nodiscard]] bool diverted() const { return diverted_; }

 private:
  struct Attempt {
    std::string address;
    bool first = false;
    Time due;  ///< When to dial, or to advance the handshake, even if no socket is ready.
    Time expiry = never;
    Duration pause = std::chrono::milliseconds(2);
    Descriptor socket;  ///< While it connects.
    std::optional<Handshake> handshake;
  };

  std::unique_ptr<Link> advance(Attempt& attempt);
  std::unique_ptr<Link> step(Attempt& attempt);
  void note_failure(const Attempt& attempt, const Status& why);
  void start_others(Time when);
  std::vector<bool> wait(Time deadline, const Signal& stop) const;

  Parties parties_;
  std::list<Attempt> attempts_;
  Code code_ = Code::unavailable;
  std::string reasons_;
  bool first_connected_ = false;
  bool others_started_ = false;
  bool proven_ = false;
  bool diverted_ = false;
};

}  // namespace pushmesh

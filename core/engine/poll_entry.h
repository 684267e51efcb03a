#pragma once

#include <poll.h>

#include <atomic>
#include <cstdint>

#include "transport/link.h"

namespace pushmesh {

class Peer;
class Poller;

/// What the Poller keeps for one peer.
class PollEntry final : public LinkWatcher {
 public:
  explicit PollEntry(Peer& peer) : peer_(peer) {}

  void on_ready() noexcept override;

 private:
  friend class Poller;

  /// How the poller learns that the link has work.
  enum class Mode : std::uint8_t { direct, epoll, notice };

  Peer& peer_;
  Poller* poller_ = nullptr;
  Mode mode_ = Mode::direct;
  bool ready_ = false;        ///< The link's progress() is due.
  pollfd watched_{.fd = -1};  ///< What the epoll set has for it.
  CompletionSource* source_ = nullptr;
  std::atomic<bool> noticed_ = false;  ///< It is on the poller's stack of notices.
  PollEntry* next_ = nullptr;          ///< On that stack.
};

}  // namespace pushmesh

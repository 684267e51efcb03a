// Control messages over ZeroMQ. Nothing else calls libzmq.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/immovable.h"
#include "base/log.h"
#include "base/network.h"
#include "cluster/keys.h"
#include "cluster/listener.h"
#include "cluster/messages.h"

namespace pushmesh::control {

/// A ZeroMQ context with one socket, for one thread at a time. With a token, CURVE encrypts its
/// messages, and none passes unless both ends have that token.
class ControlSocket : Immovable {
 public:
  struct Received {
    std::string from;                ///< The connection, on a scheduler's channel.
    std::optional<Message> message;  ///< Nothing for junk.
  };

  /// A scheduler's channel.
  ControlSocket(Listener listener, std::string_view token, const Log& log);

  /// A node's channel to a numeric address. It dials once. `token_file` is for error messages. It
  /// breaks if the scheduler's host acknowledges nothing for `patience`.
  ControlSocket(const HostPort& scheduler, std::string_view token, std::string token_file,
                Duration patience = forever);

  ~ControlSocket();

  /// Sleeps until there is something to receive, a connection changes or `stop`, if any, is raised.
  /// A node's channel throws mismatch if the scheduler turns it away because of the token.
  void wait(Time deadline, const Signal* stop);

  std::optional<Received> receive();

  /// Whether wait() has seen a connection fail or break. What it had delivered can still be
  /// received.
  [[nodiscard]] bool broken() const { return broken_; }

  /// Sends from a node to its scheduler.
  void send(const Message& message);

  /// Sends one shared copy to each connection, and adds those that are gone to `unreachable`.
  void send(const std::vector<std::string>& to, const Message& message,
            std::vector<std::string>& unreachable);

 private:
  using Handle = std::unique_ptr<void, int (*)(void*)>;

  ControlSocket(int type, HostPort scheduler, std::string_view token);
  void read_monitor();
  void on_event(std::uint16_t kind, std::int32_t value);
  void check_client_keys();
  void check_token(const Signal* stop);

  bool router_;
  HostPort scheduler_;
  std::optional<CurveKeys> keys_;
  std::string token_file_;
  Log log_{LogLevel::off};
  bool broken_ = false;
  bool shaken_ = false;    ///< A handshake has succeeded.
  bool rebuffed_ = false;  ///< A connection has broken before that, for a reason yet to be found.
  bool warned_ = false;
  std::optional<UnauthenticatedConnections> unauthenticated_;
  Handle context_;
  Handle socket_;
  Handle monitor_;
  Handle zap_;  ///< Where libzmq asks whether to admit a client's key.
};

/// Throws unavailable unless enough descriptors are left to open a channel.
void require_descriptors();

/// How many connections a scheduler's hard limit on descriptors leaves room for, at most.
std::int64_t connection_capacity();

}  // namespace pushmesh::control

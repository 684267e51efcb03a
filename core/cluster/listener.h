#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>

#include "base/descriptor.h"
#include "base/network.h"

namespace pushmesh::control {

/// A scheduler's listening socket. libzmq could bind it, but not say why that fails.
struct Listener {
  Descriptor socket;
  HostPort endpoint;  ///< What nodes connect to.
};

/// Listens at an address of this host, or at localhost, as given. For any other name or address it
/// listens on every interface: what a name means here (127.0.1.1, a service, nothing yet) says
/// little about where other hosts' connections arrive.
Listener listen_at(const HostPort& wanted);

/// The same, but returns nothing if the port is taken.
std::optional<Listener> listen_if_free(const HostPort& wanted);

/// The connections that libzmq has accepted for a scheduler and that have yet to deliver a message.
/// libzmq takes any number of them, which would leave the process no descriptors.
class UnauthenticatedConnections {
 public:
  /// The limit is a quarter of the process's descriptors, and at most this.
  static constexpr std::size_t most = 1024;

  explicit UnauthenticatedConnections(std::uint16_t port);

  /// `fd` is libzmq's, which may have closed it since.
  void add(int fd);
  void remove(int fd);

  /// Has libzmq drop the oldest, down to the limit. A node that is among them dials again.
  void trim();

 private:
  struct Entry {
    int fd;
    ino_t inode;
  };

  void drop(const Entry& entry);

  std::uint16_t port_;
  std::deque<Entry> entries_;  ///< Oldest first.
  /// A number to hold a connection under, set aside for when none is free, and what fills it.
  Descriptor grip_;
  Descriptor filler_;
};

}  // namespace pushmesh::control

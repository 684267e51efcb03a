#pragma once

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

}  // namespace pushmesh::control

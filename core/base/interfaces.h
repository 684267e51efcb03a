// This host's network interfaces, and which of their addresses peers are to use.
#pragma once

#include <string>
#include <vector>

#include "base/settings.h"

namespace pushmesh {

struct Interface {
  std::string name;
  std::vector<std::string> addresses;
  bool running = true;  ///< It has an I/O thread.
  bool tunnel = false;  ///< It is point-to-point, as a VPN's is.
};

/// The interfaces that are up.
std::vector<Interface> list_interfaces();

std::string host_name();

/// The addresses at which other hosts may reach this one, likeliest first: the default route's
/// interface leads unless it is a tunnel. Loopback if there is no other.
std::vector<std::string> outward_addresses();

/// The address of the interface that has the name or address `wanted`. Throws invalid_argument.
std::string interface_address(const std::string& wanted, bool prefer_ipv6 = false);

/// The numeric addresses that this node offers its peers, best first. That is only the address of
/// `settings.interface` if that is set, and only loopback if the scheduler is named so. `source` is
/// the address from which it reaches the scheduler.
std::vector<std::string> advertised_addresses(const Settings& settings, const std::string& source);

}  // namespace pushmesh

// This host's network interfaces, and which of their addresses peers are to use.
#pragma once

#include <string>
#include <vector>

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/settings.h"

namespace pushmesh {

struct Interface {
  std::string name;
  std::vector<std::string> addresses;
};

/// The interfaces that are up.
std::vector<Interface> list_interfaces();

std::string host_name();

/// The address at which other hosts most probably reach this one: that of the default route's
/// interface, else of any interface, else loopback.
std::string outward_address();

/// The numeric address that this node's links bind and advertise: that of `settings.interface`,
/// else the one that reaches the scheduler. A scheduler's name that does not resolve yet is retried
/// until `deadline`. Throws closed when `stop` is raised.
std::string advertised_address(const Settings& settings, Time deadline, const Signal& stop);

}  // namespace pushmesh

// Host names, addresses and interfaces.
#pragma once

#include <sys/socket.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/settings.h"

namespace pushmesh {

struct Endpoint {
  std::string host;  ///< A name or a numeric address, without brackets.
  std::uint16_t port = 0;
};

/// "name:port", "1.2.3.4:port" or "[::1]:port". Throws invalid_argument.
Endpoint parse_endpoint(std::string_view text);
std::string to_string(const Endpoint& endpoint);

/// An endpoint as bind() and connect() take it.
struct SocketAddress {
  [[nodiscard]] int family() const { return storage.ss_family; }
  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }

  sockaddr_storage storage{};
  socklen_t size = 0;
};

/// Nothing if the host is a name, since looking that up could block past any deadline.
std::optional<SocketAddress> socket_address(const Endpoint& endpoint);

/// The port at this end of a socket, and at the other; 0 if there is none.
std::uint16_t local_port(int socket);
std::uint16_t remote_port(int socket);

struct Interface {
  std::string name;
  std::vector<std::string> addresses;
};

/// The interfaces that are up.
std::vector<Interface> list_interfaces();

std::string host_name();

/// Whether `host` is an IPv4 or IPv6 address rather than a name.
bool is_numeric(const std::string& host);

/// Whether `host` asks in so many words to stay on this machine: localhost, 127.x.x.x or ::1.
bool is_loopback(const std::string& host);

/// The address at which other hosts most probably reach this one: that of the default route's
/// interface, else of any interface, else loopback.
std::string outward_address();

/// The numeric address at which to reach a scheduler, IPv4 by preference. A name that does not
/// resolve yet is retried until `deadline`, and then is peer_lost. Throws closed when `stop` is
/// raised, however slow the name server is.
std::string locate_scheduler(const Endpoint& scheduler, Time deadline, const Signal& stop);

/// The numeric address that this node's links bind and advertise: that of `settings.interface`,
/// else the one that reaches the scheduler. A scheduler's name that does not resolve yet is retried
/// until `deadline`. Throws closed when `stop` is raised.
std::string advertised_address(const Settings& settings, Time deadline, const Signal& stop);

}  // namespace pushmesh

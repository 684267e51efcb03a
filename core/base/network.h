// Host names and addresses.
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

struct HostPort {
  std::string host;  ///< A name or a numeric address, without brackets.
  std::uint16_t port = 0;
};

/// "name:port", "1.2.3.4:port" or "[::1]:port". Throws invalid_argument.
HostPort parse_endpoint(std::string_view text);
std::string to_string(const HostPort& endpoint);

/// An endpoint as bind() and connect() take it.
struct SocketAddress {
  [[nodiscard]] int family() const { return storage.ss_family; }
  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }

  sockaddr_storage storage{};
  socklen_t size = 0;
};

/// Nothing if the host is a name, since looking that up could block past any deadline.
std::optional<SocketAddress> socket_address(const HostPort& endpoint);

/// The host of an IPv4 or IPv6 address, as text.
std::string numeric_host(const sockaddr* address);

/// The port at this end of a socket, and at the other; 0 if there is none.
std::uint16_t local_port(int socket);
std::uint16_t remote_port(int socket);

/// The address at this end of a connected socket, and at the other.
std::string local_host(int socket);
std::string remote_host(int socket);

/// A non-blocking TCP socket on its way to a numeric address, or none if that has failed already.
///
/// Dialling a vacant port of one's own host can draw that very port as the source, and connect the
/// socket to itself. Such a socket does not keep a listener from the port.
Descriptor start_connecting(const HostPort& target);

/// For a socket that has become writable: 0 if it is connected to another, or else an errno value.
int connect_error(int socket);

/// Whether `host` is an IPv4 or IPv6 address rather than a name.
bool is_numeric(const std::string& host);

/// `host` is numeric.
inline bool is_ipv6(std::string_view host) { return host.find(':') != std::string_view::npos; }

/// Whether `host` asks in so many words to stay on this machine: localhost, 127.x.x.x or ::1.
bool is_loopback(const std::string& host);

/// All numeric addresses of a scheduler's host, IPv4 first. A name that does not resolve yet is
/// retried until `deadline`, and then is peer_lost. Throws closed when `stop` is raised, however
/// slow the name server is.
std::vector<std::string> resolve_scheduler(const HostPort& scheduler, Time deadline,
                                           const Signal& stop);

/// Throws unavailable unless this host has a route to one of `hosts`, which are `scheduler`'s.
void require_route(const std::vector<std::string>& hosts, const HostPort& scheduler);

// This host's network interfaces, and which of their addresses peers are to use.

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

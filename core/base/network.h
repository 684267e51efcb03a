// Host names and addresses.
#pragma once

#include <sys/socket.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/clock.h"
#include "base/descriptor.h"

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

/// The host of an IPv4 or IPv6 address, as text.
std::string numeric_host(const sockaddr* address);

/// The port at this end of a socket, and at the other; 0 if there is none.
std::uint16_t local_port(int socket);
std::uint16_t remote_port(int socket);

/// Whether `host` is an IPv4 or IPv6 address rather than a name.
bool is_numeric(const std::string& host);

/// `host` is numeric.
inline bool is_ipv6(std::string_view host) { return host.find(':') != std::string_view::npos; }

/// Whether `host` asks in so many words to stay on this machine: localhost, 127.x.x.x or ::1.
bool is_loopback(const std::string& host);

/// The numeric address at which to reach a scheduler, IPv4 by preference. A name that does not
/// resolve yet is retried until `deadline`, and then is peer_lost. Throws closed when `stop` is
/// raised, however slow the name server is.
std::string locate_scheduler(const Endpoint& scheduler, Time deadline, const Signal& stop);

}  // namespace pushmesh

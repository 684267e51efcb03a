#include "transport/tcp/sockets.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <cerrno>
#include <memory>

#include "base/network.h"
#include "base/status.h"

namespace pushmesh::tcp {
namespace {

using Resolved = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

/// Numeric only, because a name look-up could block past any deadline.
Resolved resolve(const Endpoint& endpoint) {
  const addrinfo hints{.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(endpoint.host.c_str(), std::to_string(endpoint.port).c_str(), &hints, &found) !=
      0) {
    fail(Code::invalid_argument, "\"{}\" is not a numeric IP address", endpoint.host);
  }
  return {found, freeaddrinfo};
}

}  // namespace

Descriptor open_socket(int family) {
  return {socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0),
          "cannot create a TCP socket"};
}

Listener listen_at(const std::string& host) {
  const Resolved local = resolve({host, 0});
  Descriptor socket = open_socket(local->ai_family);
  sockaddr_in6 bound{};
  socklen_t size = sizeof bound;
  if (bind(socket.get(), local->ai_addr, local->ai_addrlen) != 0 ||
      listen(socket.get(), SOMAXCONN) != 0 ||
      getsockname(socket.get(), reinterpret_cast<sockaddr*>(&bound), &size) != 0) {
    const int cause = errno;
    fail_system(fmt::format("cannot listen for peers at {}", host), cause);
  }
  static_assert(offsetof(sockaddr_in6, sin6_port) == offsetof(sockaddr_in, sin_port));
  return {std::move(socket), to_string(Endpoint{host, ntohs(bound.sin6_port)})};
}

Descriptor connect_to(const std::string& address) {
  const Resolved remote = resolve(parse_endpoint(address));
  Descriptor socket = open_socket(remote->ai_family);
  if (connect(socket.get(), remote->ai_addr, remote->ai_addrlen) != 0 && errno != EINPROGRESS) {
    const int cause = errno;
    fail_system(fmt::format("cannot connect to {}", address), cause);
  }
  return socket;
}

bool set_option(int socket, int name, int value) {
  return setsockopt(socket, IPPROTO_TCP, name, &value, sizeof value) == 0;
}

}  // namespace pushmesh::tcp

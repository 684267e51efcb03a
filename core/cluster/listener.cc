#include "cluster/listener.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "base/network.h"
#include "base/process.h"
#include "base/status.h"

namespace pushmesh::control {
namespace {

/// Returns 0 and sets `result`, or returns an errno value.
int try_listen(const std::string& address, std::uint16_t port, Descriptor& result) {
  const std::optional<SocketAddress> found = socket_address({address, port});
  if (!found) {
    return EADDRNOTAVAIL;
  }
  const int fd = socket(found->family(), SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  if (fd < 0) {
    return errno;
  }
  Descriptor candidate(fd, "cannot create a socket");
  const int on = 1;
  const int off = 0;
  setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  if (found->family() == AF_INET6) {
    setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
  }
  if (bind(fd, found->get(), found->size) != 0 || listen(fd, SOMAXCONN) != 0) {
    return errno;
  }
  result = std::move(candidate);
  return 0;
}

}  // namespace

std::optional<Listener> listen_if_free(const HostPort& wanted) {
  const bool loopback = is_loopback(wanted.host);
  Listener listener{.endpoint = wanted};
  int error = try_listen(loopback && !is_numeric(wanted.host) ? "127.0.0.1" : wanted.host,
                         wanted.port, listener.socket);
  for (const char* const everywhere : {"::", "0.0.0.0"}) {
    if (!loopback && (error == EADDRNOTAVAIL || error == EAFNOSUPPORT)) {
      error = try_listen(everywhere, wanted.port, listener.socket);
    }
  }
  if (error == EADDRINUSE) {
    return std::nullopt;
  }
  if (error != 0) {
    fail_system("the scheduler cannot listen at " + to_string(wanted), error);
  }
  listener.endpoint.port = local_port(listener.socket.get());
  if (wanted.host == "0.0.0.0" || wanted.host == "::") {
    const std::vector<std::string> hosts = outward_addresses();
    const auto served = std::ranges::find_if(
        hosts, [&](const std::string& host) { return is_ipv6(wanted.host) || !is_ipv6(host); });
    listener.endpoint.host = served == hosts.end() ? "127.0.0.1" : *served;
  }
  return listener;
}

Listener listen_at(const HostPort& wanted) {
  std::optional<Listener> listener = listen_if_free(wanted);
  if (!listener) {
    fail(Code::unavailable,
         "the scheduler cannot listen at {}: port {} is already in use, perhaps by another job's "
         "scheduler; end that or choose another port",
         to_string(wanted), wanted.port);
  }
  return std::move(*listener);
}

namespace {

std::size_t unauthenticated_limit() {
  rlimit limit{RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::min<rlim_t>(limit.rlim_cur / 4, UnauthenticatedConnections::most);
}

Descriptor spare_descriptor() { return {eventfd(0, EFD_CLOEXEC), "cannot create an eventfd"}; }

}  // namespace

UnauthenticatedConnections::UnauthenticatedConnections(std::uint16_t port)
    : port_(port), grip_(spare_descriptor()), filler_(spare_descriptor()) {}

void UnauthenticatedConnections::add(int fd) {
  if (const ino_t inode = socket_inode(fd); inode != 0) {
    entries_.push_back({fd, inode});
  }
}

void UnauthenticatedConnections::remove(int fd) {
  std::erase_if(entries_, [fd](const Entry& entry) { return entry.fd == fd; });
}

void UnauthenticatedConnections::trim() {
  // The process's limit rises once the scheduler knows the job's size.
  const std::size_t limit = entries_.empty() ? 0 : unauthenticated_limit();
  for (; entries_.size() > limit; entries_.pop_front()) {
    drop(entries_.front());
  }
}

void UnauthenticatedConnections::drop(const Entry& entry) {
  // libzmq can close its number at any time, so only a copy is sure to stay what it was found to
  // be.
  const int copy = dup3(entry.fd, grip_.get(), O_CLOEXEC);
  if (socket_inode(copy) == entry.inode && local_port(copy) == port_) {
    // libzmq reads the end of the stream and closes, with a reset: a node would take an orderly end
    // for a refusal of its token.
    const linger reset{.l_onoff = 1, .l_linger = 0};
    setsockopt(copy, SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
    shutdown(copy, SHUT_RD);
  }
  dup3(filler_.get(), grip_.get(), O_CLOEXEC);
}

}  // namespace pushmesh::control

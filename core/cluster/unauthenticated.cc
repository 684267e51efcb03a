#include "cluster/unauthenticated.h"

#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>

#include "base/network.h"
#include "base/process.h"

namespace pushmesh::control {
namespace {

std::size_t unauthenticated_limit() {
  rlimit limit{RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::min<rlim_t>(limit.rlim_cur / 4, UnauthenticatedConnections::most);
}

Descriptor spare_descriptor() { return {eventfd(0, EFD_CLOEXEC), "cannot create an eventfd"}; }

}  // namespace

UnauthenticatedConnections::UnauthenticatedConnections(std::uint16_t port)
    : port_(port),
      limit_(unauthenticated_limit()),
      grip_(spare_descriptor()),
      filler_(spare_descriptor()) {}

void UnauthenticatedConnections::add(int fd) {
  if (const ino_t inode = socket_inode(fd); inode != 0) {
    entries_.push_back({fd, inode});
  }
}

void UnauthenticatedConnections::remove(int fd) {
  std::erase_if(entries_, [fd](const Entry& entry) { return entry.fd == fd; });
}

void UnauthenticatedConnections::trim() {
  for (; entries_.size() > limit_; entries_.pop_front()) {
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

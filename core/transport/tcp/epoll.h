#pragma once

#include <poll.h>
#include <sys/epoll.h>

#include <cerrno>
#include <cstdint>

#include "base/descriptor.h"
#include "base/status.h"

namespace pushmesh::tcp {

static_assert(POLLIN == EPOLLIN && POLLOUT == EPOLLOUT);

/// A set of descriptors, whose own is readable while one of them is ready.
class Epoll {
 public:
  [[nodiscard]] int fd() const { return set_.get(); }

  void add(pollfd interest, std::uint32_t flags = 0) const {
    control(EPOLL_CTL_ADD, interest, flags);
  }
  void change(pollfd interest, std::uint32_t flags = 0) const {
    control(EPOLL_CTL_MOD, interest, flags);
  }
  void remove(int member) const noexcept { epoll_ctl(fd(), EPOLL_CTL_DEL, member, nullptr); }

  /// Sleeps until a member is ready, and returns it; or -1 if interrupted.
  [[nodiscard]] int wait() const {
    epoll_event event{};
    return epoll_wait(fd(), &event, 1, -1) == 1 ? event.data.fd : -1;
  }

 private:
  void control(int action, pollfd interest, std::uint32_t flags) const {
    epoll_event event{static_cast<std::uint32_t>(interest.events) | flags, {.fd = interest.fd}};
    if (epoll_ctl(fd(), action, interest.fd, &event) != 0) {
      fail_system("cannot watch a connection", errno);
    }
  }

  Descriptor set_{epoll_create1(EPOLL_CLOEXEC), "cannot create an epoll set"};
};

}  // namespace pushmesh::tcp

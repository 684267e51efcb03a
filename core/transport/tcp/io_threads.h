#pragma once

#include <poll.h>
#include <sys/epoll.h>

#include <cerrno>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <vector>

#include "base/descriptor.h"
#include "base/immovable.h"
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

/// The threads that copy to and from the sockets of a node's stripes. Whichever is free serves the
/// next socket that is ready, so their number does not grow with that of the peers.
class IoThreads : Immovable {
 public:
  class IoTask {
   public:
    virtual ~IoTask() = default;
    /// Its socket was ready, and is no longer watched. It may also be called without cause.
    virtual void serve() noexcept = 0;
  };

  explicit IoThreads(int threads);
  ~IoThreads();

  /// `task` must not own this object, since one of its threads may be the last to hold the task.
  void add(pollfd interest, std::weak_ptr<IoTask> task);
  void watch_again(pollfd interest) const { sockets_.change(interest, EPOLLONESHOT); }
  void remove(int socket) noexcept;

 private:
  void run();
  void stop() noexcept;
  std::shared_ptr<IoTask> find(int socket);

  Epoll sockets_;
  Signal stop_;
  std::mutex mutex_;
  std::unordered_map<int, std::weak_ptr<IoTask>> tasks_;
  std::vector<std::thread> threads_;
};

}  // namespace pushmesh::tcp

#pragma once

#include <poll.h>

#include <memory>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <vector>

#include "base/descriptor.h"
#include "base/immovable.h"
#include "transport/tcp/epoll.h"

namespace pushmesh::tcp {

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

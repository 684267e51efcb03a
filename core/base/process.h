// The library's one piece of global state: what must be dealt with at fork and at exit.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstdint>
#include <memory>

namespace pushmesh {

namespace detail {
extern std::atomic<std::uint32_t> forks;
}

/// Remembers the process that created it. A forked child has none of the parent's threads, and its
/// locks may be held for ever, so an inherited object must be neither used nor destroyed.
class ForkGuard {
 public:
  ForkGuard();
  [[nodiscard]] bool inherited() const {
    return detail::forks.load(std::memory_order_relaxed) != forks_;
  }

 private:
  std::uint32_t forks_;
};

/// Has forked children put /dev/null over `fd`: their copy of a socket would hide the parent's
/// death from its peers. Descriptor does this by itself.
void hide_from_children(int fd);

/// Undoes hide_from_children(). Call it before `fd` is closed.
void stop_hiding(int fd);

/// Hides a socket that a library closes without asking, for as long as `fd` has this
/// socket_inode().
void hide_while_open(int fd, ino_t inode);

/// What tells one socket from another; 0 unless `fd` is a socket.
ino_t socket_inode(int fd);

/// Something that must say goodbye to its peers even if the program forgets to close it.
class Closable {
 public:
  virtual ~Closable() = default;
  virtual void close() noexcept = 0;
};

/// Closes `object` at exit if it is still alive then, newest first, and never in a forked child.
void close_at_exit(std::weak_ptr<Closable> object);

}  // namespace pushmesh

#include "base/process.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <mutex>
#include <ranges>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "base/status.h"

namespace pushmesh {

std::atomic<std::uint32_t> detail::forks{0};

namespace {

struct Registry {
  std::mutex mutex;
  std::unordered_set<int> descriptors;
  std::unordered_map<int, ino_t> borrowed;  ///< Stale entries are harmless, and numbers are reused.
  std::vector<std::weak_ptr<Closable>> closables;
};

Registry& registry();

void in_child() {
  Registry& state = registry();
  detail::forks.fetch_add(1, std::memory_order_relaxed);
  // Never shutdown(): that would act on the parent's connection too. Replacing rather than closing
  // keeps the numbers taken, so that an inherited Descriptor cannot close a stranger's file.
  const int null = open("/dev/null", O_RDWR | O_CLOEXEC);
  for (const int fd : state.descriptors) {
    dup3(null, fd, O_CLOEXEC);
  }
  for (const auto& [fd, inode] : state.borrowed) {
    if (socket_inode(fd) == inode) {
      dup3(null, fd, O_CLOEXEC);
    }
  }
  ::close(null);
  state.descriptors.clear();
  state.closables.clear();
  state.mutex.unlock();
}

void at_exit() {
  std::vector<std::weak_ptr<Closable>> closables;
  {
    const std::scoped_lock lock(registry().mutex);
    closables.swap(registry().closables);
  }
  for (const auto& entry : std::views::reverse(closables)) {
    if (const auto object = entry.lock()) {
      object->close();
    }
  }
}

Registry& registry() {
  // Never destroyed: our threads may outlive static destructors.
  static Registry* const instance = [] {
    auto created = std::make_unique<Registry>();
    if (pthread_atfork([] { registry().mutex.lock(); }, [] { registry().mutex.unlock(); },
                       in_child) != 0 ||
        std::atexit(at_exit) != 0) {
      fail(Code::out_of_memory, "cannot install the handlers for fork and exit");
    }
    return created.release();
  }();
  return *instance;
}

}  // namespace

ForkGuard::ForkGuard() : forks_(detail::forks.load(std::memory_order_relaxed)) { registry(); }

void hide_from_children(int fd) {
  const std::scoped_lock lock(registry().mutex);
  registry().descriptors.insert(fd);
}

void stop_hiding(int fd) {
  const std::scoped_lock lock(registry().mutex);
  registry().descriptors.erase(fd);
}

void hide_while_open(int fd, ino_t inode) {
  const std::scoped_lock lock(registry().mutex);
  registry().borrowed[fd] = inode;
}

ino_t socket_inode(int fd) {
  struct stat status{};
  return fstat(fd, &status) == 0 && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
}

void close_at_exit(std::weak_ptr<Closable> object) {
  const std::scoped_lock lock(registry().mutex);
  std::erase_if(registry().closables, [](const auto& entry) { return entry.expired(); });
  registry().closables.push_back(std::move(object));
}

}  // namespace pushmesh

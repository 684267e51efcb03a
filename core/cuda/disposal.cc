#include "cuda/disposal.h"

#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>

#include "base/process.h"
#include "base/threads.h"

namespace pushmesh::cuda {
namespace {

/// Its thread exists only while there are chores.
class Janitor final : public Closable {
 public:
  void add(const Context& context, std::function<void()> chore) {
    if (fork_guard_.inherited()) {
      return;
    }
    const std::scoped_lock lock(mutex_);
    chores_.push_back({&context, std::move(chore)});
    if (!closed_ && !working_) {
      start_thread("pushmesh-cuda", [this] { work(); }).detach();
      working_ = true;
    }
  }

  /// The driver should not be torn down in the middle of a call, but that call may never end.
  void close() noexcept override {
    std::unique_lock lock(mutex_);
    closed_ = true;
    idle_.wait_for(lock, std::chrono::seconds(1), [&] { return !working_; });
  }

 private:
  struct Chore {
    const Context* context;
    std::function<void()> action;
  };

  void work() {
    std::unique_lock lock(mutex_);
    while (!closed_ && !chores_.empty()) {
      Chore chore = std::move(chores_.front());
      chores_.pop_front();
      lock.unlock();
      {
        const Context::Scope scope(*chore.context);
        std::exchange(chore.action, nullptr)();
      }
      lock.lock();
    }
    working_ = false;
    idle_.notify_all();
  }

  ForkGuard fork_guard_;
  std::mutex mutex_;
  std::condition_variable idle_;
  std::deque<Chore> chores_;
  bool working_ = false;
  bool closed_ = false;
};

Janitor& janitor() {
  static const auto* const only = [] {
    const auto* created = new std::shared_ptr(std::make_shared<Janitor>());
    close_at_exit(*created);
    return created;
  }();
  return **only;
}

}  // namespace

void prepare_disposal() { janitor(); }

void dispose(const Context& context, std::function<void()> chore) noexcept {
  try {
    janitor().add(context, std::move(chore));
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it waits for the next chore.
  }
}

}  // namespace pushmesh::cuda

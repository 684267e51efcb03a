#include "cuda/deferred_free.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>

#include "base/process.h"
#include "base/threads.h"
#include "cuda/driver.h"
#include "cuda/support.h"

namespace pushmesh::cuda {
namespace {

/// Its thread exists only while there are things to free.
class DeferredFree final : public Closable {
 public:
  void add(const PrimaryContext& context, std::function<void()> pending) {
    if (fork_guard_.inherited()) {
      return;
    }
    const std::scoped_lock lock(mutex_);
    queue_.push_back({&context, std::move(pending)});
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
  struct PendingFree {
    const PrimaryContext* context;
    std::function<void()> action;
  };

  void work() {
    std::unique_lock lock(mutex_);
    while (!closed_ && !queue_.empty()) {
      PendingFree pending = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      {
        const PrimaryContext::Scope scope(*pending.context);
        std::exchange(pending.action, nullptr)();
      }
      lock.lock();
    }
    working_ = false;
    idle_.notify_all();
  }

  ForkGuard fork_guard_;
  std::mutex mutex_;
  std::condition_variable idle_;
  std::deque<PendingFree> queue_;
  bool working_ = false;
  bool closed_ = false;
};

DeferredFree& deferred_free() {
  static const auto* const only = [] {
    const auto* created = new std::shared_ptr(std::make_shared<DeferredFree>());
    close_at_exit(*created);
    return created;
  }();
  return **only;
}

}  // namespace

void prepare_disposal() { deferred_free(); }

void dispose(const PrimaryContext& context, std::function<void()> pending) noexcept {
  try {
    deferred_free().add(context, std::move(pending));
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it waits for the next chore.
  }
}

namespace {

bool use_has_ended(StartCondition& end) {
  try {
    return end.met();
  } catch (const Error&) {
    return true;  // A device that has failed runs nothing more.
  }
}

}  // namespace

RecordedUses& RecordedUses::of_process() {
  static auto* const uses = new RecordedUses;
  return *uses;
}

void RecordedUses::record(const pushmesh_stream& stream, const void* data) {
  if (fork_guard_.inherited()) {
    return;
  }
  std::shared_ptr<StartCondition> end = mark(stream);
  const std::scoped_lock lock(mutex_);
  ends_[{address_of(data), stream.handle}] = std::move(end);
  // No heap ever asks about memory that is not the library's.
  if (ends_.size() >= sweep_size_) {
    std::erase_if(ends_, [](const auto& entry) { return use_has_ended(*entry.second); });
    sweep_size_ = std::max(least_sweep_size, 2 * ends_.size());
  }
}

bool RecordedUses::pending(const Buffer& buffer) {
  const std::uintptr_t first = address_of(buffer.data);
  const std::scoped_lock lock(mutex_);
  auto use = ends_.lower_bound({first, 0});
  for (; use != ends_.end() && use->first.first - first < buffer.size; use = ends_.erase(use)) {
    if (!use_has_ended(*use->second)) {
      return true;
    }
  }
  return false;
}

void record_use(const pushmesh_stream& stream, const void* data) {
  RecordedUses::of_process().record(stream, data);
}

}  // namespace pushmesh::cuda

#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <functional>
#include <thread>
#include <vector>

#include "base/descriptor.h"
#include "base/process.h"
#include "engine/context.h"
#include "engine/pacer.h"
#include "engine/poller_mutex.h"

namespace pushmesh {

/// Drives a context with threads. One lock guards the context and all that hangs from it.
///
/// One thread at a time polls. It is an application thread if any is waiting, so that a blocking
/// call has no hand-over; other waiters sleep on a condition variable. A background thread stands
/// by, and polls when no application thread has for a few milliseconds, or when it is called for.
class Engine : Immovable {
 public:
  /// Kinds of call, after each of which the application tends to stay away for a different time.
  enum class CallKind : std::uint8_t { other, receive, wait, count };

  /// Holds the lock for one call into the library. Throws closed in a forked child.
  class Lock : Immovable {
   public:
    explicit Lock(Engine& engine, CallKind call = CallKind::other) : engine_(engine), call_(call) {
      engine.enter();
    }
    ~Lock() { engine_.leave(call_); }

   private:
    Engine& engine_;
    CallKind call_;
  };

  Engine(Settings settings, Memory memory);
  ~Engine();

  Context& context() { return context_; }
  [[nodiscard]] bool inherited() const { return fork_guard_.inherited(); }
  void check_not_inherited() const {
    if (inherited()) {
      fail(Code::closed, "this handle was inherited through fork, and only the parent can use it");
    }
  }

  /// Makes progress until `ready()`, which is asked again only after Activity::events has changed.
  /// Returns false if `timeout` passes first. The caller holds a Lock.
  template <typename Ready>
  bool wait(Duration timeout, const Ready& ready) {
    Waiter waiter(*this, timeout);
    // The count is read first, since ready() may add to it.
    for (std::uint64_t events = context_.activity().events; !ready();
         events = context_.activity().events) {
      if (!await_event(waiter, events)) {
        return false;
      }
    }
    return true;
  }

  /// Has the background thread take over when the caller leaves, rather than a little later.
  void call_background() { background_called_ = true; }

  /// Wakes `queue` at the next event, for an event loop that cannot wait(). The caller holds a
  /// Lock.
  void wake_at_event(const std::shared_ptr<CompletionQueue>& queue);

  /// Closes the context in good order and stops the background thread. The caller holds no Lock,
  /// and is the only one that closes. `stop_linking` is called without the lock once the node needs
  /// no more links; those that come until it returns are told goodbye.
  void close(const std::function<void()>& stop_linking = {});

 private:
  /// One call of wait().
  struct Waiter : Immovable {
    Waiter(Engine& owner, Duration limit) : engine(owner), timeout(limit) {}
    ~Waiter() {
      if (polling) {
        engine.resign();
      }
    }
    /// The deadline is fixed at the first look at the clock, which a quick reply never needs.
    bool expired(Time now);

    Engine& engine;
    Duration timeout;
    Time deadline{};
    bool polling = false;
    bool overdue = false;
  };

  enum class Sleeper : std::uint8_t { none, foreground, background };

  void enter() {
    check_not_inherited();
    mutex_.lock();
    if (left_at_ != Time{}) [[unlikely]] {
      note_return();
    }
  }
  void leave(CallKind call) noexcept {
    if (context_.activity().bulk > 0 || background_called_ || background_parked_ || watched())
        [[unlikely]] {
      leave_and_wake(call);
    } else {
      published_events_ = context_.activity().events;
      mutex_.unlock();
    }
  }
  /// Whether any other thread waits to hear what changes.
  [[nodiscard]] bool watched() const {
    return followers_ != 0 || sleeper_ != Sleeper::none || !listeners_.empty();
  }
  void note_return();
  void leave_and_wake(CallKind call) noexcept;
  void publish() noexcept;
  void wake_others() noexcept;
  void let_others_in();

  bool await_event(Waiter& waiter, std::uint64_t events);
  void follow(Waiter& waiter);
  void take_over(Waiter& waiter);
  void resign() noexcept {
    foreground_polling_.store(false, std::memory_order_relaxed);
    if (followers_ > 0) [[unlikely]] {
      wake_followers();
    }
  }
  void wake_followers() noexcept;
  void check_clock(Waiter& waiter, bool moved, std::uint64_t events);
  void rest(Sleeper who, Time now, Time deadline, Duration spin);
  void sleep(Sleeper who, Time deadline);

  void run_background();
  void stand_by();
  void stop_background() noexcept;

  ForkGuard fork_guard_;
  Context context_;
  PollerMutex mutex_;
  std::condition_variable_any followers_wake_;
  int followers_ = 0;
  std::vector<std::shared_ptr<CompletionQueue>> listeners_;  ///< See wake_at_event().
  std::uint64_t published_events_ = 0;

  Pacer pacer_;
  unsigned polls_since_clock_ = 0;
  Sleeper sleeper_ = Sleeper::none;  ///< Who has the links armed.
  bool sleeper_woken_ = false;
  std::array<std::vector<pollfd>, 2> interests_;
  Signal foreground_signal_;
  Signal background_signal_;

  Time left_at_{};  ///< When the last call returned, if bulk traffic made that worth knowing.
  CallKind left_from_ = CallKind::other;
  std::array<bool, static_cast<std::size_t>(CallKind::count)> stays_away_{};
  bool background_called_ = false;
  bool background_parked_ = false;
  bool background_polling_ = false;

  // Written under the lock, and read without it by the background thread as it stands by.
  std::atomic<std::uint64_t> foreground_turns_{0};
  std::atomic<bool> foreground_polling_{false};
  std::atomic<bool> foreground_asleep_{false};
  std::atomic<bool> background_wanted_{false};
  std::atomic<bool> stopping_{false};
  std::thread background_;
};

}  // namespace pushmesh

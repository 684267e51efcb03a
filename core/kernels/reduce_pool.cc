#include "kernels/reduce_pool.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>
#include <exception>
#include <thread>

#include "base/clock.h"
#include "base/threads.h"
#include "kernels/range.h"

namespace pushmesh {
namespace {

// Both count bytes read and written. Waking a helper costs the caller a system call, and the helper
// arrives some tens of microseconds later.
constexpr std::uint64_t least_shared_bytes = 2 << 20;
constexpr std::uint64_t share_bytes = 256 << 10;

/// A number that threads wait on. It takes no lock, which a thread that has lost its core might
/// hold, and makes a system call only when somebody sleeps.
class alignas(64) Counter {
 public:
  std::atomic<int> value{0};

  /// Returns once the value has been seen to differ from `old`.
  void wait_for_change(int old) {
    // About as long as a share takes, so that back-to-back combinations find the helpers awake.
    const Time deadline = Clock::now() + std::chrono::microseconds(10);
    while (value.load() == old) {
      if (Clock::now() >= deadline) {
        ++sleepers_;
        syscall(SYS_futex, &value, FUTEX_WAIT_PRIVATE, old, nullptr);
        --sleepers_;
      }
    }
  }

  /// Call it after changing the value.
  void wake(int threads) {
    if (sleepers_.load() > 0) {
      syscall(SYS_futex, &value, FUTEX_WAKE_PRIVATE, threads);
    }
  }

 private:
  std::atomic<int> sleepers_{0};
};

std::uint64_t bytes_per_element(const Combination& work) {
  std::uint64_t bits = work.dtype.bits;
  for (const Term& term : work.terms) {
    bits += term.dtype.bits;
  }
  return bits / 8;
}

}  // namespace

struct ReducePool::State {
  static constexpr int dismissed = -1;

  /// Starts the helpers that are still owed. If the system refuses one, the pool stays smaller.
  void hire() {
    try {
      for (; vacancies > 0; --vacancies) {
        helpers.reserve(helpers.size() + vacancies);
        helpers.push_back(start_thread("pushmesh-reduce", [this] { help(); }));
      }
    } catch (const std::exception&) {
      vacancies = 0;
    }
  }

  void help() {
    pin_this_thread(cores);
    while (unclaimed.value.load() != dismissed) {
      take_shares();
      unclaimed.wait_for_change(0);
    }
  }

  void take_shares() {
    int left = unclaimed.value.load();
    while (left > 0) {
      if (!unclaimed.value.compare_exchange_weak(left, left - 1)) {
        continue;
      }
      const std::uint64_t first = (shares - left) * share_count;
      kernels::combine_range(kernels::usable_targets().back(), *work,
                             {first, std::min(first + share_count, work->count)});
      if (--unfinished.value == 0) {
        unfinished.wake(1);
      }
      left = unclaimed.value.load();
    }
  }

  Counter unclaimed;
  Counter unfinished;

  // Helpers read these only while they hold a share, so a late one never sees a past combination.
  const Combination* work = nullptr;
  std::uint64_t share_count = 0;  ///< In elements.
  int shares = 0;

  int vacancies = 0;
  std::vector<int> cores;
  std::vector<std::thread> helpers;
};

ReducePool::ReducePool(int threads, std::vector<int> cores) : state_(std::make_unique<State>()) {
  state_->cores = std::move(cores);
  state_->vacancies = std::max(threads, 1) - 1;
}

ReducePool::~ReducePool() {
  state_->unclaimed.value = State::dismissed;
  state_->unclaimed.wake(INT_MAX);
  for (std::thread& helper : state_->helpers) {
    helper.join();
  }
}

void ReducePool::combine(const Combination& work) {
  State& state = *state_;
  const std::uint64_t element_bytes = bytes_per_element(work);
  if ((state.vacancies == 0 && state.helpers.empty()) ||
      work.count * element_bytes < least_shared_bytes) {
    pushmesh::combine(work);
    return;
  }
  kernels::check(work);
  state.hire();

  // Whole tiles of any dtype, and few enough shares to count in an int.
  const std::uint64_t wanted = std::max(share_bytes / element_bytes, work.count >> 30);
  state.share_count = (wanted / kernels::tile_bytes + 1) * kernels::tile_bytes;
  state.shares = static_cast<int>((work.count - 1) / state.share_count + 1);
  state.work = &work;
  state.unfinished.value = state.shares;
  state.unclaimed.value = state.shares;
  state.unclaimed.wake(std::max(state.shares / 2, 1));

  state.take_shares();
  while (const int left = state.unfinished.value.load()) {
    state.unfinished.wait_for_change(left);
  }
}

}  // namespace pushmesh

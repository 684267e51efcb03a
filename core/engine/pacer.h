#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

#include "base/clock.h"

namespace pushmesh {

/// Decides whether a poller with nothing to do spins, yields or sleeps.
///
/// Spinning is right only while nobody else wants the core, and neither the core count nor the
/// affinity mask tells that. The length of a yield does.
///
/// - If another thread ran briefly, it is likely to be the peer that we are waiting for. Yielding
///   at once is quicker than sleeping, and it keeps both runnable, so that the kernel moves one to
///   an idle core. Two threads that wake each other in turn would stay on one core for good.
/// - If another thread ran for long, each yield would cost a time slice, whereas a sleeper is let
///   back in when it is woken. So the poller sleeps for a while, and longer each time that recurs.
class Pacer {
 public:
  enum class Step : std::uint8_t { spin, yield, sleep };

  /// `traffic` is Activity::traffic, and `spin` how long to stay awake after it last changed. A
  /// device wakes nobody, so a poller that is `watching` one stays awake longer, and then only
  /// naps.
  Step next(Time now, std::uint64_t traffic, Duration spin, bool watching = false) {
    spin = watching && spin != Duration{} ? std::max(spin, device_spin) : spin;
    if (traffic != traffic_) {
      traffic_ = traffic;
      last_traffic_ = now;
      next_yield_ = now + yield_interval;
    }
    sleeping_ = now < sleep_until_;
    if (sleeping_ ||
        now - last_traffic_ >= (eager_yields_ > 0 ? std::min(spin, shared_spin) : spin)) {
      return Step::sleep;
    }
    return eager_yields_ > 0 || now >= next_yield_ ? Step::yield : Step::spin;
  }

  /// Short beside the time that has passed without traffic.
  [[nodiscard]] Duration nap(Time now) const {
    return std::clamp<Duration>((now - last_traffic_) / 32, yield_interval, longest_nap);
  }

  void yielded(Time before, Time now) {
    next_yield_ = now + yield_interval;
    eager_yields_ = now - before >= brief_turn ? most_eager_yields : std::max(eager_yields_ - 1, 0);
    if (now - before >= long_turn) {
      sleep_until_ = now + penalty_;
      penalty_ = std::min(2 * penalty_, longest_penalty);
    } else {
      penalty_ = std::max(penalty_ - penalty_ / 16, shortest_penalty);
    }
  }

  /// Whether next() should be asked after every empty poll.
  [[nodiscard]] bool crowded() const { return sleeping_ || eager_yields_ > 0; }

 private:
  static constexpr Duration yield_interval = std::chrono::microseconds(20);
  static constexpr Duration brief_turn = std::chrono::microseconds(3);
  static constexpr Duration long_turn = std::chrono::microseconds(500);
  static constexpr Duration shared_spin = std::chrono::microseconds(100);
  static constexpr Duration device_spin = std::chrono::milliseconds(2);
  static constexpr Duration longest_nap = std::chrono::milliseconds(1);
  static constexpr Duration shortest_penalty = std::chrono::milliseconds(1);
  static constexpr Duration longest_penalty = std::chrono::milliseconds(200);
  /// The kernel does not switch at every yield, so a few quick ones prove nothing.
  static constexpr int most_eager_yields = 16;

  std::uint64_t traffic_ = 0;
  Time last_traffic_;
  Time next_yield_;
  Time sleep_until_;
  Duration penalty_ = shortest_penalty;
  int eager_yields_ = 0;
  bool sleeping_ = false;
};

}  // namespace pushmesh

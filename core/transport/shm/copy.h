#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "base/clock.h"

namespace pushmesh::shm {

enum class Stores : std::uint8_t { cached, streaming };

/// Chooses how to write memory that the peer reads, from the time that each way has taken lately.
///
/// A cached store must first take its line back from the peer, which read the last contents.
/// That is cheap under one L3 cache, and up to ten times dearer between chiplets. Streaming stores
/// go through memory, and cost the same anywhere. The topology cannot decide: threads move, and a
/// virtual machine is not told where its cores are.
class StoreChoice {
 public:
  /// Whether the next copy should just use cached stores, untimed. Most do while those are quick.
  bool skip() { return settled() && ++copies_ % watch_period != 0; }

  /// The way for the next copy: the better one, and now and then the other, to see if it still is.
  Stores next() {
    const bool trial = !settled() && --until_trial_ == 0;
    if (trial) {
      until_trial_ = trial_period;
    }
    const bool stream = cost(Stores::cached) > cost(Stores::streaming) + handicap;
    return stream != trial ? Stores::streaming : Stores::cached;
  }

  void record(Stores way, std::size_t size, Duration taken) {
    Samples& samples = samples_[static_cast<std::size_t>(way)];
    const std::chrono::duration<float, std::nano> time = taken;
    samples = {time.count() / static_cast<float>(size), samples[0]};
  }

 private:
  using Samples = std::array<float, 2>;  ///< Nanoseconds a byte, the latest first.

  /// After streaming the peer reads from memory, which this side cannot time. So it must win
  /// by about the cost of that, at 12 GB/s.
  static constexpr float handicap = 0.08F;
  // Primes, so that they do not always meet the same part of a tensor.
  static constexpr unsigned watch_period = 7;
  static constexpr unsigned trial_period = 251;

  /// The lesser of two, since an interrupt or a page fault only ever adds time.
  [[nodiscard]] float cost(Stores way) const {
    return std::ranges::min(samples_[static_cast<std::size_t>(way)]);
  }

  /// Whether cached stores are so quick that streaming could not win.
  [[nodiscard]] bool settled() const { return cost(Stores::cached) <= handicap; }

  std::array<Samples, 2> samples_{};
  unsigned copies_ = 0;
  unsigned until_trial_ = trial_period;
};

/// Copies part of a write to a region of `region_size` bytes, round the cache if the region would
/// not stay in it anyway.
void copy_bulk(std::byte* to, const std::byte* from, std::size_t size, std::uint64_t region_size);

/// Copies into memory that the peer reads, with whichever stores have lately been quicker there.
class PeerCopier {
 public:
  /// The arguments are those of copy_bulk().
  void copy(std::byte* to, const std::byte* from, std::size_t size, std::uint64_t region_size);

 private:
  StoreChoice choice_;
};

/// One side's part in a copy that two processes share. They claim bytes from one counter, and one
/// works from the front and the other from the back. So no piece is copied twice, either can finish
/// alone, and each core meets the same half of a tensor, in its own cache, from call to call.
class Claims {
 public:
  Claims(std::atomic_ref<std::uint64_t> taken, std::size_t size) : taken_(taken), size_(size) {}

  /// The size of this side's next piece; 0 when all are taken.
  std::size_t next() {
    // Pieces shrink, so that there are few of them and yet both sides finish together.
    const std::size_t wanted = std::clamp((size_ - seen_) / 4 & ~(least - 1), least, most);
    const std::uint64_t before = taken_.fetch_add(wanted, std::memory_order_relaxed);
    // Whatever the peer has done to the counter, this side stays within bounds, and ends.
    const std::size_t start = std::clamp<std::uint64_t>(before, seen_, size_);
    const std::size_t piece = std::min(wanted, size_ - start);
    seen_ = start + piece;
    mine_ += piece;
    return piece;
  }

  /// All that next() has returned.
  [[nodiscard]] std::size_t mine() const { return mine_; }

 private:
  static constexpr std::size_t least = std::size_t{16} << 10;
  static constexpr std::size_t most = std::size_t{256} << 10;

  std::atomic_ref<std::uint64_t> taken_;
  std::size_t size_;
  std::size_t seen_ = 0;
  std::size_t mine_ = 0;
};

}  // namespace pushmesh::shm

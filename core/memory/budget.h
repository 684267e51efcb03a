#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "base/immovable.h"
#include "base/status.h"
#include "memory/heap.h"

namespace pushmesh {

/// Counts all that a node holds for its peers, and keeps a server's within `memory_limit`.
/// Thread-safe.
class Budget : Immovable {
 public:
  enum class Use : std::uint8_t {
    transit,    ///< Requests and replies, which are cut from the pool and soon given back.
    preposted,  ///< The same, before a peer has asked for the memory.
    tables,     ///< Kept for good, so an eighth of the limit is closed to them.
    /// Parts of sums, and bounce buffers. A window bounds each, and work would deadlock without
    /// them, so they are never refused. What is fetched or offered in advance gives way to them.
    scratch,
  };

  static constexpr std::uint64_t unlimited = UINT64_MAX;

  /// `pool`, if there is one, is made to return the unused memory that tables come to need.
  explicit Budget(std::uint64_t limit = unlimited, std::shared_ptr<Heap> pool = nullptr);

  /// Only before the first charge.
  void set_limit(std::uint64_t limit);

  [[nodiscard]] std::uint64_t limit() const { return limit_; }
  [[nodiscard]] std::uint64_t used() const { return used_.load(std::memory_order_relaxed); }
  [[nodiscard]] std::uint64_t in_tables() const { return tables_.load(std::memory_order_relaxed); }
  /// What a charge for transit could take now.
  [[nodiscard]] std::uint64_t room() const { return limit_ - used(); }
  /// What is left of that for memory that nothing waits for.
  [[nodiscard]] std::uint64_t spare_room() const {
    const std::uint64_t left = room();
    return left - std::min(left, scratch_.load(std::memory_order_relaxed));
  }
  [[nodiscard]] std::uint64_t preposted() const {
    return preposted_.load(std::memory_order_relaxed);
  }

 private:
  friend class Charge;

  void take(std::uint64_t bytes, Use use);
  void give_back(std::uint64_t bytes, Use use) noexcept;
  void fit_pool() noexcept;

  std::uint64_t limit_ = unlimited;
  std::shared_ptr<Heap> pool_;
  std::atomic<std::uint64_t> used_{0};
  std::atomic<std::uint64_t> tables_{0};     ///< A part of `used_`.
  std::atomic<std::uint64_t> preposted_{0};  ///< Another.
  std::atomic<std::uint64_t> scratch_{0};
};

/// Bytes that count against a budget for as long as this lives.
class Charge {
 public:
  Charge() = default;

  /// Throws out_of_memory.
  Charge(Budget& budget, std::uint64_t bytes, Budget::Use use = Budget::Use::transit)
      : budget_(&budget), bytes_(bytes), use_(use) {
    if (bytes != 0) {
      budget.take(bytes, use);
    }
  }

  Charge(Charge&& other) noexcept { swap(other); }
  Charge& operator=(Charge&& other) noexcept {
    Charge(std::move(other)).swap(*this);
    return *this;
  }
  ~Charge() {
    if (bytes_ != 0) {
      budget_->give_back(bytes_, use_);
    }
  }

  [[nodiscard]] std::uint64_t bytes() const { return bytes_; }

  /// Pre-posted memory has been asked for, and is in transit from now on.
  void put_to_use() {
    if (bytes_ != 0) {
      budget_->preposted_ -= bytes_;
      use_ = Budget::Use::transit;
    }
  }

  /// `other` has the same budget and use, unless one of the two is empty.
  void absorb(Charge other) {
    if (bytes_ == 0) {
      swap(other);
    } else {
      bytes_ += std::exchange(other.bytes_, 0);
    }
  }

 private:
  void swap(Charge& other) noexcept {
    std::swap(budget_, other.budget_);
    std::swap(bytes_, other.bytes_);
    std::swap(use_, other.use_);
  }

  Budget* budget_ = nullptr;
  std::uint64_t bytes_ = 0;
  Budget::Use use_ = Budget::Use::transit;
};

/// The lowest memory limit of this process's cgroup, of either version, and of those above it, or
/// UINT64_MAX. `root` stands before every path that is read.
std::uint64_t cgroup_memory_limit(const std::string& root = "");

/// The memory of the machine or of the container, whichever is less.
std::uint64_t memory_capacity();

/// The budget of one of `servers` that share `capacity` bytes, given its `memory_limit` option.
std::uint64_t server_budget(std::uint64_t memory_limit, std::uint64_t servers,
                            std::uint64_t capacity = memory_capacity());

}  // namespace pushmesh

#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <utility>

#include "base/immovable.h"
#include "base/status.h"
#include "memory/heap.h"

namespace pushmesh {

/// Keeps all that a server holds for its workers within `memory_limit`. Thread-safe.
class Budget : Immovable {
 public:
  enum class Use : std::uint8_t {
    transit,  ///< Requests and replies, which are cut from the pool and soon given back.
    tables,   ///< Kept for good, so an eighth of the limit is closed to them.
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

 private:
  friend class Charge;

  void take(std::uint64_t bytes, Use use);
  void give_back(std::uint64_t bytes, Use use) noexcept;
  void fit_pool() noexcept;

  std::uint64_t limit_ = unlimited;
  std::shared_ptr<Heap> pool_;
  std::atomic<std::uint64_t> used_{0};
  std::atomic<std::uint64_t> tables_{0};  ///< A part of `used_`.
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

}  // namespace pushmesh

#include "memory/budget.h"

#include <algorithm>

namespace pushmesh {
namespace {

bool add_within(std::atomic<std::uint64_t>& sum, std::uint64_t bytes, std::uint64_t limit) {
  std::uint64_t before = sum.load(std::memory_order_relaxed);
  do {
    if (bytes > limit - before) {
      return false;
    }
  } while (!sum.compare_exchange_weak(before, before + bytes, std::memory_order_relaxed));
  return true;
}

}  // namespace

Budget::Budget(std::uint64_t limit, std::shared_ptr<Heap> pool) : pool_(std::move(pool)) {
  set_limit(limit);
}

void Budget::set_limit(std::uint64_t limit) {
  limit_ = limit;
  fit_pool();
}

void Budget::take(std::uint64_t bytes, Use use) {
  if (use == Use::scratch) {
    scratch_ += bytes;
    return;
  }
  if (!add_within(used_, bytes, limit_)) {
    const std::uint64_t tables = in_tables();
    fail(Code::out_of_memory,
         "it needs {} more bytes, {} are in tables and {} in requests and replies already, and "
         "memory_limit is {}; raise that, or add servers",
         bytes, tables, std::max(used(), tables) - tables, limit_);
  }
  if (use != Use::tables) {
    preposted_ += use == Use::preposted ? bytes : 0;
    return;
  }
  if (!add_within(tables_, bytes, limit_ - limit_ / 8)) {
    used_ -= bytes;
    fail(Code::out_of_memory,
         "it needs {} more bytes, {} are in tables already, and memory_limit is {}, of which an "
         "eighth is kept for requests and replies; raise that, or add servers",
         bytes, in_tables(), limit_);
  }
  fit_pool();
}

void Budget::give_back(std::uint64_t bytes, Use use) noexcept {
  if (use == Use::tables) {
    tables_ -= bytes;
    fit_pool();
  }
  preposted_ -= use == Use::preposted ? bytes : 0;
  (use == Use::scratch ? scratch_ : used_) -= bytes;
}

void Budget::fit_pool() noexcept {
  if (pool_) {
    pool_->set_ceiling(limit_ - in_tables());
  }
}

}  // namespace pushmesh

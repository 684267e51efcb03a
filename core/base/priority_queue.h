#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

namespace pushmesh {

/// Pointers in the order of `Before`, and oldest first among equals. Unlike std::priority_queue it
/// can be read in order and lets an entry leave early. Adding at the back and leaving at the front
/// take constant time, and a queue that has reached its working size allocates nothing.
template <typename T, typename Before>
class PriorityQueue {
 public:
  /// If it throws, nothing has changed.
  void insert(T& item) {
    if (empty() || !Before{}(&item, items_.back())) {
      items_.push_back(&item);
    } else {
      insert_within(item);
    }
  }

  /// Does nothing if `item` is not there. Its place in the order must not have changed.
  void erase(const T& item) noexcept {
    if (!empty() && &front() == &item) {
      pop_front();
    } else {
      erase_within(item);
    }
  }

  void pop_front() noexcept {
    if (++first_ == items_.size()) {
      clear();
    } else if (2 * first_ > items_.size()) {
      items_.erase(items_.cbegin(), begin());
      first_ = 0;
    }
  }

  void clear() noexcept {
    items_.clear();
    first_ = 0;
  }

  [[nodiscard]] bool empty() const { return items_.empty(); }
  [[nodiscard]] std::size_t size() const { return items_.size() - first_; }
  [[nodiscard]] T& front() const { return *items_[first_]; }
  T& operator[](std::size_t index) const { return *items_[first_ + index]; }
  [[nodiscard]] auto begin() const { return items_.cbegin() + static_cast<std::ptrdiff_t>(first_); }
  [[nodiscard]] auto end() const { return items_.cend(); }

 private:
  [[gnu::noinline]] void insert_within(T& item) {
    items_.insert(std::upper_bound(begin(), end(), &item, Before{}), &item);
  }

  [[gnu::noinline]] void erase_within(const T& item) noexcept {
    const auto [low, high] = std::equal_range(begin(), end(), &item, Before{});
    const auto found = std::find(low, high, &item);
    if (found == high) {
      return;
    }
    if (found - begin() < end() - found) {
      std::move_backward(begin(), found, items_.begin() + (found + 1 - items_.cbegin()));
      pop_front();
    } else {
      items_.erase(found);
    }
  }

  std::vector<T*> items_;
  std::size_t first_ = 0;  ///< Those before it have left.
};

/// The order of whatever has a priority().
struct HigherPriority {
  template <typename T>
  bool operator()(const T* first, const T* second) const {
    return first->priority() > second->priority();
  }
};

}  // namespace pushmesh

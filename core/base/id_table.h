#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace pushmesh {

/// Gives each value an id that is not handed out again for 2^32 insertions, so that a late message
/// about a removed value finds nothing. A lookup is one array access, and a table that has reached
/// its working size allocates nothing.
template <typename T>
class IdTable {
 public:
  using Id = std::uint32_t;

  /// Returns an id other than 0.
  Id insert(T value) {
    if (2 * size_ >= mask_) {
      grow();
    }
    ++last_;
    while (last_ == 0 || entry_of(last_).id != 0) {
      ++last_;
    }
    entry_of(last_) = {last_, std::move(value)};
    ++size_;
    return last_;
  }

  T* find(Id id) { return id != 0 && entry_of(id).id == id ? &entry_of(id).value : nullptr; }

  void erase(Id id) {
    if (find(id) != nullptr) {
      entry_of(id) = {};
      --size_;
    }
  }

  void clear() {
    std::ranges::fill(entries_, Entry{});
    size_ = 0;
  }

  /// `visit(value)` may erase, but not insert.
  template <typename Visit>
  void for_each(const Visit& visit) const {
    for (const Entry& entry : entries_) {
      if (entry.id != 0) {
        visit(T(entry.value));
      }
    }
  }

  /// A copy, so that the caller may change the table while going through it.
  [[nodiscard]] std::vector<T> values() const {
    std::vector<T> all;
    for_each([&](const T& value) { all.push_back(value); });
    return all;
  }

  [[nodiscard]] std::size_t size() const { return size_; }

 private:
  struct Entry {
    Id id = 0;
    T value{};
  };

  Entry& entry_of(Id id) { return entries_[id & mask_]; }

  /// Ids that differ modulo n also differ modulo 2n, so doubling causes no collision.
  [[gnu::noinline]] void grow() {
    std::vector<Entry> old = std::exchange(entries_, std::vector<Entry>(2 * entries_.size()));
    mask_ = entries_.size() - 1;
    for (Entry& entry : old) {
      if (entry.id != 0) {
        entry_of(entry.id) = std::move(entry);
      }
    }
  }

  std::vector<Entry> entries_ = std::vector<Entry>(8);
  std::size_t mask_ = 7;
  std::size_t size_ = 0;
  Id last_ = 0;
};

}  // namespace pushmesh

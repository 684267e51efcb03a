#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "memory/budget.h"
#include "ops/store/keys.h"
#include "ops/store/pages.h"

namespace pushmesh::store {

using RowId = std::uint32_t;
inline constexpr RowId no_row = UINT32_MAX;

/// Maps keys to rows, in 16 to 32 bytes for each. Unlike a general hash map it has key and row in
/// one cache line, and looks many keys up at once, so that their cache misses overlap.
class Index {
 public:
  static constexpr std::uint32_t bucket_size = 5;

  /// One cache line. A key lies in the first bucket from its own on that was not full.
  struct Bucket {
    std::array<Key, bucket_size> keys;
    std::array<RowId, bucket_size> rows;
    std::uint32_t count;
  };

  Index() = default;

  /// Has the keys of `old`, and room for `capacity` in all. Throws out_of_memory.
  Index(const Index& old, std::uint64_t capacity, Budget& budget);

  [[nodiscard]] std::uint64_t capacity() const { return buckets_.size() * (bucket_size - 1); }
  [[nodiscard]] std::uint64_t bytes() const { return charge_.bytes(); }
  [[nodiscard]] std::span<const Bucket> buckets() const { return buckets_; }

  /// Gives each key its row, or no_row.
  void find(Keys keys, RowId* rows) const;

  /// `key` is new, and there is room.
  void insert(Key key, RowId row);

 private:
  [[nodiscard]] std::size_t home(Key key) const { return wrap(mix(key ^ salt_)); }
  [[nodiscard]] std::size_t wrap(std::uint64_t bucket) const {
    return bucket & (buckets_.size() - 1);
  }
  [[nodiscard]] RowId find(Key key) const;

  Charge charge_;
  Pages pages_;
  std::span<Bucket> buckets_;
  std::uint64_t salt_ = 0;
};

}  // namespace pushmesh::store

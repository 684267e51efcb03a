#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "memory/budget.h"
#include "ops/store/keys.h"

namespace pushmesh::store {

struct Unmap {
  std::size_t size;
  void operator()(std::byte* data) const;
};

/// Zeroed private memory, which costs nothing until it is touched.
using Pages = std::unique_ptr<std::byte, Unmap>;

/// Asks for huge pages if `size` is large: random rows would otherwise each miss the TLB.
Pages map_pages(std::size_t size);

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

/// Rows of `stride` bytes under keys. They lie back to back in the order of their creation, in
/// chunks that double in size, so none ever moves and only the index adds to their size.
class Rows {
 public:
  Rows(std::size_t stride, Budget& budget);

  [[nodiscard]] std::uint64_t size() const { return size_; }
  [[nodiscard]] std::uint64_t bytes() const { return charge_.bytes() + index_.bytes(); }
  [[nodiscard]] const Index& index() const { return index_; }

  /// Makes room for `count` rows in all, or throws out_of_memory and changes nothing.
  void reserve(std::uint64_t count);

  /// Adds a row of zeros. `key` is new, and there is room.
  RowId add(Key key) {
    index_.insert(key, size_);
    return size_++;
  }

  [[nodiscard]] std::byte* at(RowId row) const {
    const std::uint64_t shifted = row + (std::uint64_t{1} << first_chunk_bits_);
    const auto bits = static_cast<int>(std::bit_width(shifted)) - 1;
    return chunks_[bits - first_chunk_bits_].get() +
           (shifted - (std::uint64_t{1} << bits)) * stride_;
  }

  /// Calls `visit(index, row)` for each of `ids`, with null for no_row, and fetches rows ahead.
  template <typename Visit>
  void sweep(std::span<const RowId> ids, const Visit& visit) const {
    // A longer lead gains nothing, and fetching only a row's first line loses.
    constexpr std::size_t lead = 16;
    // The processor's own prefetcher follows a long row from here.
    const std::size_t fetched = std::min<std::size_t>(stride_, 1024);
    for (std::size_t index = 0; index < ids.size(); ++index) {
      if (index + lead < ids.size() && ids[index + lead] != no_row) {
        const std::byte* coming = at(ids[index + lead]);
        for (std::size_t offset = 0; offset < fetched; offset += 64) {
          __builtin_prefetch(coming + offset);
        }
        __builtin_prefetch(coming + fetched - 1);
      }
      visit(index, ids[index] == no_row ? nullptr : at(ids[index]));
    }
  }

 private:
  std::size_t stride_;
  int first_chunk_bits_;  ///< The first chunk has 2 to this power rows.
  Budget& budget_;
  Charge charge_;
  std::vector<Pages> chunks_;
  Index index_;
  RowId size_ = 0;
};

/// The rows of the last few lists of keys. Training pushes the keys that it has just pulled, and
/// comparing two lists costs far less than a cache miss in the index for each key.
class RecentLookups {
 public:
  /// Fills `rows` and returns true if it knows `keys`.
  bool recall(Keys keys, RowId* rows) const {
    return std::ranges::any_of(lookups_, [&](const Lookup& lookup) {
      const bool same = std::ranges::equal(lookup.keys, keys);
      if (same) {
        std::copy_n(lookup.rows.begin(), keys.size(), rows);
      }
      return same;
    });
  }

  /// `rows` has a row for each key.
  void remember(Keys keys, std::span<const RowId> rows) {
    constexpr std::size_t fewest = 64;
    constexpr std::size_t most = 16384;
    if (keys.size() >= fewest && keys.size() <= most) {
      Lookup& lookup = lookups_[next_++ % lookups_.size()];
      lookup.keys.clear();
      lookup.rows.assign(rows.data(), rows.data() + keys.size());
      lookup.keys.assign(keys.begin(), keys.end());
    }
  }

 private:
  struct Lookup {
    std::vector<Key> keys;
    std::vector<RowId> rows;
  };

  std::array<Lookup, 4> lookups_;
  std::size_t next_ = 0;
};

}  // namespace pushmesh::store

#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "ops/store/index.h"

namespace pushmesh::store {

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
    constexpr std::size_t lead = 8;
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

}  // namespace pushmesh::store

// Keys, and which server each belongs to. Snapshots depend on all that is computed here.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "kernels/combine.h"
#include "ops/store/declaration.h"

namespace pushmesh::store {

using Key = std::uint64_t;
using Keys = std::span<const Key>;

/// One worker's rows for one server. No key is repeated.
struct Batch {
  Keys keys;
  const std::byte* values = nullptr;
};

/// 2^64 over the golden ratio.
inline constexpr std::uint64_t golden = 0x9e3779b97f4a7c15;

/// SplitMix64's finalizer: one to one, and each bit of the input reaches each of the output.
constexpr std::uint64_t mix(std::uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

/// Of a table's name.
constexpr std::uint64_t hash_of(std::string_view name) {
  std::uint64_t hash = 0;
  for (const char letter : name) {
    hash = mix(hash + golden + static_cast<unsigned char>(letter));
  }
  return hash;
}

/// Puts a table's keys on a ring of 2^64 points, of which each server has an equal arc. Rows of a
/// dense table are evenly spaced, and others hashed. The name turns the ring, so that small tables
/// do not all meet on one server.
class Placement {
 public:
  Placement(std::string_view table, const RowLayout& layout, std::uint64_t servers)
      : dense_(layout.dense_rows != 0),
        spacing_(dense_ ? UINT64_MAX / layout.dense_rows : 0),
        servers_(servers),
        turn_(hash_of(table)) {}

  [[nodiscard]] std::uint32_t owner(Key key) const {
    const unsigned __int128 point = turn_ + (dense_ ? key * spacing_ : mix(key));
    return static_cast<std::uint32_t>((point * servers_) >> 64);
  }

  /// Whether one of `count` servers and one of `other_count` can have a key in common.
  static bool overlap(std::uint64_t rank, std::uint64_t count, std::uint64_t other_rank,
                      std::uint64_t other_count) {
    return rank * other_count < (other_rank + 1) * count &&
           other_rank * count < (rank + 1) * other_count;
  }

 private:
  bool dense_;
  std::uint64_t spacing_;
  std::uint64_t servers_;
  std::uint64_t turn_;
};

// Finds the repeats in a list of keys, and merges their rows.

/// Positions in a list fit 32 bits.
inline constexpr std::uint64_t max_keys = std::uint64_t{1} << 30;

/// The distinct keys of a list, and a chain through the positions of each.
class Repeats {
 public:
  static constexpr std::uint32_t end = UINT32_MAX;

  /// Throws invalid_argument for more than max_keys.
  explicit Repeats(Keys keys);

  /// In the order of their first appearance.
  [[nodiscard]] Keys distinct() const { return distinct_; }

  /// Where `distinct()[index]` first appears.
  [[nodiscard]] std::uint32_t first(std::size_t index) const { return first_[index]; }
  /// Where the key at `position` next appears, or `end`.
  [[nodiscard]] std::uint32_t next(std::uint32_t position) const { return next_[position]; }

 private:
  std::vector<Key> distinct_;
  std::vector<std::uint32_t> first_;
  std::vector<std::uint32_t> next_;
};

/// Makes one row of all that were given for a key: the last of them, or their sum, in order, over
/// a divisor.
class Merger {
 public:
  enum class Mode : std::uint8_t { last, sum };

  Merger(Mode mode, Dtype dtype, std::uint64_t width, std::uint32_t divisor = 1)
      : mode_(mode), dtype_(dtype), width_(width), divisor_(divisor) {}

  /// Returns `row_at(position)` for a position that has the answer already, or else `room`, filled.
  template <typename RowAt>
  const std::byte* merge(const Repeats& repeats, std::size_t index, const RowAt& row_at,
                         std::byte* room) {
    std::uint32_t position = repeats.first(index);
    if (repeats.next(position) == Repeats::end && divisor_ == 1) {
      return row_at(position);
    }
    terms_.clear();
    for (; position != Repeats::end; position = repeats.next(position)) {
      terms_.push_back({row_at(position), dtype_});
    }
    if (mode_ == Mode::last) {
      return terms_.back().data;
    }
    combine(
        {.terms = terms_, .output = room, .dtype = dtype_, .count = width_, .divisor = divisor_});
    return room;
  }

  /// After this, merging up to `count` rows cannot fail.
  void reserve(std::size_t count) { terms_.reserve(count); }

 private:
  Mode mode_;
  Dtype dtype_;
  std::uint64_t width_;
  std::uint32_t divisor_;
  std::vector<Term> terms_;
};

}  // namespace pushmesh::store

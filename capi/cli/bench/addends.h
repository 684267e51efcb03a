#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "library.h"

namespace pushmesh::cli {

/// What one worker adds in each round of `bench allreduce`, and the sums that it must get. The
/// collectives that only move data move those sums.
class Addends {
 public:
  /// Throws if `dtype` is not one whose sums can be checked.
  Addends(pushmesh_dtype dtype, std::int32_t rank, std::int32_t workers);

  /// The bytes of one element. It throws likewise.
  static std::uint64_t element_size(pushmesh_dtype dtype);

  void next_round() { ++round_; }

  /// Fills `data` with this round's addends.
  void fill(std::span<std::uint8_t> data) const;

  /// Fills `data` with this round's sums, from the one at byte `start` on.
  void fill_with_sums(std::span<std::uint8_t> data, std::uint64_t start) const;

  /// Throws unless `data` holds those. Its message calls them `what`.
  void check(std::span<const std::uint8_t> data, std::uint64_t start, std::string_view what) const;

 private:
  [[nodiscard]] std::size_t shift(std::uint64_t start) const;

  std::size_t width_;
  std::vector<std::uint8_t> own_;   ///< Two periods, so that one can start at any element.
  std::vector<std::uint8_t> sums_;  ///< Likewise.
  std::uint64_t round_ = 0;
};

}  // namespace pushmesh::cli

#include "bench/addends.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "bench/pattern.h"

namespace pushmesh::cli {
namespace {

struct Format {
  std::uint8_t code;
  std::uint8_t bits;
  int exponent_bits = 0;  ///< 0 for an integer.
  int fraction_bits = 0;
};

/// A complex number gets only a real part.
constexpr auto formats = std::to_array<Format>({
    {PUSHMESH_DTYPE_FLOAT, 16, 5, 10},
    {PUSHMESH_DTYPE_FLOAT, 32, 8, 23},
    {PUSHMESH_DTYPE_FLOAT, 64, 11, 52},
    {PUSHMESH_DTYPE_BFLOAT, 16, 8, 7},
    {PUSHMESH_DTYPE_FLOAT8_E4M3FN, 8, 4, 3},
    {PUSHMESH_DTYPE_FLOAT8_E5M2, 8, 5, 2},
    {PUSHMESH_DTYPE_COMPLEX, 64, 8, 23},
    {PUSHMESH_DTYPE_COMPLEX, 128, 11, 52},
});

Format format_of(pushmesh_dtype dtype) {
  const bool integer = dtype.code == PUSHMESH_DTYPE_INT || dtype.code == PUSHMESH_DTYPE_UINT;
  if (dtype.lanes == 1 && integer && dtype.bits % 8 == 0) {
    return {dtype.code, dtype.bits};
  }
  for (const Format& format : formats) {
    if (dtype.lanes == 1 && dtype.code == format.code && dtype.bits == format.bits) {
      return format;
    }
  }
  throw Failure(
      fmt::format("--dtype: the benchmark cannot sum {}; choose an integer, float16 to "
                  "float64, bfloat16, float8_e4m3fn, float8_e5m2, complex64 or complex128",
                  to_string(dtype)),
      usage_status);
}

/// The bits of a whole number that `format` holds exactly.
std::uint64_t encode(const Format& format, std::uint64_t value) {
  if (format.exponent_bits == 0 || value == 0) {
    return value;
  }
  const std::uint64_t exponent = std::bit_width(value) - 1;
  const std::uint64_t bias = (std::uint64_t{1} << (format.exponent_bits - 1)) - 1;
  const std::uint64_t fraction =
      (value - std::bit_floor(value)) << format.fraction_bits >> exponent;
  return ((bias + exponent) << format.fraction_bits) | fraction;
}

}  // namespace

Addends::Addends(pushmesh_dtype dtype, std::int32_t rank, std::int32_t workers)
    : width_(element_size(dtype)), own_(2 * width_ * ADDEND_PERIOD), sums_(own_.size()) {
  static_assert(std::endian::native == std::endian::little);
  const Format format = format_of(dtype);
  for (std::size_t index = 0; index < own_.size() / width_; ++index) {
    const std::uint64_t own = encode(format, pattern_addend(index, rank, workers));
    const std::uint64_t sum = encode(format, pattern_sum(index, workers));
    std::memcpy(&own_[index * width_], &own, std::min(width_, sizeof own));
    std::memcpy(&sums_[index * width_], &sum, std::min(width_, sizeof sum));
  }
}

std::uint64_t Addends::element_size(pushmesh_dtype dtype) { return format_of(dtype).bits / 8; }

std::size_t Addends::shift(std::uint64_t start) const {
  return (round_ + (start / width_)) % ADDEND_PERIOD * width_;
}

void Addends::fill(std::span<std::uint8_t> data) const {
  pattern_repeat(data.data(), data.size(), &own_[shift(0)], own_.size() / 2);
}

void Addends::fill_with_sums(std::span<std::uint8_t> data, std::uint64_t start) const {
  pattern_repeat(data.data(), data.size(), &sums_[shift(start)], sums_.size() / 2);
}

void Addends::check(std::span<const std::uint8_t> data, std::uint64_t start,
                    std::string_view what) const {
  const std::uint64_t offset =
      pattern_compare(data.data(), data.size(), &sums_[shift(start)], sums_.size() / 2);
  if (offset != data.size()) {
    throw Failure(fmt::format("wrong {} in round {}: element {} of {}", what, round_,
                              offset / width_, data.size() / width_));
  }
}

}  // namespace pushmesh::cli

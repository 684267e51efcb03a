// Checks and facts about tensor views.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "pushmesh/tensor.h"

namespace pushmesh {

using Dtype = pushmesh_dtype;

inline bool same_dtype(Dtype a, Dtype b) {
  return std::bit_cast<std::uint32_t>(a) == std::bit_cast<std::uint32_t>(b);
}

inline unsigned element_bits(Dtype dtype) { return unsigned{dtype.bits} * dtype.lanes; }

/// Whether DLPack defines `dtype`.
bool is_known(Dtype dtype);

/// "float32", "float4_e2m1fn_x2", or the three numbers if it is not known.
std::string dtype_name(Dtype dtype);

/// The inverse of dtype_name(), which also takes common short forms. Throws invalid_argument.
Dtype parse_dtype(std::string_view name);

using Tensor = pushmesh_tensor;

inline constexpr int max_dimensions = 64;

/// Far above any memory, and low enough that sums of sizes do not overflow.
inline constexpr std::uint64_t max_tensor_bytes = std::uint64_t{1} << 47;

inline std::span<const std::int64_t> shape_of(const Tensor& tensor) {
  return {tensor.shape, static_cast<std::size_t>(tensor.ndim)};
}

inline std::byte* first_byte(const Tensor& tensor) {
  return static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
}

/// The size of the packed elements. Throws invalid_argument for a bad dtype or shape.
std::uint64_t checked_bytes(const Tensor& tensor);

// The rest take a tensor that has passed checked_bytes().

inline std::uint64_t element_count(const Tensor& tensor) {
  std::uint64_t count = 1;
  for (const std::int64_t size : shape_of(tensor)) {
    count *= static_cast<std::uint64_t>(size);
  }
  return count;
}

/// The size of the first dimension; 1 for a 0-d tensor.
inline std::uint64_t row_count(const Tensor& tensor) {
  return tensor.ndim == 0 ? 1 : static_cast<std::uint64_t>(tensor.shape[0]);
}

/// The packed size of the first `rows` rows.
std::uint64_t bytes_of_rows(const Tensor& tensor, std::uint64_t rows);

/// How many rows of `room` the elements of `given` fill: none if the dtypes differ, or they are too
/// many, or end inside a row.
std::optional<std::uint64_t> rows_filled(const Tensor& given, const Tensor& room);

bool is_contiguous(const Tensor& tensor);

/// Throws invalid_argument if the strides of a tensor that is not contiguous reach beyond any
/// memory or split a byte, or if they make elements of a destination share an address.
void check_strides(const Tensor& tensor, bool destination);

/// "float32[128, 7168] (3670016 bytes)".
[[gnu::cold]] std::string describe(const Tensor& tensor);

}  // namespace pushmesh

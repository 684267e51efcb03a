#pragma once

#include <bit>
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

}  // namespace pushmesh

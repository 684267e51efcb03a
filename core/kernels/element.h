#pragma once

#include <array>
#include <cstddef>
#include <optional>

#include "kernels/pass.h"
#include "memory/tensor.h"

namespace pushmesh::kernels {

/// Empty unless `dtype` is reducible.
inline std::optional<Element> element_of(Dtype dtype) {
  // In the order of Element.
  static constexpr std::array<Dtype, 15> dtypes{{
      {PUSHMESH_DTYPE_FLOAT, 32, 1},
      {PUSHMESH_DTYPE_FLOAT, 16, 1},
      {PUSHMESH_DTYPE_BFLOAT, 16, 1},
      {PUSHMESH_DTYPE_FLOAT8_E4M3FN, 8, 1},
      {PUSHMESH_DTYPE_FLOAT8_E5M2, 8, 1},
      {PUSHMESH_DTYPE_FLOAT, 64, 1},
      {PUSHMESH_DTYPE_INT, 8, 1},
      {PUSHMESH_DTYPE_INT, 16, 1},
      {PUSHMESH_DTYPE_INT, 32, 1},
      {PUSHMESH_DTYPE_INT, 64, 1},
      {PUSHMESH_DTYPE_UINT, 8, 1},
      {PUSHMESH_DTYPE_UINT, 16, 1},
      {PUSHMESH_DTYPE_UINT, 32, 1},
      {PUSHMESH_DTYPE_UINT, 64, 1},
      {PUSHMESH_DTYPE_BOOL, 8, 1},
  }};
  for (std::size_t i = 0; i < dtypes.size(); ++i) {
    if (same_dtype(dtypes[i], dtype)) {
      return static_cast<Element>(i);
    }
  }
  return std::nullopt;
}

/// The dtype that `dtype`, which is reducible, is worked on in.
inline Dtype working_dtype(Dtype dtype) {
  return *element_of(dtype) < Element::float64 ? Dtype{PUSHMESH_DTYPE_FLOAT, 32, 1} : dtype;
}

}  // namespace pushmesh::kernels

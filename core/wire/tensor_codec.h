// A tensor's dtype and shape on the wire.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "memory/tensor.h"
#include "wire/codec.h"

namespace pushmesh {

inline std::size_t layout_bound(const Tensor& tensor) {
  return sizeof(Dtype) + 1 + max_varint_size * static_cast<std::size_t>(tensor.ndim);
}

inline void write_layout(Writer& out, const Tensor& tensor) {
  out.fixed(tensor.dtype);
  out.varint(static_cast<std::uint64_t>(tensor.ndim));
  for (const std::int64_t size : shape_of(tensor)) {
    out.varint(static_cast<std::uint64_t>(size));
  }
}

/// Reads a contiguous host tensor without data, whose shape is kept in `shape`. The caller passes
/// it to checked_bytes() before it believes it.
inline Tensor read_layout(Reader& in, std::vector<std::int64_t>& shape) {
  const auto dtype = in.fixed<Dtype>();
  shape.resize(in.varint(max_dimensions));
  for (std::int64_t& size : shape) {
    size = static_cast<std::int64_t>(in.varint());
  }
  return {.device = {PUSHMESH_DEVICE_CPU, 0},
          .ndim = static_cast<std::int32_t>(shape.size()),
          .dtype = dtype,
          .shape = shape.data()};
}

}  // namespace pushmesh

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

/// A place to read layouts into, one after another. One that repeats the last is not checked again.
class CheckedLayout {
 public:
  /// As read_layout(). Throws invalid_argument for a bad one.
  Tensor read(Reader& in) {
    const auto dtype = in.fixed<Dtype>();
    const std::uint64_t rank = in.varint(max_dimensions);
    bool same = std::exchange(checked_, false) && same_dtype(dtype, dtype_);
    if (rank != shape_.size()) {
      shape_.resize(rank);
      same = false;
    }
    for (std::int64_t& size : shape_) {
      const auto given = static_cast<std::int64_t>(in.varint());
      same = std::exchange(size, given) == given && same;
    }
    const Tensor tensor{.device = {PUSHMESH_DEVICE_CPU, 0},
                        .ndim = static_cast<std::int32_t>(rank),
                        .dtype = dtype,
                        .shape = shape_.data()};
    if (!same) {
      dtype_ = dtype;
      bytes_ = checked_bytes(Tensor(tensor));
    }
    checked_ = true;
    return tensor;
  }

  [[nodiscard]] std::uint64_t bytes() const { return bytes_; }

 private:
  std::vector<std::int64_t> shape_;
  Dtype dtype_{};
  bool checked_ = false;
  std::uint64_t bytes_ = 0;
};

}  // namespace pushmesh

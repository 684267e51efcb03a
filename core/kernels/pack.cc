#include "kernels/pack.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <span>

namespace pushmesh {
namespace {

struct Axis {
  std::int64_t count;
  std::int64_t strided_step;  ///< In bytes.
  std::int64_t packed_step;
};

/// A tensor reduced to the fewest axes, innermost first, over runs of adjacent bytes.
struct StridedLayout {
  std::int64_t run = 0;
  std::size_t rank = 0;
  std::array<Axis, max_dimensions> axes{};
};

StridedLayout simplify(const Tensor& tensor, std::int64_t rows) {
  const std::int64_t element = element_bits(tensor.dtype) / 8;
  StridedLayout layout{.run = element};
  std::int64_t packed_step = element;
  for (int axis = tensor.ndim - 1; axis >= 0; --axis) {
    const std::int64_t count = axis == 0 ? rows : tensor.shape[axis];
    if (count == 1) {
      continue;
    }
    const std::int64_t step = tensor.strides[axis] * element;
    Axis* inner = layout.rank == 0 ? nullptr : &layout.axes[layout.rank - 1];
    if (inner == nullptr && step == layout.run) {
      layout.run *= count;
    } else if (inner != nullptr && step == inner->count * inner->strided_step) {
      inner->count *= count;
    } else {
      layout.axes[layout.rank++] = {count, step, packed_step};
    }
    packed_step *= count;
  }
  while (layout.rank < 2) {
    layout.axes[layout.rank++] = {1, 0, 0};
  }
  return layout;
}

/// Calls `copy(strided offset, packed offset)` for each run.
template <typename Copy>
void walk(std::span<const Axis> axes, std::int64_t strided, std::int64_t packed, const Copy& copy) {
  if (axes.size() > 2) {
    const Axis& axis = axes.back();
    for (std::int64_t i = 0; i < axis.count; ++i) {
      walk(axes.first(axes.size() - 1), strided + i * axis.strided_step,
           packed + i * axis.packed_step, copy);
    }
    return;
  }
  // In strips, so that a transposed tensor's cache lines are used up before they are evicted.
  constexpr std::int64_t strip = 64;
  const Axis inner = axes[0];
  const Axis outer = axes[1];
  for (std::int64_t first = 0; first < inner.count; first += strip) {
    const std::int64_t last = std::min(inner.count, first + strip);
    for (std::int64_t row = 0; row < outer.count; ++row) {
      for (std::int64_t i = first; i < last; ++i) {
        copy(strided + row * outer.strided_step + i * inner.strided_step,
             packed + row * outer.packed_step + i * inner.packed_step);
      }
    }
  }
}

/// Calls `copy(strided offset, packed offset, size)`, with a constant size for the usual elements.
template <typename Copy>
void for_each_run(const Tensor& tensor, std::uint64_t rows, const Copy& copy) {
  const StridedLayout layout = simplify(tensor, static_cast<std::int64_t>(rows));
  const auto walk_with = [&](auto size) {
    walk(std::span(layout.axes).first(layout.rank), 0, 0,
         [=](std::int64_t strided, std::int64_t packed) { copy(strided, packed, size); });
  };
  switch (layout.run) {
    case 1:
      return walk_with(std::integral_constant<std::size_t, 1>{});
    case 2:
      return walk_with(std::integral_constant<std::size_t, 2>{});
    case 4:
      return walk_with(std::integral_constant<std::size_t, 4>{});
    case 8:
      return walk_with(std::integral_constant<std::size_t, 8>{});
    default:
      return walk_with(static_cast<std::size_t>(layout.run));
  }
}

}  // namespace

void pack(const Tensor& tensor, std::byte* packed) {
  const std::byte* base = first_byte(tensor);
  for_each_run(tensor, row_count(tensor), [=](std::int64_t from, std::int64_t to, auto size) {
    std::memcpy(packed + to, base + from, size);
  });
}

void unpack(const std::byte* packed, const Tensor& tensor, std::uint64_t rows) {
  std::byte* base = first_byte(tensor);
  for_each_run(tensor, rows, [=](std::int64_t to, std::int64_t from, auto size) {
    std::memcpy(base + to, packed + from, size);
  });
}

}  // namespace pushmesh

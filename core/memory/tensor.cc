#include "memory/tensor.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/status.h"
#include "base/text.h"

namespace pushmesh {
namespace {

constexpr unsigned byte_bits = 8;

[[gnu::cold, gnu::noinline]] std::string shape_text(std::span<const std::int64_t> sizes) {
  std::string text;
  for (const std::int64_t size : sizes) {
    append_item(text, std::to_string(size));
  }
  return "[" + text + "]";
}

}  // namespace

std::uint64_t checked_bytes(const Tensor& tensor) {
  if (!is_known(tensor.dtype)) {
    fail(Code::invalid_argument, "unknown dtype {}", dtype_name(tensor.dtype));
  }
  if (tensor.ndim < 0 || tensor.ndim > max_dimensions) {
    fail(Code::invalid_argument, "{} dimensions; the range is 0 to {}", tensor.ndim,
         max_dimensions);
  }
  if (tensor.ndim > 0 && tensor.shape == nullptr) {
    fail(Code::invalid_argument, "{} dimensions, but the shape is null", tensor.ndim);
  }
  // Zeros are left out of the product, so that no part of an empty tensor's shape overflows either.
  std::uint64_t bits = element_bits(tensor.dtype);
  bool empty = false;
  for (const std::int64_t size : shape_of(tensor)) {
    if (size < 0) {
      fail(Code::invalid_argument, "shape {} has a negative size", shape_text(shape_of(tensor)));
    }
    if (size == 0) {
      empty = true;
    } else if (__builtin_mul_overflow(bits, static_cast<std::uint64_t>(size), &bits) ||
               bits > max_tensor_bytes * byte_bits) {
      fail(Code::invalid_argument, "shape {} of {} overflows: the limit is {} bytes",
           shape_text(shape_of(tensor)), dtype_name(tensor.dtype), max_tensor_bytes);
    }
  }
  return empty ? 0 : (bits + byte_bits - 1) / byte_bits;
}

std::uint64_t bytes_of_rows(const Tensor& tensor, std::uint64_t rows) {
  std::uint64_t bits = rows * element_bits(tensor.dtype);
  for (int axis = 1; axis < tensor.ndim; ++axis) {
    bits *= static_cast<std::uint64_t>(tensor.shape[axis]);
  }
  return (bits + byte_bits - 1) / byte_bits;
}

std::optional<std::uint64_t> rows_filled(const Tensor& given, const Tensor& room) {
  const std::uint64_t count = element_count(given);
  const std::uint64_t capacity = element_count(room);
  if (!same_dtype(given.dtype, room.dtype) || count > capacity) {
    return std::nullopt;
  }
  if (count == capacity) {
    return row_count(room);
  }
  const std::uint64_t row = capacity / row_count(room);
  return count % row == 0 ? std::optional(count / row) : std::nullopt;
}

bool is_contiguous(const Tensor& tensor) {
  if (tensor.strides == nullptr) {
    return true;
  }
  std::int64_t expected = 1;
  for (int axis = tensor.ndim - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != expected) {
      return element_count(tensor) == 0;
    }
    expected *= tensor.shape[axis];
  }
  return true;
}

void check_strides(const Tensor& tensor, bool destination) {
  if (element_bits(tensor.dtype) % byte_bits != 0) {
    fail(Code::invalid_argument,
         "{} has elements that are not whole bytes, so it must be contiguous", describe(tensor));
  }
  const std::span strides(tensor.strides, static_cast<std::size_t>(tensor.ndim));
  const std::uint64_t most = max_tensor_bytes / (element_bits(tensor.dtype) / byte_bits);
  std::vector<std::pair<std::uint64_t, std::uint64_t>> axes;  // The step, and how many steps.
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    const auto stride = static_cast<std::uint64_t>(strides[axis]);
    if (tensor.shape[axis] > 1) {
      axes.emplace_back(strides[axis] < 0 ? 0 - stride : stride, tensor.shape[axis] - 1);
    }
  }
  std::ranges::sort(axes);
  std::uint64_t reach = 0;
  for (const auto& [step, steps] : axes) {
    if (step > (most - reach) / steps) {
      fail(Code::invalid_argument, "strides {} overflow", shape_text(strides));
    }
    // Slices and permutations of a dense tensor always step over all that the finer axes reach.
    if (destination && step <= reach) {
      fail(Code::invalid_argument,
           "{} with strides {} has elements that may overlap, so it cannot be written",
           describe(tensor), shape_text(strides));
    }
    reach += step * steps;
  }
}

std::string describe(const Tensor& tensor) {
  return fmt::format("{}{} ({} bytes)", dtype_name(tensor.dtype), shape_text(shape_of(tensor)),
                     bytes_of_rows(tensor, row_count(tensor)));
}

}  // namespace pushmesh

#include "memory/tensor.h"

#include <algorithm>
#include <array>
#include <limits>
#include <utility>
#include <vector>

#include "base/parse.h"
#include "base/status.h"
#include "base/text.h"

namespace pushmesh {
namespace {

struct Family {
  std::string_view name;
  unsigned narrowest;  ///< The widths are the powers of two from here...
  unsigned widest;     ///< ...to here, or just this one.
};

/// Indexed by pushmesh_dtype_code.
constexpr std::array<Family, 18> families{{
    {"int", 1, 128},
    {"uint", 1, 128},
    {"float", 16, 128},
    {"opaque", 8, 128},
    {"bfloat16", 16, 16},
    {"complex", 32, 128},
    {"bool", 8, 8},
    {"float8_e3m4", 8, 8},
    {"float8_e4m3", 8, 8},
    {"float8_e4m3b11fnuz", 8, 8},
    {"float8_e4m3fn", 8, 8},
    {"float8_e4m3fnuz", 8, 8},
    {"float8_e5m2", 8, 8},
    {"float8_e5m2fnuz", 8, 8},
    {"float8_e8m0fnu", 8, 8},
    {"float6_e2m3fn", 6, 6},
    {"float6_e3m2fn", 6, 6},
    {"float4_e2m1fn", 4, 4},
}};

constexpr std::array<std::pair<std::string_view, std::string_view>, 20> short_names{{
    {"half", "float16"},      {"f16", "float16"},        {"fp16", "float16"},
    {"bf16", "bfloat16"},     {"f32", "float32"},        {"fp32", "float32"},
    {"f64", "float64"},       {"fp64", "float64"},       {"double", "float64"},
    {"fp8", "float8_e4m3fn"}, {"e4m3", "float8_e4m3fn"}, {"e5m2", "float8_e5m2"},
    {"i8", "int8"},           {"i16", "int16"},          {"i32", "int32"},
    {"i64", "int64"},         {"u8", "uint8"},           {"u16", "uint16"},
    {"u32", "uint32"},        {"u64", "uint64"},
}};

}  // namespace

bool is_known(Dtype dtype) {
  if (dtype.code >= families.size() || dtype.lanes == 0) {
    return false;
  }
  const Family& family = families[dtype.code];
  const unsigned bits = dtype.bits;
  return bits == family.widest ||
         (bits >= family.narrowest && bits < family.widest && (bits & (bits - 1)) == 0);
}

std::string dtype_name(Dtype dtype) {
  if (!is_known(dtype)) {
    return fmt::format("(code {}, bits {}, x{})", dtype.code, dtype.bits, dtype.lanes);
  }
  const Family& family = families[dtype.code];
  std::string name(family.name);
  if (family.narrowest != family.widest) {
    name += std::to_string(dtype.bits);
  }
  return dtype.lanes == 1 ? name : fmt::format("{}_x{}", name, dtype.lanes);
}

Dtype parse_dtype(std::string_view name) {
  const std::string normal = normalize(name);
  std::string_view scalar = normal;
  for (const std::string_view prefix : {"torch.", "numpy.", "np."}) {
    if (scalar.starts_with(prefix)) {
      scalar.remove_prefix(prefix.size());
    }
  }
  std::uint16_t lanes = 1;
  if (const std::size_t suffix = scalar.rfind("_x"); suffix != std::string_view::npos) {
    lanes = static_cast<std::uint16_t>(
        parse_integer(scalar.substr(suffix + 2), 1, std::numeric_limits<std::uint16_t>::max()));
    scalar = scalar.substr(0, suffix);
  }
  for (const auto& [brief, full] : short_names) {
    if (scalar == brief) {
      scalar = full;
    }
  }
  for (std::size_t code = 0; code < families.size(); ++code) {
    const Family& family = families[code];
    for (unsigned bits = family.narrowest; bits <= family.widest; bits *= 2) {
      const Dtype candidate{static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(bits), 1};
      if (scalar.starts_with(family.name) && scalar == dtype_name(candidate)) {
        return {candidate.code, candidate.bits, lanes};
      }
    }
  }
  fail(Code::invalid_argument,
       "unknown dtype \"{}\"; names look like float32, bfloat16, int64, bool or float8_e4m3fn",
       name);
}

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

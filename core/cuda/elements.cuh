// Reads and writes one element on a GPU, with exactly the bits that kernels/formats.h gives.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/element_list.h"

namespace pushmesh::cuda {

using kernels::Element;

template <typename To, typename From>
__device__ To bits_as(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

/// A GPU faults on a misaligned access, and tensors need not be aligned.
template <typename T>
__device__ T load(const std::byte* data, std::uint64_t index) {
  if (reinterpret_cast<std::uintptr_t>(data) % sizeof(T) == 0) {
    return reinterpret_cast<const T*>(data)[index];
  }
  T value;
  memcpy(&value, data + index * sizeof(T), sizeof(T));
  return value;
}

template <typename T>
__device__ void store(std::byte* data, std::uint64_t index, T value) {
  if (reinterpret_cast<std::uintptr_t>(data) % sizeof(T) == 0) {
    reinterpret_cast<T*>(data)[index] = value;
  } else {
    memcpy(data + index * sizeof(T), &value, sizeof(T));
  }
}

template <typename Real>
__device__ bool is_nan(Real value) {
  return value != value;  // NOLINT(misc-redundant-expression): true only of a NaN.
}

/// Drops `places` bits, to nearest even.
__device__ inline std::uint32_t shorten(std::uint32_t bits, int places) {
  return (bits + (1U << (places - 1)) - 1 + ((bits >> places) & 1)) >> places;
}

/// A format with a narrower exponent than float32.
template <int exponent_bits, int fraction_bits, bool has_infinity>
struct Minifloat {
  static constexpr int bias = (1 << (exponent_bits - 1)) - 1;
  static constexpr int spare = 23 - fraction_bits;
  static constexpr std::uint32_t sign = 1U << (exponent_bits + fraction_bits);
  static constexpr std::uint32_t beyond = has_infinity ? sign - (1U << fraction_bits) : sign - 1;
  static constexpr std::uint32_t nan = has_infinity ? beyond | 1U << (fraction_bits - 1) : beyond;
  static constexpr std::uint32_t exponent_gap = static_cast<std::uint32_t>(127 - bias) << 23;
  static constexpr float step = 1.0F / (1 << (bias - 1 + fraction_bits));

  __device__ static float widen(std::uint32_t code) {
    const std::uint32_t magnitude = code % sign;
    float value = 0;
    if (magnitude >= beyond) {
      value = bits_as<float>(has_infinity && magnitude == beyond ? 0x7f800000U : 0x7fc00000U);
    } else if (magnitude >> fraction_bits == 0) {
      value = static_cast<float>(magnitude) * step;
    } else {
      value = bits_as<float>((magnitude << spare) + exponent_gap);
    }
    return code >= sign ? -value : value;
  }

  __device__ static std::uint32_t narrow(float value) {
    const auto bits = bits_as<std::uint32_t>(value);
    const std::uint32_t size = bits & 0x7fffffffU;
    // Added to this, a number below the least normal one is rounded to whole steps.
    constexpr float anchor = step * (1 << 23);
    const std::uint32_t magnitude = size >= exponent_gap + (1U << 23)
                                        ? shorten(size - exponent_gap, spare)
                                        : bits_as<std::uint32_t>(bits_as<float>(size) + anchor) -
                                              bits_as<std::uint32_t>(anchor);
    if (is_nan(value) || (magnitude >= beyond && !has_infinity)) {
      return nan;
    }
    return (magnitude < beyond ? magnitude : beyond) | (bits == size ? 0 : sign);
  }
};

using Float16 = Minifloat<5, 10, true>;
using Float8E4m3fn = Minifloat<4, 3, false>;
using Float8E5m2 = Minifloat<5, 2, true>;

__device__ inline void read_real(Element element, const std::byte* data, std::uint64_t index,
                                 float& value) {
  switch (element) {
    case Element::float16:
      value = Float16::widen(load<std::uint16_t>(data, index));
      break;
    case Element::bfloat16:
      value = bits_as<float>(std::uint32_t{load<std::uint16_t>(data, index)} << 16);
      break;
    case Element::float8_e4m3fn:
      value = Float8E4m3fn::widen(load<std::uint8_t>(data, index));
      break;
    case Element::float8_e5m2:
      value = Float8E5m2::widen(load<std::uint8_t>(data, index));
      break;
    default:
      value = load<float>(data, index);
  }
}

__device__ inline void read_real(Element /*element*/, const std::byte* data, std::uint64_t index,
                                 double& value) {
  value = load<double>(data, index);
}

__device__ inline void write_real(Element element, std::byte* data, std::uint64_t index,
                                  float value) {
  const std::uint32_t bits = is_nan(value) ? 0x7fc00000U : bits_as<std::uint32_t>(value);
  switch (element) {
    case Element::float16:
      return store(data, index, static_cast<std::uint16_t>(Float16::narrow(value)));
    case Element::bfloat16:
      return store(data, index, static_cast<std::uint16_t>(shorten(bits, 16)));
    case Element::float8_e4m3fn:
      return store(data, index, static_cast<std::uint8_t>(Float8E4m3fn::narrow(value)));
    case Element::float8_e5m2:
      return store(data, index, static_cast<std::uint8_t>(Float8E5m2::narrow(value)));
    default:
      return store(data, index, bits);
  }
}

__device__ inline void write_real(Element /*element*/, std::byte* data, std::uint64_t index,
                                  double value) {
  store(data, index,
        is_nan(value) ? std::uint64_t{0x7ff8000000000000} : bits_as<std::uint64_t>(value));
}

}  // namespace pushmesh::cuda

// Element-wise reduction and conversion, with the same bits on every processor.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/element_list.h"
#include "memory/tensor.h"

namespace pushmesh {

/// Integers of 8 to 64 bits, bool, float16, bfloat16, float32, float64, float8_e4m3fn and
/// float8_e5m2, with one lane.
bool is_reducible(Dtype dtype);

/// For a reducible dtype: whether it is neither an integer nor bool.
bool is_floating(Dtype dtype);

struct Term {
  const std::byte* data = nullptr;
  Dtype dtype{};
  double scale = 1;
};

/// output = ((term 0 * its scale) op (term 1 * its scale) op ...) * scale / divisor, left to right.
///
/// Floating terms may have different dtypes, float64 aside. They are worked on in float32 (float64
/// in float64) with no fused operations, and the result is rounded once, to nearest even. A NaN in
/// any term gives the output dtype's one canonical NaN, under min and max too, and -0 is less than
/// +0. A result too large for float8_e4m3fn, which has no infinity, is NaN.
///
/// Integer terms have the output's dtype and a scale of 1. They wrap, except that a sum with a
/// divisor is taken without overflow and rounded down. For bool, sum and max are "or", min and
/// product are "and", and any byte but 0 is true.
///
/// Nothing need be aligned. The output may be exactly one of the terms, if their dtypes are equally
/// wide, and does not otherwise overlap any.
struct Combination {
  Reduction reduction = Reduction::sum;
  std::span<const Term> terms;  ///< At least one.
  std::byte* output = nullptr;
  Dtype dtype{};
  std::uint64_t count = 0;
  double scale = 1;
  std::uint32_t divisor = 1;
};

void combine(const Combination& work);

}  // namespace pushmesh

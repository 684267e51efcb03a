// combine() in its two steps, for those who split the work or choose the target.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/combine.h"
#include "kernels/pass.h"

namespace pushmesh::kernels {

/// The loops for one instruction set. All give the same bits.
struct Target {
  const char* name;
  void (*run)(const Pass& pass);
};

/// Those that this processor can run, fastest last.
std::span<const Target> usable_targets();

/// Throws Code::internal if `work` breaks the rules for dtypes, scales and divisors: callers check
/// their users' arguments in their own words.
void check(const Combination& work);

/// Elements from `first` up to `last`.
struct Range {
  std::uint64_t first;
  std::uint64_t last;
};

/// Works out a range of the output of a combination that has passed check().
void combine_range(const Target& target, const Combination& work, Range range) noexcept;

}  // namespace pushmesh::kernels

#include <array>
#include <cstddef>

#include "kernels/range.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace pushmesh::kernels {
namespace {

#ifdef __x86_64__

constexpr std::array targets{Target{"baseline", baseline::run}, Target{"avx2", avx2::run},
                             Target{"avx512", avx512::run}};

/// Older versions of Clang cannot ask __builtin_cpu_supports() for this one.
bool has_f16c() {
  unsigned unused = 0;
  unsigned features = 0;
  return __get_cpuid(1, &unused, &unused, &features, &unused) != 0 && (features & bit_F16C) != 0;
}

/// Mirrors the compiler flags in CMakeLists.txt.
std::size_t count_usable() {
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !has_f16c()) {
    return 1;
  }
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return has_avx512 ? 3 : 2;
}

#else

constexpr std::array targets{Target{"baseline", baseline::run}};

std::size_t count_usable() { return targets.size(); }

#endif

}  // namespace

std::span<const Target> usable_targets() {
  static const std::size_t count = count_usable();
  return std::span(targets).first(count);
}

}  // namespace pushmesh::kernels

#pragma once

#include <cstdint>
#include <cstdlib>

#include "base/parse.h"

namespace pushmesh {

/// How many seeds a random test runs: `usual`, unless PUSHMESH_SEEDS says otherwise. Under a
/// sanitizer each takes several times as long, and the first third of them are run.
inline std::uint64_t seed_count(std::uint64_t usual) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  usual = (usual + 2) / 3;
#endif
  const char* wanted = std::getenv("PUSHMESH_SEEDS");
  return wanted == nullptr ? usual
                           : static_cast<std::uint64_t>(parse_integer(wanted, 1, INT32_MAX));
}

}  // namespace pushmesh

#pragma once

#include <cstdint>
#include <cstdlib>

#include "base/parse.h"

namespace pushmesh {

/// How many seeds a random test runs: `usual`, unless PUSHMESH_SEEDS says otherwise.
inline std::uint64_t seed_count(std::uint64_t usual) {
  const char* wanted = std::getenv("PUSHMESH_SEEDS");
  return wanted == nullptr ? usual
                           : static_cast<std::uint64_t>(parse_integer(wanted, 1, INT32_MAX));
}

}  // namespace pushmesh

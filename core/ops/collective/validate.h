// Whether the members' calls fit together. Every party reaches the same outcome, in the same words.
#pragma once

#include <cstdint>

#include "ops/collective/description.h"
#include "ops/collective/group.h"

namespace pushmesh::collective {

/// Ok, or a mismatch with both sides' values.
Status validate(const Group& group, const Descriptions& calls);

/// For a call that joins rows, how many go from one member to another.
inline std::uint64_t rows_sent(const Description& from, int to) {
  return from.kind == Kind::alltoall ? from.splits[static_cast<std::size_t>(to)]
                                     : row_count(from.layout());
}

}  // namespace pushmesh::collective

#pragma once

#include <cstddef>

namespace pushmesh {

/// memmove for a tensor's bytes, whose speed does not depend on where the two blocks lie.
void copy_block(std::byte* to, const std::byte* from, std::size_t size);

}  // namespace pushmesh

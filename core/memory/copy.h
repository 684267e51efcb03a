#pragma once

#include <cstddef>

namespace pushmesh {

/// Up to this size, glibc copies with vector registers, and a plain memcpy is as good.
inline constexpr std::size_t vector_copy = 2048;

/// memmove for a tensor's bytes, whose speed does not depend on where the two blocks lie.
void copy_block(std::byte* to, const std::byte* from, std::size_t size);

}  // namespace pushmesh

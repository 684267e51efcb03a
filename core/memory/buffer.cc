#include "memory/buffer.h"

#include <algorithm>
#include <cstring>

namespace pushmesh {
namespace {

/// On Zen 3, `rep movsb` runs at a tenth of its speed if the target's offset in its page is 1 to 31
/// above the source's. That is a common case: malloc puts a large block 16 bytes into a page.
bool trips_string_copy([[maybe_unused]] std::uintptr_t ahead) {
#ifdef __x86_64__
  const std::uintptr_t in_page = ahead % 4096;
  return in_page >= 1 && in_page < 32 && __builtin_cpu_is("amd");
#else
  return false;
#endif
}

}  // namespace

void copy_block(std::byte* to, const std::byte* from, std::size_t size) {
  const std::uintptr_t ahead =
      reinterpret_cast<std::uintptr_t>(to) - reinterpret_cast<std::uintptr_t>(from);
  const bool overtakes_source = ahead < size;
  const std::size_t step = trips_string_copy(ahead) && !overtakes_source ? vector_copy : size;
  for (std::size_t done = 0; done < size; done += step) {
    std::memmove(to + done, from + done, std::min(step, size - done));
  }
}

}  // namespace pushmesh

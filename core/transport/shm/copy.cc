#include "transport/shm/copy.h"

#include <cstring>

#include "memory/copy.h"
#include "transport/shm/layout.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace pushmesh::shm {

#ifdef __x86_64__
namespace {

/// memcpy sees only one chunk, so it cannot know that the whole is too large for the cache.
constexpr std::uint64_t beyond_cache = std::uint64_t{16} << 20;

/// Non-temporal stores spare reading the destination from memory just to overwrite it.
[[gnu::target("avx")]] void stream(std::byte* to, const std::byte* from, std::size_t size) {
  const std::size_t head = std::min(size, (0 - reinterpret_cast<std::uintptr_t>(to)) % line_size);
  std::memcpy(to, from, head);
  std::size_t done = head;
  for (; done + line_size <= size; done += line_size) {
    const auto* source = reinterpret_cast<const __m256i*>(from + done);
    auto* target = reinterpret_cast<__m256i*>(to + done);
    const __m256i low = _mm256_loadu_si256(source);
    const __m256i high = _mm256_loadu_si256(source + 1);
    _mm256_stream_si256(target, low);
    _mm256_stream_si256(target + 1, high);
  }
  std::memcpy(to + done, from + done, size - done);
  _mm_sfence();  // A releasing store does not wait for these.
}

}  // namespace
#endif

void copy_bulk(std::byte* to, const std::byte* from, std::size_t size,
               [[maybe_unused]] std::uint64_t region_size) {
#ifdef __x86_64__
  if (region_size >= beyond_cache && __builtin_cpu_supports("avx")) {
    stream(to, from, size);
    return;
  }
#endif
  copy_block(to, from, size);
}

}  // namespace pushmesh::shm

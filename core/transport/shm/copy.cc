#include "transport/shm/copy.h"

#include <cstring>
#include <utility>

#include "memory/buffer.h"
#include "transport/shm/layout.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace pushmesh::shm {

namespace {

/// memcpy sees only one chunk, so it cannot know that the whole is too large for the cache.
constexpr std::uint64_t beyond_cache = std::uint64_t{16} << 20;

#ifdef __x86_64__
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
#endif

void copy_with([[maybe_unused]] Stores way, std::byte* to, const std::byte* from,
               std::size_t size) {
#ifdef __x86_64__
  if (way == Stores::streaming && __builtin_cpu_supports("avx")) {
    stream(to, from, size);
    return;
  }
#endif
  copy_block(to, from, size);
}

}  // namespace

void copy_bulk(std::byte* to, const std::byte* from, std::size_t size, std::uint64_t region_size) {
  copy_with(region_size >= beyond_cache ? Stores::streaming : Stores::cached, to, from, size);
}

void PeerCopier::copy(std::byte* to, const std::byte* from, std::size_t size,
                      std::uint64_t region_size) {
  constexpr std::size_t least_timed = std::size_t{16} << 10;
  constexpr std::size_t short_piece = std::size_t{64} << 10;
  if (size < least_timed || region_size >= beyond_cache || choice_.skip()) {
    copy_bulk(to, from, size, region_size);
    return;
  }
  Time mark = Clock::now();
  for (std::size_t done = 0; done < size;) {
    // Short pieces keep a wrong choice cheap.
    const std::size_t piece = size - done < short_piece + least_timed ? size - done : short_piece;
    const Stores way = choice_.next();
    copy_with(way, to + done, from + done, piece);
    const Time start = std::exchange(mark, Clock::now());
    choice_.record(way, piece, mark - start);
    done += piece;
  }
}

}  // namespace pushmesh::shm

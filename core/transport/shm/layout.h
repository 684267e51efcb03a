// The memory that the two ends of a link share. It starts as zeros, and the peer can change any of
// it at any time: read a value once, and check it before use.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "transport/link.h"

namespace pushmesh::shm {

inline constexpr std::size_t line_size = 64;
/// Processors prefetch lines in pairs, so words with different writers are kept two lines apart.
inline constexpr std::size_t apart = 2 * line_size;

inline constexpr std::size_t max_frame = std::size_t{16} << 10;
inline constexpr std::size_t ring_size = std::size_t{128} << 10;
inline constexpr std::size_t stage_size = std::size_t{512} << 10;

/// The most that one write takes. A frame waits behind about that much copying at worst.
inline constexpr std::size_t max_write = std::size_t{2} << 20;

enum class Kind : std::uint8_t {
  none,
  padding,  ///< Fills the end of the ring.
  frame,
  // The others hold a WriteRecord.
  staged,  ///< The bytes are in the stage.
  lent,    ///< The bytes are in one of the sender's segments.
  shared,  ///< Likewise, and the sender is copying them too.
  landed,  ///< The sender has put the bytes in place.
};

/// A record's first word. Records start on cache lines, so a small frame arrives with its header.
struct Header {
  std::uint32_t stamp;  ///< Equals stamp_at() its position once the record is complete.
  std::uint16_t size;   ///< Of the payload that follows.
  Kind kind;
  std::uint8_t unused;
};

constexpr std::uint32_t stamp_at(std::uint64_t position) {
  return static_cast<std::uint32_t>(position / line_size) + 1;
}

constexpr std::size_t whole_lines(std::size_t size) {
  return (size + line_size - 1) & ~(line_size - 1);
}

constexpr std::size_t record_size(std::size_t payload) {
  return whole_lines(sizeof(Header) + payload);
}

struct WriteRecord {
  std::uint64_t taken = 0;  ///< Of a shared write: the bytes that the two sides have claimed.
  RegionId region = 0;
  std::uint32_t size = 0;
  std::uint64_t offset = 0;       ///< In the region.
  std::uint64_t region_size = 0;  ///< Only a hint for how to copy.
  std::uint64_t segment = 0;
  std::uint64_t source = 0;  ///< The offset in that segment, or the position in the stage.
};
static_assert(record_size(sizeof(WriteRecord)) == line_size);

/// What a sleeper wants to be woken for.
enum Wake : std::uint8_t { on_record = 1, on_consumption = 2 };

/// The words that describe one end of the link.
struct Flags {
  /// Read for every frame, and written only around sleep, so normally in both caches.
  alignas(apart) std::atomic<std::uint32_t> armed;
  std::atomic<std::uint32_t> closed;
  /// Not 0 while this end copies into the other's memory.
  alignas(apart) std::atomic<std::uint32_t> writing;
};

/// One direction. Positions count bytes from the start of the link, and never wrap.
struct Direction {
  alignas(apart) std::atomic<std::uint64_t> ring_consumed;
  std::atomic<std::uint64_t> stage_consumed;
  alignas(apart) std::array<std::byte, ring_size> ring;
  /// Bulk bytes lie outside the ring, so that they never take a frame's room.
  std::array<std::byte, stage_size> stage;
};

/// Indexed by Side: an end's own flags, and the direction on which it sends.
struct ShmLayout {
  std::array<Flags, 2> flags;
  std::array<Direction, 2> directions;
};
static_assert(std::atomic<std::uint64_t>::is_always_lock_free, "locks do not span processes");

/// Orders earlier stores before later loads. Unlike std::atomic_thread_fence, GCC accepts it under
/// ThreadSanitizer.
inline void full_fence() { __sync_synchronize(); }

}  // namespace pushmesh::shm

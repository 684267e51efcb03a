#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "base/immovable.h"
#include "memory/buffer.h"
#include "memory/segment.h"

namespace pushmesh {

class Heap;

/// Owns part of a heap, and keeps the heap alive.
class Block {
 public:
  Block() = default;
  Block(Block&& other) noexcept
      : heap_(std::move(other.heap_)), buffer_(std::exchange(other.buffer_, {})) {}
  Block& operator=(Block&& other) noexcept;
  ~Block() { reset(); }

  [[nodiscard]] const Buffer& buffer() const { return buffer_; }
  explicit operator bool() const { return heap_ != nullptr; }

  void reset() noexcept {
    if (heap_) {
      give_back();
    }
  }

 private:
  friend class Heap;
  Block(std::shared_ptr<Heap> heap, const Buffer& buffer)
      : heap_(std::move(heap)), buffer_(buffer) {}
  void give_back() noexcept;

  std::shared_ptr<Heap> heap_;
  Buffer buffer_;
};

/// Cuts blocks from shareable segments, so that a link maps or registers memory once for many
/// blocks. First fit gives a steady workload the same, cache-warm addresses every time.
/// Thread-safe.
class Heap : public std::enable_shared_from_this<Heap>, Immovable {
 public:
  static constexpr std::uint64_t alignment = 256;

  /// Where segments come from.
  struct Source {
    std::function<std::shared_ptr<Segment>(std::uint64_t)> create;
    std::uint64_t capacity = 0;
    const char* owner = "this machine";
    /// The most that is taken ahead of need.
    std::uint64_t largest_growth = std::uint64_t{32} << 20;
    /// If set, a block that has been freed is not reused while this holds of it.
    std::function<bool(const Buffer&)> in_use = nullptr;
  };

  /// Of host memory.
  Heap();
  /// `device` is null if the host can touch the segments.
  Heap(Source source, DeviceMemory* device) : source_(std::move(source)), device_(device) {}
  ~Heap();

  /// Has forked children get a copy of this heap's blocks, which they would otherwise share. Call
  /// it once at most, and only for a heap of host memory.
  void copy_on_fork();

  /// The contents are undefined. Throws out_of_memory.
  Block allocate(std::uint64_t size);

  /// The segment that holds all of these bytes, or null.
  Segment* find(const std::byte* data, std::uint64_t size) const;

  /// Never hands out memory of `segment` again, because a peer might still write to it.
  void retire(const Segment* segment);

  /// Returns segments to the system that were empty at this call and the `patience` calls before.
  void trim(unsigned patience);

  /// Unused segments are returned to the system, at once or before another is made, so as to keep
  /// the heap within `bytes`.
  void set_ceiling(std::uint64_t bytes) noexcept;

  /// The size of all segments.
  [[nodiscard]] std::uint64_t reserved() const { return reserved_.load(std::memory_order_relaxed); }

 private:
  friend class Block;

  struct Extent {
    std::uint64_t offset;
    std::uint64_t size;
  };
  struct Arena {
    std::shared_ptr<Segment> segment;
    std::vector<Extent> free;  ///< By offset, never adjacent.
    std::size_t blocks = 0;
    unsigned idle = 0;
    bool retired = false;
    std::byte* for_child = nullptr;  ///< Its copy, during a fork.
  };
  struct ForkHandlers;

  [[nodiscard]] bool may_hold(const Arena& arena, std::uint64_t size) const;
  Arena& grow(std::uint64_t size);
  void shrink_to(std::uint64_t bytes) noexcept;
  void free(const Buffer& buffer) noexcept;
  void reclaim_deferred();
  void make_available(const Buffer& buffer) noexcept;

  Source source_;
  DeviceMemory* device_ = nullptr;
  mutable std::mutex mutex_;
  std::vector<Arena> arenas_;
  std::vector<Buffer> deferred_;  ///< Freed, but perhaps in use. It has room for all blocks.
  std::atomic<std::uint64_t> reserved_{0};  ///< Changes under the lock.
  std::uint64_t ceiling_ = UINT64_MAX;
  ForkHandlers* fork_handlers_ = nullptr;
};

}  // namespace pushmesh

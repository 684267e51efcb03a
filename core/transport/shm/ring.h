// A ring of records with one writer and one reader. The reader polls the next record's own header,
// and reports how far it has come only now and then, so a small frame moves one cache line.
#pragma once

#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "transport/shm/layout.h"

namespace pushmesh::shm {

inline std::atomic_ref<std::uint64_t> word_at(std::byte* place) {
  return std::atomic_ref(*reinterpret_cast<std::uint64_t*>(place));
}

/// Reads how far the peer has consumed, which can be neither less than `known` nor past `produced`.
inline std::uint64_t read_consumed(const std::atomic<std::uint64_t>& word, std::uint64_t known,
                                   std::uint64_t produced) {
  const std::uint64_t consumed = word.load(std::memory_order_acquire);
  if (consumed < known || consumed > produced) {
    fail_malformed("a position in shared memory is out of range");
  }
  return consumed;
}

class RingWriter {
 public:
  explicit RingWriter(Direction& direction) : direction_(direction) {}

  /// Room for a payload, with `spare` more bytes free behind its record; null if the ring is full.
  std::byte* reserve(std::size_t size, std::size_t spare = 0) {
    const std::size_t needed = record_size(size);
    const bool plain =
        head_ % ring_size + needed <= ring_size && head_ + needed + spare - consumed_ <= ring_size;
    return plain || make_room(needed, spare) ? at(head_) + sizeof(Header) : nullptr;
  }

  void publish(Kind kind, std::size_t size) {
    const std::uint64_t next = head_ + record_size(size);
    // An old payload could look like the next record's header. Checking leaves that line in the
    // reader's cache, whereas always clearing it would cost every frame a second transfer.
    const auto stale = word_at(at(next));
    if (std::bit_cast<Header>(stale.load(std::memory_order_relaxed)).stamp == stamp_at(next)) {
      stale.store(std::bit_cast<std::uint64_t>(Header{.stamp = ~stamp_at(next)}),
                  std::memory_order_relaxed);
    }
    const Header header{stamp_at(head_), static_cast<std::uint16_t>(size), kind};
    word_at(at(head_)).store(std::bit_cast<std::uint64_t>(header), std::memory_order_release);
    head_ = next;
  }

  [[nodiscard]] std::uint64_t head() const { return head_; }

  /// The reader's position, as of the last refresh().
  [[nodiscard]] std::uint64_t consumed() const { return consumed_; }

  std::uint64_t refresh() {
    consumed_ = read_consumed(direction_.ring_consumed, consumed_, head_);
    return consumed_;
  }

 private:
  [[gnu::noinline]] bool make_room(std::size_t needed, std::size_t spare) {
    const std::size_t to_end = ring_size - head_ % ring_size;
    const std::size_t padding = needed > to_end ? to_end : 0;
    const std::uint64_t end = head_ + padding + needed + spare;
    if (end - consumed_ > ring_size && end - refresh() > ring_size) {
      return false;
    }
    if (padding != 0) {
      publish(Kind::padding, padding - sizeof(Header));
    }
    return true;
  }

  std::byte* at(std::uint64_t position) { return &direction_.ring[position % ring_size]; }

  Direction& direction_;
  std::uint64_t head_ = 0;
  std::uint64_t consumed_ = 0;
};

struct Record {
  Kind kind = Kind::none;
  std::size_t size = 0;
  std::byte* payload = nullptr;  ///< Null if there is no record.
};

class RingReader {
 public:
  explicit RingReader(Direction& direction) : direction_(direction) {}

  [[nodiscard]] Record peek() const {
    const std::size_t offset = tail_ % ring_size;
    std::byte* place = &direction_.ring[offset];
    const auto header = std::bit_cast<Header>(word_at(place).load(std::memory_order_acquire));
    if (header.stamp != stamp_at(tail_)) {
      return {};
    }
    if (offset + record_size(header.size) > ring_size) {
      fail_malformed("a record runs past the end of its ring");
    }
    return {header.kind, header.size, place + sizeof(Header)};
  }

  void pop(const Record& record) { tail_ += record_size(record.size); }

  [[nodiscard]] bool report_due() const { return tail_ - reported_ >= max_unreported; }

  /// Gives the writer back all that has been popped.
  void report() {
    reported_ = tail_;
    direction_.ring_consumed.store(tail_, std::memory_order_release);
  }

 private:
  static constexpr std::size_t max_unreported = ring_size / 4;
  static_assert(ring_size - max_unreported >= 2 * record_size(max_frame),
                "a drained ring must have room for padding and the largest frame");

  Direction& direction_;
  std::uint64_t tail_ = 0;
  std::uint64_t reported_ = 0;
};

}  // namespace pushmesh::shm

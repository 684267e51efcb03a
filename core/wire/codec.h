// Bounds-checked reading and writing of messages. Integers are little-endian or LEB128 varints.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>
#include <type_traits>
#include <utility>

#include "memory/buffer.h"

namespace pushmesh {

static_assert(std::endian::native == std::endian::little, "fixed-width fields are copied as is");

using Bytes = std::span<const std::byte>;

inline constexpr std::size_t max_varint_size = 10;

inline Bytes as_bytes(std::string_view text) { return std::as_bytes(std::span(text)); }

/// Throws peer_lost: a peer that breaks the protocol cannot be talked to any more.
[[noreturn]] void fail_malformed(std::string_view problem);

/// memcpy, without a call for the few bytes that most fields have, and safe for null and 0.
inline void copy_bytes(std::byte* to, const std::byte* from, std::size_t size) {
  constexpr std::size_t word = 8;
  if (size >= word && size <= 2 * word) {
    std::memcpy(to, from, word);
    std::memcpy(to + size - word, from + size - word, word);
  } else if (size >= 2 && size <= 4) {
    std::memcpy(to, from, 2);
    std::memcpy(to + size - 2, from + size - 2, 2);
  } else if (size > vector_copy) {
    copy_block(to, from, size);
  } else if (size != 0) {
    std::memcpy(to, from, size);
  }
}

class Writer {
 public:
  explicit Writer(std::span<std::byte> room)
      : begin_(room.data()), next_(begin_), end_(begin_ + room.size()) {}

  template <typename T>
    requires std::has_unique_object_representations_v<T>
  void fixed(const T& value) {
    std::memcpy(claim(sizeof value), &value, sizeof value);
  }

  [[gnu::always_inline]] void varint(std::uint64_t value) {
    for (; value >= 0x80; value >>= 7) {
      *claim(1) = static_cast<std::byte>(value | 0x80);
    }
    *claim(1) = static_cast<std::byte>(value);
  }

  /// Zigzag, so that small negative numbers stay short.
  void signed_varint(std::int64_t value) {
    varint((static_cast<std::uint64_t>(value) << 1) ^ static_cast<std::uint64_t>(value >> 63));
  }

  void raw(Bytes bytes) { copy_bytes(claim(bytes.size()), bytes.data(), bytes.size()); }

  void sized(Bytes bytes) {
    varint(bytes.size());
    raw(bytes);
  }

  [[nodiscard]] std::size_t size() const { return static_cast<std::size_t>(next_ - begin_); }

 private:
  [[noreturn]] static void overflow();

  std::byte* claim(std::size_t size) {
    if (size > static_cast<std::size_t>(end_ - next_)) {
      overflow();
    }
    next_ += size;
    return next_ - size;
  }

  std::byte* begin_;
  std::byte* next_;
  std::byte* end_;
};

/// Reads each byte once, so the message may lie in memory that a peer can still change.
class Reader {
 public:
  explicit Reader(Bytes message) : next_(message.data()), end_(next_ + message.size()) {}

  template <typename T>
    requires std::has_unique_object_representations_v<T>
  [[gnu::always_inline]] T fixed() {
    T value;
    std::memcpy(&value, raw(sizeof value).data(), sizeof value);
    return value;
  }

  [[gnu::always_inline]] std::uint64_t varint() {
    const auto first = fixed<std::uint8_t>();
    if (first < 0x80) [[likely]] {
      return first;
    }
    const auto [value, next] = finish_varint(first, *this);
    next_ = next;
    return value;
  }

  [[gnu::always_inline]] std::uint64_t varint(std::uint64_t most) {
    const std::uint64_t value = varint();
    if (value > most) {
      fail_malformed("a number is out of range");
    }
    return value;
  }

  std::int64_t signed_varint() {
    const std::uint64_t value = varint();
    return static_cast<std::int64_t>((value >> 1) ^ (0 - (value & 1)));
  }

  [[gnu::always_inline]] Bytes raw(std::uint64_t size) {
    if (size > left()) {
      fail_malformed("a message ends too early");
    }
    next_ += size;
    return {next_ - size, size};
  }

  /// Reads `expected`, which is short, if that is what comes next.
  bool skip(Bytes expected) {
    if (expected.size() > left()) {
      return false;
    }
    for (std::size_t index = 0; index < expected.size(); ++index) {
      if (next_[index] != expected[index]) {
        return false;
      }
    }
    next_ += expected.size();
    return true;
  }

  Bytes sized() { return raw(varint()); }

  std::string_view text() {
    const Bytes bytes = sized();
    return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
  }

  [[nodiscard]] std::size_t left() const { return static_cast<std::size_t>(end_ - next_); }

 private:
  /// By value, so that a reader can stay in registers.
  static std::pair<std::uint64_t, const std::byte*> finish_varint(std::uint8_t first, Reader rest);

  const std::byte* next_;
  const std::byte* end_;
};

}  // namespace pushmesh

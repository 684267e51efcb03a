// The part of CBOR (RFC 8949) that control messages use: no floats, tags or indefinite lengths.
// Values go straight between bytes and structs, because every node reads every member of a roster.
#pragma once

#include <concepts>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace pushmesh::cbor {

enum class Major : std::uint8_t { positive, negative, bytes, text, array, map, tag, simple };
enum class Simple : std::uint8_t { no = 20, yes, null };

class Writer {
 public:
  /// Begins an item. `argument` is its value, or its length.
  void head(Major major, std::uint64_t argument);
  void string(Major major, std::string_view content);
  void simple(Simple value) { head(Major::simple, static_cast<std::uint8_t>(value)); }

  void integer(std::integral auto value) {
    const auto bits = static_cast<std::uint64_t>(value);
    if (std::cmp_less(value, 0)) {
      head(Major::negative, ~bits);
    } else {
      head(Major::positive, bits);
    }
  }

  std::string take() { return std::move(bytes_); }

 private:
  std::string bytes_;
};

/// A call that does not find what it asks for returns nothing or false. Only after simple() may
/// reading go on from there.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : bytes_(bytes) {}

  /// The length of a string, array or map, which is no more than the bytes that are left.
  std::optional<std::uint64_t> length(Major major);
  std::optional<std::string_view> string(Major major);
  bool simple(Simple value);
  /// Passes over `items` whole items, however deeply they nest.
  bool skip(std::uint64_t items);

  /// Refuses a number that `value` cannot hold.
  template <std::integral T>
  bool integer(T& value) {
    const auto item = head();
    // -1 - n is a T just when T has a sign and n is a T.
    const bool negative = item && item->major == Major::negative && std::signed_integral<T>;
    if (!item || (item->major != Major::positive && !negative) ||
        !std::in_range<T>(item->argument)) {
      return false;
    }
    value = static_cast<T>(negative ? ~item->argument : item->argument);
    return true;
  }

  [[nodiscard]] bool at_end() const { return bytes_.empty(); }

 private:
  struct Head {
    Major major;
    std::uint64_t argument;
  };

  std::optional<Head> head();

  std::string_view bytes_;
};

}  // namespace pushmesh::cbor

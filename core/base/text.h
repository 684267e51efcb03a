// Tidies, compares and quotes text that need not be UTF-8.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace pushmesh {

/// `text` without surrounding spaces.
std::string_view trim(std::string_view text);

/// `text` in lower case, without surrounding spaces.
std::string normalize(std::string_view text);

/// How many slips (a character added, dropped, changed or swapped with the next) part two words.
std::size_t edit_distance(std::string_view from, std::string_view to);

/// One character of what should be UTF-8, or else one byte.
struct Character {
  std::uint32_t code = 0;
  std::size_t size = 1;
  bool valid = false;

  /// Whether it could end a line or steer a terminal.
  [[nodiscard]] bool is_control() const {
    return code < 0x20 || (code >= 0x7f && code < 0xa0) || code == 0x2028 || code == 0x2029;
  }
};

/// `text` is not empty.
Character first_character(std::string_view text);

/// `text` with "\x1b" for each byte of a control character, and for each that is not UTF-8.
std::string printable(std::string_view text);

/// The first `size` bytes of `text` at most, without half a character.
std::string_view clip(std::string_view text, std::size_t size);

/// The items of a list, with the empty ones: at least one.
std::vector<std::string_view> split(std::string_view list, char separator);

/// Appends `item` to a list whose items are parted by `separator`.
void append_item(std::string& list, std::string_view item, std::string_view separator = ", ");

}  // namespace pushmesh

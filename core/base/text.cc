#include "base/text.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <bit>

namespace pushmesh {
namespace {

/// Whether `byte` belongs to the UTF-8 character before it.
bool continues(char byte) { return (static_cast<unsigned char>(byte) & 0xc0U) == 0x80; }

}  // namespace

std::string_view trim(std::string_view text) {
  constexpr std::string_view spaces = " \t\n\r\f\v";
  text.remove_prefix(std::min(text.find_first_not_of(spaces), text.size()));
  return text.substr(0, text.find_last_not_of(spaces) + 1);
}

std::string normalize(std::string_view text) {
  std::string result(trim(text));
  for (char& character : result) {
    if (character >= 'A' && character <= 'Z') {
      character = static_cast<char>(character - 'A' + 'a');
    }
  }
  return result;
}

std::size_t edit_distance(std::string_view from, std::string_view to) {
  // The last three rows of the table of distances between prefixes.
  std::vector<std::size_t> older(to.size() + 1);
  std::vector<std::size_t> old = older;
  std::vector<std::size_t> row = older;
  for (std::size_t i = 0; i <= from.size(); ++i) {
    older.swap(old);
    old.swap(row);
    for (std::size_t j = 0; j <= to.size(); ++j) {
      if (i == 0 || j == 0) {
        row[j] = i + j;
        continue;
      }
      row[j] =
          std::min({old[j] + 1, row[j - 1] + 1, old[j - 1] + (from[i - 1] == to[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && from[i - 1] == to[j - 2] && from[i - 2] == to[j - 1]) {
        row[j] = std::min(row[j], older[j - 2] + 1);
      }
    }
  }
  return row.back();
}

Character first_character(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text.front());
  const auto size = static_cast<std::size_t>(std::countl_one(lead));
  const Character stray{lead, 1, size == 0};
  if (size < 2 || size > 4 || size > text.size()) {
    return stray;
  }
  std::uint32_t code = lead & (0x7fU >> size);
  for (const char byte : text.substr(1, size - 1)) {
    if (!continues(byte)) {
      return stray;
    }
    code = (code << 6U) | (static_cast<unsigned char>(byte) & 0x3fU);
  }
  constexpr std::array<std::uint32_t, 3> least{0x80, 0x800, 0x10000};
  const bool surrogate = code >= 0xd800 && code < 0xe000;
  return code < least.at(size - 2) || code > 0x10ffff || surrogate ? stray
                                                                   : Character{code, size, true};
}

std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const Character next = first_character(text);
    for (const char byte : text.substr(0, next.size)) {
      if (next.valid && !next.is_control()) {
        result += byte;
      } else {
        result += fmt::format("\\x{:02x}", static_cast<unsigned char>(byte));
      }
    }
    text.remove_prefix(next.size);
  }
  return result;
}

std::string_view clip(std::string_view text, std::size_t size) {
  for (int back = 0; back < 3 && size > 0 && size < text.size() && continues(text[size]); ++back) {
    --size;
  }
  return text.substr(0, size);
}

std::vector<std::string_view> split(std::string_view list, char separator) {
  std::vector<std::string_view> items;
  for (std::size_t start = 0; start <= list.size(); start += items.back().size() + 1) {
    items.push_back(list.substr(start, list.find(separator, start) - start));
  }
  return items;
}

void append_item(std::string& list, std::string_view item, std::string_view separator) {
  if (!list.empty()) {
    list += separator;
  }
  list += item;
}

}  // namespace pushmesh

#include "cluster/cbor.h"

namespace pushmesh::cbor {
namespace {

/// Smaller arguments are in an item's first byte. This value there, and the next three, say that
/// 1, 2, 4 or 8 bytes follow.
constexpr std::uint64_t first_width = 24;

char first_byte(Major major, std::uint64_t low_bits) {
  return static_cast<char>((static_cast<std::uint64_t>(major) << 5U) | low_bits);
}

bool has_length(Major major) { return major >= Major::bytes && major <= Major::map; }

}  // namespace

void Writer::head(Major major, std::uint64_t argument) {
  if (argument < first_width) {
    bytes_ += first_byte(major, argument);
    return;
  }
  unsigned order = 0;
  while (order < 3 && (argument >> (8U << order)) != 0) {
    ++order;
  }
  bytes_ += first_byte(major, first_width + order);
  for (unsigned shift = 8U << order; shift > 0; shift -= 8) {
    bytes_ += static_cast<char>(argument >> (shift - 8));
  }
}

void Writer::string(Major major, std::string_view content) {
  head(major, content.size());
  bytes_ += content;
}

std::optional<Reader::Head> Reader::head() {
  if (bytes_.empty()) {
    return std::nullopt;
  }
  const auto first = static_cast<std::uint8_t>(bytes_.front());
  bytes_.remove_prefix(1);
  Head item{static_cast<Major>(first >> 5U), first & 31U};
  if (item.argument >= first_width) {
    const std::size_t width = std::size_t{1} << (item.argument - first_width);
    if (item.major == Major::simple || width > sizeof item.argument || width > bytes_.size()) {
      return std::nullopt;
    }
    item.argument = 0;
    for (const char byte : bytes_.substr(0, width)) {
      item.argument = (item.argument << 8U) | static_cast<std::uint8_t>(byte);
    }
    bytes_.remove_prefix(width);
  }
  if (item.major == Major::tag || (has_length(item.major) && item.argument > bytes_.size())) {
    return std::nullopt;
  }
  return item;
}

std::optional<std::uint64_t> Reader::length(Major major) {
  const auto item = head();
  return item && item->major == major ? std::optional(item->argument) : std::nullopt;
}

std::optional<std::string_view> Reader::string(Major major) {
  const auto size = length(major);
  if (!size) {
    return std::nullopt;
  }
  const std::string_view content = bytes_.substr(0, *size);
  bytes_.remove_prefix(*size);
  return content;
}

bool Reader::simple(Simple value) {
  const bool found =
      bytes_.starts_with(first_byte(Major::simple, static_cast<std::uint8_t>(value)));
  bytes_.remove_prefix(found ? 1 : 0);
  return found;
}

bool Reader::skip(std::uint64_t items) {
  for (; items > 0; --items) {
    const auto item = head();
    if (!item) {
      return false;
    }
    if (item->major == Major::bytes || item->major == Major::text) {
      bytes_.remove_prefix(item->argument);
    } else if (has_length(item->major)) {
      items += (item->major == Major::map ? 2 : 1) * item->argument;
    }
  }
  return true;
}

}  // namespace pushmesh::cbor

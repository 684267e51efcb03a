// Reads values as people type them. The parsers throw invalid_argument, quoting the text.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "base/clock.h"

namespace pushmesh {

/// "4096", "64k", "25MiB", "1.5 GB".
std::uint64_t parse_size(std::string_view text);

/// Seconds, or a number with a unit: "30", "0.5s", "200us", "5 min". "inf" and "none" are
/// `forever`.
Duration parse_duration(std::string_view text);

/// 1, true, yes, on, and their opposites.
bool parse_bool(std::string_view text);

std::int64_t parse_integer(std::string_view text, std::int64_t least, std::int64_t most);

/// "3", "0-3,8". The result is sorted, and has no number twice.
std::vector<int> parse_ranges(std::string_view text, int most);

/// The position of `text` among `choices`, which are in lower case.
std::size_t parse_choice(std::string_view text, std::span<const std::string_view> choices);

}  // namespace pushmesh

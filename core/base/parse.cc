#include "base/parse.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <optional>
#include <string>

#include "base/status.h"
#include "base/text.h"

namespace pushmesh {
namespace {

struct Unit {
  std::string_view names;  ///< Each between spaces.
  double factor;
};

constexpr std::array size_units{
    Unit{"  b byte bytes ", 1}, Unit{" k ki kib ", 0x1p10}, Unit{" m mi mib ", 0x1p20},
    Unit{" g gi gib ", 0x1p30}, Unit{" t ti tib ", 0x1p40}, Unit{" kb ", 1e3},
    Unit{" mb ", 1e6},          Unit{" gb ", 1e9},          Unit{" tb ", 1e12},
};

constexpr std::array time_units{
    Unit{"  s sec secs second seconds ", 1},
    Unit{" ns ", 1e-9},
    Unit{" us \u00b5s \u03bcs ", 1e-6},
    Unit{" ms ", 1e-3},
    Unit{" m min mins minute minutes ", 60},
    Unit{" h hr hour hours ", 3600},
    Unit{" d day days ", 86400},
};

/// Reads a number from the front of `text`, whatever the program's locale, and removes it.
template <typename Number>
std::optional<Number> take_number(std::string_view& text) {
  if (text.starts_with('+') && !text.starts_with("+-")) {
    text.remove_prefix(1);
  }
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc{}) {
    return std::nullopt;
  }
  text.remove_prefix(static_cast<std::size_t>(end - text.data()));
  return number;
}

template <typename Integer>
std::optional<Integer> whole_number(std::string_view text) {
  const auto number = take_number<Integer>(text);
  return text.empty() ? number : std::nullopt;
}

/// A finite number that is not negative, times the unit after it.
std::optional<double> quantity(std::string_view text, std::span<const Unit> units) {
  const auto number = take_number<double>(text);
  text = trim(text);
  if (!number || !std::isfinite(*number) || *number < 0 || text.find(' ') != std::string::npos) {
    return std::nullopt;
  }
  for (const Unit& unit : units) {
    if (unit.names.find(fmt::format(" {} ", text)) != std::string::npos) {
      return *number * unit.factor;
    }
  }
  return std::nullopt;
}

bool is_among(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

}  // namespace

std::uint64_t parse_size(std::string_view text) {
  // A double would round counts above 2^53.
  if (const auto exact = whole_number<std::uint64_t>(trim(text))) {
    return *exact;
  }
  const auto bytes = quantity(normalize(text), size_units);
  if (!bytes) {
    fail(Code::invalid_argument, "\"{}\" is not a size such as 4096, 64k, 25MiB or 1.5GB", text);
  }
  if (*bytes >= 0x1p64) {
    fail(Code::invalid_argument, "the size \"{}\" does not fit in 64 bits", text);
  }
  // "1.1k" is as good as its nearest byte, but "1.5" has lost its unit.
  if (*bytes != std::round(*bytes) &&
      !quantity(normalize(text), std::span(size_units).subspan(1))) {
    fail(Code::invalid_argument, "the size \"{}\" is not a whole number of bytes", text);
  }
  return static_cast<std::uint64_t>(std::round(*bytes));
}

Duration parse_duration(std::string_view text) {
  const std::string word = normalize(text);
  if (is_among(word, {"inf", "infinity", "none", "never", "forever"})) {
    return forever;
  }
  const auto seconds = quantity(word, time_units);
  if (!seconds) {
    fail(Code::invalid_argument,
         "\"{}\" is not a duration such as 30, 0.5s, 200us or 5min, or inf for no limit", text);
  }
  // from_seconds() rounds down, and 200 * 1e-6 is a little less than 200 us.
  return from_seconds(*seconds + 0.5e-9);
}

bool parse_bool(std::string_view text) {
  const std::string word = normalize(text);
  if (is_among(word, {"1", "true", "yes", "on"})) {
    return true;
  }
  if (is_among(word, {"0", "false", "no", "off"})) {
    return false;
  }
  fail(Code::invalid_argument, "\"{}\" is none of 1, true, yes, on, 0, false, no, off", text);
}

std::int64_t parse_integer(std::string_view text, std::int64_t least, std::int64_t most) {
  const auto number = whole_number<std::int64_t>(trim(text));
  if (!number || *number < least || *number > most) {
    fail(Code::invalid_argument, "\"{}\" is not a whole number from {} to {}", text, least, most);
  }
  return *number;
}

std::vector<int> parse_ranges(std::string_view text, int most) {
  std::vector<int> numbers;
  for (const std::string_view range : split(text, ',')) {
    const std::size_t dash = range.find('-');
    const int first = whole_number<int>(trim(range.substr(0, dash))).value_or(-1);
    const int last = dash == std::string_view::npos
                         ? first
                         : whole_number<int>(trim(range.substr(dash + 1))).value_or(-1);
    if (first < 0 || last < first || last > most) {
      fail(Code::invalid_argument, "\"{}\" is not a list such as 3 or 0-3,8, of numbers up to {}",
           text, most);
    }
    for (int number = first; number <= last; ++number) {
      numbers.push_back(number);
    }
    std::ranges::sort(numbers);
    numbers.erase(std::unique(numbers.begin(), numbers.end()), numbers.end());
  }
  return numbers;
}

std::size_t parse_choice(std::string_view text, std::span<const std::string_view> choices) {
  const auto found = std::ranges::find(choices, normalize(text));
  if (found == choices.end()) {
    std::string list;
    for (const std::string_view choice : choices) {
      append_item(list, choice);
    }
    fail(Code::invalid_argument, "\"{}\" is none of {}", text, list);
  }
  return static_cast<std::size_t>(found - choices.begin());
}

}  // namespace pushmesh

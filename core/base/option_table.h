#pragma once

#include <span>
#include <string_view>

#include "base/options.h"
#include "base/parse.h"

namespace pushmesh {

struct OptionRow {
  OptionInfo info;
  /// Stores a value, which has no surrounding spaces, or throws invalid_argument.
  void (*store)(Settings& settings, std::string_view value);
};

std::span<const OptionRow> option_rows();

}  // namespace pushmesh

#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>

namespace pushmesh {

/// Environment variables by name. It is a copy, so other threads may change the real ones.
using Environment = std::map<std::string, std::string, std::less<>>;

Environment process_environment();

/// The variable's value without surrounding spaces, or "".
std::string_view variable(const Environment& environment, std::string_view name);

}  // namespace pushmesh

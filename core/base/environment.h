#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace pushmesh {

/// Environment variables by name. It is a copy, so other threads may change the real ones.
using Environment = std::map<std::string, std::string, std::less<>>;

Environment process_environment();

/// Gives the environments that a process and its ancestors were started with, nearest first.
using Ancestry = std::function<std::vector<Environment>()>;

/// This process's, as far up as /proc shows them.
std::vector<Environment> process_ancestry();

/// The variable's value without surrounding spaces, or "".
std::string_view variable(const Environment& environment, std::string_view name);

}  // namespace pushmesh

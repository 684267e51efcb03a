#include "base/environment.h"

#include <fmt/core.h>
#include <unistd.h>

#include <fstream>

#include "base/text.h"

namespace pushmesh {
namespace {

void add_variable(Environment& environment, std::string_view text) {
  if (const std::size_t equals = text.find('='); equals != std::string::npos) {
    environment.emplace(text.substr(0, equals), text.substr(equals + 1));
  }
}

/// "" if it cannot be told.
std::string parent_of(const std::string& process) {
  constexpr std::string_view label = "PPid:";
  std::ifstream status(fmt::format("/proc/{}/status", process));
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(label)) {
      return std::string(trim(std::string_view(line).substr(label.size())));
    }
  }
  return {};
}

}  // namespace

Environment process_environment() {
  Environment environment;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    add_variable(environment, *entry);
  }
  return environment;
}

std::vector<Environment> process_ancestry() {
  constexpr std::size_t most = 64;
  std::vector<Environment> ancestry;
  for (std::string process = "self"; !process.empty() && ancestry.size() < most;
       process = parent_of(process)) {
    std::ifstream file(fmt::format("/proc/{}/environ", process));
    if (!file) {
      break;
    }
    Environment environment;
    for (std::string entry; std::getline(file, entry, '\0');) {
      add_variable(environment, entry);
    }
    // A process that sets its title overwrites its own.
    if (!environment.empty()) {
      ancestry.push_back(std::move(environment));
    }
  }
  return ancestry;
}

std::string_view variable(const Environment& environment, std::string_view name) {
  const auto found = environment.find(name);
  return found == environment.end() ? std::string_view() : trim(found->second);
}

}  // namespace pushmesh

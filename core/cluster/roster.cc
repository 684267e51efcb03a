#include "cluster/roster.h"

#include <fmt/core.h>

namespace pushmesh {

std::string to_string(const Member& member) {
  if (member.vacant) {
    return to_string(member.id);
  }
  return fmt::format("{} ({}, pid {})", to_string(member.id), member.host, member.pid);
}

}  // namespace pushmesh

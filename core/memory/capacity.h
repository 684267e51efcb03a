#pragma once

#include <cstdint>
#include <string>

namespace pushmesh {

/// The lowest memory limit of this process's cgroup, of either version, and of those above it, or
/// UINT64_MAX. `root` stands before every path that is read.
std::uint64_t cgroup_memory_limit(const std::string& root = "");

/// The memory of the machine or of the container, whichever is less.
std::uint64_t memory_capacity();

/// The budget of one of `servers` that share `capacity` bytes, given its `memory_limit` option.
std::uint64_t server_budget(std::uint64_t memory_limit, std::uint64_t servers,
                            std::uint64_t capacity = memory_capacity());

}  // namespace pushmesh

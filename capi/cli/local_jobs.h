// This user's jobs on this host, as their schedulers and nodes advertise them.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace pushmesh::cli {

/// What one scheduler or node says of its job. docs/internals/wire-format.md has the fields.
struct Advertisement {
  pid_t pid = 0;
  std::map<std::string, std::string> fields;

  /// "" if it is absent.
  [[nodiscard]] std::string field(const std::string& name) const;

  /// When it was made, by pushmesh_clock_ns().
  [[nodiscard]] std::uint64_t since() const;

  /// Whether the user called the job `name`, by an option or in the process's environment.
  [[nodiscard]] bool has_name(const std::string& name) const;
};

/// Oldest first, so a scheduler on this host leads. It is never empty.
using LocalJob = std::vector<Advertisement>;

/// Oldest first. It only reads /proc, and contacts no job.
std::vector<LocalJob> local_jobs();

}  // namespace pushmesh::cli

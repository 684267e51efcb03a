#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include "node_options.h"

namespace pushmesh::cli {

using Command = std::vector<std::string>;

/// The processes of a job on this host.
struct Job {
  /// Whether it expects nodes that the user starts later: a service's workers, or more servers.
  [[nodiscard]] bool expects_outsiders() const {
    return workers == 0 || options.find("max_servers").has_value();
  }

  std::int32_t workers = 1;
  std::int32_t servers = 0;
  Command worker_command;
  Command server_command;
  NodeOptions options;
  /// From the request to stop until SIGKILL.
  std::chrono::duration<double> grace = std::chrono::seconds(5);
  /// How many times in all a process that fails is started again.
  std::int32_t restarts = 0;
  bool prefix_stdout = true;
  /// Whether each process gets cores of its own, if there are enough.
  bool bind = false;
};

/// Options that place a node in a job. launch() sets or clears them, whatever it inherited.
inline const std::vector<std::string> placement_options = {"scheduler", "host_scheduler", "rank",
                                                           "team",      "teams",          "token"};

/// Runs `job` to its end and returns the exit status. No thread may have been started yet.
int launch(const Job& job);

/// The path of this program.
std::string own_program();

}  // namespace pushmesh::cli

#pragma once

#include <sys/types.h>

#include <optional>
#include <string>

#include "node_options.h"

namespace pushmesh::cli {

struct StatusOptions {
  std::optional<pid_t> pid;
  NodeOptions job;  ///< Its scheduler and token.
  double seconds = 1;
  std::string timeline;
  bool json = false;
};

void print_status(StatusOptions options);

}  // namespace pushmesh::cli

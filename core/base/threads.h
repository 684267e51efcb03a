#pragma once

#include <sched.h>

#include <functional>
#include <optional>
#include <span>
#include <thread>

#include "base/immovable.h"
#include "base/settings.h"

namespace pushmesh {

/// Starts a named thread that takes no signals but its own faults, so that the others reach the
/// application's threads.
std::thread start_thread(const char* name, std::function<void()> body);

/// The cores that this thread may run on.
int usable_cores();

/// Confines this thread to `settings.cores`, if any, for as long as it lives. Threads that are
/// started meanwhile stay there, and so do theirs, which reaches ZeroMQ's too.
class Pinning : Immovable {
 public:
  /// Throws for a core that the machine lacks, and warns of those that this process may not use.
  explicit Pinning(const Settings& settings);
  ~Pinning();

 private:
  std::optional<cpu_set_t> previous_;
};

/// For a thread that is started later, by whichever needs it. Pinning has reported any obstacle.
void pin_this_thread(std::span<const int> cores);

}  // namespace pushmesh

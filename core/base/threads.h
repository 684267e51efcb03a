#pragma once

#include <functional>
#include <thread>

namespace pushmesh {

/// Starts a named thread that takes no signals but its own faults, so that the others reach the
/// application's threads.
std::thread start_thread(const char* name, std::function<void()> body);

/// The cores that this thread may run on.
int usable_cores();

}  // namespace pushmesh

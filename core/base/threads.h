#pragma once

#include <functional>
#include <thread>

namespace pushmesh {

/// Starts a named thread with all signals blocked, so that they reach the application's threads.
std::thread start_thread(const char* name, std::function<void()> body);

/// The cores that this thread may run on.
int usable_cores();

}  // namespace pushmesh

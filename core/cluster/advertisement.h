// How `pushmesh status` finds the jobs of its user on its host.
#pragma once

#include <cstdint>
#include <string_view>

#include "base/descriptor.h"
#include "base/settings.h"

namespace pushmesh::control {

/// Describes this process's job in a memfd, which the command looks for in /proc. So the kernel
/// keeps other users out, and nothing outlasts the descriptor. `address` reaches the scheduler that
/// has `scheduler_id`. Returns no descriptor if that fails, since a job does not depend on it.
Descriptor advertise(const Settings& settings, std::string_view address,
                     std::uint64_t scheduler_id);

}  // namespace pushmesh::control

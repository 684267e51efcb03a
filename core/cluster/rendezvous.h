#pragma once

#include <memory>

#include "base/descriptor.h"
#include "base/environment.h"
#include "cluster/scheduler.h"

namespace pushmesh {

/// Sets the scheduler's addresses, and a random token if there is none, to what all of mpirun's
/// processes agree on. The node with `host_scheduler` gets the running scheduler, and the others
/// wait for its address until `join_timeout`. Throws closed when `stop` is raised.
std::unique_ptr<Scheduler> meet_through_mpirun(const Environment& environment, Settings& settings,
                                               const Signal& stop);

}  // namespace pushmesh

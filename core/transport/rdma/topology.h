// What sysfs knows and verbs do not. `sysfs` is where it is mounted.
#pragma once

#include <optional>
#include <string>

#include "base/environment.h"
#include "transport/rdma/ports.h"

namespace pushmesh::rdma {

/// Fills in the port's speed, place, interfaces and bond, as far as they can be read.
void read_topology(const std::string& sysfs, Port& port);

/// The GPU that the option rdma_gpu means. If `wish` is empty it is guessed from `environment`.
/// Throws invalid_argument if `wish` names one that is not there.
std::optional<PciPlace> find_gpu(const std::string& sysfs, const std::string& wish,
                                 const Environment& environment);

}  // namespace pushmesh::rdma

// Finds the address and port at which a scheduler can be reached.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/network.h"
#include "base/settings.h"

namespace pushmesh::control {

struct Route {
  HostPort scheduler;  ///< Numeric.
  std::string source;  ///< This host's address on the way there.
};

/// Dials each of the numeric `targets` once, in order, without waiting long for one that is silent.
/// Returns the first that accepts; or, given a job's name, the scheduler that the first of that
/// job's beacons announces. Throws closed when `stop` is raised.
std::optional<Route> dial_any(const std::vector<HostPort>& targets, std::string_view beacon_of,
                              Time deadline, const Signal& stop);

/// Tries all of the scheduler's addresses until one accepts, or until `deadline`. Each further
/// `attempt` starts at another, since what accepted before may have been something else. Throws as
/// resolve_scheduler() does, and unavailable if a first attempt finds no route to any address.
std::optional<Route> find_scheduler(const Settings& settings, Time deadline, const Signal& stop,
                                    std::size_t attempt = 0);

}  // namespace pushmesh::control

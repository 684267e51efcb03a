// Finds the address and port at which a scheduler can be reached.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/immovable.h"
#include "base/network.h"
#include "base/settings.h"

namespace pushmesh::control {

// How nodes learn the port of a scheduler that their launcher's variables place only on a host.

/// The ports at which the beacon of the job with this name may be, in the order that it tries them.
std::array<std::uint16_t, 8> beacon_ports(std::string_view job_name);

/// The scheduler's port if `line` is all that this job's beacon says, and otherwise 0.
std::uint16_t read_beacon(std::string_view line, std::string_view job_name);

/// Tells whoever connects the job's name and its scheduler's port, neither of which is a secret. So
/// a node can tell another job, which it passes by, from its own job refusing its token.
class Beacon : Immovable {
 public:
  static constexpr std::size_t longest_line = 1024;

  /// Listens on `host` as a scheduler would. Throws if a job of this name has a beacon there.
  Beacon(const std::string& host, const std::string& job_name, std::uint16_t scheduler_port);
  ~Beacon();

 private:
  void serve() const;

  std::string line_;
  Descriptor listener_;
  Signal stop_;
  std::thread thread_;
};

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

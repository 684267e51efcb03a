// What mpirun, srun, torchrun and the scripts of ps-lite tell a process through its environment.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/environment.h"
#include "base/node_id.h"
#include "base/settings.h"
#include "base/starter.h"

namespace pushmesh {

/// A launcher's view of the job, for one node.
struct Launch {
  const char* source = "";  ///< The variable that gave the size, for messages.
  std::optional<std::int32_t> workers;
  std::optional<std::int32_t> servers;
  std::optional<std::int32_t> rank;
  std::optional<Starter> starter;
};

/// Reads the launcher that started this process. `own` holds the options that the user set.
Launch read_launch(Role role, const Settings& own, const Environment& environment,
                   const Ancestry& ancestry);

/// Sets the scheduler, the interface and the team from DMLC_* variables.
void read_dmlc_options(Role role, const Environment& environment, Settings& settings);

/// Stands in `Settings::scheduler` for an address that worker 0 has yet to pick and post.
inline constexpr std::string_view posted_through_mpirun = "(posted through mpirun)";

/// For a job that names no scheduler, sets one that all the launcher's processes arrive at, for
/// worker 0 to run. Leaves `settings.scheduler` empty if there is no such launcher.
void place_scheduler(Role role, const Launch& launch, const Environment& environment,
                     Settings& settings);

/// For a job that names its scheduler. Workers that one run of a launcher has numbered are called
/// after that run, so that those of another run stay out.
void name_job(Role role, const Launch& launch, const Environment& environment, Settings& settings);

/// Whether two names can be one job's. A node that knows only the part before some '/', or no name
/// at all, fits any job that agrees with what it knows.
bool same_job(std::string_view one, std::string_view other);

/// Keeps apart the runs of a launcher, even if the user has given them one name.
void add_to_job_name(std::string_view part, Settings& settings);

/// One of 20,000 ports below those that Linux hands to outgoing connections.
std::uint16_t port_for(std::uint64_t seed);

}  // namespace pushmesh

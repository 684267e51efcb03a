// What mpirun, srun, torchrun and the scripts of ps-lite tell a process through its environment.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/environment.h"
#include "base/node_id.h"
#include "base/settings.h"

namespace pushmesh {

// Which launcher started this process, when the variables of several are present.

/// In order of precedence, among those that set their variables at the same moment.
enum class Launcher : std::uint8_t { dmlc, torchrun, open_mpi, pmi, slurm };

struct Starter {
  Launcher launcher = Launcher::torchrun;
  const char* rank = "";  ///< The variables that number its processes.
  const char* size = "";
  std::string run;       ///< What tells this run from the launcher's others, if anything does.
  std::string conflict;  ///< Unless empty, why another launcher's claim is as good.
};

/// Variables are inherited, so the launcher is the one whose variables appeared last on the way
/// down through `ancestry`. DMLC_* variables describe a job rather than number processes, and take
/// part only if `lone_dmlc_worker` says that they describe a job of one.
std::optional<Starter> find_starter(const Environment& environment, const Ancestry& ancestry,
                                    bool lone_dmlc_worker);

/// False in a batch script and in salloc's shell, which have a task's variables but run only once.
bool is_slurm_task(const Environment& environment);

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

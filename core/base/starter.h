// Which launcher started this process, when the variables of several are present.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "base/environment.h"

namespace pushmesh {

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

}  // namespace pushmesh

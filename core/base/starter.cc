#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <vector>

#include "base/launchers.h"

namespace pushmesh {
namespace {

struct Numbering {
  Launcher launcher;
  const char* rank;
  const char* size;
  /// For variables that people also set by hand: one that only the real launcher adds.
  const char* mark = nullptr;
};

constexpr std::array numberings{
    Numbering{Launcher::dmlc, "BYTEPS_LOCAL_RANK", "DMLC_NUM_WORKER", "BYTEPS_LOCAL_RANK"},
    Numbering{Launcher::torchrun, "RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"},
    Numbering{Launcher::open_mpi, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
    Numbering{Launcher::pmi, "PMI_RANK", "PMI_SIZE"},
    Numbering{Launcher::slurm, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
    Numbering{Launcher::slurm, "SLURM_PROCID", "SLURM_NTASKS"},
};

/// What one launcher's variables say.
struct Claim {
  const Numbering* numbering;
  std::string_view rank;
  std::string_view size;
  bool by_hand = false;
  std::size_t age = 0;  ///< How many processes, from this one upwards, were started with them.

  [[nodiscard]] std::string describe() const {
    return numbering->launcher == Launcher::dmlc
               ? fmt::format("{}={}", numbering->size, size)
               : fmt::format("{}={} {}={}", numbering->rank, rank, numbering->size, size);
  }
};

std::vector<Claim> read_claims(const Environment& environment, bool lone_dmlc_worker) {
  std::vector<Claim> claims;
  for (const Numbering& numbering : numberings) {
    const bool dmlc = numbering.launcher == Launcher::dmlc;
    const Claim claim{&numbering, dmlc ? "0" : variable(environment, numbering.rank),
                      variable(environment, numbering.size),
                      numbering.mark != nullptr && variable(environment, numbering.mark).empty()};
    // Training scripts write -1 for a process that has no rank.
    if (!claim.rank.empty() && claim.rank != "-1" && !claim.size.empty() &&
        (!dmlc || lone_dmlc_worker) &&
        (numbering.launcher != Launcher::slurm || is_slurm_task(environment)) &&
        (claims.empty() || claims.back().numbering->launcher != numbering.launcher)) {
      claims.push_back(claim);
    }
  }
  return claims;
}

void sort_by_age(std::vector<Claim>& claims, const Environment& environment,
                 const std::vector<Environment>& ancestors) {
  for (Claim& claim : claims) {
    const auto inherited = [&](const Environment& ancestor) {
      return std::ranges::all_of(std::array{claim.numbering->rank, claim.numbering->size},
                                 [&](const char* name) {
                                   return variable(ancestor, name) == variable(environment, name);
                                 });
    };
    claim.age = static_cast<std::size_t>(std::ranges::find_if_not(ancestors, inherited) -
                                         ancestors.begin());
  }
  std::ranges::sort(claims, {},
                    [](const Claim& claim) { return std::pair(claim.age, claim.numbering); });
}

/// MPI's daemons pass on the variables of the Slurm step that they run in, so among those launchers
/// the order settles a tie. A job of one needs the most proof, since nothing would show the
/// mistake.
bool outranks(const Claim& first, const Claim& other) {
  if (first.rank == other.rank && first.size == other.size) {
    return true;
  }
  const bool later = first.age < other.age;
  return first.size == "1" ? later && !first.by_hand : later || !first.by_hand;
}

std::string run_of(Launcher launcher, const Environment& environment) {
  const auto named = [&](std::string_view kind, const char* name) {
    const std::string_view id = variable(environment, name);
    return id.empty() ? std::string() : fmt::format("{} {:.128}", kind, id);
  };
  switch (launcher) {
    case Launcher::torchrun:
      return named("torchrun", "TORCHELASTIC_RUN_ID");
    case Launcher::open_mpi:
      return named("mpirun", "PMIX_NAMESPACE");
    case Launcher::slurm:
      return variable(environment, "SLURM_STEP_ID").empty()
                 ? ""
                 : named("srun", "SLURM_JOB_ID") + named(" step", "SLURM_STEP_ID");
    default:
      return {};
  }
}

}  // namespace

bool is_slurm_task(const Environment& environment) {
  // Slurm numbers its batch, extern and interactive steps from here up, or prints them as negative.
  constexpr std::int64_t first_special_step = 0xfffffff0;
  const std::string_view text = variable(environment, "SLURM_STEP_ID");
  if (text.empty()) {
    return variable(environment, "SLURM_JOB_ID").empty() ||
           !variable(environment, "SLURM_STEP_NUM_TASKS").empty();
  }
  std::int64_t step = -1;
  std::from_chars(text.data(), text.data() + text.size(), step);
  return step >= 0 && step < first_special_step;
}

std::optional<Starter> find_starter(const Environment& environment, const Ancestry& ancestry,
                                    bool lone_dmlc_worker) {
  std::vector<Claim> claims = read_claims(environment, lone_dmlc_worker);
  if (claims.empty()) {
    return std::nullopt;
  }
  if (claims.size() > 1 && ancestry) {
    sort_by_age(claims, environment, ancestry());
  }
  const Claim& first = claims.front();
  Starter starter{first.numbering->launcher, first.numbering->rank, first.numbering->size};
  for (const Claim& claim : claims) {
    // A script may have copied the numbers of a launcher that can name the run.
    if (starter.run.empty() && claim.size == first.size) {
      starter.run = run_of(claim.numbering->launcher, environment);
    }
  }
  // Only against the runner-up: whatever is older still has lost to that one too.
  const auto rival = std::ranges::find_if(claims, [&](const Claim& claim) {
    return claim.rank != first.rank || claim.size != first.size;
  });
  const bool vouched = std::any_of(claims.begin(), rival, [&](const Claim& claim) {
    return rival == claims.end() || outranks(claim, *rival);
  });
  if (!vouched) {
    starter.conflict = fmt::format(
        "the variables of two launchers disagree, {} and {}, and either may have started this "
        "process; unset those that are stale, or set PUSHMESH_RANK and PUSHMESH_WORKERS",
        first.describe(), rival->describe());
  }
  return starter;
}

}  // namespace pushmesh

#include "base/launchers.h"

#include <utility>

#include "base/network.h"
#include "base/parse.h"
#include "base/status.h"
#include "base/text.h"

namespace pushmesh {
namespace {

bool has(const Environment& environment, std::string_view name) {
  return !variable(environment, name).empty();
}

std::optional<std::int32_t> number(const Environment& environment, std::string_view name,
                                   std::int32_t least, std::int32_t most = max_nodes) {
  if (!has(environment, name)) {
    return std::nullopt;
  }
  try {
    return static_cast<std::int32_t>(parse_integer(variable(environment, name), least, most));
  } catch (const Error& error) {
    fail(Code::invalid_argument, "{}: {}", name, error.what());
  }
}

std::string address(std::string_view source, std::string_view host, int port) {
  if (host.starts_with('[') && host.ends_with(']')) {
    host = host.substr(1, host.size() - 2);
  }
  try {
    return to_string(
        parse_endpoint(to_string({std::string(host), static_cast<std::uint16_t>(port)})));
  } catch (const Error&) {
    fail(Code::invalid_argument, "{}: \"{}\" is not a host's name or address", source, host);
  }
}

/// DMLC_NUM_WORKER counts hosts. StepMesh has one worker of each team on a host, and BytePS has
/// BYTEPS_LOCAL_SIZE workers, of which its servers and scheduler are not told.
Launch read_dmlc(Role role, const Environment& environment) {
  Launch launch{.source = "DMLC_NUM_WORKER", .servers = number(environment, "DMLC_NUM_SERVER", 0)};
  const auto hosts = number(environment, "DMLC_NUM_WORKER", 1);
  if (role != Role::worker) {
    if (has(environment, "DMLC_GROUP_SIZE") || has(environment, "DMLC_NODE_RANK")) {
      launch.workers = hosts;
    }
    launch.rank = role == Role::server ? number(environment, "DMLC_NODE_RANK", 0) : std::nullopt;
    return launch;
  }
  const std::int32_t local_size =
      number(environment, "BYTEPS_LOCAL_SIZE", 1, max_nodes / hosts.value_or(1)).value_or(1);
  if (hosts) {
    launch.workers = *hosts * local_size;
  }
  auto host =
      number(environment, has(environment, "DMLC_NODE_RANK") ? "DMLC_NODE_RANK" : "DMLC_WORKER_ID",
             0, hosts.value_or(max_nodes / local_size) - 1);
  if (hosts == 1) {
    host = 0;
  }
  const auto local_rank =
      local_size == 1 ? 0 : number(environment, "BYTEPS_LOCAL_RANK", 0, local_size - 1);
  if (host && local_rank) {
    launch.rank = (*host * local_size) + *local_rank;
  }
  return launch;
}

/// The first host of a list such as "rack[1-2]-n[07-09,12],login".
std::string first_host(std::string_view list) {
  std::string host;
  bool in_brackets = false;
  bool skipping = false;
  for (const char character : list) {
    if (character == '[' || character == ']') {
      in_brackets = character == '[';
      skipping = false;
    } else if (in_brackets && (character == ',' || character == '-')) {
      skipping = true;
    } else if (character == ',') {
      break;
    } else if (!skipping) {
      host += character;
    }
  }
  return host;
}

/// Whether the launcher's processes are the job's workers, rank for rank.
bool numbers_workers(Role role, const Launch& launch, const Environment& environment,
                     const Settings& settings) {
  return role == Role::worker && launch.starter && settings.rank && settings.workers &&
         variable(environment, launch.starter->rank) == std::to_string(*settings.rank) &&
         variable(environment, launch.starter->size) == std::to_string(*settings.workers);
}

/// A launcher's variables give a host, but no port that is sure to be free. A beacon tells nodes
/// which one the scheduler got, under a name that they can all work out.
void announce(std::string_view name, Settings& settings) {
  settings.beacon = true;
  add_to_job_name(name, settings);
}

/// Servers that are started apart from the workers know the port, but not the run.
std::string name_by_store(int port, std::string_view run) {
  return fmt::format("MASTER_PORT {}{}{}", port, run.empty() ? "" : "/", run);
}

void place_beside_store(Role role, const Launch& launch, const Environment& environment,
                        Settings& settings) {
  const bool numbered = numbers_workers(role, launch, environment, settings);
  const std::string size = std::to_string(settings.workers.value_or(0));
  const bool all_here = variable(environment, "LOCAL_WORLD_SIZE") == size ||
                        variable(environment, "OMPI_COMM_WORLD_LOCAL_SIZE") == size ||
                        variable(environment, "SLURM_STEP_TASKS_PER_NODE") == size;
  const bool one_host = numbered && all_here && settings.servers.value_or(0) == 0 &&
                        settings.teams == 1 && !settings.takes_newcomers() &&
                        settings.host_scheduler;
  // Never MASTER_PORT itself, nor its neighbour, which the next job on the host is given.
  const int store = number(environment, "MASTER_PORT", 0, UINT16_MAX).value_or(29500);
  settings.scheduler =
      address("MASTER_ADDR", one_host ? "localhost" : variable(environment, "MASTER_ADDR"),
              port_for(static_cast<std::uint64_t>(store)));
  const bool one_run =
      numbered && launch.starter && settings.teams == 1 && !settings.takes_newcomers();
  announce(name_by_store(store, one_run ? launch.starter->run : ""), settings);
}

/// Tasks can work out the host of task 0, and a port from their step's identity.
void place_in_step(const Environment& environment, Settings& settings) {
  const auto id = [&](const char* name) -> std::uint64_t {
    try {
      // These are 32 bits without a sign, which some releases print with one.
      return has(environment, name) ? static_cast<std::uint32_t>(parse_integer(
                                          variable(environment, name), INT32_MIN, UINT32_MAX))
                                    : 0;
    } catch (const Error& error) {
      fail(Code::invalid_argument, "{}: {}", name, error.what());
    }
  };
  const std::uint64_t job = id("SLURM_JOB_ID");
  const std::uint64_t step = id("SLURM_STEP_ID");
  const std::string_view hosts = variable(environment, "SLURM_STEP_NODELIST");
  const std::string host = first_host(hosts);
  // The factor keeps neighbouring jobs' steps apart, and has no divisor in common with the range.
  settings.scheduler = address("SLURM_STEP_NODELIST", host == hosts ? "localhost" : host,
                               port_for((job * 101) + step));
  announce(fmt::format("srun {} step {}", job, step), settings);
}

/// Ranks that the scheduler assigns come too late to choose who runs it, so process 0 claims one.
void seat_first_process(Role role, const Environment& environment, const char* process,
                        Settings& settings) {
  if (settings.rank && role == Role::worker) {
    return;
  }
  if (number(environment, process, 0) != 0) {
    settings.host_scheduler = false;
  } else if (role == Role::server) {
    fail(Code::invalid_argument,
         "a server is the launcher's first process ({}=0), where worker 0 would run the scheduler: "
         "list the workers first, or set PUSHMESH_SCHEDULER to a scheduler's host:port",
         process);
  }
}

}  // namespace

bool same_job(std::string_view one, std::string_view other) {
  if (one.size() > other.size()) {
    std::swap(one, other);
  }
  return one.empty() || one == other || (other.starts_with(one) && other[one.size()] == '/');
}

void add_to_job_name(std::string_view part, Settings& settings) {
  if (!settings.job_name.ends_with(part)) {
    settings.job_name += fmt::format("{}{}", settings.job_name.empty() ? "" : "/", part);
  }
}

std::uint16_t port_for(std::uint64_t seed) {
  return static_cast<std::uint16_t>(10000 + (seed % 20000));
}

Launch read_launch(Role role, const Settings& own, const Environment& environment,
                   const Ancestry& ancestry) {
  Launch dmlc;
  if (has(environment, "DMLC_NUM_WORKER") || has(environment, "DMLC_NUM_SERVER")) {
    dmlc = read_dmlc(role, environment);
    if (role != Role::worker || dmlc.workers.value_or(1) != 1 || dmlc.servers.value_or(0) != 0) {
      return dmlc;
    }
  }
  Launch launch{.starter = find_starter(environment, ancestry, dmlc.workers.has_value())};
  // The processes may be a mix of roles, so they count as servers only if the user says how many.
  if (!launch.starter || own.rank || role == Role::scheduler ||
      (role == Role::server && !own.servers)) {
    launch.servers = dmlc.servers;
    return launch;
  }
  const Starter& starter = *launch.starter;
  // A worker that was told to be alone needs no launcher's word.
  if (!starter.conflict.empty() && (role != Role::worker || own.workers != 1)) {
    fail(Code::invalid_argument, "{}", starter.conflict);
  }
  if (starter.launcher == Launcher::dmlc) {
    return dmlc;
  }
  launch.source = starter.size;
  const auto size = number(environment, starter.size, 1);
  (role == Role::worker ? launch.workers : launch.servers) = size;
  launch.rank = number(environment, starter.rank, 0, size.value_or(1) - 1);
  return launch;
}

void read_dmlc_options(Role role, const Environment& environment, Settings& settings) {
  if (has(environment, "DMLC_PS_ROOT_URI")) {
    const auto port = number(environment, "DMLC_PS_ROOT_PORT", 0, UINT16_MAX);
    if (!port) {
      fail(Code::invalid_argument, "DMLC_PS_ROOT_URI is set, so DMLC_PS_ROOT_PORT must be too");
    }
    settings.scheduler =
        address("DMLC_PS_ROOT_URI", variable(environment, "DMLC_PS_ROOT_URI"), *port);
  }
  if (role != Role::scheduler) {
    settings.interface = variable(environment, "DMLC_INTERFACE");
    const std::string host(variable(environment, "DMLC_NODE_HOST"));
    if (!host.empty() && normalize(settings.interface) != "auto" && is_numeric(host)) {
      settings.interface = host;
    }
  }
  settings.teams = number(environment, "DMLC_GROUP_SIZE", 1).value_or(1);
  if (settings.teams > 1) {
    settings.team = std::to_string(number(environment, "STEPMESH_GPU", 0).value_or(0) +
                                   number(environment, "DMLC_RANK_OFFSET", -max_nodes).value_or(0));
  }
}

void place_scheduler(Role role, const Launch& launch, const Environment& environment,
                     Settings& settings) {
  // Workers without ranks have no worker 0 to run a scheduler beside torch's store.
  if (has(environment, "MASTER_ADDR") && (role != Role::worker || settings.rank)) {
    place_beside_store(role, launch, environment, settings);
    return;
  }
  if (role == Role::scheduler) {
    return;
  }
  const bool in_step = has(environment, "SLURM_STEP_NODELIST") &&
                       has(environment, "SLURM_PROCID") &&
                       (is_slurm_task(environment) || settings.rank);
  const bool by_srun = in_step && launch.starter && launch.starter->launcher == Launcher::slurm;
  if (has(environment, "OMPI_COMM_WORLD_RANK") && has(environment, "PMIX_NAMESPACE") && !by_srun) {
    settings.scheduler = posted_through_mpirun;
    seat_first_process(role, environment, "OMPI_COMM_WORLD_RANK", settings);
  } else if (in_step) {
    place_in_step(environment, settings);
    seat_first_process(role, environment, "SLURM_PROCID", settings);
  }
}

void name_job(Role role, const Launch& launch, const Environment& environment, Settings& settings) {
  // Newcomers and other teams come from other runs.
  if (!launch.starter || !settings.job_name.empty() || settings.takes_newcomers() ||
      settings.teams > 1 || !settings.team.empty() ||
      !numbers_workers(role, launch, environment, settings)) {
    return;
  }
  const auto store = number(environment, "MASTER_PORT", 0, UINT16_MAX);
  settings.job_name = store ? name_by_store(*store, launch.starter->run) : launch.starter->run;
}

}  // namespace pushmesh

#include "base/launchers.h"

#include <array>

#include "base/network.h"
#include "base/parse.h"
#include "base/status.h"
#include "base/text.h"

namespace pushmesh {
namespace {

constexpr std::string_view public_token_start = "(Slurm step ";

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

/// A launcher that numbers processes, and knows nothing of roles.
struct Numbering {
  const char* rank;
  const char* size;
};

constexpr std::array numberings{
    Numbering{"RANK", "WORLD_SIZE"},
    Numbering{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
    Numbering{"PMI_RANK", "PMI_SIZE"},
    Numbering{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
    Numbering{"SLURM_PROCID", "SLURM_NTASKS"},
};

/// sbatch sets SLURM_NTASKS for its script too, though that runs only once.
bool is_batch_script(const Numbering& numbering, const Environment& environment) {
  return std::string_view(numbering.size) == "SLURM_NTASKS" && has(environment, "SLURM_JOB_ID") &&
         !has(environment, "SLURM_STEP_ID");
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

/// Tasks can work out the host of task 0, and a port from their step's identity.
void place_in_step(const Environment& environment, Settings& settings) {
  const auto id = [&](const char* name) {
    return static_cast<std::uint64_t>(number(environment, name, 0, INT32_MAX).value_or(0));
  };
  const std::uint64_t job = id("SLURM_JOB_ID");
  const std::uint64_t step = id("SLURM_STEP_ID");
  const std::string_view hosts = variable(environment, "SLURM_STEP_NODELIST");
  const std::string host = first_host(hosts);
  // The factor keeps neighbouring jobs' steps apart, and has no divisor in common with the range.
  settings.scheduler = address("SLURM_STEP_NODELIST", host == hosts ? "localhost" : host,
                               port_for((job * 101) + step));
  if (settings.token.empty()) {
    // No secret, but two steps that arrive at one port cannot join each other's job.
    settings.token = fmt::format("{}{}.{})", public_token_start, job, step);
  }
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

bool is_secret(std::string_view token) {
  return !token.empty() && !token.starts_with(public_token_start);
}

std::uint16_t port_for(std::uint64_t seed) {
  return static_cast<std::uint16_t>(10000 + (seed % 20000));
}

Launch read_launch(Role role, const Settings& own, const Environment& environment) {
  if (has(environment, "DMLC_NUM_WORKER") || has(environment, "DMLC_NUM_SERVER")) {
    return read_dmlc(role, environment);
  }
  // The processes may be a mix of roles, so they count as servers only if the user says how many.
  if (own.rank || role == Role::scheduler || (role == Role::server && !own.servers)) {
    return {};
  }
  for (const Numbering& numbering : numberings) {
    if (has(environment, numbering.rank) && has(environment, numbering.size) &&
        !is_batch_script(numbering, environment)) {
      Launch launch{.source = numbering.size};
      const auto size = number(environment, numbering.size, 1);
      (role == Role::worker ? launch.workers : launch.servers) = size;
      launch.rank = number(environment, numbering.rank, 0, size.value_or(1) - 1);
      return launch;
    }
  }
  return {};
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

void place_scheduler(Role role, const Environment& environment, Settings& settings) {
  // Workers without ranks have no worker 0 to run a scheduler beside torch's store.
  if (has(environment, "MASTER_ADDR") && (role != Role::worker || settings.rank)) {
    // Never MASTER_PORT itself, nor its neighbour, which the next job on the host is given.
    const int store = number(environment, "MASTER_PORT", 0, UINT16_MAX).value_or(29500);
    settings.scheduler = address("MASTER_ADDR", variable(environment, "MASTER_ADDR"),
                                 port_for(static_cast<std::uint64_t>(store)));
    return;
  }
  if (role == Role::scheduler) {
    return;
  }
  if (has(environment, "OMPI_COMM_WORLD_RANK") && has(environment, "PMIX_NAMESPACE")) {
    settings.scheduler = posted_through_mpirun;
    seat_first_process(role, environment, "OMPI_COMM_WORLD_RANK", settings);
  } else if (has(environment, "SLURM_STEP_NODELIST") && has(environment, "SLURM_PROCID")) {
    place_in_step(environment, settings);
    seat_first_process(role, environment, "SLURM_PROCID", settings);
  }
}

}  // namespace pushmesh

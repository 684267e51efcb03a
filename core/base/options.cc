#include "base/options.h"

#include <algorithm>

#include "base/launchers.h"
#include "base/nccl_variables.h"
#include "base/network.h"
#include "base/status.h"
#include "base/text.h"

namespace pushmesh {
namespace {

constexpr std::string_view prefix = "PUSHMESH_";

std::string option_name(std::string_view text) {
  std::string name = normalize(text);
  std::ranges::replace(name, '-', '_');
  return name;
}

std::string variable_name(std::string_view option) {
  std::string name(prefix);
  for (const char character : option) {
    name += character == '_' ? '_' : static_cast<char>(character - 'a' + 'A');
  }
  return name;
}

const OptionRow& nearest_row(std::string_view name) {
  return *std::ranges::min_element(option_rows(), {}, [name](const OptionRow& row) {
    return edit_distance(name, row.info.name);
  });
}

void store(const OptionRow& row, std::string_view source, std::string_view value,
           Settings& settings) {
  try {
    row.store(settings, trim(value));
  } catch (const Error& error) {
    fail(Code::invalid_argument, "{}: {}", source, error.what());
  }
}

/// Launchers and users have PUSHMESH_* variables of their own, so only a near miss is an error.
void reject_misspelt_variables(const Environment& environment) {
  for (const auto& [variable, value] : environment) {
    if (!variable.starts_with(prefix) || trim(value).empty()) {
      continue;
    }
    const std::string name = option_name(variable.substr(prefix.size()));
    const std::string_view nearest = nearest_row(name).info.name;
    const std::size_t slips = nearest.size() < 8 ? 1 : 2;
    if (variable != variable_name(nearest) && edit_distance(name, nearest) <= slips) {
      fail(Code::invalid_argument, "the variable {} is not an option; did you mean {}?", variable,
           variable_name(nearest));
    }
  }
}

/// A launcher's rank means something only beside its size, so the two are taken or left together.
/// Returns where the size came from.
const char* take_launch(Role role, const Launch& launch, Settings& settings) {
  const bool server = role == Role::server;
  auto& size = server ? settings.servers : settings.workers;
  auto& other_size = server ? settings.workers : settings.servers;
  const auto& launch_size = server ? launch.servers : launch.workers;
  if (!other_size) {
    other_size = server ? launch.workers : launch.servers;
  }
  if (settings.rank || !launch_size || (size && size != launch_size)) {
    return "the options";
  }
  size = launch_size;
  settings.rank = launch.rank;
  return launch.source;
}

void check_sizes(const Settings& settings) {
  const auto check = [](const char* role, auto size, auto most) {
    if (most && most < size) {
      fail(Code::invalid_argument, "max_{0}s={1} is less than {0}s={2}", role, *most, *size);
    }
  };
  check("worker", settings.workers, settings.max_workers);
  check("server", settings.servers, settings.max_servers);
  if (settings.workers == 0 && !(settings.max_workers && settings.takes_newcomers())) {
    fail(Code::invalid_argument,
         "workers=0 is for an elastic job that workers join later: set max_workers too");
  }
}

void check_rank(Role role, const Settings& settings) {
  const auto& size = role == Role::server ? settings.servers : settings.workers;
  const auto& most = role == Role::server ? settings.max_servers : settings.max_workers;
  if (role == Role::server && size == 0 && !most) {
    fail(Code::invalid_argument, "a server cannot join a job with servers=0");
  }
  if (settings.rank && size && *settings.rank >= most.value_or(*size)) {
    fail(Code::invalid_argument, "rank={} is out of range with {}{}s={}: ranks start at 0",
         *settings.rank, most ? "max_" : "", role_name(role), most.value_or(*size));
  }
}

bool is_alone(Role role, const Settings& settings) {
  return role == Role::worker && settings.workers.value_or(1) == 1 &&
         settings.servers.value_or(0) == 0 && !settings.max_servers &&
         settings.rank.value_or(0) == 0;
}

[[noreturn]] void fail_without_scheduler(Role role, const Settings& settings, const char* source) {
  if (role == Role::scheduler) {
    fail(Code::invalid_argument,
         "a scheduler needs an address to listen at: set PUSHMESH_SCHEDULER, or the option "
         "scheduler, to host:port (port 0 picks a free one)");
  }
  const std::string who = role == Role::server ? "a server"
                          : settings.workers
                              ? fmt::format("a job with workers={} and servers={} (from {})",
                                            *settings.workers, settings.servers.value_or(0), source)
                              : "a job of several nodes";
  fail(Code::invalid_argument,
       "{} needs a scheduler: set PUSHMESH_SCHEDULER, or the option scheduler, to its host:port "
       "(with PUSHMESH_HOST_SCHEDULER=1 worker 0 runs it), or start the job with `pushmesh run`",
       who);
}

/// A whole job can share one setting of host_scheduler, and only worker 0 acts on it.
void choose_host(Role role, Settings& settings) {
  settings.host_scheduler &= role == Role::worker && settings.rank.value_or(0) == 0;
  if (settings.host_scheduler) {
    settings.rank = 0;
  } else if (role != Role::scheduler && settings.scheduler != posted_through_mpirun &&
             parse_endpoint(settings.scheduler).port == 0) {
    fail(Code::invalid_argument,
         "scheduler={}: only a scheduler can be given port 0; give a {} the port that it picked",
         settings.scheduler, role_name(role));
  }
}

}  // namespace

void Options::set(std::string_view name, std::optional<std::string_view> value) {
  const std::string key = option_name(name);
  const OptionRow& row = nearest_row(key);
  if (key != row.info.name) {
    fail(Code::invalid_argument, "\"{}\" is not an option; did you mean \"{}\"?", name,
         row.info.name);
  }
  if (!value || trim(*value).empty()) {
    values_.erase(key);
    return;
  }
  Settings trial;
  store(row, "option " + key, *value, trial);
  values_[key] = *value;
}

Settings Options::resolve(Role role, const Environment& environment,
                          const Ancestry& ancestry) const {
  reject_misspelt_variables(environment);
  Settings settings{.role = role};
  read_dmlc_options(role, environment, settings);
  bool host_chosen = false;
  for (const OptionRow& row : option_rows()) {
    const std::string name = variable_name(row.info.name);
    if (const auto given = values_.find(row.info.name); given != values_.end()) {
      row.store(settings, trim(given->second));
    } else if (const std::string_view value = variable(environment, name); !value.empty()) {
      store(row, name, value, settings);
    } else {
      read_nccl_default(row.info.name, environment, settings);
      continue;
    }
    host_chosen |= std::string_view(row.info.name) == "host_scheduler";
  }
  // The variable's token is that of the job in the environment, and this is another.
  if (values_.contains("scheduler") && values_.contains("token_file") &&
      !values_.contains("token")) {
    settings.token.clear();
  }
  if (normalize(settings.interface) == "auto") {
    settings.interface.clear();
  }
  if (role == Role::endpoint) {
    settings.scheduler.clear();
    return settings;
  }
  if (role == Role::scheduler) {
    settings.rank.reset();
  }
  const Launch launch = read_launch(role, settings, environment, ancestry);
  const char* const source = take_launch(role, launch, settings);
  check_sizes(settings);
  check_rank(role, settings);

  if (settings.scheduler.empty() && is_alone(role, settings)) {
    settings.workers = 1;
    settings.servers = 0;
    settings.rank = 0;
    settings.host_scheduler = false;
    return settings;
  }
  if (settings.scheduler.empty()) {
    settings.host_scheduler |= !host_chosen;
    place_scheduler(role, launch, environment, settings);
  } else {
    name_job(role, launch, environment, settings);
  }
  if (settings.scheduler.empty()) {
    fail_without_scheduler(role, settings, source);
  }
  choose_host(role, settings);
  return settings;
}

}  // namespace pushmesh

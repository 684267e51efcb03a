// Options, PUSHMESH_* variables and launchers' variables.
#include <string>

#include "base/launchers.h"
#include "base/options.h"
#include "base/status.h"
#include "fuzz/input.h"

namespace pushmesh::fuzz {
namespace {

constexpr std::array launcher_variables{"BYTEPS_LOCAL_RANK",
                                        "BYTEPS_LOCAL_SIZE",
                                        "DMLC_GROUP_SIZE",
                                        "DMLC_INTERFACE",
                                        "DMLC_NODE_HOST",
                                        "DMLC_NODE_RANK",
                                        "DMLC_NUM_SERVER",
                                        "DMLC_NUM_WORKER",
                                        "DMLC_PS_ROOT_PORT",
                                        "DMLC_PS_ROOT_URI",
                                        "DMLC_RANK_OFFSET",
                                        "DMLC_WORKER_ID",
                                        "LOCAL_WORLD_SIZE",
                                        "MASTER_ADDR",
                                        "MASTER_PORT",
                                        "OMPI_COMM_WORLD_RANK",
                                        "OMPI_COMM_WORLD_SIZE",
                                        "PMIX_NAMESPACE",
                                        "PMI_RANK",
                                        "PMI_SIZE",
                                        "RANK",
                                        "SLURM_JOB_ID",
                                        "SLURM_NTASKS",
                                        "SLURM_PROCID",
                                        "SLURM_STEP_ID",
                                        "SLURM_STEP_NODELIST",
                                        "SLURM_STEP_NUM_TASKS",
                                        "STEPMESH_GPU",
                                        "TORCHELASTIC_RUN_ID",
                                        "WORLD_SIZE"};

std::string take_text(Input& input) { return std::string(text_of(input.take(input.below(48)))); }

void configure(Input& input, Options& options, Environment& environment) {
  const std::span table = option_table();
  const int source = input.below(8);
  std::string name = source < 3   ? input.pick(launcher_variables)
                     : source < 7 ? input.pick(table).name
                                  : take_text(input);
  if (source < 3) {
    environment[name] = take_text(input);
  } else if (input.flag()) {
    std::ranges::transform(name, name.begin(), [](char letter) {
      return letter >= 'a' && letter <= 'z' ? static_cast<char>(letter - 'a' + 'A') : letter;
    });
    environment["PUSHMESH_" + name] = take_text(input);
  } else {
    options.set(name, take_text(input));
  }
}

void check(Role role, const Settings& settings) {
  const auto& size = role == Role::server ? settings.servers : settings.workers;
  require(settings.rank.value_or(0) >= 0 && settings.rank.value_or(-1) < size.value_or(INT32_MAX),
          "a rank is below the job's size");
  require(settings.workers.value_or(1) >= 1 && settings.workers.value_or(1) <= max_nodes &&
              settings.servers.value_or(0) >= 0 && settings.servers.value_or(0) <= max_nodes,
          "a job's size is in range");
  require(settings.join_timeout.count() > 0 && settings.peer_timeout.count() > 0 &&
              settings.timeout.count() >= 0,
          "time-outs are positive");
}

void fuzz_options(Input input) {
  constexpr std::array roles{Role::worker, Role::server, Role::scheduler};
  const Role role = input.pick(roles);
  try {
    Options options;
    Environment environment;
    while (!input.empty()) {
      configure(input, options, environment);
    }
    check(role, options.resolve(role, environment));
  } catch (const Error& error) {
    require(error.status().code() == Code::invalid_argument, "a bad option is invalid_argument");
  }
}

}  // namespace
}  // namespace pushmesh::fuzz

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  pushmesh::fuzz::fuzz_options({data, size});
  return 0;
}

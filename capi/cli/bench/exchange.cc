#include "bench/exchange.h"

#include <algorithm>
#include <array>

#include "bench/exchange_protocol.h"
#include "bench/payload.h"
#include "bench/sizes.h"

namespace pushmesh::cli {
namespace {

struct Preset {
  const char* name;
  const char* push;
  const char* pull;  ///< Null stands for the sizes of the pushes.
  Serving serving;
};

constexpr const char* sweep = "8:16M:8";
constexpr std::array<Preset, 5> presets = {{
    {"echo", sweep, nullptr, Serving::echo},
    {"push", sweep, "0", Serving::buffer},
    {"pull", "0", sweep, Serving::buffer},
    {"registered", sweep, nullptr, Serving::registered},
    {"afd", "917504", "1835008", Serving::registered},  // 128 x 7168 of fp8, and of bf16.
}};

Preset choose_preset(const ExchangeOptions& options) {
  for (const Preset& preset : presets) {
    if (options.preset == preset.name) {
      return preset;
    }
  }
  return options.push || options.pull ? Preset{"", "0", "0", Serving::buffer}
                                      : Preset{"", sweep, nullptr, Serving::buffer};
}

std::vector<Workload> plan(const ExchangeOptions& options) {
  const Preset preset = choose_preset(options);
  const auto pushes = parse_sizes("--push", options.push.value_or(preset.push));
  const auto pulls = options.pull || preset.pull != nullptr
                         ? parse_sizes("--pull", options.pull ? *options.pull : preset.pull)
                         : pushes;
  if (pushes.size() != pulls.size() && pushes.size() != 1 && pulls.size() != 1) {
    throw Failure(fmt::format("--push has {} sizes and --pull {}; give both the same number, or "
                              "one of them a single size",
                              pushes.size(), pulls.size()),
                  usage_status);
  }
  if (preset.serving == Serving::echo && pushes != pulls) {
    throw Failure("the echo preset pulls what it pushes: give --push alone", usage_status);
  }
  std::vector<Workload> workloads(std::max(pushes.size(), pulls.size()));
  for (std::size_t i = 0; i < workloads.size(); ++i) {
    workloads[i] = {pushes[i % pushes.size()], pulls[i % pulls.size()], preset.serving,
                    options.bench.alloc, options.bench.prepared};
  }
  return workloads;
}

}  // namespace

std::vector<std::string> exchange_presets() {
  std::vector<std::string> names(presets.size());
  std::ranges::transform(presets, names.begin(), &Preset::name);
  return names;
}

int bench_exchange(const ExchangeOptions& options) {
  const std::vector<Workload> workloads = plan(options);
  const BenchOptions& bench = options.bench;
  if (bench.node.find_count("servers") == 0) {
    throw Failure("an exchange needs a server: give -s 1 or more", usage_status);
  }
  if (bench.joins()) {
    if (bench.serves()) {
      serve_exchanges(bench);
    } else {
      measure_exchanges(bench, workloads);
    }
    return 0;
  }

  const Job job = own_job(bench, 1, 1);
  const double pairs = static_cast<double>(job.workers) * job.servers;
  for (const Workload& workload : workloads) {
    require_memory((static_cast<double>(workload.push) * (job.workers + pairs)) +
                   (static_cast<double>(workload.pull) * (job.servers + pairs)));
  }
  return launch(job);
}

}  // namespace pushmesh::cli

// The command line. No other file includes CLI11, which is slow to compile.
#include <fcntl.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdlib>
#include <functional>
#include <map>

#include "bench/collective.h"
#include "bench/exchange.h"
#include "bench/python.h"
#include "bench/sendrecv.h"
#include "bench/store.h"
#include "check/check.h"
#include "info.h"
#include "roles.h"
#include "run/job.h"
#include "status.h"

namespace pushmesh::cli {
namespace {

constexpr const char* size_help = "A size, a list (8,1M) or a range (4k:1M, or 8:64M:8)";

/// Refuses what CLI::Range lets through, such as "nan".
CLI::Validator between(double least, double most) {
  return {[=](const std::string& text) {
            char* end = nullptr;
            const double value = std::strtod(text.c_str(), &end);
            return !text.empty() && *end == '\0' && value >= least && value <= most
                       ? std::string()
                       : fmt::format("\"{}\" is not a number from {} to {}", text, least, most);
          },
          ""};
}

/// Adds a flag for each of the library's options that is not `omitted`.
void add_node_options(CLI::App& command, NodeOptions& options,
                      const std::vector<std::string>& omitted = {}) {
  for (std::uint64_t index = 0; index < pushmesh_option_count(); ++index) {
    const std::string name = pushmesh_option_name(index);
    if (std::ranges::count(omitted, name) != 0) {
      continue;
    }
    std::string flags = "--" + name;
    std::ranges::replace(flags, '_', '-');
    if (name == "workers" || name == "servers") {
      flags += fmt::format(",-{}", name.front());
    }
    const std::string fallback = pushmesh_option_default(index);
    std::string help = pushmesh_option_help(index);
    if (!fallback.empty()) {
      help += fmt::format(" Default: {}.", fallback);
    }
    command
        .add_option_function<std::string>(
            flags, [&options, name](const std::string& value) { options.set(name, value); }, help)
        ->type_name("VALUE")
        ->group("Node options (also read from PUSHMESH_<NAME>)");
  }
}

class Program {
 public:
  Program(int argc, char** argv) : arguments_(argv, argv + argc) {
    app_.set_version_flag("--version", fmt::format("pushmesh {}", pushmesh_version()));
    app_.require_subcommand(0, 1);
    app_.option_defaults()->take_last();
    add_run();
    add_roles();
    add_status();
    add_check();
    add_benchmarks();
    add_command(app_, "info", "Show what the library finds on this machine", [this] {
      print_info(json_);
      return 0;
    }).add_flag("--json", json_, "Print one JSON object");
  }

  int run() {
    if (arguments_.size() > 2 && arguments_[1] == "bench" &&
        (arguments_[2] == "read" || arguments_[2] == "train")) {
      bench_in_python(arguments_[2], {arguments_.begin() + 3, arguments_.end()});
    }
    // What follows "--" is the user's, and CLI11 would take "[a,b]" there for a list.
    auto end = arguments_.cend();
    if (arguments_.size() > 1 && arguments_[1] == "run") {
      end = std::ranges::find(arguments_, "--");
      if (end != arguments_.cend()) {
        job_.worker_command.assign(end + 1, arguments_.cend());
      }
    }
    try {
      app_.parse(Command(std::make_reverse_iterator(end), arguments_.crend() - 1));
    } catch (const CLI::Success& request) {
      return app_.exit(request);
    } catch (const CLI::ParseError& error) {
      throw Failure(fmt::format("{}; see --help", error.what()), usage_status);
    }

    const CLI::App* chosen = &app_;
    while (!chosen->get_subcommands().empty()) {
      chosen = chosen->get_subcommands().front();
    }
    if (!actions_.contains(chosen)) {
      std::fputs(app_.help().c_str(), stderr);
      return usage_status;
    }
    return actions_.at(chosen)();
  }

 private:
  CLI::App& add_command(CLI::App& parent, const char* name, const char* summary,
                        std::function<int()> action) {
    CLI::App* command = parent.add_subcommand(name, summary);
    actions_[command] = std::move(action);
    return *command;
  }

  void add_run() {
    CLI::App& run =
        add_command(app_, "run", "Run a job on this host: run -w W [-s S] -- COMMAND...",
                    [this] { return run_job(); });
    run.add_option("--serve", serve_, "The servers' shell command, in place of the built-in server")
        ->type_name("COMMAND");
    run.add_option("--grace", grace_, "How long processes have to stop before SIGKILL. Default: 5.")
        ->type_name("SECONDS")
        ->check(between(0, 1e6));
    run.add_option("--restart", job_.restarts,
                   "Start a process that fails again, up to N times in all, in an elastic job")
        ->type_name("N")
        ->check(CLI::NonNegativeNumber);
    run.allow_extras();
    add_node_options(run, job_.options, placement_options);
  }

  int run_job() {
    if (const Command stray = app_.remaining(true); !stray.empty()) {
      throw Failure(
          fmt::format("\"{}\" is not an option of run; the workers' command goes after --, "
                      "as in `pushmesh run -w 2 -- python train.py`",
                      stray.front()),
          usage_status);
    }
    const std::optional<std::int32_t> workers = job_.options.find_count("workers");
    if (!workers || (*workers > 0 && job_.worker_command.empty())) {
      throw Failure(
          "run needs the number of workers and their command, as in "
          "`pushmesh run -w 2 -- python train.py`",
          usage_status);
    }
    job_.workers = *workers;
    job_.servers = job_.options.find_count("servers").value_or(serve_ ? 1 : 0);
    if (serve_ && (job_.servers == 0 || blank(*serve_))) {
      throw Failure("--serve needs a command and at least one server", usage_status);
    }
    if (job_.workers == 0 && (job_.servers == 0 || !job_.worker_command.empty())) {
      throw Failure(
          "-w 0 starts a service, which needs servers and runs no workers' command, as in "
          "`pushmesh run -w 0 --max-workers 8 -s 2`",
          usage_status);
    }
    job_.server_command =
        serve_ ? Command{"/bin/sh", "-c", *serve_} : Command{own_program(), "server"};
    job_.grace = std::chrono::duration<double>(grace_);
    return launch(job_);
  }

  void add_roles() {
    add_node_options(add_command(app_, "scheduler", "Run a job's scheduler",
                                 [this] { return run_scheduler(node_); }),
                     node_, {"host_scheduler", "rank"});
    add_node_options(
        add_command(
            app_, "server",
            "Run one built-in server, which sums, holds tables and echoes; SIGUSR1 drains it",
            [this] { return run_server(node_); }),
        node_, {"host_scheduler"});
  }

  void add_status() {
    CLI::App& status =
        add_command(app_, "status", "Show what a running job is doing, and who is late", [this] {
          print_status(status_);
          return 0;
        });
    CLI::Option* pid =
        status
            .add_option("pid", status_.pid,
                        "A process of the job, or its launcher, if several are running")
            ->type_name("PID");
    status
        .add_option_function<std::string>(
            "--scheduler",
            [this](const std::string& value) { status_.job.set("scheduler", value); },
            "Default: PUSHMESH_SCHEDULER, else that of your job on this host")
        ->excludes(pid)
        ->type_name("HOST:PORT");
    status.add_option("--seconds", status_.seconds, "How long to watch the job. Default: 1.")
        ->type_name("SECONDS")
        ->check(between(0, 86400));
    status.add_option("--timeline", status_.timeline, "Write that time's operations, for Perfetto")
        ->type_name("FILE");
    status.add_flag("--json", status_.json, "Print one JSON object");
  }

  void add_check() {
    CLI::App& check =
        add_command(app_, "check", "Try each path between neighbouring workers, under any launcher",
                    [this] { return run_check(check_); });
    check_.bench.command = arguments_;
    check.add_option("--size", check_.size, "The tensors' size. Default: 64MiB.")
        ->type_name("BYTES");
    check
        .add_option("--seconds", check_.bench.seconds,
                    "How long to time each direction of a path. Default: 0.2.")
        ->type_name("SECONDS")
        ->check(between(0.001, 86400));
    check
        .add_option("--deadline", check_.deadline,
                    "After how long a step counts as hung. Default: 30.")
        ->type_name("SECONDS")
        ->check(between(0.1, 86400));
    check
        .add_option("--device", check_.bench.device,
                    "cpu to leave GPUs out, or cuda or cuda:N to require them")
        ->type_name("DEVICE");
    check.add_flag("--json", check_.bench.json, "Print one JSON object");
    check.add_flag("--trial", check_.trial)->group("");
    add_node_options(check, check_.bench.node, unchecked_options);
  }

  void add_benchmarks() {
    CLI::App& bench = *app_.add_subcommand("bench", "Measure an operation");
    bench.require_subcommand(0, 1);
    add_exchange(bench);
    add_allreduce(bench);
    add_collective(bench, Collective::allgather, "Time joining a piece from each worker, on all");
    add_collective(bench, Collective::reduce_scatter,
                   "Time sums of which each worker gets a piece");
    add_collective(bench, Collective::broadcast, "Time copies from worker 0 to all others");
    add_collective(bench, Collective::alltoall, "Time a piece from each worker to each");
    add_sendrecv(bench);
    add_store(bench);
    bench.add_subcommand("read", "Time reads between endpoints; it needs the Python package");
    bench.add_subcommand("train", "Time PyTorch training; it needs the Python package");
  }

  void add_exchange(CLI::App& bench) {
    CLI::App& exchange = add_command(bench, "exchange", "Time push_pull round trips",
                                     [this] { return bench_exchange(exchange_); });
    exchange
        .add_option("--push", exchange_.push,
                    "Bytes to each server: a size, a list (8,1M) or a range (4k:1M, or 8:64M:8)")
        ->type_name("BYTES");
    exchange.add_option("--pull", exchange_.pull, "Bytes from each server, likewise")
        ->type_name("BYTES");
    exchange.add_option("--preset", exchange_.preset, "How servers answer, and default sizes")
        ->transform(CLI::IsMember(exchange_presets(), CLI::ignore_case))
        ->type_name("NAME");
    exchange.add_flag("--trace", exchange_.bench.traced, "Take timestamps in the timed pass too");
    exchange.add_flag("--prepared", exchange_.bench.prepared,
                      "Prepare the exchange once, and have servers answer and receive in one call");
    add_device_option(exchange, exchange_.bench);
    add_bench_options(exchange, exchange_.bench);
  }

  CLI::App& add_collective(CLI::App& bench, Collective collective, const char* summary) {
    CLI::App& command =
        add_command(bench, collective_names.at(static_cast<std::size_t>(collective)), summary,
                    [this, collective] { return bench_collective(collective, collective_); });
    command.add_option("--size", collective_.size, size_help)->type_name("BYTES");
    command.add_option("--dtype", collective_.dtype, "The elements' type. Default: float32.")
        ->type_name("NAME");
    command.add_flag("--prepared", collective_.bench.prepared,
                     "Prepare each call once, and start it in every round");
    add_device_option(command, collective_.bench);
    add_bench_options(command, collective_.bench);
    return command;
  }

  void add_allreduce(CLI::App& bench) {
    CLI::App& allreduce =
        add_collective(bench, Collective::allreduce, "Time sums over all workers, in place");
    allreduce
        .add_option("--preset", collective_.preset, "resnet50: a model's gradients, one by one")
        ->transform(CLI::IsMember({"resnet50"}, CLI::ignore_case).description(""))
        ->excludes("--size")
        ->type_name("NAME");
    allreduce.add_option("--schedule", collective_.schedule, "Default: auto.")
        ->transform(
            CLI::IsMember(Command(schedule_names.begin(), schedule_names.end()), CLI::ignore_case))
        ->type_name("NAME");
    allreduce
        .add_option("--compression", collective_.compression,
                    "float16 or bfloat16, for float32 between hosts. Default: none.")
        ->type_name("NAME");
  }

  void add_sendrecv(CLI::App& bench) {
    CLI::App& sendrecv = add_command(bench, "sendrecv", "Time send and recv between two workers",
                                     [this] { return bench_sendrecv(sendrecv_); });
    sendrecv.add_option("--size", sendrecv_.size, size_help)->type_name("BYTES");
    sendrecv.add_option("--window", sendrecv_.window, "Sends in flight in the stream. Default: 8.")
        ->type_name("COUNT")
        ->check(between(1, 4096));
    add_device_option(sendrecv, sendrecv_.bench);
    add_bench_options(sendrecv, sendrecv_.bench);
  }

  void add_store(CLI::App& bench) {
    CLI::App& store = add_command(bench, "store", "Time pulls and pushes of a table's random rows",
                                  [this] { return bench_store(store_); });
    store.add_option("--rows", store_.rows, "The table's rows: a number, a list or a range")
        ->type_name("COUNT");
    store.add_option("--width", store_.width, "Floats in a row. Default: 64.")
        ->type_name("COUNT")
        ->check(between(1, 1 << 24));
    store.add_option("--batch", store_.batch, "Rows in each call. Default: 4096.")
        ->type_name("COUNT")
        ->check(between(1, 1 << 24));
    store.add_option("--update", store_.update, "The update rule. Default: add.")
        ->transform(
            CLI::IsMember(Command(update_names.begin() + PUSHMESH_UPDATE_ADD, update_names.end()),
                          CLI::ignore_case))
        ->type_name("NAME");
    store.add_option("--copies", store_.copies, "Servers that hold each row. Default: 1.")
        ->type_name("COUNT")
        ->check(between(1, 2));
    add_bench_options(store, store_.bench);
  }

  static void add_device_option(CLI::App& command, BenchOptions& options) {
    command
        .add_option("--device", options.device,
                    "Where tensors are: cpu, cuda:N, or cuda for a GPU each")
        ->type_name("DEVICE");
  }

  void add_bench_options(CLI::App& command, BenchOptions& options) const {
    options.command = arguments_;
    command.add_flag("--alloc", options.alloc, "Use memory from alloc");
    command.add_flag("--no-bind", options.no_bind, "Do not give each process cores of its own");
    command.add_flag("--json", options.json, "Print one JSON object a line for each size");
    command.add_option("--seconds", options.seconds, "How long to time each size. Default: 1.")
        ->type_name("SECONDS")
        ->check(between(0.001, 86400));
    command.add_option("--iterations", options.iterations, "Time this many rounds instead")
        ->type_name("COUNT")
        ->check(between(1, 1e8));
    command.add_option("--role", options.role, "This process's role, if a scheduler is named")
        ->transform(CLI::IsMember({"worker", "server"}, CLI::ignore_case))
        ->type_name("ROLE");
    add_node_options(command, options.node, {"trace"});
  }

  const Command arguments_;
  CLI::App app_{"Pushmesh moves tensors between the workers and servers of a job.", "pushmesh"};
  std::map<const CLI::App*, std::function<int()>> actions_;
  Job job_;
  std::optional<std::string> serve_;
  double grace_ = job_.grace.count();
  NodeOptions node_;
  StatusOptions status_;
  CheckOptions check_;
  ExchangeOptions exchange_;
  CollectiveOptions collective_;
  SendrecvOptions sendrecv_;
  StoreOptions store_;
  bool json_ = false;
};

/// Otherwise the next socket or pipe would take the place of a closed standard stream.
void open_standard_streams() {
  int fd = 0;
  while (fd >= 0 && fd <= STDERR_FILENO) {
    fd = open("/dev/null", O_RDWR);
  }
  close(fd);
}

}  // namespace
}  // namespace pushmesh::cli

int main(int argc, char** argv) {
  namespace cli = pushmesh::cli;
  try {
    cli::open_standard_streams();
    return cli::Program(argc, argv).run();
  } catch (const cli::Failure& failure) {
    cli::complain(failure.what());
    return failure.status();
  } catch (const std::exception& error) {
    cli::complain(error.what());
    return cli::failed_status;
  }
}

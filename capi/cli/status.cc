#include "status.h"

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <ranges>

#include "local_jobs.h"
#include "run/process.h"

namespace pushmesh::cli {
namespace {

std::string age_of(const LocalJob& job) {
  const std::uint64_t now = pushmesh_clock_ns();
  const std::uint64_t seconds = (now - std::min(now, job.front().since())) / 1'000'000'000;
  return fmt::format("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
}

/// A job's size may have been given to only some of its processes.
std::string stated_count(const LocalJob& job, const std::string& role) {
  const auto stating = std::ranges::find_if(
      job, [&](const Advertisement& each) { return each.fields.contains(role); });
  return stating == job.end() ? "-" : stating->field(role);
}

std::string table_of(const std::vector<LocalJob>& jobs) {
  constexpr std::string_view row = "\n{:<7}  {:<{}}  {:<7}  {:<7}  {:<9}  {}";
  std::size_t width = 0;
  for (const LocalJob& job : jobs) {
    width = std::max(width, job.front().field("scheduler").size());
  }
  std::string text =
      fmt::format(row, "PID", "SCHEDULER", width, "WORKERS", "SERVERS", "AGE", "COMMAND");
  for (const LocalJob& job : jobs) {
    const Advertisement& first = job.front();
    text +=
        fmt::format(row, first.pid, first.field("scheduler"), width, stated_count(job, "workers"),
                    stated_count(job, "servers"), age_of(job), first.field("command"));
  }
  return text;
}

/// 0 if the process `pid` is in `job`, 1 if a child of it is, and so on; INT_MAX if none is.
int generations_to(const LocalJob& job, pid_t pid) {
  int fewest = INT_MAX;
  for (const Advertisement& each : job) {
    int count = 0;
    for (pid_t ancestor = each.pid; ancestor != 0; ancestor = parent_of(ancestor), ++count) {
      fewest = ancestor == pid ? std::min(fewest, count) : fewest;
    }
  }
  return fewest;
}

/// The jobs that `pid` is in, or else the nearest that it has launched.
std::vector<LocalJob> jobs_of_process(pid_t pid) {
  std::map<int, std::vector<LocalJob>> by_generations;
  for (LocalJob& job : local_jobs()) {
    by_generations[generations_to(job, pid)].push_back(std::move(job));
  }
  by_generations.erase(INT_MAX);
  if (by_generations.empty()) {
    throw Failure(fmt::format("process {} runs no job of yours; see `pushmesh status`", pid),
                  usage_status);
  }
  return by_generations.begin()->second;
}

std::vector<LocalJob> jobs_named(const std::optional<std::string>& name) {
  std::vector<LocalJob> jobs = local_jobs();
  std::erase_if(jobs, [&](const LocalJob& job) {
    return name && std::ranges::none_of(job, [&](const auto& one) { return one.has_name(*name); });
  });
  if (jobs.empty()) {
    throw Failure(fmt::format(
        "no job of yours{} was found on this host; for a job elsewhere, give its --scheduler. A "
        "job can be watched only while it has a scheduler",
        name ? " with the name in PUSHMESH_JOB_NAME" : ""));
  }
  return jobs;
}

void take_token(const Advertisement& from, NodeOptions& options) {
  unsetenv("PUSHMESH_TOKEN");  // It would stand in for the empty token of an open job.
  const std::string token = from.field("token");
  options.set("token", token).set("insecure", token.empty() ? "true" : "false");
}

/// Completes `options.job`, so that it has a scheduler and that scheduler's token.
void choose_job(StatusOptions& options) {
  const std::optional<std::string> address = options.job.find("scheduler");
  if (options.pid || !address) {
    const std::vector<LocalJob> jobs =
        options.pid ? jobs_of_process(*options.pid) : jobs_named(options.job.find("job_name"));
    if (jobs.size() > 1) {
      throw Failure(
          fmt::format("{} jobs are running; choose one with {}"
                      "`pushmesh status --scheduler SCHEDULER`\n{}",
                      jobs.size(), options.pid ? "" : "`pushmesh status PID` or ", table_of(jobs)),
          usage_status);
    }
    options.job.set("scheduler", jobs.front().front().field("scheduler"));
    take_token(jobs.front().front(), options.job);
  } else if (!options.job.find("token")) {
    // The newest wins, since frozen nodes of an earlier job may still advertise the address.
    const std::vector<LocalJob> jobs = local_jobs();
    for (const LocalJob& job : jobs | std::views::reverse) {
      if (std::ranges::any_of(
              job, [&](const auto& one) { return one.field("scheduler") == *address; })) {
        take_token(job.front(), options.job);
        return;
      }
    }
  }
}

}  // namespace

void print_status(StatusOptions options) {
  choose_job(options);
  const auto report = make<Text>(pushmesh_job_report, options.job.config().get(), options.seconds,
                                 options.timeline.c_str(), options.json ? 0 : 1);
  print(fmt::format("{}{}", report.get(), options.json ? "\n" : ""));
}

}  // namespace pushmesh::cli

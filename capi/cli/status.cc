#include "status.h"

#include "run/listing.h"

namespace pushmesh::cli {
namespace {

ListedJob choose_job(std::optional<pid_t> launcher) {
  const std::vector<ListedJob> jobs = listed_jobs();
  std::string pids;
  for (const ListedJob& job : jobs) {
    if (launcher ? job.launcher == *launcher : jobs.size() == 1) {
      return job;
    }
    pids += fmt::format("{}{}", pids.empty() ? "" : ", ", job.launcher);
  }
  if (jobs.empty()) {
    throw Failure(fmt::format(
        "no job of `pushmesh run` is listed in {}; for another job, give its --scheduler",
        listing_folder()));
  }
  throw Failure(fmt::format("{}; give the pid of one `pushmesh run`: {}",
                            launcher ? fmt::format("process {} runs no job", *launcher)
                                     : fmt::format("{} jobs are running", jobs.size()),
                            pids),
                usage_status);
}

}  // namespace

void print_status(StatusOptions options) {
  if (options.launcher || !options.job.find("scheduler")) {
    const ListedJob job = choose_job(options.launcher);
    options.job.set("scheduler", job.scheduler).set("token", job.token);
  }
  const auto report = make<Text>(pushmesh_job_report, options.job.config().get(), options.seconds,
                                 options.timeline.c_str(), options.json ? 0 : 1);
  print(fmt::format("{}{}", report.get(), options.json ? "\n" : ""));
}

}  // namespace pushmesh::cli

#include "cluster/scheduler.h"

#include "base/threads.h"
#include "cluster/observer.h"
#include "handles.h"
#include "monitor/overview.h"

using namespace pushmesh;
using namespace pushmesh::capi;

struct pushmesh_scheduler {
  std::shared_ptr<Scheduler> scheduler;
  ForkGuard fork_guard;
};

pushmesh_status pushmesh_scheduler_open(const pushmesh_config* config,
                                        pushmesh_scheduler** scheduler, pushmesh_error** error) {
  return guarded(error, [&] {
    pushmesh_scheduler*& result = output(scheduler, "scheduler");
    const Settings settings = resolve(config, Role::scheduler);
    const Pinning pinning(settings);
    auto running = std::make_shared<Scheduler>(settings);
    close_at_exit(running);
    result = new pushmesh_scheduler{std::move(running)};
  });
}

const char* pushmesh_scheduler_address(const pushmesh_scheduler* scheduler) {
  return scheduler == nullptr ? nullptr : scheduler->scheduler->address().c_str();
}

pushmesh_status pushmesh_scheduler_wait(pushmesh_scheduler* scheduler, double timeout,
                                        pushmesh_error** error) {
  return guarded(error, [&]() -> Status {
    if (require(scheduler, "scheduler").fork_guard.inherited()) {
      fail(Code::closed, "this scheduler was inherited through fork, and runs only in the parent");
    }
    if (auto outcome = scheduler->scheduler->wait(deadline_in(to_timeout(timeout)))) {
      return *std::move(outcome);
    }
    return {Code::timeout, fmt::format("the job is still running after {:g} s", timeout)};
  });
}

void pushmesh_scheduler_close(pushmesh_scheduler* scheduler) {
  if (scheduler != nullptr && !scheduler->fork_guard.inherited()) {
    scheduler->scheduler->close();
  }
}

void pushmesh_scheduler_release(pushmesh_scheduler* scheduler) {
  if (scheduler != nullptr && !scheduler->fork_guard.inherited()) {
    delete scheduler;
  }
}

pushmesh_status pushmesh_job_report(const pushmesh_config* config, double seconds,
                                    const char* timeline, int32_t as_text, char** report,
                                    pushmesh_error** error) {
  return guarded(error, [&] {
    char*& result = output(report, "report");
    constexpr double day = 86400;
    if (std::isnan(seconds) || seconds < 0 || seconds > day) {
      fail(Code::invalid_argument, "a job can be watched for 0 to {} seconds, not {}", day,
           seconds);
    }
    const monitor::Overview overview = observe_job(
        resolve(config, Role::worker), from_seconds(seconds), timeline != nullptr ? timeline : "");
    result = hand_over(as_text != 0 ? monitor::as_table(overview) : monitor::as_json(overview));
  });
}

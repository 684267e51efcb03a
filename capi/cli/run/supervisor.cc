#include "run/supervisor.h"

#include <sys/random.h>
#include <sys/wait.h>

#include <algorithm>
#include <cstdlib>
#include <map>

#include "run/blame.h"
#include "run/cores.h"
#include "run/placeholders.h"
#include "run/process.h"
#include "run/relay.h"

namespace pushmesh::cli {
namespace {

/// After a failure, how long the other processes have to notice it and say so.
constexpr std::chrono::seconds time_to_notice(2);

/// How long the scheduler may take to hear of the last exit, in seconds.
constexpr double scheduler_lag = 0.5;

/// Starts the scheduler, and leaves in our environment what all the job's nodes have in common.
Scheduler open_job(const Job& job) {
  // For groups that a node forms with other jobs' nodes, which cannot have this job's token.
  const std::string users_token = job.options.find("token").value_or("");
  setenv("PUSHMESH_OUTER_TOKEN", users_token.c_str(), 0);
  for (const std::string& name : placement_options) {
    unsetenv(variable_for(name).c_str());
  }
  unsetenv("PUSHMESH_ROLE");
  setenv("PYTHONUNBUFFERED", "1", 0);
  NodeOptions(job.options)
      .set("workers", std::to_string(job.workers))
      .set("servers", std::to_string(job.servers))
      .set("token", job.expects_outsiders() ? users_token : random_token())
      .export_all();
  if (job.restarts > 0) {
    NodeOptions().set("elastic", "true").export_all();
  } else if (job.workers > 0 && job.servers > 0 && !job.options.find("rejoin_timeout") &&
             (job.options.find("max_workers") || job.options.find("max_servers"))) {
    NodeOptions().set("rejoin_timeout", "0").export_all();  // The servers end with the workers.
  }

  NodeOptions own;
  own.set("scheduler", "127.0.0.1:0");
  own.set("rejoin_timeout", "0");  // It serves until it is closed, and blame needs its account.
  if (!job.options.find("log_level")) {
    own.set("log_level", "error");  // The nodes repeat its warnings, under their own prefix.
  }
  auto scheduler = make<Scheduler>(pushmesh_scheduler_open, own.config().get());
  NodeOptions().set("scheduler", pushmesh_scheduler_address(scheduler.get())).export_all();
  return scheduler;
}

class Supervisor {
 public:
  Supervisor(const Job& job, const Signals& signals)
      : job_(job),
        grace_(std::chrono::duration_cast<Clock::duration>(job.grace)),
        signals_(signals),
        scheduler_(open_job(job)),
        placeholders_(scheduler_.get()) {}

  int run() {
    start();
    while (reap() && advance()) {
      handle(signals_.wait(time_to_next_step()));
    }
    if (!failures_.empty()) {
      blame();
    }
    pushmesh_scheduler_close(scheduler_.get());  // The job is over, however slow our reader is.
    flush();
    return status_ == 0 && relay_.failed() ? failed_status : status_;
  }

 private:
  /// Each phase but the first gives way to the next at `deadline_`.
  enum class Phase : std::uint8_t { running, waiting, stopping, killing };

  void start() {
    if (job_.bind) {
      cores_ = share_cores(job_.workers + job_.servers);
    }
    for (std::int32_t index = 0; index < job_.workers + job_.servers && !terminated_; ++index) {
      start_process(index < job_.workers ? NodeId{PUSHMESH_ROLE_WORKER, index}
                                         : NodeId{PUSHMESH_ROLE_SERVER, index - job_.workers});
    }
    relay_.start();
    if (job_.expects_outsiders()) {
      relay_.note(fmt::format("listening at {}", pushmesh_scheduler_address(scheduler_.get())));
    }
  }

  void start_process(NodeId id) {
    const bool worker = id.role == PUSHMESH_ROLE_WORKER;
    const std::string prefix = fmt::format("[{}] ", to_string(id));
    try {
      const Descriptor nothing(
          check_system(open("/dev/null", O_RDONLY | O_CLOEXEC), "open /dev/null"));
      const int input = worker && id.rank == 0 ? STDIN_FILENO : nothing.get();
      const Descriptor output = relay_.add(STDOUT_FILENO, job_.prefix_stdout ? prefix : "");
      const Descriptor errors = relay_.add(STDERR_FILENO, prefix);
      const pid_t pid = spawn(
          worker ? job_.worker_command : job_.server_command,
          {fmt::format("PUSHMESH_ROLE={}", pushmesh_role_name(id.role)),
           fmt::format("PUSHMESH_RANK={}", id.rank)},
          {input, output.get(), errors.get()},
          cores_.empty() ? nullptr : &cores_[id.rank + (worker ? 0 : job_.workers)], users_limit_);
      alive_[pid] = id;
    } catch (const Failure& failure) {
      relay_.note(failure.what());
      status_ = failure.status();
      terminate();
    }
  }

  /// Returns whether any descendant is left.
  bool reap() {
    int wait_status = 0;
    pid_t pid = 0;
    while ((pid = waitpid(-1, &wait_status, WNOHANG)) > 0) {
      const auto entry = alive_.extract(pid);
      if (!entry || phase_ >= Phase::stopping) {
        continue;  // An orphan that we adopted, or a process that we told to stop.
      }
      if (wait_status != 0) {
        fail({entry.mapped(), pid, wait_status});
        continue;
      }
      placeholders_.exited(entry.mapped());
      if (entry.mapped().role == PUSHMESH_ROLE_WORKER && ++finished_workers_ == job_.workers) {
        workers_ended_ = Clock::now();
      }
    }
    return pid == 0;
  }

  void fail(const Child& child) {
    const std::string story = fmt::format("{} (pid {}) {}", to_string(child.id), child.pid,
                                          describe_exit(child.wait_status));
    if (phase_ == Phase::running && restarts_ < job_.restarts && finished_workers_ == 0) {
      kill(-child.pid, SIGKILL);  // A wrapper script's children would keep the rank.
      start_process(child.id);
      restarted_at_ = Clock::now();
      relay_.note(
          fmt::format("{}; starting it again ({} of {})", story, ++restarts_, job_.restarts));
      return;
    }
    relay_.note(story);
    failures_.push_back(child);
    enter(Phase::waiting, std::min<Clock::duration>(time_to_notice, grace_));
  }

  /// Returns false when it is time to give up on the processes that are left.
  bool advance() {
    const bool overdue = Clock::now() >= deadline_;
    if (!terminated_ && (alive_.empty() || (phase_ == Phase::waiting && overdue))) {
      terminate();
    } else if (phase_ == Phase::running) {
      watch_assembly();
    } else if (phase_ == Phase::stopping && overdue) {
      relay_.note("killing the processes that did not stop");
      enter(Phase::killing, kill_patience);
    } else if (phase_ == Phase::killing && overdue) {
      relay_.note("some of the job's processes cannot be killed");
      status_ = std::max(status_, failed_status);
      return false;
    }
    if (phase_ == Phase::killing) {
      signal_descendants(SIGKILL);
    }
    return true;
  }

  void watch_assembly() {
    for (const NodeId id : placeholders_.poll()) {
      relay_.note(to_string(id) + " exited without joining the job");
    }
    // So that no server waits for another worker. One that is starting up must join to hear of it.
    if (job_.restarts > 0 && workers_ended_ && !placeholders_.undecided() &&
        Clock::now() - restarted_at_ > grace_) {
      pushmesh_scheduler_close(scheduler_.get());
    }
    if (placeholders_.undecided() && workers_ended_ &&
        Clock::now() - *workers_ended_ > std::max<Clock::duration>(time_to_notice, grace_)) {
      relay_.note("every worker has exited; stopping the servers, which never joined the job");
      terminate();
    }
  }

  [[nodiscard]] std::optional<Clock::duration> time_to_next_step() const {
    if (phase_ == Phase::running && !placeholders_.undecided() &&
        (restarts_ == 0 || !workers_ended_)) {
      return std::nullopt;
    }
    return poll_interval;
  }

  void handle(int signal) {
    if (signal == 0 || signal == SIGCHLD) {
      return;
    }
    if (signal == orphaned_signal()) {
      interrupted_ = true;
      enter(Phase::killing, kill_patience);
      return;
    }
    if (signal == SIGTERM) {
      terminate();
    } else {
      signal_groups(signal == SIGTSTP ? SIGSTOP : signal);
    }
    if (signal == SIGINT || signal == SIGTERM || signal == SIGHUP || signal == SIGQUIT) {
      signal_groups(SIGCONT);
      interrupted_ = true;
      if (status_ == 0 && failures_.empty()) {
        status_ = signal_status(signal);
      }
      enter(Phase::stopping, grace_);
    }
  }

  void enter(Phase phase, Clock::duration length) {
    if (phase > phase_) {
      phase_ = phase;
      deadline_ = Clock::now() + length;
    }
  }

  void terminate() {
    if (!alive_.empty() && !failures_.empty()) {
      relay_.note("stopping the rest of the job");
    }
    signal_descendants(SIGTERM);
    signal_descendants(SIGCONT);  // A stopped process acts on no other signal.
    terminated_ = true;
    enter(Phase::stopping, grace_);
  }

  /// Reaches what a terminal's Ctrl-C would, had each child been started from one.
  void signal_groups(int signal) const {
    for (const auto& [pid, id] : alive_) {
      kill(-pid, signal);
    }
  }

  void signal_descendants(int signal) const {
    const std::vector<pid_t> all = descendants();
    for (const pid_t pid : all) {
      if (!alive_.contains(getpgid(pid))) {
        kill(pid, signal);
      }
    }
    signal_groups(signal);
  }

  void blame() {
    const Child* cause = &failures_.front();
    if (failures_.size() > 1) {
      cause = &first_cause(failures_,
                           attempt(pushmesh_scheduler_wait, scheduler_.get(), scheduler_lag));
      relay_.note(fmt::format("the job failed because {} {}", to_string(cause->id),
                              describe_exit(cause->wait_status)));
    }
    status_ = exit_status(cause->wait_status);
  }

  /// Waits for the reader of our output as any program would, but only briefly once interrupted.
  void flush() {
    const Clock::time_point patience = Clock::now() + time_to_notice;
    while (!relay_.finish(poll_interval)) {
      handle(signals_.wait(Clock::duration::zero()));
      if (interrupted_ && Clock::now() > patience) {
        std::_Exit(status_);  // The relay's thread is stuck in write().
      }
    }
  }

  const Job& job_;
  const Clock::duration grace_;
  const Signals& signals_;
  /// Each process costs this one two pipes and a connection, but runs under the user's own limit.
  const rlimit users_limit_ = lift_descriptor_limit();
  Scheduler scheduler_;
  Placeholders placeholders_;
  Relay relay_;
  std::vector<cpu_set_t> cores_;  ///< In the order of starting; empty if processes are not bound.
  std::map<pid_t, NodeId> alive_;
  std::vector<Child> failures_;
  std::int32_t finished_workers_ = 0;
  std::int32_t restarts_ = 0;
  Clock::time_point restarted_at_;
  std::optional<Clock::time_point> workers_ended_;
  Phase phase_ = Phase::running;
  Clock::time_point deadline_ = Clock::time_point::max();
  bool interrupted_ = false;
  bool terminated_ = false;
  int status_ = 0;
};

}  // namespace

int supervise(const Job& job, const Signals& signals) {
  std::signal(SIGPIPE, SIG_IGN);
  return Supervisor(job, signals).run();
}

}  // namespace pushmesh::cli

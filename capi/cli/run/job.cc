// The launcher is two processes, so that either can clear up when the other is killed. The one that
// the user started only passes signals to its child, the supervisor, which runs the job.
#include "run/job.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>

#include "run/process.h"
#include "run/supervisor.h"
#include "signals.h"

namespace pushmesh::cli {
namespace {

std::vector<int> awaited_signals() {
  std::vector<int> numbers = {SIGINT,  SIGTERM, SIGQUIT, SIGUSR1,          SIGUSR2,
                              SIGTSTP, SIGCONT, SIGCHLD, orphaned_signal()};
  struct sigaction hangup{};
  sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler != SIG_IGN) {  // Otherwise this runs under nohup.
    numbers.push_back(SIGHUP);
  }
  return numbers;
}

/// Makes this process the parent of any descendant that loses its own.
void adopt_orphans() { check_system(prctl(PR_SET_CHILD_SUBREAPER, 1), "adopt orphaned processes"); }

int become_supervisor(const Job& job, const Signals& signals, pid_t launcher) {
  // Its own session and name keep it clear of a SIGKILL for the launcher's group or name.
  setsid();
  prctl(PR_SET_NAME, "pushmesh-job");
  adopt_orphans();
  prctl(PR_SET_PDEATHSIG, orphaned_signal());
  return getppid() == launcher ? supervise(job, signals) : failed_status;
}

/// Kills what a dead supervisor left. `spared` are children that came to us through exec.
void kill_orphans(const std::vector<pid_t>& spared, const Signals& signals) {
  const Clock::time_point deadline = Clock::now() + kill_patience;
  while (Clock::now() < deadline) {
    while (waitpid(-1, nullptr, WNOHANG) > 0) {
    }
    const std::vector<pid_t> orphans = descendants(spared);
    if (orphans.empty()) {
      return;
    }
    for (const pid_t pid : orphans) {
      kill(pid, SIGKILL);
    }
    std::ignore = signals.wait(poll_interval);
  }
}

}  // namespace

int launch(const Job& job) {
  const Signals signals(awaited_signals());
  const std::vector<pid_t> inherited = descendants();
  adopt_orphans();
  const pid_t launcher = getpid();
  const pid_t supervisor = check_system(fork(), "start a process");
  if (supervisor == 0) {
    return become_supervisor(job, signals, launcher);
  }

  int status = 0;
  while (waitpid(supervisor, &status, WNOHANG) == 0) {
    const int signal = signals.wait();
    if (signal != SIGCHLD) {
      kill(supervisor, signal);
    }
    if (signal == SIGTSTP) {
      raise(SIGSTOP);
    }
  }
  if (WIFSIGNALED(status)) {
    kill_orphans(inherited, signals);
    complain(fmt::format("the job's supervisor (pid {}) {}", supervisor, describe_exit(status)));
  }
  return exit_status(status);
}

std::string own_program() { return std::filesystem::read_symlink("/proc/self/exe"); }

}  // namespace pushmesh::cli

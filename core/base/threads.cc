#include "base/threads.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <system_error>

#include "base/status.h"
#include "base/text.h"

namespace pushmesh {
namespace {

class SignalsBlocked : Immovable {
 public:
  SignalsBlocked() {
    sigset_t blocked;
    sigfillset(&blocked);
    // A fault goes to the thread that caused it. If it is blocked there, the kernel ends the
    // process without asking the application's handler, which may report it or supply the page.
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS}) {
      sigdelset(&blocked, fault);
    }
    pthread_sigmask(SIG_SETMASK, &blocked, &previous_);
  }
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

 private:
  sigset_t previous_{};
};

}  // namespace

std::thread start_thread(const char* name, std::function<void()> body) {
  const SignalsBlocked blocked;
  return std::thread([name, body = std::move(body)] {
    pthread_setname_np(pthread_self(), name);
    body();
  });
}

int usable_cores() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
    return CPU_COUNT(&allowed);
  }
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

namespace {

bool confine_to(std::span<const int> cores) {
  cpu_set_t set;
  CPU_ZERO(&set);
  for (const int core : cores) {
    CPU_SET(core, &set);
  }
  return sched_setaffinity(0, sizeof set, &set) == 0;
}

}  // namespace

Pinning::Pinning(const Settings& settings) {
  if (settings.cores.empty()) {
    return;
  }
  if (const long count = sysconf(_SC_NPROCESSORS_CONF);
      count > 0 && settings.cores.back() >= count) {
    fail(Code::invalid_argument, "option cores: there is no core {}; this machine has cores 0-{}",
         settings.cores.back(), count - 1);
  }
  const Log log(settings.log_level);
  cpu_set_t set;
  if (sched_getaffinity(0, sizeof set, &set) != 0 || !confine_to(settings.cores)) {
    const int error = errno;
    log(LogLevel::warning, "option cores is ignored: {}",
        error == EINVAL ? "all of those cores are offline, or outside this process's cpuset"
                        : "pinning is forbidden here: " + std::generic_category().message(error));
    return;
  }
  previous_ = set;
  // The kernel leaves out those that are not allowed without saying so.
  std::string refused;
  const bool known = sched_getaffinity(0, sizeof set, &set) == 0;
  for (const int core : settings.cores) {
    if (known && !CPU_ISSET(core, &set)) {
      append_item(refused, std::to_string(core));
    }
  }
  if (!refused.empty()) {
    log(LogLevel::warning,
        "option cores: these are offline or outside this process's cpuset, and are left out: {}",
        refused);
  }
}

Pinning::~Pinning() {
  if (previous_) {
    sched_setaffinity(0, sizeof *previous_, &*previous_);
  }
}

void pin_this_thread(std::span<const int> cores) {
  if (!cores.empty()) {
    confine_to(cores);
  }
}

}  // namespace pushmesh

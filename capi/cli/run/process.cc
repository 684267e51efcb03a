#include "run/process.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>
#include <tuple>

#include "run/descriptor.h"
#include "signals.h"

namespace pushmesh::cli {
namespace {

constexpr int not_executable_status = 126;
constexpr int not_found_status = 127;

/// Runs between fork and exec, where nothing may lock or allocate. It returns only on failure.
void execute(char* const* arguments, char* const* environment, const std::array<int, 3>& streams,
             const cpu_set_t* cores, const rlimit& descriptors, pid_t parent) {
  setpgid(0, 0);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) {
    return;
  }
  if (cores != nullptr) {
    sched_setaffinity(0, sizeof *cores, cores);  // A container may forbid it. It only adds speed.
  }
  for (int fd = 0; fd < 3; ++fd) {
    if (dup2(streams[fd], fd) < 0) {
      return;
    }
  }
  setrlimit(RLIMIT_NOFILE, &descriptors);
  std::signal(SIGPIPE, SIG_DFL);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  execvpe(arguments[0], arguments, environment);
}

/// Every process's id, by that of its parent.
std::multimap<pid_t, pid_t> process_tree() {
  std::multimap<pid_t, pid_t> tree;
  std::error_code error;
  if (std::filesystem::read_symlink("/proc/self", error) != std::to_string(getpid())) {
    return tree;  // The numbers in the /proc of another PID namespace would name strangers.
  }
  for (const auto& entry : std::filesystem::directory_iterator("/proc", error)) {
    const std::string name = entry.path().filename();
    if (std::isdigit(static_cast<unsigned char>(name.front())) != 0) {
      tree.emplace(parent_of(std::stoi(name)), std::stoi(name));
    }
  }
  return tree;
}

}  // namespace

std::vector<char*> pointers_to(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& string : strings) {
    pointers.push_back(string.data());
  }
  pointers.push_back(nullptr);
  return pointers;
}

rlimit lift_descriptor_limit() {
  rlimit usual{};
  check_system(getrlimit(RLIMIT_NOFILE, &usual), "read the limit on descriptors");
  const rlimit lifted{usual.rlim_max, usual.rlim_max};
  setrlimit(RLIMIT_NOFILE, &lifted);  // If it is refused, a small job still runs.
  return usual;
}

pid_t spawn(std::vector<std::string> command, std::vector<std::string> variables,
            const std::array<int, 3>& streams, const cpu_set_t* cores, const rlimit& descriptors) {
  for (char** variable = environ; *variable != nullptr; ++variable) {
    variables.emplace_back(*variable);
  }
  const std::vector<char*> arguments = pointers_to(command);
  const std::vector<char*> environment = pointers_to(variables);

  Pipe report = open_pipe();  // A successful exec closes it.
  const pid_t parent = getpid();
  const pid_t pid = check_system(fork(), "start a process");
  if (pid == 0) {
    execute(arguments.data(), environment.data(), streams, cores, descriptors, parent);
    const int number = errno;
    std::ignore = write(report.writer.get(), &number, sizeof number);
    _exit(not_found_status);
  }
  report.writer = {};
  int number = 0;
  if (read(report.reader.get(), &number, sizeof number) > 0) {
    waitpid(pid, nullptr, 0);
    const bool searched = number == ENOENT && command[0].find('/') == std::string::npos;
    throw Failure(fmt::format("cannot run \"{}\": {}", command[0],
                              searched ? "no such program on PATH" : describe_errno(number)),
                  number == ENOENT ? not_found_status : not_executable_status);
  }
  return pid;
}

pid_t parent_of(pid_t pid) {
  // "pid (name) state parent ...", where the name may hold any character.
  std::string stat;
  std::getline(std::ifstream(fmt::format("/proc/{}/stat", pid)), stat, '\0');
  std::istringstream fields(stat.substr(stat.rfind(')') + 1));
  char state = 0;
  pid_t parent = 0;
  fields >> state >> parent;
  return parent;
}

std::vector<pid_t> descendants(const std::vector<pid_t>& spared) {
  std::multimap<pid_t, pid_t> tree = process_tree();
  std::vector<pid_t> found = {getpid()};
  for (std::size_t next = 0; next < found.size(); ++next) {
    while (const auto child = tree.extract(found[next])) {
      if (std::ranges::count(spared, child.mapped()) == 0) {
        found.push_back(child.mapped());
      }
    }
  }
  found.erase(found.begin());
  return found;
}

int exit_status(int wait_status) {
  return WIFSIGNALED(wait_status) ? signal_status(WTERMSIG(wait_status)) : WEXITSTATUS(wait_status);
}

std::string describe_exit(int wait_status) {
  return WIFSIGNALED(wait_status) ? "was killed by " + describe_signal(WTERMSIG(wait_status))
                                  : fmt::format("exited with status {}", WEXITSTATUS(wait_status));
}

}  // namespace pushmesh::cli

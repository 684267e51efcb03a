#pragma once

#include <sched.h>
#include <sys/resource.h>
#include <sys/types.h>

#include <array>
#include <string>
#include <vector>

namespace pushmesh::cli {

/// `strings` as exec takes them.
std::vector<char*> pointers_to(std::vector<std::string>& strings);

/// Raises this process's soft limit on descriptors to the hard one, and returns what it was.
rlimit lift_descriptor_limit();

/// Starts `command` in a process group of its own, with `streams` as its standard input, output and
/// error, with `variables` ("NAME=value") added to the environment, on `cores` unless that is
/// null, and with `descriptors` as its limit on those. It is killed if this thread ends. Throws a
/// Failure with the status that a shell would give if it cannot be run.
pid_t spawn(std::vector<std::string> command, std::vector<std::string> variables,
            const std::array<int, 3>& streams, const cpu_set_t* cores, const rlimit& descriptors);

/// 0 if it has none, or has gone.
pid_t parent_of(pid_t pid);

/// This process's children, theirs, and so on, without `spared` and their descendants.
std::vector<pid_t> descendants(const std::vector<pid_t>& spared = {});

/// What a shell would make of a status from waitpid().
int exit_status(int wait_status);

/// "exited with status 3", or "was killed by signal 9 (Killed)".
std::string describe_exit(int wait_status);

}  // namespace pushmesh::cli

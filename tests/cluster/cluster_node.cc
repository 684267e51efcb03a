// A worker or a scheduler for the tests to kill and freeze: cluster_node ROLE [OPTION=VALUE...].
// It prints a line for each event, forks for each line of input, and closes at the input's end.
#include <unistd.h>

#include <iostream>
#include <span>

#include "base/options.h"
#include "cluster/keys.h"
#include "cluster/scheduler.h"
#include "cluster/scheduler_client.h"

namespace {

using namespace pushmesh;

void say(std::string line) {
  line += '\n';
  if (write(STDOUT_FILENO, line.data(), line.size()) < 0) {
    _exit(1);
  }
}

void obey_input() {
  char byte = 0;
  while (read(STDIN_FILENO, &byte, 1) == 1) {
    if (fork() == 0) {
      say("forked");
      while (read(STDIN_FILENO, &byte, 1) == 1) {
      }
      _exit(0);
    }
  }
}

void run(std::string_view role, std::span<char*> arguments) {
  Options options;
  for (const std::string_view argument : arguments) {
    const std::size_t equals = argument.find('=');
    options.set(argument.substr(0, equals), argument.substr(equals + 1));
  }
  if (role == "scheduler") {
    const Scheduler scheduler(options.resolve(Role::scheduler, {}));
    say(scheduler.address());
    obey_input();
    return;
  }
  const Settings settings = options.resolve(Role::worker, {});
  const SchedulerClient membership(
      settings,
      {{Role::worker, settings.rank.value_or(-1)}, control::random_id(), "host", getpid()},
      {[](const Roster&, NodeId) { say("assembled"); },
       [](const Status& why) { say(why.message()); }, [](NodeId, const Status&) {}});
  obey_input();
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const std::span arguments(argv, argc);
    run(arguments[1], arguments.subspan(2));
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}

#include "cluster/live.h"

#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>

#include "cluster/keys.h"

namespace pushmesh {

LiveWorker::LiveWorker(const Settings& settings) {
  scheduler_client_.emplace(
      settings,
      Member{{Role::worker, settings.rank.value_or(-1)},
             control::random_id(),
             "here",
             getpid(),
             {{"tcp", "there"}}},
      SchedulerClient::Events{[this](Roster roster, NodeId) {
                                roster_ = std::move(roster);
                                record(-1, {});
                              },
                              [this](const Status& why) { record(-1, why); },
                              [this](NodeId id, const Status& why) { record(id.rank, why); }});
}

std::optional<Status> LiveWorker::verdict() { return await(-1); }

std::optional<Status> LiveWorker::departure_of(std::int32_t rank) { return await(rank); }

Roster LiveWorker::roster() { return verdict() ? roster_ : Roster(); }

void LiveWorker::record(std::int32_t key, const Status& status) {
  const std::scoped_lock lock(mutex_);
  events_[key] = status;
  changed_.notify_all();
}

std::optional<Status> LiveWorker::await(std::int32_t key) {
  std::unique_lock lock(mutex_);
  if (!changed_.wait_for(lock, patience, [&] { return events_.contains(key); })) {
    return std::nullopt;
  }
  return events_[key];
}

NodeProcess::NodeProcess(std::vector<std::string> arguments) {
  std::array ends{-1, -1};
  socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data());
  pipe_ = Descriptor(ends[0], "socketpair");
  const Descriptor theirs(ends[1], "socketpair");
  arguments.insert(arguments.begin(), CLUSTER_NODE);
  std::vector<char*> argv(arguments.size() + 1);
  for (std::size_t index = 0; index < arguments.size(); ++index) {
    argv[index] = arguments[index].data();
  }
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, theirs.get(), STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, theirs.get(), STDOUT_FILENO);
  const int error = posix_spawn(&pid_, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) {
    fail_system("posix_spawn", error);
  }
}

NodeProcess::~NodeProcess() { signal(SIGKILL); }

std::string NodeProcess::read_line() {
  const Time deadline = deadline_in(patience);
  std::string line;
  pollfd entry{pipe_.get(), POLLIN, 0};
  char byte = 0;
  while (poll(&entry, 1, milliseconds_until(deadline)) > 0 && read(entry.fd, &byte, 1) == 1 &&
         byte != '\n') {
    line += byte;
  }
  return line;
}

void NodeProcess::ask_to_fork() { send(pipe_.get(), "\n", 1, MSG_NOSIGNAL); }

void NodeProcess::signal(int number) {
  if (pid_ > 0) {
    kill(pid_, number);
    int status = 0;
    if (waitpid(pid_, &status, WUNTRACED) > 0 && !WIFSTOPPED(status)) {
      pid_ = 0;
    }
  }
}

}  // namespace pushmesh

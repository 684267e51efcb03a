// Real nodes for tests: in this process, and in others.
#pragma once

#include <sys/types.h>

#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/descriptor.h"
#include "cluster/scheduler_client.h"

namespace pushmesh {

/// How long a test waits for something that must happen.
inline constexpr std::chrono::seconds patience{60};

/// A worker in this process. Its calls return nothing if patience runs out.
class LiveWorker {
 public:
  explicit LiveWorker(const Settings& settings);

  /// Ok once assembled, or why not.
  std::optional<Status> verdict();
  std::optional<Status> departure_of(std::int32_t rank);
  Roster roster();
  void leave() { scheduler_client_.reset(); }

 private:
  void record(std::int32_t key, const Status& status);
  std::optional<Status> await(std::int32_t key);

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::int32_t, Status> events_;  ///< Departures by rank, and the verdict at -1.
  Roster roster_;
  std::optional<SchedulerClient> scheduler_client_;
};

/// The program cluster_node, which is killed with this object.
class NodeProcess : Immovable {
 public:
  explicit NodeProcess(std::vector<std::string> arguments);
  ~NodeProcess();

  std::string read_line();
  void ask_to_fork();
  /// Returns when SIGKILL or SIGSTOP has taken effect.
  void signal(int number);

 private:
  pid_t pid_ = 0;
  Descriptor pipe_;
};

}  // namespace pushmesh

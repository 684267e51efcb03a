#pragma once

#include <string>
#include <vector>

#include "library.h"
#include "signals.h"

namespace pushmesh::cli {

/// Keeps a job from waiting for a process that exited with 0 and never joined it.
///
/// The launcher asks to join in that process's place. If the job has assembled, the scheduler
/// refuses, and all is well. Otherwise the job assembles and the placeholder leaves at once:
/// servers finish, and an operation that needs the absent process fails with its name.
class Placeholders {
 public:
  explicit Placeholders(pushmesh_scheduler* scheduler) : scheduler_(scheduler) {}

  void exited(NodeId id);

  /// Call it often while undecided(). Returns the processes that turned out never to have joined.
  std::vector<NodeId> poll();

  /// Whether a process has exited, and the job is not known to have assembled.
  [[nodiscard]] bool undecided() const { return !nodes_.empty(); }

 private:
  struct Placeholder {
    NodeId id;
    Clock::time_point due;
    Worker worker;
    Server server;
  };

  static pushmesh_status join(Placeholder& node);

  pushmesh_scheduler* scheduler_;
  std::vector<Placeholder> nodes_;
  bool decided_ = false;
};

}  // namespace pushmesh::cli

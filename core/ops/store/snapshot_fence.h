#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <vector>

#include "ops/store/request.h"

namespace pushmesh::store {

/// Stands before a server's tables, to stop all servers at the same point for a snapshot.
///
/// Each worker sends its changes to every server in one order, so at any time a server has received
/// some first part of them. Servers close their gates and say how many. The largest number for each
/// worker is the cut: those changes have been sent, so every server can wait for them and let just
/// them through. Then all have applied the same changes.
class SnapshotFence {
 public:
  using Counts = std::vector<std::uint64_t>;

  SnapshotFence(std::size_t workers, std::function<void(Request)> pass)
      : pass_(std::move(pass)), held_(workers), passed_(workers) {}

  void arrive(Request request);

  /// A worker is new, or this server is: the worker's next change is its `count`th.
  void resume(std::int32_t worker, std::uint64_t count) {
    held_[worker].clear();
    passed_[worker] = count;
  }

  /// Holds all that comes, and returns how many changes of each worker have passed.
  const Counts& close();
  /// Lets requests through until `cut` changes of each worker have passed.
  void aim_at(Counts cut);
  /// Also lets through the requests that change nothing, unless they follow one that does.
  void admit_reads();
  void open();

  [[nodiscard]] bool read_only() const { return mode_ == Mode::reads; }
  [[nodiscard]] bool holds(std::int32_t worker) const { return !held_[worker].empty(); }
  [[nodiscard]] bool short_of_cut(std::int32_t worker) const {
    return passed_[worker] < cut_[worker];
  }

 private:
  enum class Mode : std::uint8_t { open, closed, reads };

  [[nodiscard]] bool admits(const Request& request) const;
  void let_pass(Request request);
  void enter(Mode mode);

  std::function<void(Request)> pass_;
  std::vector<std::list<Request>> held_;
  Counts passed_;
  Counts cut_;
  Mode mode_ = Mode::open;
};

}  // namespace pushmesh::store

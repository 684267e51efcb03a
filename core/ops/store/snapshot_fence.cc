#include "ops/store/snapshot_fence.h"

#include <utility>

namespace pushmesh::store {

bool SnapshotFence::admits(const Request& request) const {
  return mode_ == Mode::open ||
         (mode_ == Mode::reads ? !is_change(request.head.kind) : short_of_cut(request.worker));
}

void SnapshotFence::arrive(Request request) {
  if (!holds(request.worker) && admits(request)) {
    let_pass(std::move(request));
  } else {
    held_[request.worker].push_back(std::move(request));
  }
}

void SnapshotFence::let_pass(Request request) {
  passed_[request.worker] += is_change(request.head.kind) ? 1 : 0;
  pass_(std::move(request));
}

const SnapshotFence::Counts& SnapshotFence::close() {
  mode_ = Mode::closed;
  return cut_ = passed_;
}

void SnapshotFence::aim_at(Counts cut) {
  cut_ = std::move(cut);
  enter(Mode::closed);
}

void SnapshotFence::admit_reads() { enter(Mode::reads); }

void SnapshotFence::open() { enter(Mode::open); }

void SnapshotFence::enter(Mode mode) {
  mode_ = mode;
  for (std::list<Request>& held : held_) {
    while (!held.empty() && admits(held.front())) {
      Request request = std::move(held.front());
      held.pop_front();
      let_pass(std::move(request));
    }
  }
}

}  // namespace pushmesh::store

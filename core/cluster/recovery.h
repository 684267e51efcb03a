#pragma once

#include <cstdint>
#include <vector>

#include "base/clock.h"
#include "cluster/messages.h"
#include "cluster/team.h"

namespace pushmesh::control {

/// What the members that have come back to a scheduler say about the others. It tells when the
/// scheduler has waited for long enough, and who must not be taken back.
class Recovery {
 public:
  /// `now` is on the clock that over() is given. Members have `patience` to come back.
  Recovery(Roster shape, Duration now, Duration patience);

  void hear(const Resume& resume);
  /// It came back, and has gone again.
  void excuse(NodeId id);

  [[nodiscard]] bool over(const Team& team, Duration now) const;
  /// The ranks whose holders nobody has seen go, but have not come back.
  [[nodiscard]] std::vector<NodeId> missing(const Team& team) const;
  /// Whether the last scheduler had told any member that this one was gone.
  [[nodiscard]] bool given_up(const Member& member) const;

 private:
  struct Rank {
    bool known = false;    ///< Some member takes it for held.
    bool doubted = false;  ///< Some member does not, or has lost its holder.
    /// The most arrivals that any member for which it is vacant has heard of; -1 if there is none.
    std::int64_t vacant_after = -1;
  };

  Roster shape_;
  Duration began_;
  Duration patience_;
  std::vector<Rank> ranks_;  ///< By index.
};

}  // namespace pushmesh::control

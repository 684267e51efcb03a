#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "ops/store/handles.h"
#include "ops/store/messages.h"

namespace pushmesh::store {

/// Whether all the servers made a change, from their replies.
struct Tally {
  void count(const Head& reply, const Status& outcome) {
    if (reply.applied != 0) {
      applied = true;
      lineage = reply.lineage;
    } else if (refusal.ok()) {
      refusal = outcome;
    }
  }

  [[nodiscard]] bool partial() const { return applied && !refusal.ok(); }

  /// Whether only some servers took a synchronous step. No later step can make up for that.
  [[nodiscard]] bool torn() const { return partial() && synchronous && !synchronous->dropped(); }

  std::shared_ptr<const Handle> synchronous;  ///< The table, if the change is part of such a step.
  bool applied = false;
  std::uint32_t lineage = 0;
  Status refusal;
};

/// Why a table with a torn step is lost. `cause` kept a server from the step, and is ok if unknown.
inline Status torn_step(const std::string& table, const Status& cause = {}) {
  return {
      cause.code() == Code::peer_lost ? Code::peer_lost : Code::mismatch,
      fmt::format("the table \"{}\" is lost, since only some servers took a step ({}); {}", table,
                  cause.ok() ? "their step counts differ" : cause.message(), remedy_for_loss),
      cause.peer()};
}

}  // namespace pushmesh::store

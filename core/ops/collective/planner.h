// Turns agreed calls into plans.
#pragma once

#include "ops/collective/description.h"
#include "ops/collective/group.h"
#include "ops/collective/plan.h"

namespace pushmesh::collective {

/// Calls that validate() has passed.
struct Agreement {
  const Group& group;
  const Descriptions& calls;
  std::int32_t servers;  ///< In the team.

  [[nodiscard]] const Description& first() const { return calls[first_present(calls)]; }
};

/// Plans the share of node `self`. The parties are the members that have called, in the group's
/// order, and then any servers that add.
void make_plan(const Agreement& agreement, NodeId self, Plan& plan);

// Its parts, which find the members already among the parties.

void plan_allreduce(const Agreement& agreement, NodeId self, Plan& plan);
void plan_partial_reduction(const Agreement& agreement, Plan& plan);

/// -1 if `node` is not a party.
int party_of(const Plan& plan, NodeId node);

/// The one step of a carried allreduce.
void reduce_eager(const Descriptions& calls, std::byte* output, std::vector<Term>& terms);

}  // namespace pushmesh::collective

// Turns agreed calls into plans. Planning costs a node what its own steps cost.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "ops/collective/agreement.h"
#include "ops/collective/hosts.h"
#include "ops/collective/plan.h"

namespace pushmesh::collective {

/// What a planner is given.
struct Planning {
  /// How much larger parts are than for the host's memory.
  [[nodiscard]] std::uint64_t coarseness() const { return agreement.on_device ? device_factor : 1; }

  const Agreement& agreement;
  const std::vector<int>& callers;  ///< The members that have not joined, ascending.
  const Hosts& hosts;               ///< Of those.
  Plan& plan;
};

/// Where the `index`th of `parts` equal parts of `total` begins.
inline std::uint64_t edge_of(std::uint64_t total, std::uint64_t index, std::uint64_t parts) {
  return static_cast<std::uint64_t>(static_cast<__uint128_t>(total) * index / parts);
}

/// In reductions.cc: allreduce, reduce and reduce_scatter.
void plan_reduction(const Planning& planning);
/// In movements.cc: the rest.
void plan_movement(const Planning& planning);

/// Keeps the plans of a node's latest collectives, since programs repeat them.
class Planner {
 public:
  /// The share of this node, which is party `self`. The group is as it was in `epoch`.
  std::shared_ptr<const Plan> plan(const Agreement& agreement, Bytes digest, std::uint32_t epoch,
                                   int self, const Membership& members);
  /// How many it has had to make.
  [[nodiscard]] std::uint64_t made() const { return made_; }

 private:
  /// All that a plan depends on.
  using Key = std::vector<std::uint64_t>;

  void find_key(const Agreement& agreement, Bytes digest, std::uint32_t epoch);

  std::map<Key, std::shared_ptr<const Plan>> plans_;
  std::size_t weight_ = 0;   ///< Of those, in steps.
  std::uint32_t epoch_ = 0;  ///< Of those. A later one has no use for them.
  Key key_;
  std::uint64_t made_ = 0;
};

}  // namespace pushmesh::collective

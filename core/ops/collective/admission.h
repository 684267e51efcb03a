#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <tuple>
#include <vector>

#include "base/priority_queue.h"
#include "engine/membership.h"
#include "ops/collective/messages.h"
#include "ops/collective/plan.h"

namespace pushmesh::collective {

class Execution;

/// Where an operation stands among others. Every party computes the same, and no two are equal.
struct PriorityKey {
  std::int32_t priority = 0;
  std::uint64_t stamp = 0;
  NodeId leader;
  Ticket ticket = 0;

  /// The more urgent comes first.
  bool operator<(const PriorityKey& other) const {
    return std::tuple(other.priority, stamp, leader, ticket) <
           std::tuple(priority, other.stamp, other.leader, other.ticket);
  }
};

/// A node's credit for summing: decides which units get scratch memory, most urgent first.
///
/// It cannot deadlock. All parties have called an operation before any unit of it is admitted, and
/// a unit is granted to all its contributors at once, so an admitted unit always finishes.
///
/// A worker that shares the adding with servers is also paced: it does not run far ahead of the
/// results that it gets. TCP would otherwise give its smaller share as much of each link as the
/// servers' larger one, and leave their links idle at first and the bottleneck at last. The most
/// urgent unfinished round is never held back, and it is the same round everywhere.
class Admission {
  struct MoreUrgent {
    bool operator()(const Execution* first, const Execution* second) const;
  };
  using Queue = PriorityQueue<Execution, MoreUrgent>;
  /// Executions with units left at the level of hosts; those with units left at the level of the
  /// job that are not paced; and those that are paced or wait for results.
  enum Which : std::uint8_t { host, unpaced, unfinished };

 public:
  /// With no `limit`, it holds what keeps this node's share of its cards busy, however large the
  /// units are.
  Admission(std::optional<std::uint64_t> limit, const Membership& members);

  /// If it throws, it has changed nothing.
  void add(Execution& execution);
  void remove(Execution& execution) noexcept;
  void refund(Level level, std::uint64_t size) { used_[static_cast<std::size_t>(level)] -= size; }

  /// Admits what can be.
  void run();

 private:
  [[nodiscard]] std::uint64_t window_for(std::uint64_t piece) const;
  bool admit(Execution& execution, Level level, std::uint64_t ahead);
  void admit_within_hosts();
  void admit_across_hosts();

  std::uint64_t budget_;
  std::uint64_t in_flight_;
  std::array<std::uint64_t, 2> used_{};
  std::array<Queue, 3> queues_;  ///< Most urgent first.
  std::size_t paced_ = 0;        ///< How many executions are still_paced.
  std::uint64_t reach_ = 0;  ///< None of them is admitted with more bytes than these ahead of it.
  std::vector<Execution*> admitted_;
  bool running_ = false;
  bool again_ = false;
};

}  // namespace pushmesh::collective

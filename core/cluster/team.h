#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "cluster/messages.h"

namespace pushmesh::control {

/// The scheduler's name for one connection of one node.
using Connection = std::string;

/// Who belongs to one team: the rules for its size and its ranks.
class Team {
 public:
  struct Rejection {
    Connection connection;
    std::string reason;
  };

  struct NewEpoch {
    std::vector<Connection> members;
    EpochMembers epoch_members;
  };

  /// The arguments are what the scheduler itself was told.
  explicit Team(Size told, Elasticity elasticity = {}, bool hosted = false)
      : told_(told), size_(told), elasticity_(elasticity), hosted_(hosted) {}

  /// Why `join` cannot have a slot, or "" if it can.
  [[nodiscard]] std::string objection(const Join& join) const;

  /// Whether `join` can only be a newcomer to a team that has yet to assemble. What it states then
  /// counts for the team, since a job may start with no node that could state it.
  bool expect_later(const Join& join);
  /// The same question about a misfit.
  [[nodiscard]] bool fits_later(const Connection& connection) const;
  /// Keeps the room that a node has asked for, though it is about to be removed.
  void note_elasticity_of(const Connection& connection);

  /// Places a node to which there is no objection.
  void add(const Connection& connection, const Join& join);

  /// Before assembly this frees the node's rank, and forgets the size that it stated.
  void remove(const Connection& connection);

  /// Keeps missing() from blaming a node that is about to be removed for having waited too long.
  void excuse(const Connection& connection);

  /// Nodes that were placed while the size was unknown, and do not fit it.
  [[nodiscard]] std::vector<Rejection> misfits() const;

  [[nodiscard]] bool complete() const;

  /// Gives out the remaining ranks and the local ranks of a complete team without misfits, and
  /// starts an epoch.
  Roster assemble(std::uint64_t job);

  struct Missing {
    std::string text;  ///< "worker 2 and server 0 are missing".
    NodeId first;
  };
  [[nodiscard]] Missing missing() const;

  // After assembly.

  [[nodiscard]] bool has_vacancy_for(NodeId id) const;
  /// Places a newcomer to which there is no objection, at the lowest vacant rank if it claims none.
  const Member& admit(const Connection& connection, Join join);
  [[nodiscard]] Roster roster() const;

  /// Returns whether that is news: the worker is in the present epoch, and had not asked before.
  bool request(const Connection& connection, const Regroup& request);
  /// The workers that have asked to regroup, by rank; none while a member has not.
  [[nodiscard]] std::vector<Connection> candidates() const;
  /// Once all members have asked to regroup: who must go, so that the rest are all linked.
  [[nodiscard]] std::vector<Rejection> outcasts() const;
  /// Starts an epoch if all members have asked and, with the newcomers that have, are enough.
  std::optional<NewEpoch> regroup();

  // From what the members know.

  /// Whether it has assembled as the team that `shape` describes.
  [[nodiscard]] bool is(const Roster& shape) const;
  /// Makes an empty team the assembled one that `shape` describes.
  void restore(const Roster& shape);
  /// Gives a member its rank back, which is vacant.
  void readmit(const Connection& connection, const Resume& resume);
  /// Whether the last epoch began without this worker, which was in an earlier one.
  [[nodiscard]] bool left_out(const Connection& connection) const;
  /// Moves the workers that never heard of the last epoch into it.
  void settle_epoch();
  [[nodiscard]] Resumed resumed() const { return {roster(), last_epoch_, newcomers_}; }
  /// Null if the rank is vacant.
  [[nodiscard]] const Connection* holder(NodeId id) const;

  /// Before assembly, as far as is known so far.
  [[nodiscard]] bool takes_newcomers() const { return elasticity().elastic; }
  /// Whether it has assembled with no workers.
  [[nodiscard]] bool service() const { return assembled() && size_.workers == 0; }
  [[nodiscard]] std::int32_t count(Role role) const {
    return role == Role::worker ? workers_ : servers_;
  }
  [[nodiscard]] bool assembled() const { return epoch_ > 0; }
  [[nodiscard]] Size size() const { return size_; }
  [[nodiscard]] bool empty() const { return slots_.empty(); }
  [[nodiscard]] const Member& member(const Connection& connection) const;
  [[nodiscard]] std::vector<Connection> connections() const;

 private:
  struct Claim {
    NodeId id;
    Size size;
  };
  struct RankSlot {
    Member member;
    Size size;
    std::uint64_t arrival = 0;
    Elasticity elasticity;
    std::uint32_t epoch = 0;  ///< The last that it is a member of.
    std::uint32_t first_epoch = UINT32_MAX;
    std::optional<Regroup> request;

    [[nodiscard]] auto juniority() const { return std::pair(first_epoch, member.id.rank); }
  };

  [[nodiscard]] Elasticity elasticity() const;
  [[nodiscard]] bool has_spare_rank_for(NodeId id, Size size, Elasticity own) const;
  static std::string out_of_range(NodeId id, std::int32_t size);
  static std::string full(Role role, std::int32_t size);
  [[nodiscard]] std::int32_t ranks_of(Role role) const;
  [[nodiscard]] std::string objection_to_newcomer(const Join& join) const;
  [[nodiscard]] std::int32_t free_local_rank(const Member& newcomer) const;
  [[nodiscard]] std::vector<Connection> by_arrival() const;
  static Missing missing_among(const std::vector<Claim>& claims, Size size);

  Size told_;
  Size size_;              ///< What the scheduler or any placed node states.
  Elasticity elasticity_;  ///< The scheduler's; after assembly, the team's.
  bool hosted_;
  std::map<Connection, RankSlot> slots_;
  std::map<NodeId, Connection> holders_;
  std::vector<Claim> excused_;
  std::int32_t workers_ = 0;
  std::int32_t servers_ = 0;
  std::uint64_t arrivals_ = 0;
  std::uint64_t job_ = 0;
  std::uint32_t epoch_ = 0;
  std::uint32_t newcomers_ = 0;
  EpochRecord last_epoch_;
};

}  // namespace pushmesh::control

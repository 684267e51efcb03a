#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "engine/context.h"
#include "ops/collective/group.h"

namespace pushmesh::collective {

/// The workers of this node's epoch. An epoch lasts from assembly or from one regroup to the next,
/// and its members never change: one that is replaced stays lost, whoever has its rank now.
class Membership {
 public:
  explicit Membership(Context& context);

  /// 0 for a newcomer that has yet to regroup.
  [[nodiscard]] std::uint32_t epoch() const { return epoch_; }
  [[nodiscard]] const std::shared_ptr<const Group>& everyone() const { return everyone_; }
  /// No member has a greater Member::arrival.
  [[nodiscard]] std::uint32_t last_arrival() const { return last_arrival_; }
  [[nodiscard]] bool includes(std::int32_t rank) const { return states_[rank].peer != nullptr; }

  /// Servers are in no epoch, and to them neither are workers.
  [[nodiscard]] Peer& peer(NodeId peer) const {
    Peer* own = peer.role == Role::worker ? static_cast<Peer*>(states_[peer.rank].peer) : nullptr;
    return own != nullptr ? *own : context_.peer(peer);
  }
  [[nodiscard]] Peer& worker(std::int32_t rank) const { return peer({Role::worker, rank}); }

  /// Whether a member will call nothing more in this epoch: it is gone, or is regrouping.
  [[nodiscard]] bool absent(std::int32_t rank) const {
    return rank != context_.self().rank && (states_[rank].regrouping || worker(rank).gone());
  }
  /// The absent members, in the order in which this node learnt of it.
  [[nodiscard]] const std::vector<std::int32_t>& absentees() const { return absentees_; }
  /// Why an absent member is: a peer_lost that names it, or the node whose loss made it leave.
  [[nodiscard]] Status absence_status(std::int32_t rank) const;
  /// The same of this worker, when it regroups.
  [[nodiscard]] Status own_absence_status() const;
  /// Whether an absent member closed or regrouped with no loss behind it.
  [[nodiscard]] bool absent_by_choice(std::int32_t rank) const;
  /// The loss that made a member regroup, if any.
  [[nodiscard]] const Status& loss_behind(std::int32_t rank) const { return states_[rank].loss; }

  /// Which absentee to blame, of those for which `matters(rank)` holds: the first that a loss took
  /// away, else the first. -1 if there is none.
  template <typename Matters>
  [[nodiscard]] std::int32_t culprit(const Matters& matters) const {
    std::int32_t first = -1;
    for (const std::int32_t rank : absentees_) {
      if (matters(rank)) {
        if (!absent_by_choice(rank)) {
          return rank;
        }
        first = first < 0 ? rank : first;
      }
    }
    return first;
  }

  /// `rank` may be this worker's.
  void note_regrouping(std::int32_t rank, const Status& loss);
  void note_absence(std::int32_t rank);
  void enter(const EpochMembers& epoch_members);

 private:
  struct MemberState {
    PeerRef peer;  ///< Null unless it is a member's.
    bool regrouping = false;
    Status loss;
  };

  Context& context_;
  std::uint32_t epoch_ = 0;
  std::uint32_t last_arrival_ = 0;
  std::shared_ptr<const Group> everyone_;
  std::vector<MemberState> states_;      ///< By rank.
  std::vector<std::int32_t> absentees_;  ///< Has room for all members.
};

}  // namespace pushmesh::collective

#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "base/clock.h"
#include "base/status.h"
#include "engine/peer.h"
#include "wire/codec.h"

namespace pushmesh {

// Who is to blame when one loss leads to others. Survivors abort, regroup and close because of a
// loss, and a peer may hear of that before it sees the loss itself. So they pass the loss on.

/// The first peer_lost that this node's application has been given, until it has got over that.
class FirstLoss {
 public:
  /// How long a node may still work, to save its state for one, and then blame the loss.
  static constexpr Duration grace = std::chrono::seconds(30);

  /// Ok if there is none.
  [[nodiscard]] const Status& cause() const { return cause_; }

  /// Ignores all but the loss of a worker or a server other than `self`.
  void note(const Status& failure, NodeId self, Time now) noexcept;
  void note_success(Time began) {
    if (!cause_.ok() && began >= since_) {
      gone_on_ = true;
      if (began - since_ >= grace) {
        clear();
      }
    }
  }
  [[gnu::noinline]] void clear() { cause_ = {}; }

 private:
  Status cause_;
  Time since_;
  bool gone_on_ = false;  ///< A later operation has succeeded, so the next loss is no consequence.
};

/// "`loss`; `node` `deed`", which blames the node that `loss` blames.
Status consequence_of(const Status& loss, std::string_view node, std::string_view deed);

/// A status in a message: its code (u8), and unless that is 0, the role and rank + 1
/// (varints) of the culprit and of the witness, and the text (sized).
void write_status(Writer& out, const Status& status);
std::size_t status_bound(const Status& status);
Status read_status(Reader& in);

/// A node never takes itself for lost. So a loss that blames `self` is turned on the other end of
/// the broken link, or on the `sender` who has passed it on if that end is unknown.
Status loss_as_seen_by(NodeId self, const Status& loss, NodeId sender);

/// Reads the FirstLoss::cause() of `sender`, as `self` sees it.
Status read_loss(Reader& in, NodeId sender, NodeId self);

/// This node's one view of who is in its job: who has each rank, who has gone, and which workers
/// are in its epoch. A node's *index* is its place in the roster, so a worker's is its rank.
///
/// An epoch lasts from assembly or from one regroup to the next, and its members never change: one
/// that is replaced stays lost, whoever has its rank now.
class Membership : Immovable {
 public:
  explicit Membership(Context& context) : context_(context) {}

  /// Peers can be had from here on. Each is made when it is first asked for, and has no link then.
  void assemble(Roster roster, NodeId self);
  /// The same for an endpoint, whose roster has only itself.
  void assemble_alone(const Placement& placement);
  /// A peer of an endpoint. It has no link yet, and is forgotten some time after it has gone.
  Peer& add_unranked();
  void forget_unranked();
  [[nodiscard]] const Roster& roster() const { return roster_; }
  [[nodiscard]] NodeId self() const { return self_; }
  [[nodiscard]] bool is_member(NodeId id) const { return roster_.has_rank(id); }
  // These take a member.
  [[nodiscard]] std::int32_t index_of(NodeId id) const { return roster_.index_of(id); }
  [[nodiscard]] NodeId id_at(std::int32_t index) const { return roster_.members[index].id; }
  [[nodiscard]] const Member& member(NodeId id) const { return roster_.members[index_of(id)]; }
  /// Whoever has the rank now.
  [[nodiscard]] Peer& peer(NodeId id) const {
    Peer* known = ranks_[index_of(id)].holder.get();
    return known != nullptr ? *known : make_peer(id);
  }

  [[nodiscard]] Contact contact() const { return contact_; }
  /// Why that is not `kept`.
  [[nodiscard]] const Status& contact_status() const { return contact_status_; }
  /// Whether no word can come from the scheduler, for now or for good.
  [[nodiscard]] bool cut_off() const { return contact_ != Contact::kept; }
  /// Whether newcomers may yet come.
  [[nodiscard]] bool admits() const { return roster_.elastic && contact_ <= Contact::interrupted; }
  /// Whether a server has this rank, and neither is gone nor drains. It makes no Peer.
  [[nodiscard]] bool serves(std::int32_t rank) const {
    const std::int32_t index = roster_.workers + rank;
    return !absent(index) && !(ranks_[index].holder && ranks_[index].holder->draining());
  }
  /// The ranks whose holders this node has seen go.
  [[nodiscard]] std::vector<NodeId> departed() const;
  [[nodiscard]] std::int32_t workers_present() const { return workers_present_; }
  /// Whether the worker that started the job with this rank has closed, or there was none.
  [[nodiscard]] bool founder_closed(std::int32_t rank) const { return ranks_[rank].founder_closed; }
  /// The first departure of a server that started the job; or with `workers_too`, of any such node,
  /// or the first regroup. Ok if there has been none.
  [[nodiscard]] const Status& disruption(bool workers_too) const {
    return workers_too ? disruption_ : server_disruption_;
  }
  /// What this node gives as its reason if it closes, regroups or cancels a collective.
  [[nodiscard]] const Status& first_loss() const { return first_loss_.cause(); }

  /// 0 for a server, and for a newcomer that has yet to regroup.
  [[nodiscard]] std::uint32_t epoch() const { return epoch_.epoch; }
  /// The epoch's workers, or else those that started the job.
  [[nodiscard]] const EpochMembers& epoch_members() const { return epoch_; }
  /// No member of the epoch has a greater Member::arrival.
  [[nodiscard]] std::uint32_t last_arrival() const { return last_arrival_; }
  /// This node has heard of every newcomer up to this Member::arrival that it ever will.
  [[nodiscard]] std::uint32_t arrivals() const { return arrivals_; }
  [[nodiscard]] bool in_epoch(std::int32_t index) const { return ranks_[index].in_epoch; }
  /// The epoch's member with this index, or else whoever has the rank now.
  [[nodiscard]] Peer& at(std::int32_t index) const {
    return ranks_[index].replaced ? *ranks_[index].replaced : peer(id_at(index));
  }
  [[nodiscard]] Peer& at(NodeId id) const { return at(index_of(id)); }
  /// Where at(index) is. It makes no Peer, and nor does absent().
  [[nodiscard]] const Placement& placement(std::int32_t index) const {
    const Rank& rank = ranks_[index];
    return rank.replaced ? rank.replaced->placement() : roster_.members[index].placement;
  }

  /// Whether a node will call nothing more in this epoch: it is gone, or is regrouping.
  [[nodiscard]] bool absent(std::int32_t index) const {
    const Rank& rank = ranks_[index];
    return index != index_of(self_) &&
           (rank.regrouping || rank.replaced ||
            (rank.holder ? rank.holder->gone() : roster_.members[index].vacant));
  }
  /// The epoch's absent members, in the order in which this node learnt of it.
  [[nodiscard]] const std::vector<std::int32_t>& absentees() const { return absentees_; }
  /// Why a node is absent: a peer_lost that names it, or the node whose loss made it leave. It may
  /// be this worker, when it regroups.
  [[nodiscard]] Status absence_status(std::int32_t index) const;
  /// Whether an absent member closed or regrouped with no loss behind it.
  [[nodiscard]] bool absent_by_choice(std::int32_t rank) const;
  /// The loss that made a member regroup, if any.
  [[nodiscard]] const Status& loss_behind(std::int32_t rank) const { return ranks_[rank].loss; }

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

  /// The application has been given this failure.
  void note_loss(const Status& failure) noexcept;
  void note_success(Time began) { first_loss_.note_success(began); }
  void note_contact(Contact contact, const Status& why) {
    contact_status_ = why;
    contact_ = contact;
  }
  void note_arrivals(std::uint32_t last) { arrivals_ = std::max(arrivals_, last); }
  void note_departure(const Peer& peer) noexcept;
  /// `rank` may be this worker's.
  void note_regrouping(std::int32_t rank, const Status& loss);
  void enter(const EpochMembers& members);
  /// Gives a rank, whose holder is gone, to `newcomer`.
  Peer& replace(const Member& newcomer);
  /// Calls `visit(Peer&)` for those that this node has had dealings with.
  template <typename Visit>
  void for_each_known(const Visit& visit) const {
    for (const Rank& rank : ranks_) {
      if (rank.holder) {
        visit(*rank.holder);
      }
    }
    for (const std::shared_ptr<Peer>& peer : unranked_) {
      visit(*peer);
    }
  }

 private:
  struct Rank {
    mutable std::shared_ptr<Peer> holder;  ///< Made on demand.
    std::shared_ptr<Peer> replaced;        ///< The epoch's member, if it is not the holder.
    bool in_epoch = false;
    bool regrouping = false;
    bool founder_closed = false;
    Status loss;
  };

  void note_place(const Member& other);
  Peer& make_peer(NodeId id) const;
  void note_absence(std::int32_t rank) noexcept;

  Context& context_;
  Roster roster_;
  NodeId self_;
  std::vector<Rank> ranks_;  ///< By index.
  std::vector<std::shared_ptr<Peer>> unranked_;
  std::int32_t workers_present_ = 0;
  Contact contact_ = Contact::kept;
  Status contact_status_;
  Status disruption_;
  Status server_disruption_;
  FirstLoss first_loss_;
  EpochMembers epoch_;
  std::uint32_t last_arrival_ = 0;
  std::uint32_t arrivals_ = 0;
  std::vector<std::int32_t> absentees_;  ///< Has room for all members.
};

}  // namespace pushmesh

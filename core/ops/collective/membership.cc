#include "ops/collective/membership.h"

#include <algorithm>
#include <iterator>

namespace pushmesh::collective {
namespace {

Status regrouping(const std::string& name, NodeId worker, const Status& loss) {
  if (!loss.ok()) {
    return consequence_of(loss, name, "has called regroup() since");
  }
  return {Code::peer_lost, name + " has called regroup(), and waits for the others to do so",
          worker};
}

}  // namespace

Membership::Membership(Context& context)
    : context_(context),
      everyone_(Group::everyone(context.roster().founders())),
      states_(static_cast<std::size_t>(context.roster().workers)) {
  if (context.self().role == Role::worker && !context.member(context.self()).newcomer()) {
    enter({.epoch = context.roster().epoch, .ranks = everyone_->ranks});
  }
}

void Membership::enter(const EpochMembers& epoch_members) {
  epoch_ = epoch_members.epoch;
  everyone_ = std::make_shared<const Group>(Group{.ranks = epoch_members.ranks});
  std::ranges::fill(states_, MemberState{});
  for (const std::int32_t rank : epoch_members.ranks) {
    states_[rank].peer = &context_.peer({Role::worker, rank});
    last_arrival_ = std::max(last_arrival_, context_.member({Role::worker, rank}).arrival);
  }
  absentees_.clear();
  absentees_.reserve(epoch_members.ranks.size());
  std::ranges::copy_if(epoch_members.ranks, std::back_inserter(absentees_),
                       [&](std::int32_t rank) { return absent(rank); });
}

void Membership::note_regrouping(std::int32_t rank, const Status& loss) {
  states_[rank].regrouping = true;
  states_[rank].loss = loss;
}

void Membership::note_absence(std::int32_t rank) {
  if (std::ranges::find(absentees_, rank) == absentees_.end()) {
    absentees_.push_back(rank);
  }
}

bool Membership::absent_by_choice(std::int32_t rank) const {
  const Peer& peer = worker(rank);
  return loss_behind(rank).ok() && (!peer.gone() || peer.left_by_choice());
}

Status Membership::absence_status(std::int32_t rank) const {
  const Peer& peer = worker(rank);
  const Status& loss = loss_behind(rank);
  return peer.gone() && loss.ok() ? peer.close_status() : regrouping(peer.name(), peer.id(), loss);
}

Status Membership::own_absence_status() const {
  const NodeId self = context_.self();
  return regrouping(to_string(context_.member(self)), self, loss_behind(self.rank));
}

}  // namespace pushmesh::collective

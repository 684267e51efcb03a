#include "ops/collective/company.h"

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

Company::Company(Mesh& mesh)
    : mesh_(mesh),
      everyone_(Group::everyone(mesh.roster().founders())),
      seats_(static_cast<std::size_t>(mesh.roster().workers)) {
  if (mesh.self().role == Role::worker && !mesh.member(mesh.self()).newcomer()) {
    enter({.epoch = mesh.roster().epoch, .ranks = everyone_->ranks});
  }
}

void Company::enter(const Lineup& lineup) {
  epoch_ = lineup.epoch;
  everyone_ = std::make_shared<const Group>(Group{.ranks = lineup.ranks});
  std::ranges::fill(seats_, Seat{});
  for (const std::int32_t rank : lineup.ranks) {
    seats_[rank].channel = &mesh_.channel({Role::worker, rank});
    last_arrival_ = std::max(last_arrival_, mesh_.member({Role::worker, rank}).arrival);
  }
  absentees_.clear();
  absentees_.reserve(lineup.ranks.size());
  std::ranges::copy_if(lineup.ranks, std::back_inserter(absentees_),
                       [&](std::int32_t rank) { return absent(rank); });
}

void Company::note_regrouping(std::int32_t rank, const Status& loss) {
  seats_[rank].regrouping = true;
  seats_[rank].loss = loss;
}

void Company::note_absence(std::int32_t rank) {
  if (std::ranges::find(absentees_, rank) == absentees_.end()) {
    absentees_.push_back(rank);
  }
}

bool Company::absent_by_choice(std::int32_t rank) const {
  const Channel& peer = worker(rank);
  return loss_behind(rank).ok() && (!peer.gone() || peer.left_by_choice());
}

Status Company::excuse(std::int32_t rank) const {
  const Channel& peer = worker(rank);
  const Status& loss = loss_behind(rank);
  return peer.gone() && loss.ok() ? peer.fate() : regrouping(peer.name(), peer.id(), loss);
}

Status Company::own_excuse() const {
  const NodeId self = mesh_.self();
  return regrouping(to_string(mesh_.member(self)), self, loss_behind(self.rank));
}

}  // namespace pushmesh::collective

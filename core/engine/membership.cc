#include "engine/membership.h"

#include <algorithm>
#include <numeric>
#include <string>

#include "base/text.h"
#include "engine/context.h"
#include "memory/budget.h"

namespace pushmesh {

void FirstLoss::note(const Status& failure, NodeId self, Time now) noexcept {
  const NodeId culprit = failure.peer();
  if ((cause_.ok() || gone_on_) && failure.code() == Code::peer_lost && culprit != self &&
      (culprit.role == Role::worker || culprit.role == Role::server)) {
    cause_ = failure;
    since_ = now;
    gone_on_ = false;
  }
}

Status consequence_of(const Status& loss, std::string_view node, std::string_view deed) {
  // A loss may be passed along a chain of nodes, and each adds to its end.
  constexpr std::size_t longest = 1024;
  return {Code::peer_lost, fmt::format("{}; {} {}", clip(loss.message(), longest), node, deed),
          loss.peer(), loss.witness()};
}

void write_status(Writer& out, const Status& status) {
  out.fixed(static_cast<std::uint8_t>(status.code()));
  if (!status.ok()) {
    for (const NodeId node : {status.peer(), status.witness()}) {
      out.varint(static_cast<std::uint8_t>(node.role));
      out.varint(static_cast<std::uint64_t>(node.rank) + 1);
    }
    out.sized(as_bytes(status.message()));
  }
}

std::size_t status_bound(const Status& status) {
  return 6 * max_varint_size + std::string_view(status.message()).size();
}

Status read_status(Reader& in) {
  const auto code = static_cast<Code>(in.fixed<std::uint8_t>());
  if (code == Code::ok) {
    return {};
  }
  if (code > Code::internal) {
    fail_malformed("a status has an unknown code");
  }
  const auto read_node = [&] {
    return NodeId{static_cast<Role>(in.varint(PUSHMESH_ROLE_SERVER)),
                  static_cast<std::int32_t>(in.varint(INT32_MAX)) - 1};
  };
  const NodeId culprit = read_node();
  const NodeId witness = read_node();
  return {code, std::string(in.text()), culprit, witness};
}

Status loss_as_seen_by(NodeId self, const Status& loss, NodeId sender) {
  if (loss.peer() != self) {
    return loss;
  }
  const bool witnessed = loss.witness().role != Role::none && loss.witness() != self;
  return {Code::peer_lost, loss.message(), witnessed ? loss.witness() : sender, self};
}

Status read_loss(Reader& in, NodeId sender, NodeId self) {
  const Status loss = read_status(in);
  if (!loss.ok() && loss.code() != Code::peer_lost) {
    fail_malformed("what was passed on as a loss is none");
  }
  return loss_as_seen_by(self, loss, sender);
}

void Membership::assemble(Roster roster, NodeId self) {
  roster_ = std::move(roster);
  self_ = self;
  ranks_.resize(roster_.members.size());
  for (std::int32_t rank = 0; rank < roster_.workers; ++rank) {
    ranks_[rank].founder_closed = roster_.members[rank].vacant;
    workers_present_ += roster_.members[rank].vacant ? 0 : 1;
  }
  std::ranges::for_each(roster_.members, [&](const Member& other) {
    note_place(other);
    note_arrivals(other.arrival);
  });
  epoch_.ranks.resize(roster_.founders());
  std::iota(epoch_.ranks.begin(), epoch_.ranks.end(), 0);
  if (self.role == Role::server) {
    const auto neighbours = std::ranges::count(std::span(roster_.members).last(roster_.servers),
                                               member(self).host, &Member::host);
    context_.memory().budget().set_limit(
        server_budget(context_.settings().memory_limit, neighbours));
  } else if (!member(self).newcomer()) {
    enter({.epoch = roster_.epoch, .ranks = epoch_.ranks});
  }
}

void Membership::assemble_alone(const Placement& placement) {
  self_ = {Role::endpoint, 0};
  roster_.members = {{.id = self_, .placement = placement}};
}

Peer& Membership::add_unranked() {
  return *unranked_.emplace_back(std::make_shared<Peer>(context_, Member{.id = {Role::endpoint}}));
}

void Membership::forget_unranked() {
  std::erase_if(unranked_, [](const std::shared_ptr<Peer>& peer) { return peer->ended_; });
}

void Membership::note_place(const Member& other) {
  const std::uint64_t host = other.placement.host;
  if (Devices* devices = context_.memory().driver();
      devices != nullptr && !other.vacant && (host == 0 || host != member(self_).placement.host)) {
    devices->note_other_host();
  }
}

Peer& Membership::make_peer(NodeId id) const {
  return *(ranks_[index_of(id)].holder = std::make_shared<Peer>(context_, member(id)));
}

Peer& Membership::replace(const Member& newcomer) {
  const std::int32_t index = index_of(newcomer.id);
  if (Rank& rank = ranks_[index]; rank.in_epoch && !rank.replaced) {
    rank.replaced = peer(newcomer.id).shared_from_this();
  }
  roster_.members[index] = newcomer;
  note_place(newcomer);
  note_arrivals(newcomer.arrival);
  workers_present_ += newcomer.id.role == Role::worker ? 1 : 0;
  return make_peer(newcomer.id);
}

std::vector<NodeId> Membership::departed() const {
  std::vector<NodeId> ids;
  for_each_known([&](const Peer& peer) {
    if (peer.gone()) {
      ids.push_back(peer.id());
    }
  });
  return ids;
}

void Membership::note_loss(const Status& failure) noexcept {
  first_loss_.note(failure, self_, context_.now());
}

void Membership::note_departure(const Peer& peer) noexcept {
  if (peer.id().role == Role::endpoint) {
    return;
  }
  const std::int32_t index = index_of(peer.id());
  const bool worker = peer.id().role == Role::worker;
  workers_present_ -= worker ? 1 : 0;
  if (!roster_.members[index].newcomer()) {
    ranks_[index].founder_closed = peer.left_cleanly();
    disruption_ = disruption_.ok() ? peer.close_status() : disruption_;
    if (!worker && server_disruption_.ok()) {
      server_disruption_ = peer.close_status();
    }
  }
  if (ranks_[index].in_epoch && !ranks_[index].replaced) {
    note_absence(index);
  }
}

void Membership::note_regrouping(std::int32_t rank, const Status& loss) {
  ranks_[rank].regrouping = true;
  ranks_[rank].loss = loss;
  if (rank != self_.rank) {
    note_absence(rank);
  }
  disruption_ = disruption_.ok() ? absence_status(rank) : disruption_;
}

void Membership::note_absence(std::int32_t rank) noexcept {
  if (std::ranges::find(absentees_, rank) == absentees_.end()) {
    absentees_.push_back(rank);
  }
}

void Membership::enter(const EpochMembers& members) {
  epoch_ = members;
  first_loss_.clear();
  for (Rank& rank : ranks_) {
    rank.replaced = nullptr;
    rank.in_epoch = rank.regrouping = false;
    rank.loss = {};
  }
  absentees_.clear();
  absentees_.reserve(members.ranks.size());
  for (const std::int32_t rank : members.ranks) {
    ranks_[rank].in_epoch = true;
    last_arrival_ = std::max(last_arrival_, roster_.members[rank].arrival);
    if (absent(rank)) {
      absentees_.push_back(rank);
    }
  }
}

bool Membership::absent_by_choice(std::int32_t rank) const {
  return loss_behind(rank).ok() && (!at(rank).gone() || at(rank).left_by_choice());
}

Status Membership::absence_status(std::int32_t index) const {
  const Peer& node = at(index);
  if (const Status& loss = ranks_[index].loss; !loss.ok()) {
    return consequence_of(loss, node.name(), "has called regroup() since");
  }
  return node.gone()
             ? node.close_status()
             : Status(Code::peer_lost,
                      node.name() + " has called regroup(), and waits for the others to do so",
                      node.id());
}

}  // namespace pushmesh

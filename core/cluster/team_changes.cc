// The half of Team that follows assembly: newcomers, and the workers' agreement on a new list of
// members.
#include <algorithm>
#include <set>
#include <tuple>

#include "cluster/team.h"

namespace pushmesh::control {

std::int32_t Team::ranks_of(Role role) const {
  return size_.of(role).value_or(0) + (role == Role::worker ? spare_ranks_ : 0);
}

bool Team::has_vacancy_for(NodeId id) const {
  const std::int32_t ranks = ranks_of(id.role);
  return assembled() && count(id.role) < ranks && id.rank < ranks && !holders_.contains(id);
}

Roster Team::roster() const {
  Roster roster{.job = job_,
                .epoch = epoch_,
                .workers = ranks_of(Role::worker),
                .servers = ranks_of(Role::server),
                .spare_ranks = spare_ranks_,
                .elastic = elastic_};
  for (const Role role : {Role::worker, Role::server}) {
    for (NodeId id{role, 0}; id.rank < ranks_of(role); ++id.rank) {
      const auto holder = holders_.find(id);
      roster.members.push_back(holder == holders_.end() ? Member{.id = id, .vacant = true}
                                                        : member(holder->second));
    }
  }
  return roster;
}

const Member& Team::admit(const Connection& connection, Join join) {
  NodeId& id = join.member.id;
  if (id.rank < 0) {
    for (id.rank = 0; holders_.contains(id);) {
      ++id.rank;
    }
  }
  add(connection, join);
  Member& member = slots_.at(connection).member;
  member.arrival = ++newcomers_;
  return member;
}

void Team::request(const Connection& connection, const Regroup& request) {
  // One that crossed the list of members that answers it is for an epoch that has passed.
  if (RankSlot& slot = slots_.at(connection);
      slot.member.id.role == Role::worker && request.epoch == slot.epoch) {
    slot.request = request;
  }
}

std::vector<Connection> Team::candidates() const {
  std::vector<Connection> asked;
  for (const auto& [id, connection] : holders_) {
    const RankSlot& slot = slots_.at(connection);
    if (slot.request) {
      asked.push_back(connection);
    } else if (id.role == Role::worker && slot.epoch != 0) {
      return {};
    }
  }
  return asked;
}

/// The worker with the most broken links goes first, and of two such the one that knows less.
std::vector<Team::Rejection> Team::outcasts() const {
  std::map<std::uint64_t, Connection> by_incarnation;
  for (const Connection& connection : candidates()) {
    by_incarnation[member(connection).incarnation] = connection;
  }
  std::map<Connection, std::set<Connection>> broken;
  for (const auto& [incarnation, connection] : by_incarnation) {
    for (const std::uint64_t lost : slots_.at(connection).request->lost) {
      if (const auto other = by_incarnation.find(lost);
          other != by_incarnation.end() && lost != incarnation) {
        broken[connection].insert(other->second);
        broken[other->second].insert(connection);
      }
    }
  }
  std::vector<Rejection> rejections;
  while (!broken.empty()) {
    const auto worst = broken.extract(std::ranges::max_element(broken, {}, [&](const auto& entry) {
      return std::pair(entry.second.size(), slots_.at(entry.first).juniority());
    }));
    std::vector<NodeId> others;
    for (const Connection& other : worst.mapped()) {
      others.push_back(member(other).id);
      if (broken.at(other).erase(worst.key()); broken.at(other).empty()) {
        broken.erase(other);
      }
    }
    std::ranges::sort(others);
    rejections.push_back(
        {worst.key(), fmt::format("was left out of the new membership, having lost its link to {}",
                                  to_string(others))});
  }
  return rejections;
}

std::optional<Team::Regrouping> Team::regroup() {
  const std::vector<Connection> members = candidates();
  if (members.empty() || std::ranges::any_of(members, [&](const Connection& connection) {
        return slots_.at(connection).request->min_workers > std::ssize(members);
      })) {
    return std::nullopt;
  }
  const Connection& senior = *std::ranges::min_element(
      members, {}, [&](const Connection& connection) { return slots_.at(connection).juniority(); });
  EpochMembers epoch_members{.epoch = ++epoch_, .senior = member(senior).id.rank};
  for (const Connection& connection : members) {
    RankSlot& slot = slots_.at(connection);
    slot.request.reset();
    slot.epoch = epoch_;
    slot.first_epoch = std::min(slot.first_epoch, epoch_);
    epoch_members.ranks.push_back(slot.member.id.rank);
  }
  return Regrouping{members, std::move(epoch_members)};
}

}  // namespace pushmesh::control

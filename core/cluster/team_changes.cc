// The half of Team that follows assembly: newcomers, members that come back, and the workers'
// agreement on a new list of members.
#include <algorithm>
#include <set>

#include "cluster/team.h"

namespace pushmesh::control {

std::string Team::objection_to_newcomer(const Join& join) const {
  const NodeId id = join.member.id;
  const std::int32_t ranks = ranks_of(id.role);
  if (!has_vacancy_for(id)) {
    return (ranks > 0 && id.rank >= ranks ? out_of_range(id, ranks) : full(id.role, ranks)) +
           (takes_newcomers()
                ? fmt::format("; max_{}s leaves room at the start", role_name(id.role))
                : "");
  }
  if (!takes_newcomers()) {
    return fmt::format(
        "the job has already assembled with workers={} and servers={}, and takes no newcomers; "
        "one that starts with PUSHMESH_ELASTIC=1 does",
        size_.workers.value_or(0), size_.servers.value_or(0));
  }
  return join.elasticity.elastic || (service() && id.role == Role::worker)
             ? ""
             : "the job is running already; to join it, set elastic=1";
}

std::int32_t Team::ranks_of(Role role) const {
  return std::max(size_.of(role).value_or(0), elasticity_.most(role));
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
                .spare_workers = ranks_of(Role::worker) - size_.workers.value_or(0),
                .spare_servers = ranks_of(Role::server) - size_.servers.value_or(0),
                .elastic = takes_newcomers(),
                .hosted = hosted_};
  for (const Role role : {Role::worker, Role::server}) {
    for (NodeId id{role, 0}; id.rank < ranks_of(role); ++id.rank) {
      const auto holder = holders_.find(id);
      roster.members.push_back(holder == holders_.end() ? Member{.id = id, .vacant = true}
                                                        : member(holder->second));
    }
  }
  return roster;
}

std::int32_t Team::free_local_rank(const Member& newcomer) const {
  const std::uint64_t host = newcomer.placement.host;
  std::set<std::int32_t> taken;
  for (const auto& [connection, slot] : slots_) {
    const Member& other = slot.member;
    if (host != 0 && other.placement.host == host && other.id.role == newcomer.id.role) {
      taken.insert(other.placement.local_rank);
    }
  }
  std::int32_t lowest = 0;
  while (taken.contains(lowest)) {
    ++lowest;
  }
  return lowest;
}

const Member& Team::admit(const Connection& connection, Join join) {
  NodeId& id = join.member.id;
  if (id.rank < 0) {
    for (id.rank = 0; holders_.contains(id);) {
      ++id.rank;
    }
  }
  join.member.placement.set_local_rank(free_local_rank(join.member));
  add(connection, join);
  Member& member = slots_.at(connection).member;
  member.arrival = ++newcomers_;
  return member;
}

bool Team::is(const Roster& shape) const {
  return shape.job == job_ && shape.workers == ranks_of(Role::worker) &&
         shape.servers == ranks_of(Role::server);
}

void Team::restore(const Roster& shape) {
  size_ = {shape.founders(), shape.founding_servers()};
  elasticity_ = {shape.elastic, shape.workers, shape.servers};
  job_ = shape.job;
  epoch_ = std::max(epoch_, shape.epoch);
}

void Team::readmit(const Connection& connection, const Resume& resume) {
  add(connection, resume.join);
  RankSlot& slot = slots_.at(connection);
  slot.epoch = resume.epoch.epoch;
  slot.first_epoch = resume.first_epoch;
  newcomers_ = std::max(newcomers_, resume.arrivals);
  epoch_ = std::max({epoch_, resume.roster.epoch, resume.epoch.epoch});
  if (resume.epoch.epoch > last_epoch_.epoch) {
    last_epoch_ = resume.epoch;
  }
}

bool Team::left_out(const Connection& connection) const {
  const RankSlot& slot = slots_.at(connection);
  return slot.epoch != 0 && slot.epoch < last_epoch_.epoch && !last_epoch_.includes(slot.member);
}

void Team::settle_epoch() {
  for (auto& [connection, slot] : slots_) {
    if (slot.epoch < last_epoch_.epoch && last_epoch_.includes(slot.member)) {
      slot.epoch = last_epoch_.epoch;
      slot.first_epoch = std::min(slot.first_epoch, slot.epoch);
    }
  }
}

bool Team::request(const Connection& connection, const Regroup& request) {
  RankSlot& slot = slots_.at(connection);
  // One that crossed the list of members that answers it is for an epoch that has passed.
  if (slot.member.id.role != Role::worker || request.epoch != slot.epoch) {
    return false;
  }
  const bool first = !slot.request;
  slot.request = request;
  return first && slot.epoch != 0;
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

std::optional<Team::NewEpoch> Team::regroup() {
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
  last_epoch_ = EpochRecord::of(epoch_members, ranks_of(Role::worker), newcomers_);
  return NewEpoch{members, std::move(epoch_members)};
}

}  // namespace pushmesh::control

#include "cluster/team.h"

#include <algorithm>
#include <set>

#include "base/text.h"

namespace pushmesh::control {
namespace {

constexpr std::array roles{Role::worker, Role::server};

Size merge(Size first, Size second) {
  return {first.workers ? first.workers : second.workers,
          first.servers ? first.servers : second.servers};
}

Elasticity merge(Elasticity first, Elasticity second) {
  return {first.elastic || second.elastic, std::max(first.max_workers, second.max_workers),
          std::max(first.max_servers, second.max_servers)};
}

}  // namespace

std::string Team::out_of_range(NodeId id, std::int32_t size) {
  return fmt::format("it has rank={}, but the job has {}s={}", id.rank, role_name(id.role), size);
}

std::string Team::full(Role role, std::int32_t size) {
  if (size == 0) {
    return "it is a server, but the job has servers=0; set servers on the workers or the scheduler";
  }
  return fmt::format("it would make {} {}s, but the job has {}s={} and is full", size + 1,
                     role_name(role), role_name(role), size);
}

std::string Team::objection(const Join& join) const {
  for (const Role role : roles) {
    const auto ours = size_.of(role);
    const auto theirs = join.size.of(role);
    if (ours && theirs && *ours != *theirs) {
      return fmt::format("it has {0}s={1}, but the job has {0}s={2}", role_name(role), *theirs,
                         *ours);
    }
  }
  const NodeId id = join.member.id;
  if (const auto holder = holders_.find(id); holder != holders_.end()) {
    return fmt::format("its rank is taken by {}", to_string(member(holder->second)));
  }
  if (assembled()) {
    return objection_to_newcomer(join);
  }
  const auto size = merge(size_, join.size).of(id.role);
  if (size && *size > 0 && id.rank >= *size) {
    return out_of_range(id, *size);
  }
  const std::int32_t room = size_.of(id.role).value_or(max_nodes);
  return count(id.role) >= room ? full(id.role, room) : "";
}

Elasticity Team::elasticity() const {
  Elasticity all = elasticity_;
  for (auto slot = slots_.begin(); !assembled() && slot != slots_.end(); ++slot) {
    all = merge(all, slot->second.elasticity);
  }
  return all;
}

/// The workers of a service are all newcomers, and need not say so.
bool Team::has_spare_rank_for(NodeId id, Size size, Elasticity own) const {
  const auto founders = size.of(id.role);
  return founders && (own.elastic || (id.role == Role::worker && founders == 0)) &&
         (id.rank < 0 || id.rank >= *founders) &&
         merge(elasticity(), own).most(id.role) > std::max(*founders, id.rank);
}

bool Team::expect_later(const Join& join) {
  const NodeId id = join.member.id;
  const Size size = merge(size_, join.size);
  const Size own = merge(join.size, size_);
  if (assembled() || size.workers != own.workers || size.servers != own.servers ||
      (id.rank < 0 && count(id.role) < size.of(id.role)) ||
      !has_spare_rank_for(id, size, join.elasticity)) {
    return false;
  }
  told_ = merge(told_, join.size);
  size_ = size;
  elasticity_ = merge(elasticity_, join.elasticity);
  return true;
}

bool Team::fits_later(const Connection& connection) const {
  const RankSlot& slot = slots_.at(connection);
  return has_spare_rank_for(slot.member.id, merge(size_, {.servers = 0}), slot.elasticity);
}

void Team::note_elasticity_of(const Connection& connection) {
  elasticity_ = merge(elasticity_, slots_.at(connection).elasticity);
}

void Team::add(const Connection& connection, const Join& join) {
  const NodeId id = join.member.id;
  slots_[connection] = {join.member, join.size, arrivals_++, join.elasticity};
  if (id.rank >= 0) {
    holders_[id] = connection;
  }
  ++(id.role == Role::worker ? workers_ : servers_);
  size_ = merge(size_, join.size);
}

void Team::remove(const Connection& connection) {
  const NodeId id = member(connection).id;
  holders_.erase(id);
  slots_.erase(connection);
  --(id.role == Role::worker ? workers_ : servers_);
  if (!assembled()) {
    size_ = told_;
    for (const auto& [key, slot] : slots_) {
      size_ = merge(size_, slot.size);
    }
  }
}

void Team::excuse(const Connection& connection) {
  if (excused_.size() < max_nodes) {
    excused_.push_back({member(connection).id, slots_.at(connection).size});
  }
}

std::vector<Team::Rejection> Team::misfits() const {
  if (assembled()) {
    return {};
  }
  // Once every worker is here, nobody is left who must know of servers.
  const Size size = complete() ? merge(size_, {.servers = 0}) : size_;
  std::vector<Rejection> rejections;
  for (const Role role : roles) {
    const auto stated = size.of(role);
    if (!stated) {
      continue;
    }
    std::int32_t surplus = count(role) - *stated;
    for (auto holder = holders_.lower_bound({role, *stated});
         holder != holders_.end() && holder->first.role == role; ++holder, --surplus) {
      rejections.push_back(
          {holder->second, *stated == 0 ? full(role, 0) : out_of_range(holder->first, *stated)});
    }
    for (auto order = surplus > 0 ? by_arrival() : std::vector<Connection>(); surplus > 0;
         order.pop_back()) {
      if (member(order.back()).id == NodeId{role, -1}) {
        rejections.push_back({order.back(), full(role, *stated)});
        --surplus;
      }
    }
  }
  return rejections;
}

bool Team::complete() const {
  return !assembled() && size_.workers && workers_ >= *size_.workers &&
         servers_ >= size_.servers.value_or(0);
}

Roster Team::assemble(std::uint64_t job) {
  size_ = {workers_, servers_};
  NodeId next_worker{Role::worker, 0};
  NodeId next_server{Role::server, 0};
  for (const Connection& connection : by_arrival()) {
    NodeId& id = slots_.at(connection).member.id;
    NodeId& next = id.role == Role::worker ? next_worker : next_server;
    if (id.rank < 0) {
      while (holders_.contains(next)) {
        ++next.rank;
      }
      id = next;
      holders_[id] = connection;
    }
  }
  std::map<std::pair<Role, std::uint64_t>, std::int32_t> on_host;
  for (const auto& [id, connection] : holders_) {
    Placement& placement = slots_.at(connection).member.placement;
    placement.set_local_rank(placement.host == 0 ? 0 : on_host[{id.role, placement.host}]++);
  }
  elasticity_ = elasticity();
  job_ = job;
  epoch_ = 1;
  for (auto& [connection, slot] : slots_) {
    slot.epoch = slot.first_epoch = epoch_;
  }
  return roster();
}

Team::Missing Team::missing_among(const std::vector<Claim>& claims, Size size) {
  std::set<NodeId> ranked;
  std::map<Role, std::int32_t> unranked;
  for (const Claim& claim : claims) {
    size = merge(size, claim.size);
    if (claim.id.rank >= 0) {
      ranked.insert(claim.id);
    } else {
      ++unranked[claim.id.role];
    }
  }
  std::vector<NodeId> absent;
  for (const Role role : roles) {
    for (NodeId id{role, 0}; id.rank < size.of(role).value_or(0); ++id.rank) {
      if (!ranked.contains(id) && unranked[role]-- <= 0) {
        absent.push_back(id);
      }
    }
  }
  std::string text;
  if (!absent.empty()) {
    text = fmt::format("{} {} missing", to_string(absent), absent.size() == 1 ? "is" : "are");
  }
  if (!size.workers) {
    const bool any = std::ranges::any_of(
        claims, [](const Claim& claim) { return claim.id.role == Role::worker; });
    append_item(
        text,
        any ? "nobody said how many workers there are (set PUSHMESH_WORKERS)" : "no worker came",
        ", and ");
  }
  return {std::move(text), absent.empty() ? NodeId{} : absent.front()};
}

Team::Missing Team::missing() const {
  std::vector<Claim> present;
  present.reserve(slots_.size());
  for (const auto& [connection, slot] : slots_) {
    present.push_back({slot.member.id, slot.size});
  }
  std::vector<Claim> seen = present;
  seen.insert(seen.end(), excused_.begin(), excused_.end());
  const Missing never_came = missing_among(seen, size_);
  // If everyone came, then not at the same time.
  return never_came.text.empty() ? missing_among(present, size_) : never_came;
}

const Connection* Team::holder(NodeId id) const {
  const auto found = holders_.find(id);
  return found == holders_.end() ? nullptr : &found->second;
}

const Member& Team::member(const Connection& connection) const {
  return slots_.at(connection).member;
}

std::vector<Connection> Team::connections() const {
  std::vector<Connection> all;
  all.reserve(slots_.size());
  for (const auto& [connection, slot] : slots_) {
    all.push_back(connection);
  }
  return all;
}

std::vector<Connection> Team::by_arrival() const {
  std::vector<Connection> all = connections();
  std::ranges::sort(all, {},
                    [this](const Connection& connection) { return slots_.at(connection).arrival; });
  return all;
}

}  // namespace pushmesh::control

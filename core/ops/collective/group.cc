#include "ops/collective/group.h"

#include <algorithm>
#include <numeric>

#include "base/status.h"

namespace pushmesh::collective {
namespace {

void check_ranks(std::span<const std::int32_t> ranks, std::int32_t workers) {
  std::vector<bool> seen(static_cast<std::size_t>(workers));
  for (const std::int32_t rank : ranks) {
    if (rank < 0 || rank >= workers) {
      fail(Code::invalid_argument, "there is no worker {}: the job has {} workers", rank, workers);
    }
    if (seen[rank]) {
      fail(Code::invalid_argument, "worker {} is in the group twice", rank);
    }
    seen[rank] = true;
  }
}

/// FNV-1a, which is the same in every build, unlike std::hash.
std::uint64_t mix(std::uint64_t hash, Bytes bytes) {
  for (const std::byte byte : bytes) {
    hash = (hash ^ static_cast<std::uint64_t>(byte)) * 0x100000001b3;
  }
  return hash;
}

}  // namespace

StandingGroups::StandingGroups(const Membership& members) {
  enter_epoch(members);
  if (members.member(members.self()).newcomer()) {
    return;
  }
  Group servers{PUSHMESH_SCOPE_SERVERS, std::vector<std::int32_t>(members.roster().servers)};
  std::iota(servers.ranks.begin(), servers.ranks.end(), members.roster().workers);
  Group all{PUSHMESH_SCOPE_ALL, members.epoch_members().ranks};
  all.ranks.insert(all.ranks.end(), servers.ranks.begin(), servers.ranks.end());
  groups_[PUSHMESH_SCOPE_SERVERS] = std::make_shared<const Group>(std::move(servers));
  groups_[PUSHMESH_SCOPE_ALL] = std::make_shared<const Group>(std::move(all));
}

void StandingGroups::enter_epoch(const Membership& members) {
  for (const std::uint64_t id : {0, int{PUSHMESH_SCOPE_WORKERS}}) {
    groups_[id] = std::make_shared<const Group>(Group{id, members.epoch_members().ranks});
  }
}

Status Group::disruption(const Membership& members) const {
  return standing() && id > PUSHMESH_SCOPE_WORKERS ? members.disruption(id == PUSHMESH_SCOPE_ALL)
                                                   : Status();
}

std::shared_ptr<const Group> Group::create(std::span<const std::int32_t> ranks,
                                           std::string_view name, std::int32_t workers) {
  check_ranks(ranks, workers);
  const std::uint64_t id =
      mix(mix(0xcbf29ce484222325 + ranks.size(), std::as_bytes(ranks)), as_bytes(name));
  return std::make_shared<const Group>(Group{id | first_named, {ranks.begin(), ranks.end()}});
}

std::shared_ptr<const Group> Group::read(Reader& in, std::uint64_t id, std::int32_t workers) {
  Group group{id, std::vector<std::int32_t>(in.varint(static_cast<std::uint64_t>(workers)))};
  for (std::int32_t& rank : group.ranks) {
    rank = static_cast<std::int32_t>(in.varint(INT32_MAX));
  }
  if (group.ranks.empty()) {
    fail_malformed("a group has no members");
  }
  check_ranks(group.ranks, workers);
  return std::make_shared<const Group>(std::move(group));
}

void Group::write_ranks(Writer& out) const {
  out.varint(ranks.size());
  for (const std::int32_t rank : ranks) {
    out.varint(static_cast<std::uint64_t>(rank));
  }
}

int Group::index_of(std::int32_t rank) const {
  if (rank >= 0 && rank < size() && ranks[rank] == rank) {
    return rank;
  }
  const auto found = std::ranges::find(ranks, rank);
  return found == ranks.end() ? -1 : static_cast<int>(found - ranks.begin());
}

}  // namespace pushmesh::collective

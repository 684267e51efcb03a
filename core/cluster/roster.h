#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "base/node_id.h"

namespace pushmesh {

/// Where a node is in the network. Collectives are planned from it, so it needs no link.
struct Placement {
  /// The same for nodes that could share memory, and 0 for one that is a host by itself.
  std::uint64_t host = 0;
  /// Names the first of its network cards among those of its host.
  std::uint64_t card = 0;
  std::int32_t cards = 1;
  std::int32_t megabits = 0;  ///< Of one card; 0 if that is not known.
  /// Its number among the nodes of its role and host, which the scheduler gives. Workers with the
  /// same number are taken to be on the same rail.
  std::int32_t local_rank = 0;
  /// Over 1 if it waits for its local rank to choose a card, among this many.
  std::int32_t card_choices = 1;

  /// For the scheduler. Nodes that will choose different cards get different names for them.
  void set_local_rank(std::int32_t rank) {
    local_rank = rank;
    card += static_cast<std::uint64_t>(rank % card_choices);
  }
};

/// One node, as its peers come to know it.
struct Member {
  NodeId id;
  std::uint64_t incarnation = 0;
  std::string host;
  std::int64_t pid = 0;
  std::map<std::string, std::string> addresses;  ///< Where it listens, by transport name.
  std::uint32_t arrival = 0;  ///< Counts those that joined the team after it had assembled.
  bool vacant = false;        ///< Nobody has the rank, and only `id` means anything.
  Placement placement;

  [[nodiscard]] bool newcomer() const { return arrival != 0; }
};

/// "worker 3 (gpu-7, pid 4121)".
inline std::string to_string(const Member& member) {
  if (member.vacant) {
    return to_string(member.id);
  }
  return fmt::format("{} ({}, pid {})", to_string(member.id), member.host, member.pid);
}

/// A team's address table.
struct Roster {
  std::uint64_t job = 0;     ///< Random, and different for each team.
  std::uint32_t epoch = 0;   ///< Counts the team's memberships, from 1.
  std::int32_t workers = 0;  ///< Ranks, with the vacant ones.
  std::int32_t servers = 0;
  std::vector<Member> members;     ///< Workers by rank, then servers by rank.
  std::int32_t spare_workers = 0;  ///< The last ranks, which were vacant at assembly.
  std::int32_t spare_servers = 0;
  bool elastic = false;  ///< Newcomers may take vacant ranks.
  bool hosted = false;   ///< Worker 0 runs the scheduler, so that is never started again.

  [[nodiscard]] std::int32_t founders() const { return workers - spare_workers; }
  [[nodiscard]] std::int32_t founding_servers() const { return servers - spare_servers; }
  /// Whether it started with no workers.
  [[nodiscard]] bool service() const { return founders() == 0; }
  /// The place of a rank in `members`.
  [[nodiscard]] std::int32_t index_of(NodeId id) const {
    return id.role == Role::worker ? id.rank : workers + id.rank;
  }
  [[nodiscard]] NodeId id_at(std::int32_t index) const {
    return index < workers ? NodeId{Role::worker, index} : NodeId{Role::server, index - workers};
  }
  [[nodiscard]] bool has_rank(NodeId id) const {
    return id.rank >= 0 && ((id.role == Role::worker && id.rank < workers) ||
                            (id.role == Role::server && id.rank < servers));
  }
};

/// How a member stands with its scheduler.
enum class Contact : std::uint8_t {
  kept,
  interrupted,  ///< The scheduler is silent or gone, and may come back.
  ended,        ///< It will not. The member keeps its links.
  expelled,     ///< The job goes on without this member, which drops its links.
};

/// The workers that call collectives together in one epoch.
struct EpochMembers {
  std::uint32_t epoch = 0;
  std::vector<std::int32_t> ranks;  ///< Ascending.
  std::int32_t senior = 0;          ///< The first of those that have been members for longest.
};

}  // namespace pushmesh

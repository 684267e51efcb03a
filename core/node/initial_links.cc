#include "node/initial_links.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <span>

namespace pushmesh {
namespace {

/// Adds the nearest worker on each side of `self` that is `like` it.
template <typename Like>
void add_neighbours(std::span<const Member> workers, std::size_t self, const Like& like,
                    std::vector<NodeId>& peers) {
  const auto add_first = [&](auto&& side) {
    if (const auto found = std::ranges::find_if(side, like); found != side.end()) {
      peers.push_back(found->id);
    }
  };
  const std::span before = workers.first(self);
  add_first(std::ranges::subrange(before.rbegin(), before.rend()));
  add_first(workers.subspan(self + 1));
}

std::vector<NodeId> peers_in_large_job(const Roster& roster, const Member& self) {
  const std::span workers = std::span(roster.members).first(roster.founders());
  std::vector<NodeId> peers;
  if (self.id.role == Role::worker) {
    const auto on_host = [&](const Member& other) { return other.host == self.host; };
    const auto on_rail = [&](const Member& other) {
      return other.placement.local_rank == self.placement.local_rank;
    };
    add_neighbours(workers, self.id.rank, on_host, peers);
    add_neighbours(workers, self.id.rank, on_rail, peers);
  }
  std::map<std::int32_t, std::vector<NodeId>> rails;
  for (const Member& worker : workers) {
    rails[worker.placement.local_rank].push_back(worker.id);
  }
  for (const Member& server :
       std::span(roster.members)
           .subspan(roster.workers, rails.empty() ? 0 : roster.founding_servers())) {
    const auto own = rails.find(server.placement.local_rank);
    const std::vector<NodeId>& rail = (own != rails.end() ? own : rails.begin())->second;
    const NodeId worker = rail[static_cast<std::size_t>(server.id.rank) % rail.size()];
    if (self.id == server.id || self.id == worker) {
      peers.push_back(self.id == worker ? server.id : worker);
    }
  }
  std::sort(peers.begin(), peers.end());
  peers.erase(std::unique(peers.begin(), peers.end()), peers.end());
  return peers;
}

}  // namespace

bool linked_in_small_job(NodeId a, NodeId b) {
  const NodeId first{Role::server, 0};
  return a != b && (a.role == Role::worker || b.role == Role::worker || a == first || b == first);
}

std::vector<NodeId> initial_peers(const Roster& roster, NodeId self, std::int32_t small) {
  const Member& own = *std::ranges::find(roster.members, self, &Member::id);
  if (!own.newcomer() && roster.founders() + roster.founding_servers() > small) {
    return peers_in_large_job(roster, own);
  }
  const bool has_all = own.id.role == Role::server || roster.workers + roster.servers <= small;
  std::vector<NodeId> peers;
  for (const Member& other : roster.members) {
    if (!other.vacant && other.id != self &&
        (own.newcomer() ? has_all || other.id.role == Role::server
                        : linked_in_small_job(self, other.id))) {
      peers.push_back(other.id);
    }
  }
  return peers;
}

bool dials_first(const Member& self, NodeId peer) {
  return self.newcomer() ||
         (self.id.role != peer.role ? self.id.role == Role::worker : self.id.rank > peer.rank);
}

}  // namespace pushmesh

#include "monitor/overview.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

namespace pushmesh::monitor {
namespace {

void subtract(Tally& tally, const Tally& before) {
  tally.ended = excess(tally.ended, before.ended);
  tally.failed = excess(tally.failed, before.failed);
}

/// The link to a peer's replacement counts from 0.
void subtract(Traffic& link, const Traffic& before) {
  if (link.sent >= before.sent && link.received >= before.received) {
    link.sent -= before.sent;
    link.received -= before.received;
  }
}

void subtract(Timing& timing, const Timing& before) {
  timing.exchanges = excess(timing.exchanges, before.exchanges);
  std::ranges::transform(timing.stages, before.stages, timing.stages.begin(), excess);
  timing.meetings = excess(timing.meetings, before.meetings);
  timing.late = excess(timing.late, before.late);
}

template <typename Item, typename Key>
std::vector<Item> gains(std::vector<Item> now, const std::vector<Item>& before, Key Item::* key) {
  // Both lists are in one order, and entries are only added.
  auto earlier = before.begin();
  for (Item& item : now) {
    if (const auto found = std::ranges::find(earlier, before.end(), item.*key, key);
        found != before.end()) {
      subtract(item, *found);
      earlier = found;
    }
  }
  return now;
}

/// A watch may last as long as the job, and would hide the oldest operation that is held up.
void drop_watches(Report& report) {
  const std::size_t watches =
      std::erase_if(report.waits, [](const Wait& wait) { return wait.verb == "watch_servers"; });
  report.pending = excess(report.pending, watches);
}

NodeView view_of(const NodeInfo& node, const NodeInfo* earlier) {
  NodeView view{node.id, NodeView::State::silent, node.host, node.pid};
  if (std::optional<Report> report = decode_report(node.report)) {
    view.state = NodeView::State::answering;
    view.report = std::move(*report);
    view.report.spans = std::vector<Span>();  // Assigning {} would keep their memory.
    drop_watches(view.report);
    const std::optional<Report> first =
        earlier != nullptr ? decode_report(earlier->report) : std::nullopt;
    const Report& before = first ? *first : view.report;
    view.gain = {gains(view.report.tallies, before.tallies, &Tally::verb),
                 gains(view.report.links, before.links, &Traffic::peer),
                 gains(view.report.timings, before.timings, &Timing::peer)};
  }
  return view;
}

/// The scheduler forgets a member that has gone, but its rank stays, and its peers know its fate.
void add_absent(TeamView& team) {
  std::map<NodeId, NodeView> absent;
  for (const auto& [role, count] :
       {std::pair(Role::worker, team.facts.workers), std::pair(Role::server, team.facts.servers)}) {
    for (NodeId id{role, 0}; id.rank < count; ++id.rank) {
      absent[id].id = id;
    }
  }
  for (const NodeView& node : team.nodes) {
    for (const Traffic& link : node.report.links) {
      if (!link.fate.empty()) {  // Also of a newcomer, whose rank the facts no longer cover.
        absent[link.peer] = {.id = link.peer, .fate = link.fate};
      }
    }
  }
  for (const NodeView& node : team.nodes) {
    absent.erase(node.id);
  }
  for (auto& [id, node] : absent) {
    team.nodes.push_back(std::move(node));
  }
}

std::vector<Exchanges> by_server(const std::vector<NodeView>& nodes) {
  std::map<NodeId, Exchanges> sums;
  for (const NodeView& node : nodes) {
    for (const Timing& timing : node.gain.timings) {
      if (timing.exchanges > 0) {
        sums.try_emplace(timing.peer, Exchanges{timing.peer}).first->second.add(timing);
      }
    }
  }
  std::vector<Exchanges> servers;
  servers.reserve(sums.size());
  for (const auto& [id, server] : sums) {
    servers.push_back(server);
  }
  return servers;
}

}  // namespace

void Exchanges::add(const Timing& timing) {
  count += timing.exchanges;
  ++peers;
  for (std::size_t stage = 0; stage < sums.size(); ++stage) {
    sums.at(stage) += seconds_of(timing.stages.at(stage));
  }
}

double Exchanges::mean(Stage stage) const {
  return count > 0 ? sums.at(static_cast<std::size_t>(stage)) / static_cast<double>(count) : 0;
}

double Exchanges::mean() const {
  return count > 0 ? std::accumulate(sums.begin(), sums.end(), 0.0) / static_cast<double>(count)
                   : 0;
}

Overview compare(const Survey& first, const Survey& last) {
  Overview overview{seconds_of(excess(last.time, first.time)), last.metrics};
  std::map<std::uint64_t, const NodeInfo*> earlier;
  for (const NodeInfo& node : first.nodes) {
    earlier[node.incarnation] = &node;
  }
  // Sorted here, where an entry is small.
  std::multimap<std::pair<std::string_view, NodeId>, const NodeInfo*> sorted;
  for (const NodeInfo& node : last.nodes) {
    sorted.emplace(std::pair(std::string_view(node.team), node.id), &node);
  }
  for (const TeamFacts& facts : last.teams) {
    TeamView& team = overview.teams.emplace_back(TeamView{facts});
    for (auto entry = sorted.lower_bound({facts.name, NodeId{}});
         entry != sorted.end() && entry->first.first == facts.name; ++entry) {
      team.nodes.push_back(view_of(*entry->second, earlier[entry->second->incarnation]));
    }
    if (facts.assembled) {
      add_absent(team);
    }
    team.servers = by_server(team.nodes);
    team.stragglers = find_stragglers(team, overview.seconds);
  }
  return overview;
}

std::string duration_text(double seconds) {
  if (seconds >= 0.9995) {
    return fmt::format("{:.1f} s", seconds);
  }
  return seconds >= 0.9995e-3 ? fmt::format("{:.3g} ms", seconds * 1e3)
                              : fmt::format("{:.3g} us", seconds * 1e6);
}

}  // namespace pushmesh::monitor

// Three kinds of evidence, of which the first that applies to a node is given: others have waited
// long for it; it is a server whose exchanges are slow; it comes late where nodes meet.
#include <algorithm>
#include <map>
#include <set>

#include "monitor/overview.h"

namespace pushmesh::monitor {
namespace {

/// In seconds.
constexpr double long_wait = 1;
constexpr double least_lag = 100e-6;

constexpr double slower_by = 1.5;
constexpr double later_by = 2;
/// Of the time for which the job was watched.
constexpr double least_share_late = 0.2;

using Verdicts = std::map<NodeId, Straggler>;

std::string name_of(Stage stage) {
  return std::string(stage_names.at(static_cast<std::size_t>(stage)));
}

/// The lower median, which stays an ordinary value even if half are not. `values` is not empty.
double typical(std::vector<double> values) {
  const auto middle = values.begin() + (std::ssize(values) - 1) / 2;
  std::nth_element(values.begin(), middle, values.end());
  return *middle;
}

/// Of a chain of nodes that wait for each other, only the end is to blame.
void find_awaited(const TeamView& team, Verdicts& verdicts) {
  struct Claim {
    const NodeView* by;
    const Wait* wait;
  };
  std::map<NodeId, Claim> awaited;
  std::set<NodeId> waiting;
  for (const NodeView& node : team.nodes) {
    for (const Wait& wait : node.report.waits) {
      // A drain waits for the workers' grace, and then for the server's own answers.
      if (seconds_of(wait.age) < long_wait || wait.verb == "drain") {
        continue;
      }
      for (const NodeId id : wait.nodes) {
        waiting.insert(node.id);
        Claim& claim = awaited.try_emplace(id, Claim{&node, &wait}).first->second;
        claim = wait.age > claim.wait->age ? Claim{&node, &wait} : claim;
      }
    }
  }
  for (const NodeView& node : team.nodes) {
    const auto claim = awaited.find(node.id);
    if (claim == awaited.end() || waiting.contains(node.id)) {
      continue;
    }
    const auto& [by, wait] = claim->second;
    // A request that is being worked on is why the others queue.
    Stage stage = Stage::compute;
    for (const Wait& own : node.report.waits) {
      stage = stage == Stage::process || own.stage == Stage::compute ? stage : own.stage;
    }
    verdicts[node.id] = {node.id,
                         node.state == NodeView::State::answering
                             ? name_of(stage)
                             : std::string(node_states.at(static_cast<std::size_t>(node.state))),
                         seconds_of(wait->age),
                         fmt::format("{} of {} has waited {} for it", title(wait->verb, wait->name),
                                     to_string(by->id), duration_text(seconds_of(wait->age)))};
  }
}

void find_slow_servers(const TeamView& team, Verdicts& verdicts) {
  if (team.servers.size() < 2) {
    return;
  }
  std::vector<double> values(team.servers.size());
  std::array<double, exchange_stages> usual{};
  for (std::size_t stage = 0; stage < usual.size(); ++stage) {
    std::ranges::transform(team.servers, values.begin(), [&](const Exchanges& server) {
      return server.mean(static_cast<Stage>(stage));
    });
    usual.at(stage) = typical(values);
  }
  std::ranges::transform(team.servers, values.begin(),
                         [](const Exchanges& server) { return server.mean(); });
  const double usual_total = typical(values);

  for (const Exchanges& server : team.servers) {
    const double lag = server.mean() - usual_total;
    if (lag < least_lag || server.mean() < slower_by * usual_total) {
      continue;
    }
    const auto lag_in = [&](Stage stage) {
      return server.mean(stage) - usual.at(static_cast<std::size_t>(stage));
    };
    Stage worst = std::ranges::max(
        {Stage::send, Stage::network, Stage::queue, Stage::process, Stage::reply}, {}, lag_in);
    // Each worker's request may have queued behind one of every other's.
    if (worst == Stage::queue && lag_in(Stage::process) * server.peers >= lag_in(Stage::queue)) {
      worst = Stage::process;
    }
    verdicts.try_emplace(
        server.node,
        Straggler{server.node, name_of(worst), lag,
                  fmt::format("its exchanges take {}, and the typical server's {}",
                              duration_text(server.mean()), duration_text(usual_total))});
  }
}

/// A worker's exchanges with all servers.
Exchanges sent_by(const NodeView& node) {
  Exchanges sums{node.id};
  for (const Timing& timing : node.gain.timings) {
    sums.add(timing);
  }
  return sums;
}

void find_latecomers(const TeamView& team, double seconds, Verdicts& verdicts) {
  // Several nodes may have seen the same meetings, so their sums are not added.
  std::map<NodeId, Timing> worst;
  std::vector<double> transits;
  for (const NodeView& node : team.nodes) {
    for (const Timing& timing : node.gain.timings) {
      if (timing.meetings > 0) {
        Timing& known = worst.try_emplace(timing.peer, timing).first->second;
        known = timing.late > known.late ? timing : known;
      }
    }
    if (const Exchanges sent = sent_by(node); sent.count > 0) {
      transits.push_back(sent.mean(Stage::send) + sent.mean(Stage::network));
    }
  }
  if (worst.size() < 2) {
    return;
  }
  std::vector<double> values;
  values.reserve(worst.size());
  for (const auto& [id, timing] : worst) {
    values.push_back(seconds_of(timing.late));
  }
  const double usual = typical(values);
  const double usual_transit = transits.empty() ? 0 : typical(transits);

  for (const NodeView& node : team.nodes) {
    const Timing& timing = worst[node.id];
    const double late = seconds_of(timing.late);
    const double lag = late / static_cast<double>(std::max<std::uint64_t>(timing.meetings, 1));
    if (lag < least_lag || late < least_share_late * seconds || late < later_by * usual) {
      continue;
    }
    const Exchanges sent = sent_by(node);
    const double send = sent.mean(Stage::send);
    const double network = sent.mean(Stage::network);
    Stage stage = Stage::compute;
    if (send + network - usual_transit >= lag / 2) {
      stage = send > network ? Stage::send : Stage::network;
    }
    verdicts.try_emplace(node.id,
                         Straggler{node.id, name_of(stage), lag,
                                   fmt::format("it came {} after the first, on average over {} "
                                               "collectives, barriers or batches",
                                               duration_text(lag), timing.meetings)});
  }
}

}  // namespace

std::vector<Straggler> find_stragglers(const TeamView& team, double seconds) {
  Verdicts verdicts;
  find_awaited(team, verdicts);
  find_slow_servers(team, verdicts);
  find_latecomers(team, seconds, verdicts);
  std::vector<Straggler> stragglers;
  stragglers.reserve(verdicts.size());
  for (auto& [id, straggler] : verdicts) {
    stragglers.push_back(std::move(straggler));
  }
  return stragglers;
}

}  // namespace pushmesh::monitor

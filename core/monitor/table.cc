#include <algorithm>
#include <functional>
#include <map>
#include <set>

#include "base/text.h"
#include "monitor/overview.h"

namespace pushmesh::monitor {
namespace {

/// Lists that can be long show only their first rows.
constexpr std::size_t most_rows = 16;

using Row = std::vector<std::string>;
/// Rows by importance, and in the order of insertion among equals.
using Ranking = std::multimap<std::uint64_t, Row, std::greater<>>;

/// The first row is the heading. A shorter row ends with a remark that spans the other columns.
std::string lay_out(std::vector<Row> rows) {
  std::vector<std::size_t> widths(rows.front().size());
  for (Row& row : rows) {
    for (std::size_t column = 0; column < row.size(); ++column) {
      row[column] = printable(row[column]);
      widths[column] = std::max(widths[column], column + 1 < row.size() ? row[column].size() : 0);
    }
  }
  std::string text = "\n";
  for (const Row& row : rows) {
    for (std::size_t column = 0; column + 1 < row.size(); ++column) {
      text.append(row[column]).append(widths[column] - row[column].size() + 2, ' ');
    }
    text.append(row.back()) += '\n';
  }
  return text;
}

std::string lay_out_first(Row heading, const Ranking& ranking) {
  std::vector<Row> rows{std::move(heading)};
  for (auto entry = ranking.begin(); entry != ranking.end() && rows.size() <= most_rows; ++entry) {
    rows.push_back(entry->second);
  }
  if (ranking.size() > most_rows) {
    rows.push_back({fmt::format("and {} more in the JSON", ranking.size() - most_rows)});
  }
  return ranking.empty() ? "" : lay_out(std::move(rows));
}

std::string byte_rate(const Overview& overview, std::uint64_t bytes) {
  double rate = overview.rate(bytes);
  for (const char* const unit : {"B", "kB", "MB"}) {
    if (rate < 999.5) {
      return fmt::format("{:.3g} {}/s", rate, unit);
    }
    rate /= 1000;
  }
  return fmt::format("{:.2f} GB/s", rate);
}

/// "3 shm, 4 tcp, 1 lost".
std::string link_summary(const std::vector<Traffic>& links) {
  std::map<std::pair<Traffic::State, std::string_view>, int> counts;
  for (const Traffic& link : links) {
    ++counts[{link.state, link.state == Traffic::State::up
                              ? std::string_view(link.transport)
                              : link_states.at(static_cast<std::size_t>(link.state))}];
  }
  std::string text;
  for (const auto& [kind, count] : counts) {
    append_item(text, fmt::format("{} {}", count, kind.second));
  }
  return text.empty() ? "none" : text;
}

/// "2 workers", not counting ranks that nobody has.
std::string count_text(const TeamView& team, Role role) {
  const auto count = std::ranges::count_if(team.nodes, [&](const NodeView& node) {
    return node.id.role == role && node.state != NodeView::State::absent;
  });
  return fmt::format("{} {}{}", count, role_name(role), count == 1 ? "" : "s");
}

std::string node_table(const Overview& overview, const TeamView& team) {
  std::vector<Row> rows{
      {"NODE", "HOST", "PID", "OPS/S", "SENT", "RECEIVED", "PENDING", "FAILED", "LINKS"}};
  for (const NodeView& node : team.nodes) {
    Row& row = rows.emplace_back(Row{to_string(node.id), node.host, std::to_string(node.pid)});
    if (node.state == NodeView::State::absent) {
      row = {to_string(node.id), node.fate.empty() ? "absent" : "absent: " + node.fate};
    } else if (node.state == NodeView::State::silent) {
      row.emplace_back("not answering");
    } else {
      row.insert(row.end(),
                 {fmt::format("{:.1f}", overview.rate(total(node.gain.tallies, &Tally::ended))),
                  byte_rate(overview, total(node.gain.links, &Traffic::sent)),
                  byte_rate(overview, total(node.gain.links, &Traffic::received)),
                  std::to_string(node.report.pending),
                  std::to_string(total(node.report.tallies, &Tally::failed)),
                  link_summary(node.report.links)});
    }
  }
  return lay_out(std::move(rows));
}

std::string link_table(const Overview& overview, const TeamView& team) {
  std::set<std::pair<NodeId, NodeId>> seen;
  Ranking busiest;
  for (const NodeView& node : team.nodes) {
    for (const Traffic& link : node.gain.links) {
      if (link.state == Traffic::State::up &&
          seen.emplace(std::minmax(node.id, link.peer)).second) {
        busiest.emplace(link.sent + link.received,
                        Row{to_string(node.id), to_string(link.peer), link.transport,
                            byte_rate(overview, link.sent), byte_rate(overview, link.received)});
      }
    }
  }
  return lay_out_first({"LINK FROM", "TO", "TRANSPORT", "SENT", "RECEIVED"}, busiest);
}

std::string exchange_table(const TeamView& team) {
  Ranking slowest;
  for (const Exchanges& server : team.servers) {
    Row row{to_string(server.node), std::to_string(server.count)};
    for (std::size_t stage = 0; stage < exchange_stages; ++stage) {
      row.push_back(duration_text(server.mean(static_cast<Stage>(stage))));
    }
    slowest.emplace(static_cast<std::uint64_t>(std::min(server.mean(), 1e9) * 1e9), std::move(row));
  }
  return lay_out_first({"EXCHANGES WITH", "COUNT", "SEND", "NETWORK", "QUEUE", "PROCESS", "REPLY"},
                       slowest);
}

std::string wait_table(const TeamView& team) {
  Ranking oldest;
  for (const NodeView& node : team.nodes) {
    for (const Wait& wait : node.report.waits) {
      oldest.emplace(wait.age, Row{title(wait.verb, wait.name), to_string(node.id),
                                   fmt::format("{:.1f} s", seconds_of(wait.age)), wait.reason});
    }
  }
  return lay_out_first({"OLDEST PENDING", "AT", "AGE", "WAITS FOR"}, oldest);
}

std::string straggler_table(const TeamView& team) {
  std::vector<Row> rows{{"STRAGGLER", "STAGE", "WHY"}};
  for (const Straggler& straggler : team.stragglers) {
    rows.push_back({to_string(straggler.id), straggler.stage, straggler.evidence});
  }
  return team.stragglers.empty() ? "\nNo stragglers.\n" : lay_out(std::move(rows));
}

}  // namespace

std::string as_table(const Overview& overview) {
  std::string text = overview.teams.empty() ? "No node has joined yet.\n" : "";
  for (const TeamView& team : overview.teams) {
    const TeamFacts& facts = team.facts;
    text += text.empty() ? "" : "\n";
    text += printable(facts.name.empty() ? "The job" : title("Team", facts.name));
    if (!facts.assembled) {
      text += fmt::format(" has not assembled: {}.\n{}", facts.missing, node_table(overview, team));
      continue;
    }
    text += fmt::format(" has {} and {}, and was watched for {:.1f} s.\n",
                        count_text(team, Role::worker), count_text(team, Role::server),
                        overview.seconds);
    if (!facts.missing.empty()) {
      text += fmt::format("The scheduler has been started again, and {}.\n", facts.missing);
    }
    text += node_table(overview, team) + link_table(overview, team) + exchange_table(team) +
            wait_table(team) + straggler_table(team);
  }
  if (!overview.metrics.empty()) {
    text += fmt::format("\nMetrics: http://{}/metrics\n", printable(overview.metrics));
  }
  return text;
}

}  // namespace pushmesh::monitor

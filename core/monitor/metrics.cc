#include <map>

#include "base/text.h"
#include "monitor/overview.h"

namespace pushmesh::monitor {
namespace {

struct Family {
  std::string_view name;  ///< A counter's ends in _total.
  std::string_view help;
};

constexpr Family team_assembled{"team_assembled", "Whether the team has assembled."};
constexpr Family node_up{"node_up", "Whether the node with this rank answered the scheduler."};
constexpr Family node_identity{"node_info", "Where the node runs."};
constexpr Family operations_ended{"operations_total", "Operations that have ended."};
constexpr Family operations_failed{"operation_failures_total",
                                   "Operations that have ended with an error."};
constexpr Family operations_pending{"pending_operations",
                                    "Pending operations, and requests that a server holds."};
constexpr Family oldest_pending{"oldest_pending_seconds", "The age of the oldest of them."};
constexpr Family link_count{"links", "Links to peers."};
constexpr Family bytes_sent{"sent_bytes_total", "Bytes given to links."};
constexpr Family bytes_received{"received_bytes_total", "Bytes that came from links."};
constexpr Family exchanges_timed{"timed_exchanges_total", "Exchanges that were traced."};
constexpr Family stage_time{"exchange_stage_seconds_total", "Their time in each stage."};
constexpr Family late_time{"peer_late_seconds_total",
                           "How long after the first a peer came to collectives, barriers and "
                           "batches, while this node was tracing."};

/// The format has escapes for a backslash, a quote and a newline, and takes only UTF-8.
std::string label_value(std::string_view text) {
  std::string value;
  for (const char character : printable(text)) {
    value.append(character == '"' || character == '\\' ? 1 : 0, '\\') += character;
  }
  return '"' + value + '"';
}

/// A family's samples must be together, though they are met node by node.
class Exposition {
 public:
  void add(const Family& family, const std::string& labels, auto value) {
    std::string& text = families_[family.name];
    if (text.empty()) {
      text = fmt::format("# HELP pushmesh_{0} {1}\n# TYPE pushmesh_{0} {2}\n", family.name,
                         family.help, family.name.ends_with("_total") ? "counter" : "gauge");
    }
    text += fmt::format("pushmesh_{}{{{}}} {}\n", family.name, labels, value);
  }

  [[nodiscard]] std::string text() const {
    std::string all;
    for (const auto& [name, text] : families_) {
      all += text;
    }
    return all;
  }

 private:
  std::map<std::string_view, std::string> families_;
};

/// By transport, since a series for each link would grow with the square of the nodes.
void expose_links(Exposition& out, const std::string& node, const std::vector<Traffic>& links) {
  struct Sums {
    std::array<std::uint64_t, link_states.size()> count{};
    std::uint64_t sent = 0;
    std::uint64_t received = 0;
  };
  std::map<std::string_view, Sums> transports;
  for (const Traffic& link : links) {
    Sums& sums = transports[link.transport];
    ++sums.count.at(static_cast<std::size_t>(link.state));
    sums.sent += link.sent;
    sums.received += link.received;
  }
  for (const auto& [transport, sums] : transports) {
    const std::string labels = node + ",transport=" + label_value(transport);
    for (std::size_t state = 0; state < link_states.size(); ++state) {
      out.add(link_count, fmt::format(R"({},state="{}")", labels, link_states.at(state)),
              sums.count.at(state));
    }
    out.add(bytes_sent, labels, sums.sent);
    out.add(bytes_received, labels, sums.received);
  }
}

void expose_report(Exposition& out, const std::string& node, const Report& report) {
  for (const Tally& tally : report.tallies) {
    const std::string labels = node + ",operation=" + label_value(tally.verb);
    out.add(operations_ended, labels, tally.ended);
    out.add(operations_failed, labels, tally.failed);
  }
  out.add(operations_pending, node, report.pending);
  out.add(oldest_pending, node, report.waits.empty() ? 0 : seconds_of(report.waits.front().age));
  expose_links(out, node, report.links);
  for (const Timing& timing : report.timings) {
    const std::string labels = fmt::format(R"({},peer_role="{}",peer_rank="{}")", node,
                                           role_name(timing.peer.role), timing.peer.rank);
    if (timing.exchanges > 0) {
      out.add(exchanges_timed, labels, timing.exchanges);
      for (std::size_t stage = 0; stage < exchange_stages; ++stage) {
        out.add(stage_time, fmt::format(R"({},stage="{}")", labels, stage_names.at(stage)),
                seconds_of(timing.stages.at(stage)));
      }
    }
    if (timing.meetings > 0) {
      out.add(late_time, labels, seconds_of(timing.late));
    }
  }
}

}  // namespace

std::string as_metrics(const Overview& overview) {
  Exposition out;
  for (const TeamView& team : overview.teams) {
    const std::string name = "team=" + label_value(team.facts.name);
    out.add(team_assembled, name, std::uint64_t{team.facts.assembled ? 1U : 0U});
    for (const NodeView& node : team.nodes) {
      if (node.id.rank < 0) {
        continue;
      }
      const std::string labels =
          fmt::format(R"({},role="{}",rank="{}")", name, role_name(node.id.role), node.id.rank);
      const bool up = node.state == NodeView::State::answering;
      out.add(node_up, labels, std::uint64_t{up ? 1U : 0U});
      if (node.state != NodeView::State::absent) {
        out.add(node_identity,
                fmt::format(R"({},host={},pid="{}")", labels, label_value(node.host), node.pid),
                std::uint64_t{1});
      }
      if (up) {
        expose_report(out, labels, node.report);
      }
    }
  }
  return out.text();
}

}  // namespace pushmesh::monitor

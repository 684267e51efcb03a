#include <nlohmann/json.hpp>

#include "base/text.h"
#include "monitor/overview.h"

namespace pushmesh::monitor {
namespace {

using Json = nlohmann::ordered_json;

/// Names can hold any bytes, and JSON only UTF-8.
Json text_json(std::string_view text) {
  std::string valid;
  while (!text.empty()) {
    const Character next = first_character(text);
    const std::string_view bytes = text.substr(0, next.size);
    valid += next.valid ? std::string(bytes) : printable(bytes);
    text.remove_prefix(next.size);
  }
  return valid;
}

Json text_or_null(std::string_view text) { return text.empty() ? Json() : text_json(text); }

/// In ASCII, so that no character can steer a terminal.
std::string dump(const Json& value) { return value.dump(-1, ' ', true); }

Json json_list(const auto& items, const auto& convert) {
  Json list = Json::array();
  for (const auto& item : items) {
    list.push_back(convert(item));
  }
  return list;
}

Json id_json(NodeId id) {
  return {{"role", role_name(id.role)}, {"rank", id.rank < 0 ? Json() : Json(id.rank)}};
}

Json with_id(NodeId id, const Json& members) {
  Json object = id_json(id);
  object.update(members);
  return object;
}

Json wait_json(const Wait& wait) {
  return {{"operation", text_json(wait.verb)},
          {"name", text_json(wait.name)},
          {"seconds", seconds_of(wait.age)},
          {"waits_for", json_list(wait.nodes, id_json)},
          {"reason", text_json(wait.reason)}};
}

Json operations_json(const Overview& overview, const NodeView& node) {
  auto gain = node.gain.tallies.begin();
  return json_list(node.report.tallies, [&](const Tally& tally) -> Json {
    return {{"operation", text_json(tally.verb)},
            {"ended", tally.ended},
            {"failed", tally.failed},
            {"per_second", overview.rate((gain++)->ended)}};
  });
}

Json links_json(const Overview& overview, const NodeView& node) {
  auto gain = node.gain.links.begin();
  return json_list(node.report.links, [&](const Traffic& link) {
    const Traffic& gained = *gain++;
    return with_id(link.peer, {{"transport", text_json(link.transport)},
                               {"state", link_states.at(static_cast<std::size_t>(link.state))},
                               {"sent_bytes", link.sent},
                               {"received_bytes", link.received},
                               {"sent_bytes_per_second", overview.rate(gained.sent)},
                               {"received_bytes_per_second", overview.rate(gained.received)}});
  });
}

Json node_json(const Overview& overview, const NodeView& node) {
  const bool absent = node.state == NodeView::State::absent;
  return with_id(node.id, {{"state", node_states.at(static_cast<std::size_t>(node.state))},
                           {"host", absent ? Json() : text_json(node.host)},
                           {"pid", absent ? Json() : Json(node.pid)},
                           {"fate", text_or_null(node.fate)},
                           {"operations", operations_json(overview, node)},
                           {"links", links_json(overview, node)},
                           {"pending", node.report.pending},
                           {"oldest", json_list(node.report.waits, wait_json)}});
}

Json exchanges_json(const Exchanges& server) {
  Json means;
  for (std::size_t stage = 0; stage < exchange_stages; ++stage) {
    means[std::string(stage_names.at(stage))] = server.mean(static_cast<Stage>(stage));
  }
  return with_id(server.node, {{"count", server.count}, {"mean_seconds", means}});
}

Json straggler_json(const Straggler& straggler) {
  return with_id(straggler.id, {{"stage", straggler.stage},
                                {"seconds", straggler.seconds},
                                {"evidence", text_json(straggler.evidence)}});
}

Json team_json(const Overview& overview, const TeamView& team) {
  const auto convert = [&](const NodeView& node) { return node_json(overview, node); };
  return {{"name", text_json(team.facts.name)},
          {"assembled", team.facts.assembled},
          {"workers", team.facts.workers},
          {"servers", team.facts.servers},
          {"missing", text_or_null(team.facts.missing)},
          {"nodes", json_list(team.nodes, convert)},
          {"exchanges", json_list(team.servers, exchanges_json)},
          {"stragglers", json_list(team.stragglers, straggler_json)}};
}

}  // namespace

std::string as_json(const Overview& overview) {
  const auto convert = [&](const TeamView& team) { return team_json(overview, team); };
  return dump({{"seconds", overview.seconds},
               {"metrics", text_or_null(overview.metrics)},
               {"teams", json_list(overview.teams, convert)}});
}

std::string json_string(std::string_view text) { return dump(text_json(text)); }

}  // namespace pushmesh::monitor

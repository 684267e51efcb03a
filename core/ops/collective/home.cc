#include "ops/collective/home.h"

#include <algorithm>

#include "ops/collective/judge.h"

namespace pushmesh::collective {

Home::Home(Mesh& mesh, Verdicts& verdicts, const Company& company)
    : mesh_(mesh), verdicts_(verdicts), company_(company) {}

Home::Table& Home::table_of(const std::shared_ptr<const Group>& group) {
  Table& table = tables_[group->id];
  if (!table.group) {
    table.group = group;
    table.joins.resize(group->ranks.size());
    for (int member = 0; member < group->size(); ++member) {
      table.depleted = table.depleted || absent(table, member);
    }
  }
  return table;
}

Home::Round& Home::round_for(Table& table, int member, std::string_view name, bool join) {
  const std::uint64_t generation = table.joins[member];
  for (const auto& round : table.rounds) {
    if (!round->calls[member].present() && round->generation == generation && round->join == join &&
        round->name == name) {
      return *round;
    }
  }
  // Calls that wait are bounded by their members. Failed ones that nobody came for must not pile
  // up.
  if (table.rounds.size() >= max_pending * table.joins.size()) {
    const auto stale =
        std::ranges::find_if(table.rounds, [](const auto& round) { return !round->failure.ok(); });
    if (stale == table.rounds.end()) {
      fail_malformed("too many collectives are pending");
    }
    table.rounds.erase(stale);
  }
  Round& round = *table.rounds.emplace_back(spares_.take());
  if (!round.name.empty() || !name.empty()) {
    round.name = name;
  }
  round.join = join;
  round.generation = generation;
  round.calls.resize(table.joins.size());
  for (Description& call : round.calls) {
    call.ticket = 0;
  }
  round.failure = {};
  round.since = mesh_.moment();
  round.next_warning = round.since + stall_warning;
  round.reported = false;
  return round;
}

void Home::announce(const std::shared_ptr<const Group>& group, std::string_view name,
                    const Description& call, const Status& cause) {
  Table& table = table_of(group);
  const int member = group->index_of(mesh_.self().rank);
  Round& round = round_for(table, member, name, call.kind == Kind::join);
  round.calls[member] = call;
  on_call(table, round, member, cause);
}

void Home::on_announce(const Channel& from, Reader& body) {
  const auto id = body.fixed<std::uint64_t>();
  Table& table = id == 0 ? table_of(company_.everyone())
                         : table_of(Group::read(body, id, mesh_.roster().workers));
  const int member = table.group->index_of(from.id().rank);
  const std::string_view name = body.text();
  const bool join = body.fixed<std::uint8_t>() != 0;
  if (member < 0 || name.size() > max_name ||
      std::ranges::count(table.group->homes(), mesh_.self().rank) == 0) {
    fail_malformed("a collective was announced to the wrong node");
  }
  Round& round = round_for(table, member, name, join);
  Description& call = round.calls[member];
  call.read(body);
  if (!call.present() || call.kind > Kind::join || join != (call.kind == Kind::join) ||
      (call.carried && call.kind != Kind::allreduce)) {
    call.ticket = 0;
    fail_malformed("a collective is not described");
  }
  // The last call to arrive is reduced straight from its message.
  if (!on_call(table, round, member, call.given_up ? read_status(body) : Status())) {
    call.keep_payload();
  }
}

/// Returns whether the round is over.
bool Home::on_call(Table& table, Round& round, int member, const Status& cause) {
  round.reported = false;
  if (!round.failure.ok()) {
    verdicts_.on_refused(*table.group, table.group->ranks[member], round.calls[member].ticket,
                         round.failure);
  } else if (cause.code() == Code::peer_lost) {
    fail_round(table, round, cause);
  }
  if (!round.join) {
    if (mesh_.journal().timing()) {
      mesh_.journal().note_arrival({Role::worker, table.group->ranks[member]}, round.since,
                                   mesh_.moment());
    }
    return settle(table, round);
  }
  ++table.joins[member];
  settle_all(table);
  return true;
}

void Home::settle_all(Table& table) {
  for (std::size_t index = 0; index < table.rounds.size();) {
    index += settle(table, *table.rounds[index]) ? 0 : 1;
  }
}

bool Home::expected(const Table& table, const Round& round, int member) {
  return !round.calls[member].present() && table.joins[member] <= round.generation;
}

bool Home::settle(Table& table, Round& round) {
  if (table.depleted) {
    check_members(table, round);
  }
  for (int member = 0; member < table.group->size(); ++member) {
    if (expected(table, round, member) && (!table.depleted || !absent(table, member))) {
      return false;
    }
  }
  if (!std::ranges::all_of(round.calls, &Description::present)) {
    check_joins(table, round);
  }
  const auto entry = std::ranges::find(table.rounds, &round, &std::unique_ptr<Round>::get);
  std::unique_ptr<Round> over = std::move(*entry);
  table.rounds.erase(entry);
  if (round.failure.ok() && std::ranges::any_of(round.calls, &Description::present)) {
    if (const Status verdict = judge(*table.group, round.calls); verdict.ok()) {
      verdicts_.on_agreed(*table.group, round.calls);
    } else {
      fail_round(table, round, verdict);
    }
  }
  spares_.give(std::move(over));
  return true;
}

/// A member whose join has failed may be at work again, so going on without it would lose its data.
void Home::check_joins(const Table& table, Round& round) {
  for (const auto& join : table.rounds) {
    if (join->join && join->generation == round.generation && !join->failure.ok()) {
      const Status& cause = join->failure;
      fail_round(
          table, round,
          {cause.code(),
           fmt::format("a join has failed: {}. Call join() to get back in step", cause.message()),
           cause.peer()});
    }
  }
}

void Home::check_members(const Table& table, Round& round) {
  if (!round.failure.ok() || std::ranges::none_of(round.calls, &Description::present)) {
    return;
  }
  const std::int32_t rank = company_.culprit([&](std::int32_t absentee) {
    const int member = table.group->index_of(absentee);
    const Channel& peer = company_.worker(absentee);
    return member >= 0 && (expected(table, round, member) || (peer.gone() && !peer.left_cleanly()));
  });
  if (rank < 0) {
    return;
  }
  if (const Channel& peer = company_.worker(rank); peer.gone() && company_.absent_by_choice(rank)) {
    fail_round(table, round,
               {Code::peer_lost,
                fmt::format("{} closed without calling it; {} had called it{}. If workers run "
                            "different numbers of steps, call join()",
                            peer.name(), who(table, round, true), others_pending(table, round)),
                peer.id()});
  } else {
    fail_round(table, round, company_.excuse(rank));
  }
}

void Home::fail_round(const Table& table, Round& round, const Status& cause) {
  if (!round.failure.ok()) {
    return;
  }
  round.failure = cause;
  for (int member = 0; member < table.group->size(); ++member) {
    if (round.calls[member].present()) {
      verdicts_.on_refused(*table.group, table.group->ranks[member], round.calls[member].ticket,
                           cause);
    }
  }
}

bool Home::poison(std::int32_t rank, Ticket ticket, const Status& cause) {
  for (auto& [id, table] : tables_) {
    const int member = table.group->index_of(rank);
    for (std::size_t index = 0; member >= 0 && index < table.rounds.size(); ++index) {
      if (Round& round = *table.rounds[index];
          ticket != 0 && round.calls[member].ticket == ticket) {
        fail_round(table, round, cause);
        return true;
      }
    }
  }
  return false;
}

void Home::on_absence(std::int32_t rank) {
  for (auto& [id, table] : tables_) {
    if (table.group->index_of(rank) >= 0) {
      table.depleted = true;
      settle_all(table);
    }
  }
}

std::vector<NodeId> Home::members(const Table& table, const Round& round, bool called) {
  std::vector<NodeId> nodes;
  for (int member = 0; member < table.group->size(); ++member) {
    if (called ? round.calls[member].present() : expected(table, round, member)) {
      nodes.push_back({Role::worker, table.group->ranks[member]});
    }
  }
  return nodes;
}

std::string Home::who(const Table& table, const Round& round, bool called) {
  return to_string(members(table, round, called));
}

std::string Home::title(const Round& round) {
  const auto call = std::ranges::find_if(round.calls, &Description::present);
  const char* kind = call == round.calls.end() ? "a collective" : kind_name(call->kind);
  return round.name.empty() ? kind : fmt::format("{} \"{}\"", kind, round.name);
}

std::string Home::others_pending(const Table& table, const Round& round) {
  constexpr std::size_t most = 8;
  // Those of other members come first, since one of them is likely to be the misspelt twin.
  const int caller = first_present(round.calls);
  std::vector<const Round*> others;
  for (const auto& other : table.rounds) {
    if (other.get() != &round) {
      others.push_back(other.get());
    }
  }
  std::ranges::stable_partition(
      others, [&](const Round* other) { return !other->calls[caller].present(); });
  std::string text;
  for (const Round* other : std::span(others).first(std::min(most, others.size()))) {
    text += fmt::format("{}{} from {}", text.empty() ? "" : "; ", title(*other),
                        who(table, *other, true));
  }
  if (others.size() > most) {
    text += fmt::format("; and {} more", others.size() - most);
  }
  return text.empty() ? text : fmt::format(" (also unmatched: {})", text);
}

std::string Home::awaited(const Table& table, const Round& round) {
  return fmt::format("{} to call it{}", who(table, round, false), others_pending(table, round));
}

std::pair<const Home::Table*, const Home::Round*> Home::find(std::int32_t rank,
                                                             Ticket ticket) const {
  for (const auto& [id, table] : tables_) {
    const int member = table.group->index_of(rank);
    for (const auto& round : table.rounds) {
      if (member >= 0 && round->calls[member].ticket == ticket) {
        return {&table, round.get()};
      }
    }
  }
  return {};
}

std::string Home::awaited_by(std::int32_t rank, Ticket ticket) const {
  const auto [table, round] = find(rank, ticket);
  return round != nullptr ? awaited(*table, *round) : "";
}

std::vector<NodeId> Home::absent_from(std::int32_t rank, Ticket ticket) const {
  const auto [table, round] = find(rank, ticket);
  return round != nullptr ? members(*table, *round, false) : std::vector<NodeId>();
}

void Home::on_tick() {
  std::erase_if(tables_, [](const auto& entry) {
    const auto& [id, table] = entry;
    return id != 0 && table.rounds.empty() &&
           std::ranges::min(table.joins) == std::ranges::max(table.joins);
  });
  // Describing a round takes a look at all the others, so only the oldest few are described a tick.
  int budget = 16;
  for (auto& [id, table] : tables_) {
    const Group& group = *table.group;
    for (const auto& round : table.rounds) {
      const int caller = first_present(round->calls);
      if (!round->failure.ok() || caller == group.size() || budget == 0) {
        continue;
      }
      // Of several homes the first that has called speaks. A join is expected to wait.
      if (mesh_.now() >= round->next_warning && !round->join &&
          (group.has_one_home() || group.ranks[caller] == mesh_.self().rank)) {
        --budget;
        round->next_warning = mesh_.now() + stall_warning;
        mesh_.log()(LogLevel::warning, "{} has waited {:.0f} s for {}", title(*round),
                    to_seconds(mesh_.now() - round->since), awaited(table, *round));
      } else if (group.has_one_home() && !std::exchange(round->reported, true)) {
        --budget;
        const std::string text = awaited(table, *round);
        for (int member = 1; member < group.size(); ++member) {
          if (const Description& call = round->calls[member]; call.present()) {
            send_note(company_.worker(group.ranks[member]), Message::report, call.ticket,
                      as_bytes(text));
          }
        }
      }
    }
  }
}

}  // namespace pushmesh::collective

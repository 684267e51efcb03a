// The part of Coordinator that says what a round waits for.
#include <algorithm>
#include <ranges>

#include "base/text.h"
#include "ops/collective/coordinator.h"

namespace pushmesh::collective {
namespace {

/// A hint about other calls lists so many, of so many that it looks at.
constexpr std::size_t most_hints = 8;
constexpr std::size_t most_examined = 256;

}  // namespace

std::vector<NodeId> Coordinator::members(const Round& round, bool called) const {
  const Group& group = *round.of.table->group;
  std::vector<NodeId> nodes;
  for (int member = 0; member < group.size(); ++member) {
    if (called ? round.calls[member].present() : expected(round, member)) {
      nodes.push_back(members_.id_at(group.ranks[member]));
    }
  }
  return nodes;
}

std::string Coordinator::title(const Round& round) {
  const auto call = std::ranges::find_if(round.calls, &Description::present);
  const char* kind = call == round.calls.end() ? "a collective" : kind_name(call->kind);
  return round.of.name().empty() ? kind : fmt::format("{} \"{}\"", kind, round.of.name());
}

/// The latest names that others have given up, and that the first caller of `round` has not called.
std::vector<std::string> Coordinator::lately_abandoned(const Round& round) const {
  const Group& group = *round.of.table->group;
  const int caller = std::min(first_present(round.calls), group.size() - 1);
  std::vector<std::string> hints;
  auto of = abandoned_.rbegin();
  for (std::size_t seen = 0; seen < most_hints && of != abandoned_.rend(); ++seen, ++of) {
    const Series& series = of->series();
    if (of->table == round.of.table && series.last == nullptr &&
        series.callers[caller].calls < series.opened) {
      std::vector<NodeId> callers;
      for (int member = 0; member < group.size(); ++member) {
        if (series.callers[member].calls == series.opened) {
          callers.push_back({Role::worker, group.ranks[member]});
        }
      }
      hints.push_back(fmt::format("\"{}\" from {}, given up", of->name(), to_string(callers)));
    }
  }
  return hints;
}

std::string Coordinator::others_pending(const Round& round) const {
  const std::list<Round>& rounds = round.of.table->rounds;
  std::vector<const Round*> others;
  for (auto other = rounds.begin(); other != rounds.end() && others.size() < most_examined;
       ++other) {
    if (&*other != &round) {
      others.push_back(&*other);
    }
  }
  // Those of other members come first, since one of them is likely to be the misspelt twin.
  const int caller = std::min(first_present(round.calls), round.of.table->group->size() - 1);
  std::ranges::stable_partition(
      others, [&](const Round* other) { return !other->calls[caller].present(); });
  others.resize(std::min(most_hints, others.size()));
  std::string text;
  for (const Round* other : others) {
    append_item(text, fmt::format("{} from {}", title(*other), to_string(members(*other, true))),
                "; ");
  }
  if (rounds.size() - 1 > others.size()) {
    text += fmt::format("; and {} more", rounds.size() - 1 - others.size());
  }
  for (const std::string& hint : lately_abandoned(round)) {
    append_item(text, hint, "; ");
  }
  return text.empty() ? text : fmt::format(" (also unmatched: {})", text);
}

std::string Coordinator::awaited(const Round& round) const {
  const std::string missing = to_string(members(round, false));
  return round.of.table->group->scoped()
             ? missing
             : fmt::format("{} to call it{}", missing, others_pending(round));
}

std::string Coordinator::awaited_by(std::int32_t rank, Ticket ticket) {
  const Round* round = find(rank, ticket);
  return round != nullptr ? awaited(*round) : "";
}

std::vector<NodeId> Coordinator::absent_from(std::int32_t rank, Ticket ticket) {
  const Round* round = find(rank, ticket);
  return round != nullptr ? members(*round, false) : std::vector<NodeId>();
}

void Coordinator::report_stalls() {
  int budget = 16;  // Of a crowd, only the oldest few are described in a tick.
  for (auto& [id, table] : tables_) {
    const Group& group = *table.group;
    for (Round& round : table.rounds) {
      const int caller = first_present(round.calls);
      if (budget == 0) {
        return;
      }
      if (caller == group.size()) {
        continue;
      }
      // Of several coordinators the first that has called speaks. A join is expected to wait.
      if (context_.now() >= round.next_warning && !round.of.join() &&
          (group.has_one_coordinator() || group.ranks[caller] == context_.self().rank)) {
        --budget;
        round.next_warning = context_.now() + stall_warning;
        context_.log()(LogLevel::warning, "{} has waited {:.0f} s for {}", title(round),
                       to_seconds(context_.now() - round.since), awaited(round));
      } else if (group.has_one_coordinator() && !std::exchange(round.reported, true)) {
        --budget;
        const std::string text = awaited(round);
        for (int member = 1; member < group.size(); ++member) {
          if (const Description& call = round.calls[member]; call.present()) {
            send_note(members_.at(group.ranks[member]), Message::report, call.ticket,
                      as_bytes(text));
          }
        }
      }
    }
  }
}

}  // namespace pushmesh::collective

// The part of Negotiator that finds out, and says, what a round waits for.
//
// A worker sees only that some block's summary is late. So once a round has waited for a tick, a
// roll of the missing members goes ahead of the summaries, along the same edges.
#include <algorithm>

#include "base/text.h"
#include "ops/collective/negotiator.h"

namespace pushmesh::collective {
namespace {

/// A hint about other calls lists so many, of so many that it looks at.
constexpr std::size_t most_hints = 8;
constexpr std::size_t most_examined = 256;
constexpr std::size_t no_roll = SIZE_MAX;

std::vector<NodeId> nodes_of(const Group& group, std::span<const int> members) {
  std::vector<NodeId> nodes;
  for (const int member : members) {
    nodes.push_back({Role::worker, group.ranks[member]});
  }
  return nodes;
}

void make_set(std::vector<int>& members) {
  std::ranges::sort(members);
  members.erase(std::unique(members.begin(), members.end()), members.end());
}

}  // namespace

/// Of the block that this worker has after so many steps.
Negotiator::Roll Negotiator::roll_of(const Round& round, std::size_t steps) {
  const Table& table = *round.of.table;
  const Butterfly& butterfly = table.butterfly;
  Roll roll;
  const int edges = steps == 0 ? 0 : butterfly.steps()[steps - 1].last_in;
  for (int index = 0; index <= edges; ++index) {
    const Part& part = round.parts[index];
    const Butterfly::Edge source =
        index == 0 ? Butterfly::Edge{butterfly.self(), true} : butterfly.inbound()[index - 1];
    if (part.here) {
      // A list that is malformed fails the round when it is merged, or when it ends.
      attempt([&] {
        for (Reader in(part.summary.fields[Summary::joined]); in.left() != 0;) {
          roll.joined.push_back(static_cast<int>(in.varint(table.group->size() - 1)));
        }
      });
    } else if (source.single) {
      roll.missing.push_back(source.member);
    } else if (part.roll) {
      roll.missing.insert(roll.missing.end(), part.roll->missing.begin(), part.roll->missing.end());
      roll.joined.insert(roll.joined.end(), part.roll->joined.begin(), part.roll->joined.end());
    } else {
      roll.complete = false;
    }
  }
  make_set(roll.missing);
  make_set(roll.joined);
  return roll;
}

/// Each step's first roll goes as soon as it is known. Members that call later are `updates`.
void Negotiator::send_rolls(Round& round, bool updates) {
  const auto steps = round.of.table->butterfly.steps();
  if (!round.rolling) {
    round.rolls_sent.assign(steps.size(), no_roll);
    round.rolling = true;
  }
  for (std::size_t index = round.steps_sent; index < steps.size(); ++index) {
    if (round.rolls_sent[index] != no_roll && !updates) {
      continue;
    }
    const Roll roll = roll_of(round, index);
    if (!roll.complete) {
      return;
    }
    if (std::exchange(round.rolls_sent[index], roll.missing.size()) == roll.missing.size()) {
      continue;
    }
    const std::size_t bound =
        2 * max_varint_size + members_bound(roll.missing) + members_bound(roll.joined);
    for (int edge = steps[index].first_out; edge < steps[index].last_out; ++edge) {
      send(round.of, edge, Message::roll, bound, false, [&](Writer& out) {
        out.varint(round.number - round.of.outbound(edge).count);
        out.fixed(round.kind.value_or(Kind::send));
        write_members(out, roll.missing);
        write_members(out, roll.joined);
      });
    }
  }
}

void Negotiator::on_roll(const SeriesRef& of, int edge, Reader& body) {
  const int members = of.table->group->size();
  const std::uint64_t offset = body.varint(std::uint64_t{1} << 48);
  const auto kind = body.fixed<Kind>();
  Roll roll{read_members(body, members), read_members(body, members)};
  if (Round* round = find(of, of.series().cursors[1 + edge].count + offset)) {
    round->parts[1 + edge].roll = std::move(roll);
    round->kind = round->kind || kind > Kind::join ? round->kind : kind;
    // A worker that has joined is about to answer, and must not call itself missing.
    if (advance(*round) && (round->parts[0].here || of.generation() >= of.table->joins)) {
      send_rolls(*round, false);
    }
  }
}

std::vector<NodeId> Negotiator::callers(const Round& round) {
  const Group& group = *round.of.table->group;
  const Roll roll = roll_of(round, round.merged.size());
  std::vector<int> members;
  for (int member = 0; roll.complete && member < group.size(); ++member) {
    if (!std::ranges::binary_search(roll.missing, member) &&
        !std::ranges::binary_search(roll.joined, member)) {
      members.push_back(member);
    }
  }
  for (const Part& part : round.parts) {
    if (part.here && part.summary.first.member >= 0) {
      members.push_back(part.summary.first.member);
    }
  }
  make_set(members);
  return nodes_of(group, members);
}

std::string Negotiator::title(const Round& round) {
  std::optional<Kind> kind = round.kind;
  for (const Part& part : round.parts) {
    const Bytes digest = part.here ? part.summary.fields[Summary::digest] : Bytes();
    if (!kind && !digest.empty() && static_cast<Kind>(digest[0]) <= Kind::join) {
      kind = static_cast<Kind>(digest[0]);
    }
  }
  const char* verb = kind ? kind_name(*kind) : "a collective";
  return round.of.name().empty() ? verb : fmt::format("{} \"{}\"", verb, round.of.name());
}

std::string Negotiator::others_pending(const Round& round) const {
  const std::list<Round>& rounds = round.of.table->rounds;
  std::vector<const Round*> others;
  for (auto other = rounds.begin(); other != rounds.end() && others.size() < most_examined;
       ++other) {
    if (&*other != &round) {
      others.push_back(&*other);
    }
  }
  // Those of other members come first, since one of them is likely to be the misspelt twin.
  std::ranges::stable_partition(others, [](const Round* other) { return !other->parts[0].here; });
  others.resize(std::min(most_hints, others.size()));
  std::string text;
  for (const Round* other : others) {
    const std::vector<NodeId> called = callers(*other);
    append_item(text, title(*other) + (called.empty() ? "" : " from " + to_string(called)), "; ");
  }
  if (rounds.size() - 1 > others.size()) {
    text += fmt::format("; and {} more", rounds.size() - 1 - others.size());
  }
  auto of = abandoned_.rbegin();
  for (std::size_t seen = 0; seen < most_hints && of != abandoned_.rend(); ++seen, ++of) {
    const Series& series = of->series();
    if (of->table == round.of.table && series.cursors[0].count < series.opened &&
        series.last == nullptr && series.failure.code() != Code::peer_lost) {
      append_item(
          text,
          fmt::format("\"{}\" from {}, given up", of->name(), to_string(series.failure.peer())),
          "; ");
    }
  }
  return text.empty() ? text : fmt::format(" (also unmatched: {})", text);
}

std::string Negotiator::awaited(const Round& round) const {
  const Roll roll = roll_of(round, round.merged.size());
  const std::string missing = to_string(nodes_of(*round.of.table->group, roll.missing));
  return fmt::format("{} to call it{}",
                     missing.empty() ? "the other members"
                                     : missing + (roll.complete ? "" : ", and perhaps others,"),
                     others_pending(round));
}

std::string Negotiator::awaited_by(const Call& call) const {
  return call.round_ != nullptr ? awaited(*call.round_) : "the other members";
}

std::vector<NodeId> Negotiator::absent_from(const Call& call) const {
  const Round* round = call.round_;
  return round != nullptr
             ? nodes_of(*round->of.table->group, roll_of(*round, round->merged.size()).missing)
             : std::vector<NodeId>();
}

void Negotiator::report_stalls() {
  // Of a crowd, only the oldest few are looked into, or logged, in a tick.
  constexpr int most = 16;
  int warnings = most;
  for (auto& [id, table] : tables_) {
    int called = table.butterfly.one_step() ? most : 0;
    int uncalled = called;
    for (Round& round : table.rounds) {
      int& seen = round.parts[0].here ? called : uncalled;
      if (const bool oldest = seen++ < most;
          round.rolling ? std::exchange(round.changed, false) : oldest) {
        send_rolls(round, true);
      }
      // The first member that has called speaks. A join is expected to wait.
      if (context_.now() >= round.next_warning && round.call != nullptr && !round.of.join() &&
          warnings != 0) {
        --warnings;
        round.next_warning = context_.now() + stall_warning;
        if (callers(round).front() == context_.self()) {
          context_.log()(LogLevel::warning, "{} has waited {:.0f} s for {}", title(round),
                         to_seconds(context_.now() - round.since), awaited(round));
        }
      }
    }
  }
}

}  // namespace pushmesh::collective

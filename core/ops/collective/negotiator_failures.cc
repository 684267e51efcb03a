// The part of Negotiator that fails rounds, and keeps the members in step afterwards.
#include <algorithm>

#include "ops/collective/negotiator.h"

namespace pushmesh::collective {

const Status& Negotiator::Series::failure_of(std::uint64_t round) const {
  const auto found =
      std::ranges::find(earlier_failures, round, &std::pair<std::uint64_t, Status>::first);
  return found != earlier_failures.end() ? found->second : failure;
}

void Negotiator::Series::set_aside_failure() {
  constexpr std::size_t most = 16;
  const std::uint64_t passed = std::ranges::min(cursors, {}, &Cursor::count).count;
  std::erase_if(earlier_failures, [&](const auto& each) { return each.first < passed; });
  if (!failure.ok() && failed_round >= passed && earlier_failures.size() < most) {
    earlier_failures.emplace_back(failed_round, failure);
  }
}

std::uint64_t Negotiator::Series::end_of_failures(const Cursor& cursor) const {
  return cursor.next != nullptr ? cursor.next->number : opened;
}

/// A member that has closed or regrouped may have finished the round first. Then it has sent all
/// its summaries, and has had this worker's.
Status Negotiator::check_members(const Round& round) const {
  const Table& table = *round.of.table;
  const auto owes_summary = [&](int member) {
    const auto edges = table.butterfly.inbound();
    for (std::size_t edge = 0; edge < edges.size(); ++edge) {
      if (edges[edge].member == member && !round.parts[1 + edge].here) {
        return true;
      }
    }
    return false;
  };
  const std::int32_t rank = members_.culprit([&](std::int32_t absentee) {
    const int member = table.group->index_of(absentee);
    const Peer& peer = members_.at(absentee);
    return member >= 0 &&
           (!round.in_time || owes_summary(member) || (peer.gone() && !peer.left_cleanly()));
  });
  if (rank < 0) {
    return {};
  }
  const Peer& peer = members_.at(rank);
  if (!peer.gone() || !members_.absent_by_choice(rank)) {
    return members_.absence_status(rank);
  }
  const std::vector<NodeId> called = callers(round);
  return {Code::peer_lost,
          fmt::format("{} closed without calling it; {} had called it{}. If workers run different "
                      "numbers of steps, call join()",
                      peer.name(), called.empty() ? "others" : to_string(called),
                      others_pending(round)),
          peer.id()};
}

void Negotiator::withdraw(Call& call, const Status& cause) {
  if (Round* round = std::exchange(call.round_, nullptr)) {
    const SeriesRef of = round->of;
    round->call = nullptr;
    fail_round(*round, cause);
    Table& table = *of.table;
    review(of);
    skip_oldest(table);
  }
}

void Negotiator::on_failure(const SeriesRef& of, int edge, Reader& body) {
  Cursor& cursor = of.series().cursors[1 + edge];
  const std::int64_t offset = body.signed_varint();
  const Status cause = read_cause(body);
  Round* round = nullptr;
  if (offset == 0) {
    round = pass(of, cursor);
  } else if (offset >= -static_cast<std::int64_t>(cursor.count)) {
    // An earlier one ended here before its name was last forgotten.
    round = find(of, cursor.count + static_cast<std::uint64_t>(offset));
  }
  if (round != nullptr) {
    fail_round(*round, cause);
  }
}

/// The series stays, for the caller to review().
void Negotiator::fail_round(Round& round, const Status& cause) {
  const SeriesRef of = round.of;
  Table& table = *of.table;
  note_failure(of, round.number, cause);
  if (of.join() && round.parts[0].here) {
    table.failed_joins = std::max(table.failed_joins, of.generation() + 1);
    table.join_failure = cause;
  }
  unlink(round);
  if (round.call != nullptr) {
    round.call->on_refused(cause);
  }
  for (int edge = 0; edge < std::ssize(table.butterfly.outbound()); ++edge) {
    send_failure(of, edge, round.number, cause);
    pass_failures(of, edge);
  }
}

void Negotiator::send_failure(const SeriesRef& of, int edge, std::uint64_t number,
                              const Status& cause) {
  Cursor& cursor = of.outbound(edge);
  send(of, edge, Message::failure, max_varint_size + status_bound(cause), true, [&](Writer& out) {
    out.signed_varint(static_cast<std::int64_t>(number - cursor.count));
    write_status(out, cause);
  });
  cursor.count += number == cursor.count ? 1 : 0;
}

/// Rounds that failed before their turn on an edge are told again when it comes, to be counted.
void Negotiator::pass_failures(const SeriesRef& of, int edge) {
  const Series& series = of.series();
  for (const Cursor& cursor = of.outbound(edge); cursor.count < series.end_of_failures(cursor);) {
    send_failure(of, edge, cursor.count, series.failure_of(cursor.count));
  }
}

void Negotiator::note_failure(const SeriesRef& of, std::uint64_t round, const Status& cause) {
  // A full message is as large as all else that is kept of a name.
  constexpr std::size_t most_in_full = 1024;
  const bool in_full = abandoned_.size() < most_in_full || cause.code() == Code::peer_lost;
  if (!in_full &&
      (brief_failure_.code() != cause.code() || brief_failure_.peer() != cause.peer())) {
    const std::string who = cause.peer().role == Role::none ? "a worker" : to_string(cause.peer());
    brief_failure_ = {cause.code(), who + " gave it up before this call", cause.peer()};
  }
  Series& series = of.series();
  if (abandoned_.size() < most_in_full) {
    // Without the memory for it, a late call gets the newer cause.
    attempt([&] { series.set_aside_failure(); });
  }
  series.failure = in_full ? cause : brief_failure_;
  series.failed_round = round;
  series.failed_at = of.table->failures += of.skippable() ? 1 : 0;
  if (Abandoned& own = of.table->abandoned; series.listed) {
    abandoned_.splice(abandoned_.end(), abandoned_, series.listed->first);
    own.splice(own.end(), own, series.listed->second);
  }
}

bool Negotiator::forget_if_in_step(const SeriesRef& of) {
  Table& table = *of.table;
  Series& series = of.series();
  if (series.last != nullptr) {
    return false;
  }
  const auto edges = table.butterfly.inbound();
  for (std::size_t index = 0; index < series.cursors.size(); ++index) {
    const bool inbound = index >= 1 && index <= edges.size();
    if (series.cursors[index].count != series.opened &&
        !(inbound && members_.absent(table.group->ranks[edges[index - 1].member]))) {
      return false;
    }
  }
  unlist(of);
  if (of.table == recent_.table && of.entry == recent_.entry) {
    recent_ = {};
  }
  series.failure = {};
  series.earlier_failures.clear();
  spare_series_.give(table.series.extract(of.entry));
  return true;
}

bool Negotiator::SeriesRef::skippable() const {
  return !join() && (!table->group->standing() || !name().empty());
}

void Negotiator::review_failed(const SeriesRef& of) {
  if (forget_if_in_step(of)) {
    return;
  }
  Series& series = of.series();
  if (!series.listed && of.skippable() &&
      series.cursors[0].count < series.end_of_failures(series.cursors[0])) {
    Abandoned places(2, of);
    series.listed = {places.begin(), std::next(places.begin())};
    abandoned_.splice(abandoned_.end(), places, places.begin());
    of.table->abandoned.splice(of.table->abandoned.end(), places);
  }
}

void Negotiator::unlist(const SeriesRef& of) {
  if (const auto places = std::exchange(of.series().listed, std::nullopt)) {
    abandoned_.erase(places->first);
    of.table->abandoned.erase(places->second);
  }
}

void Negotiator::skip_oldest(Table& table) {
  const auto too_old = [&] {
    return !table.abandoned.empty() &&
           table.failures - table.abandoned.front().series().failed_at >= max_abandoned;
  };
  while (too_old() || abandoned_.size() > max_abandoned) {
    const SeriesRef of = too_old() ? table.abandoned.front() : abandoned_.front();
    Series& series = of.series();
    series.cursors[0].count = series.end_of_failures(series.cursors[0]);
    unlist(of);
    // Otherwise it waits for a neighbour or a pending round, and is reviewed then.
    forget_if_in_step(of);
  }
}

}  // namespace pushmesh::collective

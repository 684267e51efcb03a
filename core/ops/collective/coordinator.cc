#include "ops/collective/coordinator.h"

#include <algorithm>

namespace pushmesh::collective {

Coordinator::Coordinator(Context& context, Outcomes& outcomes, const StandingGroups& groups)
    : context_(context), outcomes_(outcomes), members_(context.members()), groups_(groups) {}

Coordinator::Table& Coordinator::table_of(const std::shared_ptr<const Group>& group) {
  if (recent_.table != nullptr && recent_.table->group->id == group->id) {
    return *recent_.table;
  }
  Table& table = tables_[group->id];
  if (!table.group) {
    table.joins.resize(group->ranks.size());
    table.barriers.resize(group->scoped() ? group->ranks.size() : 0);
    table.group = group;
    table.depleted =
        std::ranges::any_of(group->ranks, [&](std::int32_t rank) { return members_.absent(rank); });
  }
  return table;
}

void Coordinator::drop_recent() {
  if (const SeriesRef of = std::exchange(recent_, {}); of.table != nullptr) {
    forget_if_in_step(of);
  }
}

Coordinator::SeriesRef Coordinator::look_up(Table& table, const KeyView& key) {
  drop_recent();
  auto entry = table.series.lower_bound(key);
  if (entry == table.series.end() || key < entry->first) {
    auto node = spare_series_.take();
    node.key() = key;
    Series& series = node.mapped();
    series.callers.assign(table.joins.size(), {});
    series.opened = 0;
    entry = table.series.insert(entry, std::move(node));
  }
  recent_ = {&table, entry};
  return recent_;
}

/// Counts a member's call, and returns its round, or null if that has failed.
Coordinator::Round* Coordinator::place_call(const SeriesRef& of, int member) {
  Series::Caller& caller = of.series().callers[member];
  if (caller.calls == of.series().opened) {
    open_round(of);
  }
  Round* round = caller.next;
  if (round == nullptr || round->number != caller.calls) {
    round = nullptr;
  } else {
    caller.next = round->later;
  }
  ++caller.calls;
  return round;
}

void Coordinator::open_round(const SeriesRef& of) {
  Table& table = *of.table;
  if (table.rounds.size() >= max_pending * table.joins.size()) {
    fail_malformed("too many collectives are pending");
  }
  if (spare_rounds_.empty()) {
    spare_rounds_.emplace_back();
  }
  Round& round = spare_rounds_.front();
  round.calls.resize(table.joins.size());
  for (Description& call : round.calls) {
    call.ticket = 0;
  }
  index_.add(round);
  round.place = spare_rounds_.begin();
  table.rounds.splice(table.rounds.end(), spare_rounds_, round.place);

  Series& series = of.series();
  round.of = of;
  round.number = series.opened++;
  round.earlier = std::exchange(series.last, &round);
  round.later = nullptr;
  if (round.earlier != nullptr) {
    round.earlier->later = &round;
  }
  for (Series::Caller& caller : series.callers) {
    caller.next = caller.next == nullptr ? &round : caller.next;
  }
  round.since = context_.moment();
  round.next_warning = round.since + stall_warning;
}

void Coordinator::announce(const std::shared_ptr<const Group>& group, std::string_view name,
                           const Description& call, const Status& cause) {
  Table& table = table_of(group);
  const int member = group->index_of(members_.index_of(context_.self()));
  const SeriesRef of = series_of(table, {table.joins[member], call.kind == Kind::join, name});
  Round* round = place_call(of, member);
  if (round != nullptr) {
    round->calls[member] = call;
  }
  on_call(of, round, member, call.ticket, cause);
  if (abandoned_.size() > max_abandoned) {
    skip_oldest();
  }
}

void Coordinator::on_announce(const Peer& from, Reader& body) {
  const auto id = body.fixed<std::uint64_t>();
  if (id < Group::first_named && !groups_[id]) {
    fail_malformed("a barrier was announced to a node that is not in it");
  }
  Table& table = id < Group::first_named
                     ? table_of(groups_[id])
                     : table_of(Group::read(body, id, context_.roster().workers));
  const int member = table.group->index_of(members_.index_of(from.id()));
  const std::string_view name = body.text();
  const auto what = static_cast<CallForm>(body.fixed<std::uint8_t>());
  if (member < 0 || name.size() > max_name || what > CallForm::skip ||
      std::ranges::count(table.group->coordinators(), members_.index_of(context_.self())) == 0 ||
      (table.group->scoped() && (what != CallForm::call || !name.empty()))) {
    fail_malformed("a collective was announced to the wrong node");
  }
  if (what == CallForm::skip) {
    const std::uint64_t generation = table.joins[member] + body.varint(max_pending);
    const std::uint64_t count = body.varint(std::uint64_t{1} << 48);
    const SeriesRef of = series_of(table, {generation, false, name});
    skip(of, member, count);
    review(of);
  } else {
    const bool join = what == CallForm::join;
    const SeriesRef of = series_of(table, {table.joins[member], join, join ? "" : name});
    Round* round = place_call(of, member);
    Description& call = round != nullptr ? round->calls[member] : late_call_;
    call.read(body);
    if (!call.present() || call.kind > Kind::join || join != (call.kind == Kind::join) ||
        (call.eager && call.kind != Kind::allreduce) ||
        (table.group->scoped() && call.kind != Kind::barrier)) {
      call.ticket = 0;
      fail_malformed("a collective is not described");
    }
    try {
      // The last call to arrive is reduced straight from its message.
      if (on_call(of, round, member, call.ticket, call.given_up ? read_status(body) : Status())) {
        call.keep_payload();
      }
    } catch (const std::exception&) {
      if (!join && round != nullptr && round->index_entry.state != IndexEntry::State::absent) {
        end_round(*round, current_failure());  // It points into the message.
      }
      throw;
    }
  }
  if (abandoned_.size() > max_abandoned) {
    skip_oldest();
  }
}

/// Returns whether the round still waits.
bool Coordinator::on_call(SeriesRef of, Round* round, int member, Ticket ticket,
                          const Status& cause) {
  Table& table = *of.table;
  const std::int32_t rank = table.group->ranks[member];
  const bool join = of.join();
  bool waits = false;
  if (round == nullptr) {
    const Series& series = of.series();
    outcomes_.on_refused(*table.group, rank, ticket,
                         Status(series.failure_of(series.callers[member].calls - 1)));
  } else if (cause.code() == Code::peer_lost) {
    end_round(*round, cause);
  } else {
    index_.update(*round);
    if (table.group->scoped()) {
      auto entry = spare_tickets_.take();
      entry.value() = ticket;
      table.barriers[member].insert(std::move(entry));
    }
    round->reported = false;
    if (!join && context_.journal().timing()) {
      context_.journal().note_arrival(members_.id_at(rank), round->since, context_.moment());
    }
    waits = !join && !settle(*round);
  }
  if (join) {
    on_join(table, member);
  } else if (!waits) {
    review(of);
  }
  return waits;
}

void Coordinator::on_join(Table& table, int member) {
  ++table.joins[member];
  for (int other = 0; other < table.group->size(); ++other) {
    if (!absent(table, other) && table.joins[member] > table.joins[other] + max_pending) {
      fail_malformed("too many joins are unmatched");
    }
  }
  settle_all(table);
}

void Coordinator::settle_all(Table& table) {
  for (auto round = table.rounds.begin(); round != table.rounds.end();) {
    settle(*round++);
  }
  // Afterwards, since rounds look at the failures of joins.
  for (auto entry = table.series.begin(); entry != table.series.end();) {
    review({&table, entry++});
  }
}

/// Returns whether the round is over.
bool Coordinator::settle(Round& round) {
  const Table& table = *round.of.table;
  if (table.depleted || table.group->scoped()) {
    if (const Status loss = check_members(round); !loss.ok()) {
      end_round(round, loss);
      return true;
    }
  }
  int called = 0;
  for (int member = 0; member < table.group->size(); ++member) {
    if (expected(round, member)) {
      return false;
    }
    called += round.calls[member].present() ? 1 : 0;
  }
  Status outcome;
  if (called == 0) {
    outcome = {Code::internal, "its only call could not be read"};
  } else if (called < table.group->size()) {
    outcome = check_joins(round);
  }
  end_round(round, outcome.ok() ? validate(*table.group, round.calls) : outcome);
  return true;
}

/// It stays as it is until the next call, since no outcome opens a round.
void Coordinator::unlink(Round& round) {
  Series& series = round.of.series();
  for (Series::Caller& caller : series.callers) {
    caller.next = caller.next == &round ? round.later : caller.next;
  }
  (round.later != nullptr ? round.later->earlier : series.last) = round.earlier;
  if (round.earlier != nullptr) {
    round.earlier->later = round.later;
  }
  index_.remove(round);
  constexpr std::size_t most_spares = 128;
  if (spare_rounds_.size() >= most_spares) {
    spare_rounds_.pop_back();
  }
  spare_rounds_.splice(spare_rounds_.begin(), round.of.table->rounds, round.place);
}

/// The series stays, for the caller to review().
void Coordinator::end_round(Round& round, const Status& outcome) {
  const Table& table = *round.of.table;
  if (!outcome.ok()) {
    note_failure(round.of, round.number, outcome);
  }
  for (int member = 0; member < std::ssize(table.barriers); ++member) {
    put_in_order(round, member);
  }
  unlink(round);
  if (outcome.ok()) {
    outcomes_.on_agreed(*table.group, round.calls);
    return;
  }
  for (int member = 0; member < table.group->size(); ++member) {
    if (const Description& call = round.calls[member]; call.present()) {
      outcomes_.on_refused(*table.group, table.group->ranks[member], call.ticket, outcome);
    }
  }
}

const Status& Coordinator::Series::failure_of(std::uint64_t round) const {
  const auto found =
      std::ranges::find(earlier_failures, round, &std::pair<std::uint64_t, Status>::first);
  return found != earlier_failures.end() ? found->second : failure;
}

void Coordinator::Series::set_aside_failure() {
  constexpr std::size_t most = 16;
  const std::uint64_t passed = std::ranges::min(callers, {}, &Caller::calls).calls;
  std::erase_if(earlier_failures, [&](const auto& each) { return each.first < passed; });
  if (!failure.ok() && failed_round >= passed && earlier_failures.size() < most) {
    earlier_failures.emplace_back(failed_round, failure);
  }
}

void Coordinator::note_failure(const SeriesRef& of, std::uint64_t round, const Status& cause) {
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
  if (series.listed) {
    abandoned_.splice(abandoned_.end(), abandoned_, *series.listed);
  }
}

bool Coordinator::forget_if_in_step(const SeriesRef& of) {
  Table& table = *of.table;
  Series& series = of.series();
  if (series.last != nullptr) {
    return false;
  }
  for (int member = 0; member < table.group->size(); ++member) {
    if (series.callers[member].calls != series.opened && table.joins[member] <= of.generation() &&
        !absent(table, member)) {
      return false;
    }
  }
  if (series.listed) {
    abandoned_.erase(*series.listed);
    series.listed.reset();
  }
  if (is_recent(of)) {
    recent_ = {};
  }
  series.failure = {};
  series.earlier_failures.clear();
  spare_series_.give(table.series.extract(of.entry));
  return true;
}

/// Joins, and the unnamed calls of all workers, are never skipped: their series are few.
void Coordinator::review_failed(const SeriesRef& of) {
  if (forget_if_in_step(of)) {
    return;
  }
  if (Series& series = of.series();
      !series.listed && !of.join() && (!of.table->group->standing() || !of.name().empty())) {
    series.listed = abandoned_.insert(abandoned_.end(), of);
  }
}

void Coordinator::skip_oldest() {
  while (abandoned_.size() > max_abandoned) {
    const SeriesRef of = abandoned_.front();
    const Group& group = *of.table->group;
    Series& series = of.series();
    // An only coordinator speaks for all members.
    for (int member = 0; member < group.size(); ++member) {
      const Series::Caller& caller = series.callers[member];
      const std::uint64_t count =
          (caller.next != nullptr ? caller.next->number : series.opened) - caller.calls;
      const std::uint64_t joins = of.table->joins[member];
      if (count == 0 || joins > of.generation() ||
          (!group.has_one_coordinator() && group.ranks[member] != context_.self().rank)) {
        continue;
      }
      for (const std::int32_t rank : group.coordinators()) {
        if (rank != context_.self().rank) {
          send_skip(members_.at(rank), group, of.name(), of.generation() - joins, count);
        }
      }
      skip(of, member, count);
    }
    abandoned_.pop_front();
    series.listed.reset();
    // Otherwise it waits for other members' skips, or for a pending round, and is reviewed then.
    forget_if_in_step(of);
  }
}

/// The member has seen these rounds fail. Here they may be pending still, or not yet open.
void Coordinator::skip(const SeriesRef& of, int member, std::uint64_t count) {
  Series& series = of.series();
  Series::Caller& caller = series.callers[member];
  const std::uint64_t end = caller.calls + count;
  if (end > series.opened || (caller.next != nullptr && caller.next->number < end)) {
    const NodeId worker{Role::worker, of.table->group->ranks[member]};
    const Status cause(Code::remote_error,
                       to_string(worker) + " never called it, since another had given it up",
                       worker);
    while (caller.next != nullptr && caller.next->number < end) {
      end_round(*caller.next, cause);
    }
    note_failure(of, end - 1, cause);
    series.opened = std::max(series.opened, end);
  }
  caller.calls = end;
}

/// A member whose join has failed may be at work again, so going on without it would lose its data.
Status Coordinator::check_joins(const Round& round) {
  const SeriesMap& series = round.of.table->series;
  const auto join = series.find(KeyView{round.of.generation(), true, {}});
  if (join == series.end() || join->second.failure.ok()) {
    return {};
  }
  const Status& cause = join->second.failure;
  return {cause.code(),
          fmt::format("a join has failed: {}. Call join() to get back in step", cause.message()),
          cause.peer()};
}

Status Coordinator::check_members(const Round& round) const {
  const Group& group = *round.of.table->group;
  if (group.scoped() && group.id != PUSHMESH_SCOPE_WORKERS) {
    return group.disruption(members_);
  }
  const std::int32_t rank = members_.culprit([&](std::int32_t absentee) {
    const int member = group.index_of(absentee);
    const Peer& peer = members_.at(absentee);
    return member >= 0 && (expected(round, member) || (peer.gone() && !peer.left_cleanly()));
  });
  if (rank < 0) {
    return {};
  }
  const Peer& peer = members_.at(rank);
  if (!peer.gone() || !members_.absent_by_choice(rank) || group.scoped()) {
    return members_.absence_status(rank);
  }
  return {Code::peer_lost,
          fmt::format("{} closed without calling it; {} had called it{}. If workers run different "
                      "numbers of steps, call join()",
                      peer.name(), to_string(members(round, true)), others_pending(round)),
          peer.id()};
}

bool Coordinator::poison(std::int32_t rank, Ticket ticket, const Status& cause) {
  Round* round = find(rank, ticket);
  if (round != nullptr) {
    const SeriesRef of = round->of;
    if (const Group& group = *of.table->group; group.scoped()) {
      withdraw(*round, group.index_of(rank));
    } else {
      end_round(*round, cause);
    }
    review(of);
  }
  return round != nullptr;
}

void Coordinator::set_ticket(Round& round, int member, Ticket ticket) {
  index_.remove(round);
  round.calls[member].ticket = ticket;
  round.reported = false;
  index_.add(round);
}

/// A barrier's round is about to end: the first takes the member's oldest call, others its newest.
void Coordinator::put_in_order(Round& round, int member) {
  Table& table = *round.of.table;
  Tickets& tickets = table.barriers[member];
  const Ticket held = round.calls[member].ticket;
  if (held == 0 || tickets.empty()) {
    return;
  }
  auto due = tickets.extract(round.earlier == nullptr ? tickets.begin() : std::prev(tickets.end()));
  Round* other = due.value() == held ? nullptr : find(table.group->ranks[member], due.value());
  if (other != nullptr && other->of.table == &table) {
    set_ticket(round, member, due.value());
    set_ticket(*other, member, held);
  }
  spare_tickets_.give(std::move(due));
}

/// The member's call in its last round fills the gap, so the cost is the same however many wait.
void Coordinator::withdraw(Round& round, int member) {
  Series& series = round.of.series();
  Series::Caller& caller = series.callers[member];
  Round& last = *(caller.next != nullptr ? caller.next->earlier : series.last);
  round.of.table->barriers[member].erase(round.calls[member].ticket);
  const Ticket moved = last.calls[member].ticket;
  set_ticket(last, member, 0);
  if (&last != &round) {
    set_ticket(round, member, moved);
  }
  caller = {caller.calls - 1, &last};
  if (first_present(last.calls) == std::ssize(last.calls)) {
    --series.opened;
    unlink(last);
  }
}

void Coordinator::on_disruption() {
  for (const std::uint64_t id : {PUSHMESH_SCOPE_SERVERS, PUSHMESH_SCOPE_ALL}) {
    if (const auto found = tables_.find(id); found != tables_.end() && found->second.group) {
      settle_all(found->second);
    }
  }
}

void Coordinator::on_absence(std::int32_t rank) {
  for (auto& [id, table] : tables_) {
    if (table.group && table.group->index_of(rank) >= 0) {
      table.depleted = true;
      settle_all(table);
    }
  }
}

void Coordinator::clear() {
  recent_ = {};
  index_.clear();
  abandoned_.clear();
  tables_.clear();
}

void Coordinator::on_tick() {
  drop_recent();
  std::erase_if(tables_, [](const auto& entry) {
    const auto& [id, table] = entry;
    return !table.group || (id != 0 && table.series.empty() &&
                            std::ranges::min(table.joins) == std::ranges::max(table.joins));
  });
  report_stalls();
}

}  // namespace pushmesh::collective

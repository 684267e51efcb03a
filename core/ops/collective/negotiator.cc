#include "ops/collective/negotiator.h"

#include <algorithm>

namespace pushmesh::collective {

Negotiator::Negotiator(Context& context, const std::shared_ptr<const Group>& everyone)
    : context_(context), members_(context.members()), everyone_(everyone) {}

Negotiator::Table::Table(std::shared_ptr<const Group> members, const Membership& job, int self)
    : group(std::move(members)),
      butterfly(Hosts(*group, job), group->size(), self),
      depleted(
          std::ranges::any_of(group->ranks, [&](std::int32_t rank) { return job.absent(rank); })) {}

Negotiator::Table& Negotiator::table_of(const std::shared_ptr<const Group>& group) {
  if (recent_.table != nullptr && recent_.table->group->id == group->id) {
    return *recent_.table;
  }
  if (const auto found = tables_.find(group->id); found != tables_.end()) {
    return found->second;
  }
  const int self = group->index_of(context_.self().rank);
  if (self < 0) {
    fail_malformed("a collective was announced to a worker that is not in its group");
  }
  return tables_.try_emplace(group->id, group, members_, self).first->second;
}

Negotiator::Table& Negotiator::read_table(Reader& body) {
  const auto id = body.fixed<std::uint64_t>();
  if (id == Group::standing_id) {
    return table_of(everyone_);
  }
  const Bytes runs = body.sized();
  const auto found = tables_.find(id);
  return found != tables_.end() ? found->second
                                : table_of(Group::read(runs, id, context_.roster().workers));
}

void Negotiator::drop_recent() {
  if (const SeriesRef of = std::exchange(recent_, {}); of.table != nullptr) {
    forget_if_in_step(of);
  }
}

Negotiator::SeriesRef Negotiator::look_up(Table& table, const KeyView& key) {
  drop_recent();
  table.idle_ticks = 0;
  auto entry = table.series.lower_bound(key);
  if (entry == table.series.end() || key < entry->first) {
    auto node = spare_series_.take();
    node.key() = key;
    Series& series = node.mapped();
    series.cursors.assign(1 + table.butterfly.inbound().size() + table.butterfly.outbound().size(),
                          {});
    series.serial = static_cast<std::int32_t>(++serials_);
    series.opened = 0;
    entry = table.series.insert(entry, std::move(node));
  }
  recent_ = {&table, entry};
  return recent_;
}

Negotiator::Round& Negotiator::open_round(const SeriesRef& of) {
  Table& table = *of.table;
  if (table.rounds.size() >= max_pending * table.group->ranks.size()) {
    fail_malformed("too many collectives are pending");
  }
  if (spare_rounds_.empty()) {
    spare_rounds_.emplace_back();
  }
  Round& round = spare_rounds_.front();
  round.parts.resize(1 + table.butterfly.inbound().size());
  round.merged.resize(table.butterfly.steps().size());
  for (Part& part : round.parts) {
    part.here = false;
    part.roll.reset();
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
  for (Cursor& cursor : series.cursors) {
    cursor.next = cursor.next == nullptr ? &round : cursor.next;
  }
  round.call = nullptr;
  round.steps_sent = round.steps_merged = 0;
  round.kind.reset();
  round.at_once = round.in_time = round.rolling = false;
  round.since = context_.moment();
  round.next_warning = round.since + stall_warning;
  return round;
}

/// Moves `cursor` past one round, and returns that, or null if it has failed.
Negotiator::Round* Negotiator::pass(const SeriesRef& of, Cursor& cursor) {
  if (cursor.count == of.series().opened) {
    open_round(of);
  }
  Round* round = cursor.next;
  if (round == nullptr || round->number != cursor.count) {
    round = nullptr;
  } else {
    cursor.next = round->later;
  }
  ++cursor.count;
  return round;
}

/// Opens the rounds up to one that a neighbour speaks of. Returns null unless that is pending.
Negotiator::Round* Negotiator::find(const SeriesRef& of, std::uint64_t number) {
  Series& series = of.series();
  if (number > series.opened + max_pending * of.table->group->ranks.size()) {
    fail_malformed("a message is for a collective that is too far ahead");
  }
  while (series.opened <= number) {
    open_round(of);
  }
  return index_.find(series.serial, Round::ticket_of(number));
}

/// It stays as it is until the next round is opened.
void Negotiator::unlink(Round& round) {
  if (!round.of.table->held_joins.empty()) {
    context_.revisit(*this);
  }
  Series& series = round.of.series();
  for (Cursor& cursor : series.cursors) {
    cursor.next = cursor.next == &round ? round.later : cursor.next;
  }
  (round.later != nullptr ? round.later->earlier : series.last) = round.earlier;
  if (round.earlier != nullptr) {
    round.earlier->later = round.later;
  }
  if (round.call != nullptr) {
    round.call->round_ = nullptr;
  }
  index_.remove(round);
  constexpr std::size_t most_spares = 128;
  if (spare_rounds_.size() >= most_spares) {
    spare_rounds_.pop_back();
  }
  spare_rounds_.splice(spare_rounds_.begin(), round.of.table->rounds, round.place);
}

void Negotiator::announce(Call& call, const Announcement& announcement, const Status& given_up) {
  Table& table = table_of(announcement.group);
  const bool join = announcement.kind == Kind::join;
  const SeriesRef of = series_of(table, {table.joins, join, announcement.name});
  Series& series = of.series();
  Round* round = pass(of, series.cursors[0]);
  table.joins += join ? 1 : 0;
  if (round == nullptr) {
    const Status& cause = series.failure_of(series.cursors[0].count - 1);
    if (join) {
      table.failed_joins = table.joins;
      table.join_failure = cause;
    }
    call.on_refused(cause);
  } else {
    round->parts[0].summary = announcement.summary;
    round->parts[0].here = true;
    round->kind = announcement.kind;
    round->at_once = announcement.at_once;
    round->in_time = !table.depleted;
    round->call = &call;
    call.round_ = round;
    if (!join && context_.journal().timing()) {
      context_.journal().note_arrival(context_.self(), round->since, context_.moment());
    }
    if (!given_up.ok()) {
      fail_round(*round, given_up);
    } else if (!join) {
      advance(*round);
    }
  }
  if (join) {
    settle_all(table);
  } else {
    review(of);
  }
  skip_oldest(table);
}

void Negotiator::on_message(const Peer& from, Message type, Reader& body) {
  Table& table = read_table(body);
  const std::string_view name = body.text();
  const std::uint64_t subject = body.varint(4 * (table.joins + max_pending));
  const bool join = (subject & 2) != 0;
  const auto edges = table.butterfly.inbound();
  const auto edge = std::ranges::find_if(edges, [&](const Butterfly::Edge& each) {
    return table.group->ranks[each.member] == from.id().rank && each.total == ((subject & 1) != 0);
  });
  if (edge == edges.end() || name.size() > (join ? 0 : max_name)) {
    fail_malformed("a collective was announced to the wrong worker");
  }
  const SeriesRef of = series_of(table, {subject / 4, join, name});
  const auto index = static_cast<int>(edge - edges.begin());
  if (type == Message::summary) {
    on_summary(of, index, body);
  } else if (type == Message::failure) {
    on_failure(of, index, body);
  } else {
    on_roll(of, index, body);
  }
  if (of.generation() < table.joins) {
    stand_aside(of);
  }
  review(of);
  skip_oldest(table);
}

void Negotiator::on_summary(const SeriesRef& of, int edge, Reader& body) {
  const Table& table = *of.table;
  Round* round = pass(of, of.series().cursors[1 + edge]);
  if (round == nullptr) {
    return;
  }
  Part& part = round->parts[1 + edge];
  try {
    part.summary.read(body, table.group->size());
    // In a single step, the last summary to arrive is used straight from its message.
    if (!table.butterfly.one_step()) {
      part.summary.keep(part.storage);
    }
    part.here = true;
    if (const Butterfly::Edge& source = table.butterfly.inbound()[edge];
        context_.journal().timing() && source.single && !of.join() &&
        part.summary.first.member >= 0) {
      context_.journal().note_arrival({Role::worker, table.group->ranks[source.member]},
                                      round->since, context_.moment());
    }
    if (advance(*round) && table.butterfly.one_step()) {
      part.summary.keep(part.storage);
    }
  } catch (const std::exception&) {
    // That costs the link, and the round then fails for want of its sender.
    part.here = false;
    throw;
  }
}

/// Takes part in the rounds of a series that this worker has left for a join.
void Negotiator::stand_aside(const SeriesRef& of) {
  const Table& table = *of.table;
  Cursor& own = of.series().cursors[0];
  while ((own.count = of.series().end_of_failures(own)) < of.series().opened) {
    Round& round = *own.next;
    Part& part = round.parts[0];
    part.summary = {};
    part.summary.fields[Summary::joined] = fill_storage(
        part.storage, max_varint_size,
        [&](Writer& out) { out.varint(static_cast<std::uint64_t>(table.butterfly.self())); });
    pass(of, own);
    part.here = true;
    round.in_time = !table.depleted;
    if (const Status& cause = table.join_failure; of.generation() < table.failed_joins) {
      // This worker may be at work again, so going on without it would lose its data.
      fail_round(round, {cause.code(),
                         fmt::format("a join has failed: {}. Call join() to get back in step",
                                     cause.message()),
                         cause.peer()});
    } else {
      advance(round);
    }
  }
}

/// Returns whether the round still waits.
bool Negotiator::advance(Round& round) {
  round.changed = true;
  if (round.of.table->depleted) {
    if (const Status loss = check_members(round); !loss.ok()) {
      fail_round(round, loss);
      return false;
    }
  }
  try {
    if (!round.parts[0].here || (round.of.join() && hold_join(round)) || !take_steps(round)) {
      return true;
    }
  } catch (const std::exception&) {
    const Status trouble = current_failure();
    const std::string self = to_string(members_.member(context_.self()));
    fail_round(round, {Code::remote_error,
                       fmt::format("{} could not pass it on: {}", self, trouble.message()),
                       context_.self()});
    return false;
  }
  conclude(round);
  return false;
}

/// Workers that have joined hear of a round only step by step. A join that overtook it could let
/// them close before they had passed it on.
bool Negotiator::hold_join(const Round& join) {
  Table& table = *join.of.table;
  const bool held = join.steps_sent == 0 && !table.butterfly.one_step() &&
                    std::ranges::any_of(table.rounds, [&](const Round& other) {
                      return other.call != nullptr && !other.of.join() &&
                             other.of.generation() == join.of.generation();
                    });
  if (held) {
    table.held_joins.insert(join.of.generation());
  }
  return held;
}

void Negotiator::advance() {
  for (auto& [id, table] : tables_) {
    for (const std::uint64_t generation : std::exchange(table.held_joins, {})) {
      const SeriesRef of{&table, table.series.find(KeyView{generation, true, {}})};
      if (of.entry != table.series.end() && of.series().last != nullptr) {
        advance(*of.series().last);
        review(of);
      }
    }
  }
}

/// Returns whether they were the last.
bool Negotiator::take_steps(Round& round) {
  const Table& table = *round.of.table;
  const auto steps = table.butterfly.steps();
  for (std::size_t& index = round.steps_merged; index < steps.size(); ++index) {
    const Butterfly::Step& step = steps[index];
    if (round.steps_sent == index) {
      for (int edge = step.first_out; edge < step.last_out; ++edge) {
        send_summary(round, edge);
      }
      ++round.steps_sent;
    }
    merging_.clear();
    for (int edge = step.first_in; edge < step.last_in; ++edge) {
      if (!round.parts[1 + edge].here) {
        return false;
      }
      merging_.push_back(&round.parts[1 + edge].summary);
    }
    const Summary& own = (index == 0 ? round.parts[0] : round.merged[index - 1]).summary;
    Part& result = round.merged[index];
    if (merging_.empty() || table.butterfly.inbound()[step.first_in].total) {
      result.summary = merging_.empty() ? own : *merging_.front();
    } else {
      merging_.insert(merging_.begin() + step.blocks_before, &own);
      merger_.merge(merging_, table.butterfly, step, table.group->size(), result.summary,
                    result.storage);
    }
  }
  return true;
}

void Negotiator::send_summary(Round& round, int edge) {
  const Table& table = *round.of.table;
  const auto send_one = [&](const Summary& summary) {
    send(round.of, edge, Message::summary, summary.bound(), round.at_once,
         [&](Writer& out) { summary.write(out); });
  };
  const Summary& known =
      (round.steps_merged == 0 ? round.parts[0] : round.merged[round.steps_merged - 1]).summary;
  if (known.fields[Summary::pieces].empty()) {
    send_one(known);
  } else {
    send_one(merger_.for_edge(known, table.butterfly, edge, table.group->size()));
  }
  pass(round.of, round.of.outbound(edge));
  if (!round.of.series().failure.ok()) {
    pass_failures(round.of, edge);
  }
}

void Negotiator::conclude(Round& round) {
  unlink(round);
  if (round.call == nullptr) {
    return;
  }
  const Butterfly& butterfly = round.of.table->butterfly;
  const auto after = [&](std::size_t steps) -> const Summary& {
    return (steps == 0 ? round.parts[0] : round.merged[steps - 1]).summary;
  };
  const Summary& total = after(round.steps_merged);
  if (!butterfly.one_step() || round.steps_merged == 0) {
    merging_.assign(1, &total);
  }
  round.call->on_agreed({total, after(butterfly.host_steps()), merging_, butterfly.self()});
}

void Negotiator::settle_all(Table& table) {
  for (auto entry = table.series.begin(); entry != table.series.end(); ++entry) {
    if (const SeriesRef of{&table, entry}; of.generation() < table.joins) {
      stand_aside(of);
    }
  }
  for (auto round = table.rounds.begin(); round != table.rounds.end();) {
    advance(*round++);
  }
  for (auto entry = table.series.begin(); entry != table.series.end();) {
    review({&table, entry++});
  }
}

void Negotiator::on_absence(std::int32_t rank) {
  for (auto& [id, table] : tables_) {
    if (table.group->index_of(rank) >= 0) {
      table.depleted = true;
      settle_all(table);
    }
  }
}

void Negotiator::clear() {
  recent_ = {};
  index_.clear();
  abandoned_.clear();
  tables_.clear();
}

void Negotiator::on_tick() {
  drop_recent();
  // A group that is in use keeps its butterfly, unless groups are made by the hundred.
  const int patience = tables_.size() > 256 ? 0 : 64;
  for (auto entry = tables_.begin(); entry != tables_.end();) {
    Table& table = entry->second;
    const bool idle = !table.group->standing() && table.series.empty() && table.joins == 0;
    entry = idle && ++table.idle_ticks > patience ? tables_.erase(entry) : std::next(entry);
  }
  report_stalls();
}

}  // namespace pushmesh::collective

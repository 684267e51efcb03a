#include "ops/collective/plan.h"

#include <algorithm>

namespace pushmesh::collective {

void Plan::reset() {
  parties.clear();
  steps.clear();
  edges.clear();
  inputs.clear();
  units.clear();
  staging_size = total_progress = round_size = 0;
  paced = false;
  depth = INT32_MAX;
}

int Plan::add(const Step& step) {
  steps.push_back(step);
  return static_cast<int>(steps.size()) - 1;
}

void Plan::order(int first, int second) {
  const int edge = static_cast<int>(edges.size());
  edges.push_back({second, -1});
  Step& earlier = steps[first];
  (earlier.last_edge < 0 ? earlier.first_edge : edges[earlier.last_edge].next) = edge;
  earlier.last_edge = edge;
  ++steps[second].waits;
}

void Plan::use(int step, const Value& value) {
  if (value.step >= 0) {
    order(value.step, step);
  }
  if (value.place.space == Location::Space::scratch) {
    const int admit = units[value.place.unit].admit;
    order(admit, step);
    order(step, admit + 1);
  }
}

Value Plan::move(const Value& from, int to, const Location& place, std::uint64_t size) {
  Value moved{to, place};
  if (size == 0 || (from.party != self && to != self)) {
    return moved;
  }
  if (from.party != self) {
    const int step =
        add({.action = Action::receive, .party = from.party, .place = place, .size = size});
    use(step, moved);
    moved.step = step;
  } else if (to != self) {
    use(add({.action = Action::send, .party = to, .place = from.place, .size = size}), from);
  } else {
    const int step = add({.action = Action::copy,
                          .place = place,
                          .size = size,
                          .first_input = static_cast<std::uint32_t>(inputs.size()),
                          .input_count = 1});
    inputs.push_back({from});
    use(step, from);
    use(step, moved);
    moved.step = step;
  }
  return moved;
}

Value Plan::move_term(const Value& from, int to, std::uint64_t size) {
  const std::size_t step = steps.size();
  const Value moved = move(from, to, scratch(to, size), size);
  if (step != steps.size()) {
    steps[step].term = true;
  }
  return moved;
}

Value Plan::combine(int party, std::span<const Input> terms, const Location& place,
                    const Formula& formula) {
  Value result{party, place};
  if (party == self) {
    const int step = add({.action = Action::combine,
                          .place = place,
                          .size = formula.count * formula.dtype.bits / 8,
                          .first_input = static_cast<std::uint32_t>(inputs.size()),
                          .input_count = static_cast<std::uint32_t>(terms.size()),
                          .formula = formula});
    for (const Input& term : terms) {
      inputs.push_back(term);
      use(step, term.value);
    }
    use(step, result);
    result.step = step;
  }
  return result;
}

void Plan::open_unit(int party, Level level, std::uint64_t position) {
  if (party == self) {
    const Location place{Location::Space::scratch, 0, static_cast<int>(units.size())};
    const int admit = add({.action = Action::admit, .place = place});
    order(admit, add({.action = Action::release, .place = place}));
    units.push_back({level, position, 0, admit});
  }
}

Location Plan::scratch(int party, std::uint64_t size) {
  if (party != self) {
    return {};
  }
  constexpr std::uint64_t line = 64;
  const Location place{Location::Space::scratch, units.back().size,
                       static_cast<int>(units.size()) - 1};
  units.back().size += (size + line - 1) / line * line;
  return place;
}

void Plan::count_progress(const Value& value, std::uint64_t size) {
  if (value.party == self && value.step >= 0) {
    steps[value.step].progress += size;
    total_progress += size;
  }
}

namespace {

using Space = Location::Space;

/// Between hosts the root sends each slice to one member, which passes it on, so that no link
/// carries much more than the tensor once.
void plan_broadcast(const Agreement& agreement, Plan& plan) {
  constexpr std::uint64_t smallest_slice = std::uint64_t{32} << 10;
  constexpr std::uint64_t most_rounds = 16;
  const Description& call = agreement.first();
  const std::uint64_t size = call.bytes_of(call.count());
  const int count = static_cast<int>(plan.parties.size());
  const int root = party_of(plan, {Role::worker, call.root});
  const bool one_host = std::ranges::all_of(agreement.calls, [&](const Description& other) {
    return !other.present() || other.host == call.host;
  });
  const bool relayed = count > 2 && !one_host && size >= 2 * smallest_slice;
  const std::uint64_t slices =
      relayed ? std::min(size / smallest_slice, most_rounds * (count - 1)) : 1;
  for (std::uint64_t slice = 0; slice < slices; ++slice) {
    const std::uint64_t begin = size * slice / slices;
    const std::uint64_t length = size * (slice + 1) / slices - begin;
    const Location target{Space::output, begin};
    Value source{root, {Space::input, begin}};
    if (relayed) {
      source = plan.move(source, (root + 1 + static_cast<int>(slice % (count - 1))) % count, target,
                         length);
    }
    for (int to = 0; to < count; ++to) {
      if (to != root && to != source.party) {
        plan.move(source, to, target, length);
      }
    }
  }
}

void plan_scatter(const Agreement& agreement, Plan& plan) {
  const int root = agreement.group.index_of(agreement.first().root);
  std::uint64_t offset = 0;
  for (int to = 0; to < agreement.group.size(); ++to) {
    const Description& call = agreement.calls[to];
    const std::uint64_t size = call.bytes_of(call.output_count.value_or(0));
    plan.move({root, {Space::input, offset}}, to, {Space::output}, size);
    offset += size;
  }
}

/// A pair has one transfer each way at most, so each node may list its own in any order.
void plan_rows(const Agreement& agreement, Plan& plan) {
  const Description& own = agreement.calls[plan.self];
  const auto gets = [&](int to) {
    return own.kind != Kind::gather || agreement.group.ranks[to] == own.root;
  };
  const auto size = [&](int from, int to) {
    return gets(to) ? own.bytes_of(rows_sent(agreement.calls[from], to) * own.row_length()) : 0;
  };
  Location source{Space::input};
  Location target{Space::output};
  for (int other = 0; other < agreement.group.size(); ++other) {
    if (other != plan.self) {
      plan.move({other}, plan.self, target, size(other, plan.self));
    }
    plan.move({plan.self, source}, other, target, size(plan.self, other));
    source.offset += own.kind == Kind::alltoall ? size(plan.self, other) : 0;
    target.offset += size(other, plan.self);
  }
}

}  // namespace

int party_of(const Plan& plan, NodeId node) {
  const auto found = std::ranges::find(plan.parties, node, &Plan::Party::node);
  return found == plan.parties.end() ? -1 : static_cast<int>(found - plan.parties.begin());
}

void make_plan(const Agreement& agreement, NodeId self, Plan& plan) {
  plan.reset();
  for (int index = 0; index < agreement.group.size(); ++index) {
    if (const Description& call = agreement.calls[index]; call.present()) {
      plan.parties.push_back({{Role::worker, agreement.group.ranks[index]}, call.ticket});
    }
  }
  plan.self = party_of(plan, self);
  const Kind kind = agreement.first().kind;
  if (kind == Kind::allreduce) {
    plan_allreduce(agreement, self, plan);
  } else if (plan.self < 0) {
    fail_malformed("a server was sent something other than an allreduce");
  } else if (reduces(kind)) {
    plan_partial_reduction(agreement, plan);
  } else if (kind == Kind::broadcast) {
    plan_broadcast(agreement, plan);
  } else if (kind == Kind::scatter) {
    plan_scatter(agreement, plan);
  } else if (joins_rows(kind)) {
    plan_rows(agreement, plan);
  }
}

}  // namespace pushmesh::collective

#include "ops/collective/plan.h"

#include <algorithm>
#include <numeric>

namespace pushmesh::collective {

namespace {

std::uint64_t whole_lines(std::uint64_t size) {
  constexpr std::uint64_t line = 64;
  return (size + line - 1) / line * line;
}

}  // namespace

void Plan::reset(int own, int parties) {
  self = own;
  partner_by_party_.assign(static_cast<std::size_t>(parties), -1);
  partners.resize(0);
  steps.clear();
  edges.clear();
  inputs.clear();
  units.clear();
  servers.clear();
  staging_size = total_progress = round_size = 0;
  server_rail = -1;
  paced = false;
  depth = INT32_MAX;
}

int Plan::add_partner(int party) {
  int& index = partner_by_party_[party];
  if (index < 0) {
    partners.resize(partners.size() + 1);
    index = static_cast<int>(partners.size()) - 1;
    Partner& partner = partners[index];
    partner.party = party;
    partner.sends.clear();
    partner.receives.clear();
    partner.queried = partner.listener = false;
  }
  return index;
}

void Plan::name_partners(std::span<const std::int32_t> ranks) {
  const auto members = static_cast<int>(ranks.size());
  for (Partner& partner : partners) {
    partner.node = partner.party < members ? NodeId{Role::worker, ranks[partner.party]}
                                           : NodeId{Role::server, partner.party - members};
  }
  by_node_.resize(partners.size());
  std::iota(by_node_.begin(), by_node_.end(), 0);
  std::ranges::sort(by_node_, {}, [&](int partner) { return partners[partner].node; });
}

int Plan::partner_of(NodeId node) const {
  const auto found = std::ranges::lower_bound(by_node_, node, {},
                                              [&](int partner) { return partners[partner].node; });
  return found != by_node_.end() && partners[*found].node == node ? *found : -1;
}

int Plan::add_transfer(Action action, int party, const Location& place, std::uint64_t size) {
  const int partner = add_partner(party);
  std::vector<int>& list =
      action == Action::send ? partners[partner].sends : partners[partner].receives;
  return list.emplace_back(add({.action = action,
                                .partner = partner,
                                .number = static_cast<std::uint32_t>(list.size()),
                                .place = place,
                                .size = size}));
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
    const int step = add_transfer(Action::receive, from.party, place, size);
    use(step, moved);
    moved.step = step;
  } else if (to != self) {
    use(add_transfer(Action::send, to, from.place, size), from);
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

Value Plan::move_paced(const Value& from, int to, const Location& place, std::uint64_t size) {
  const Value moved = move(from, to, place, size);
  if (moved.step >= 0) {
    open_unit(to, Level::job);
    units.back().in_flight = size;
    order(units.back().admit, moved.step);
    order(moved.step, units.back().admit + 1);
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

Value Plan::join(int party, std::span<const Value> parts, const Location& place) {
  Value whole{party, place};
  if (party == self) {
    whole.step = add({.action = Action::join});
    for (const Value& part : parts) {
      use(whole.step, part);
    }
  }
  return whole;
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
  const Location place{Location::Space::scratch, units.back().size,
                       static_cast<int>(units.size()) - 1};
  units.back().size += whole_lines(size);
  return place;
}

Location Plan::stage(int party, std::uint64_t size) {
  const Location place{Location::Space::staging, staging_size};
  staging_size += party == self ? whole_lines(size) : 0;
  return place;
}

void Plan::count_progress(const Value& value, std::uint64_t size) {
  if (value.party == self && value.step >= 0) {
    steps[value.step].progress += size;
    total_progress += size;
  }
}

}  // namespace pushmesh::collective

#include "ops/collective/plan.h"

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

}  // namespace pushmesh::collective

#include "ops/collective/planner.h"

#include <algorithm>

#include "ops/collective/validate.h"

namespace pushmesh::collective {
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
    fail_malformed("a server was summoned to something other than an allreduce");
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

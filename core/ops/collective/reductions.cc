// Plans for allreduce, reduce and reduce_scatter. Terms are always added in the group's order:
// within each host, and then host by host. Who does the adding makes no difference to the bits.
#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "ops/collective/plan.h"

namespace pushmesh::collective {
namespace {

using Space = Location::Space;

/// Within a host a part should stay in the cache between its arrival and its departure.
constexpr std::uint64_t local_slice = std::uint64_t{128} << 10;
constexpr int local_depth = 4;

/// Between hosts the first and the last round overlap with nothing, so there should be many; but
/// each slice costs a grant and a system call.
constexpr std::uint64_t rounds_per_host = 48;
constexpr std::uint64_t smallest_slice = std::uint64_t{32} << 10;
constexpr std::uint64_t largest_unit = std::uint64_t{2} << 20;

constexpr Dtype float32{PUSHMESH_DTYPE_FLOAT, 32, 1};

std::uint64_t width(Dtype dtype) { return dtype.bits / 8U; }
std::uint64_t divide_up(std::uint64_t a, std::uint64_t b) { return (a + b - 1) / b; }
bool is_narrow(Dtype dtype) { return is_floating(dtype) && dtype.bits < 32; }

struct Range {
  std::uint64_t begin = 0;
  std::uint64_t count = 0;

  [[nodiscard]] Location in(Space space, Dtype dtype) const {
    return {space, begin * width(dtype)};
  }
  [[nodiscard]] std::uint64_t bytes(Dtype dtype) const { return count * width(dtype); }
};

/// Shares `first` to `last` of `count` elements in `shares`, cut on cache lines.
Range share_of(std::uint64_t count, std::uint64_t first, std::uint64_t last, std::uint64_t shares) {
  constexpr std::uint64_t grain = 64;
  const auto edge = [&](std::uint64_t share) {
    const auto grains = static_cast<__uint128_t>(divide_up(count, grain)) * share / shares;
    return std::min(count, static_cast<std::uint64_t>(grains) * grain);
  };
  return {edge(first), edge(last) - edge(first)};
}

class Reducer {
 public:
  Reducer(const Agreement& agreement, Plan& plan)
      : agreement_(agreement),
        plan_(plan),
        call_(agreement.first()),
        reduce_options_(call_.reduce_options),
        dtype_(component_of(call_.dtype)),
        wire_(dtype_),
        parts_(call_.dtype.bits / dtype_.bits),
        count_(call_.count() * parts_),
        workers_(static_cast<int>(plan.parties.size())),
        divisor_(reduce_options_.mean() ? static_cast<std::uint32_t>(agreement.group.size()) : 1),
        coarseness_(std::ranges::any_of(
                        agreement.calls,
                        [](const Description& call) { return call.present() && call.on_device; })
                        ? device_factor
                        : 1) {}

  void allreduce(NodeId self);
  void partial();

 private:
  /// An integer mean is exact only if all its terms meet in one place.
  [[nodiscard]] bool allows_partial_sums() const { return is_floating(dtype_) || divisor_ == 1; }
  [[nodiscard]] Plan::Formula formula(Dtype dtype, const Range& range, bool finish) const {
    return {reduce_options_.operation(), dtype, range.count, finish ? reduce_options_.postscale : 1,
            finish ? divisor_ : 1};
  }
  [[nodiscard]] Plan::Input input_of(int party, const Range& range) const {
    return {{party, range.in(Space::input, dtype_)}, dtype_, reduce_options_.prescale};
  }

  void find_hosts();
  void add_servers();
  Value gather_and_add(int owner, Level level, std::uint64_t position, const Range& range,
                       const Plan::Formula& formula, std::optional<Location> target);
  Value sum_over_all(int owner, const Range& range, std::optional<Location> target);
  void flat();
  void across_hosts();
  void part_across_hosts(int owner, std::size_t turn, const Range& range, std::uint64_t position);
  void ring();

  const Agreement& agreement_;
  Plan& plan_;
  const Description& call_;
  const ReduceOptions& reduce_options_;
  Dtype dtype_;
  Dtype wire_;
  std::uint64_t parts_;  ///< 2 for complex numbers.
  std::uint64_t count_;
  int workers_;
  std::uint32_t divisor_;
  std::uint64_t coarseness_;
  std::vector<std::vector<int>> hosts_;
  bool two_stages_ = false;
  std::vector<Plan::Input> terms_;
  std::vector<Plan::Input> host_terms_;
};

/// Brings `terms_` to `owner` and combines them, in `target` or else in scratch.
Value Reducer::gather_and_add(int owner, Level level, std::uint64_t position, const Range& range,
                              const Plan::Formula& formula, std::optional<Location> target) {
  plan_.open_unit(owner, level, position);
  for (Plan::Input& term : terms_) {
    if (term.value.party != owner) {
      term.value = plan_.move_term(term.value, owner, range.bytes(term.dtype));
      target = target.value_or(term.value.place);
    }
  }
  return plan_.combine(owner, terms_, target.value_or(Location{}), formula);
}

Value Reducer::sum_over_all(int owner, const Range& range, std::optional<Location> target) {
  terms_.clear();
  for (int party = 0; party < workers_; ++party) {
    if (owner == plan_.self || party == plan_.self) {
      terms_.push_back(input_of(party, range));
    }
  }
  return gather_and_add(owner, Level::job, 0, range, formula(dtype_, range, true), target);
}

/// Each worker adds its share of each round, for everyone or for the root.
void Reducer::flat() {
  const int root = call_.kind == Kind::reduce ? party_of(plan_, {Role::worker, call_.root}) : -1;
  const std::uint64_t slices =
      workers_ * std::max<std::uint64_t>(
                     1, divide_up(count_ * width(dtype_), workers_ * local_slice * coarseness_));
  for (std::uint64_t slice = 0; slice < slices; ++slice) {
    const Range range = share_of(count_, slice, slice + 1, slices);
    if (range.count == 0) {
      continue;
    }
    const Location target = range.in(Space::output, dtype_);
    const int owner = static_cast<int>(slice % workers_);
    const auto gets = [&](int party) { return root < 0 || party == root; };
    const Value sum =
        sum_over_all(owner, range, gets(owner) ? std::optional(target) : std::nullopt);
    for (int to = 0; to < workers_; ++to) {
      if (to != owner && gets(to)) {
        plan_.move(sum, to, target, range.bytes(dtype_));
      }
    }
  }
}

void Reducer::partial() {
  if (call_.kind == Kind::reduce) {
    flat();
    return;
  }
  std::uint64_t first = 0;
  for (int owner = 0; owner < workers_; ++owner) {
    const std::uint64_t count = agreement_.calls[owner].output_count.value_or(0) * parts_;
    const std::uint64_t step = local_slice * coarseness_ / width(dtype_);
    for (std::uint64_t at = 0; at < count; at += step) {
      sum_over_all(owner, {first + at, std::min(step, count - at)},
                   Location{Space::output, at * width(dtype_)});
    }
    first += count;
  }
}

void Reducer::find_hosts() {
  std::vector<std::int32_t> labels;
  int party = 0;
  for (const Description& call : agreement_.calls) {
    if (call.present()) {
      const auto host =
          static_cast<std::size_t>(std::ranges::find(labels, call.host) - labels.begin());
      if (host == labels.size()) {
        labels.push_back(call.host);
        hosts_.emplace_back();
      }
      hosts_[host].push_back(party++);
    }
  }
}

/// A server that shares a host with workers would add load to that host's link, and no capacity.
/// One that a worker has lost is left out in the same way.
void Reducer::add_servers() {
  for (std::int32_t rank = 0; rank < agreement_.servers; ++rank) {
    if (std::ranges::none_of(agreement_.calls, [&](const Description& call) {
          return call.present() && std::ranges::count(call.barred_servers, rank) != 0;
        })) {
      plan_.parties.push_back({{Role::server, rank}});
    }
  }
}

void Reducer::allreduce(NodeId self) {
  const bool one_host = std::ranges::all_of(agreement_.calls, [&](const Description& call) {
    return !call.present() || call.host == call_.host;
  });
  const bool in_ring =
      reduce_options_.schedule == PUSHMESH_SCHEDULE_RING && workers_ > 1 && allows_partial_sums();
  const bool by_hosts = !in_ring && !one_host && allows_partial_sums();
  if (by_hosts) {
    find_hosts();
    add_servers();
    plan_.self = party_of(plan_, self);
  }
  if (plan_.self < 0) {
    fail_malformed("a server was sent a sum that it has no part in");
  }
  if (in_ring) {
    ring();
  } else if (by_hosts) {
    across_hosts();
  } else {
    plan_.depth = one_host ? local_depth : plan_.depth;
    flat();
  }
}

/// With n worker hosts and k <= n servers, all links are equally busy when each server adds 2(n-1)
/// shares and each host n-k (Jiang et al., OSDI 2020). Every round is cut in those proportions.
void Reducer::across_hosts() {
  const std::uint64_t n = hosts_.size();
  const std::uint64_t k = plan_.parties.size() - workers_;
  const std::uint64_t server_shares = 2 * (n - 1);
  const std::uint64_t host_shares = k < n ? n - k : 0;
  const std::uint64_t shares = k * server_shares + n * host_shares;
  if (reduce_options_.compression != PUSHMESH_COMPRESS_NONE) {
    const bool half = reduce_options_.compression == PUSHMESH_COMPRESS_FLOAT16;
    wire_ = {half ? std::uint8_t{PUSHMESH_DTYPE_FLOAT} : std::uint8_t{PUSHMESH_DTYPE_BFLOAT}, 16,
             1};
    plan_.staging_size = plan_.self < workers_ ? count_ * width(wire_) : 0;
  }
  two_stages_ = std::cmp_less(n, workers_) || !same_dtype(wire_, dtype_);
  plan_.paced = k > 0 && plan_.self < workers_;

  const std::uint64_t largest_share = count_ * width(wire_) / shares * (k > 0 ? server_shares : n);
  const std::uint64_t least = smallest_slice * coarseness_;
  const std::uint64_t slice =
      std::clamp(largest_share / (rounds_per_host * n), least, std::max(least, largest_unit / n));
  const std::uint64_t rounds = std::max<std::uint64_t>(1, largest_share / slice);
  plan_.round_size = count_ * width(dtype_) / rounds;
  for (std::uint64_t round = 0; round < rounds; ++round) {
    std::uint64_t share = round * shares;

    const std::uint64_t position = share_of(count_, 0, share, rounds * shares).bytes(dtype_);
    for (std::uint64_t index = 0; index < k + n; ++index) {
      const std::uint64_t first = share;
      share += index < k ? server_shares : host_shares;
      const Range range = share_of(count_, first, share, rounds * shares);
      if (range.count != 0) {
        const std::size_t turn = round + index;
        const int owner = index < k ? workers_ + static_cast<int>(index)
                                    : hosts_[index - k][turn % hosts_[index - k].size()];
        part_across_hosts(owner, turn, range, position);
      }
    }
  }
}

/// The workers of a host take turns to speak for it, so each byte leaves the host once.
void Reducer::part_across_hosts(int owner, std::size_t turn, const Range& range,
                                std::uint64_t position) {
  const bool compressed = !same_dtype(wire_, dtype_);
  const Location output = range.in(Space::output, dtype_);
  const Location on_wire = compressed ? range.in(Space::staging, wire_) : output;
  // A narrow partial sum could overflow though the mean fits, so it is scaled before it is rounded.
  const bool finish_early =
      two_stages_ && is_narrow(wire_) && reduce_options_.operation() == Reduction::sum;
  const auto concerns_us = [&](const std::vector<int>& host) {
    return owner == plan_.self || std::ranges::count(host, plan_.self) != 0;
  };

  host_terms_.clear();
  for (const std::vector<int>& host : hosts_) {
    const int speaker = host[turn % host.size()];
    if (!concerns_us(host)) {
      continue;
    }
    if (!two_stages_) {
      host_terms_.push_back(input_of(speaker, range));
      continue;
    }
    terms_.clear();
    for (const int party : host) {
      terms_.push_back(input_of(party, range));
    }
    host_terms_.push_back({gather_and_add(speaker, Level::host, position, range,
                                          formula(wire_, range, finish_early), on_wire),
                           wire_});
  }
  terms_.swap(host_terms_);
  const Value sum =
      gather_and_add(owner, Level::job, position, range, formula(wire_, range, !finish_early),
                     owner < workers_ ? std::optional(on_wire) : std::nullopt);

  for (const std::vector<int>& host : hosts_) {
    const int speaker = host[turn % host.size()];
    if (!concerns_us(host)) {
      continue;
    }
    Value result = speaker == owner ? sum : plan_.move(sum, speaker, on_wire, range.bytes(wire_));
    if (compressed) {
      const Plan::Input term{result, wire_};
      result = plan_.combine(speaker, {&term, 1}, output, formula(dtype_, range, false));
    }
    for (const int party : host) {
      plan_.count_progress(
          party == speaker ? result : plan_.move(result, party, output, range.bytes(dtype_)),
          range.bytes(dtype_));
    }
  }
}

/// Each slice goes round once to be summed, in float32 at least, and once more to be handed out.
/// Its slice decides where an element starts, and so its bits: a device gets no larger ones.
void Reducer::ring() {
  const Dtype wide = is_narrow(dtype_) ? float32 : dtype_;
  plan_.staging_size = count_ * width(wide);
  const std::uint64_t slices =
      workers_ *
      std::max<std::uint64_t>(1, divide_up(count_ * width(wide), workers_ * local_slice));
  for (std::uint64_t slice = 0; slice < slices; ++slice) {
    const Range range = share_of(count_, slice, slice + 1, slices);
    if (range.count == 0) {
      continue;
    }
    const Location partial = range.in(Space::staging, wide);
    const Location output = range.in(Space::output, dtype_);
    int party = static_cast<int>(slice % workers_);
    const Plan::Input start = input_of(party, range);
    Value value = same_dtype(wide, dtype_) && start.scale == 1
                      ? start.value
                      : plan_.combine(party, {&start, 1}, partial, formula(wide, range, false));
    for (int hop = 1; hop < 2 * workers_ - 1; ++hop) {
      party = (party + 1) % workers_;
      if (hop >= workers_) {
        value = plan_.move(value, party, output, range.bytes(dtype_));
        continue;
      }
      const bool last = hop == workers_ - 1;
      const std::array terms{
          Plan::Input{plan_.move(value, party, partial, range.bytes(wide)), wide},
          input_of(party, range)};
      value = plan_.combine(party, terms, last ? output : partial,
                            formula(last ? dtype_ : wide, range, last));
    }
  }
}

}  // namespace

void plan_allreduce(const Agreement& agreement, NodeId self, Plan& plan) {
  Reducer(agreement, plan).allreduce(self);
}

void plan_partial_reduction(const Agreement& agreement, Plan& plan) {
  Reducer(agreement, plan).partial();
}

void reduce_eager(const Descriptions& calls, std::byte* output, std::vector<Term>& terms) {
  const Description& first = calls[first_present(calls)];
  const ReduceOptions& reduce_options = first.reduce_options;
  const Dtype dtype = component_of(first.dtype);
  terms.clear();
  for (const Description& call : calls) {
    if (call.present()) {
      terms.push_back({call.payload.data(), dtype, reduce_options.prescale});
    }
  }
  combine({reduce_options.operation(), terms, output, dtype, first.payload.size() / width(dtype),
           reduce_options.postscale,
           reduce_options.mean() ? static_cast<std::uint32_t>(calls.size()) : 1});
}

}  // namespace pushmesh::collective

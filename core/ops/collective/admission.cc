#include "ops/collective/admission.h"

#include <algorithm>
#include <exception>

#include "ops/collective/execution.h"

namespace pushmesh::collective {

namespace {

/// What the cards carry in 250 us, which covers a grant's round trip and some delay in polling.
std::uint64_t bandwidth_delay(const Membership& members) {
  constexpr std::uint64_t least = std::uint64_t{512} << 10;
  constexpr std::uint64_t most = std::uint64_t{256} << 20;
  const Placement& own = members.member(members.self()).placement;
  const auto sharers = std::ranges::count_if(members.roster().members, [&](const Member& other) {
    return own.host != 0 && other.placement.host == own.host && other.placement.card == own.card;
  });
  const auto megabits = static_cast<std::uint64_t>(std::int64_t{own.megabits} * own.cards);
  return std::clamp(megabits * 250 / 8, least, most) /
         static_cast<std::uint64_t>(std::max<std::ptrdiff_t>(sharers, 1));
}

}  // namespace

Admission::Admission(std::optional<std::uint64_t> limit, const Membership& members)
    : budget_(limit.value_or(UINT64_MAX)),
      in_flight_(limit ? *limit / 8 : bandwidth_delay(members)) {}

/// Four keep a link busy both ways. More only fill its queue, where they delay grants and let some
/// flows run ahead of others. A fast network needs more bytes in flight.
std::uint64_t Admission::window_for(std::uint64_t piece) const {
  return std::max(in_flight_, 4 * piece);
}

void Admission::add(Execution& execution) {
  const bool sums = execution.wants(Level::job);
  const bool paced = sums && execution.paced();
  try {
    // So that admitting never throws: an execution is in it once for each level.
    if (const std::size_t most = queues_[host].size() + queues_[unpaced].size() + paced_ + 2;
        admitted_.capacity() < most) {
      admitted_.reserve(2 * most);
    }
    if (execution.wants(Level::host)) {
      queues_[host].insert(execution);
    }
    if (sums && !paced) {
      queues_[unpaced].insert(execution);
    }
    if (paced || execution.outstanding() != 0) {
      queues_[unfinished].insert(execution);
    }
  } catch (const std::exception&) {
    remove(execution);
    throw;
  }
  if (paced) {
    execution.still_paced = true;
    const std::uint64_t reach = window_for(execution.round_size()) + execution.outstanding();
    reach_ = paced_++ == 0 ? reach : std::max(reach_, reach);
  }
}

bool Admission::MoreUrgent::operator()(const Execution* first, const Execution* second) const {
  return first->priority_key() < second->priority_key();
}

void Admission::remove(Execution& execution) noexcept {
  for (const Which which : {host, unpaced, unfinished}) {
    queues_[which].erase(execution);
  }
  paced_ -= std::exchange(execution.still_paced, false) ? 1 : 0;
}

void Admission::run() {
  again_ = true;
  if (running_) {
    return;
  }
  running_ = true;
  std::exception_ptr failure;
  while (std::exchange(again_, false)) {
    admit_within_hosts();
    admit_across_hosts();
    // Afterwards, since an execution that ends leaves the queues.
    for (Execution* execution : admitted_) {
      try {
        execution->work();
      } catch (const std::exception&) {
        failure = std::current_exception();
      }
    }
    admitted_.clear();
  }
  running_ = false;
  if (failure) {
    std::rethrow_exception(failure);
  }
}

/// Returns false if the level is full. `ahead` is the bytes of more urgent results that have yet to
/// arrive.
bool Admission::admit(Execution& execution, Level level, std::uint64_t ahead) {
  std::uint64_t& used = used_[static_cast<std::size_t>(level)];
  const std::size_t before = admitted_.size();
  while (const Plan::Unit* unit = execution.next_unit(level)) {
    if (level == Level::job && execution.paced() &&
        ahead + unit->position > execution.progress() + window_for(execution.round_size())) {
      break;
    }
    const std::uint64_t cost = execution.cost_of(*unit);
    if (used != 0 && used + cost > std::min(budget_, window_for(cost))) {
      return false;
    }
    used += cost;
    execution.admit(level);
    admitted_.resize(before + 1, &execution);
  }
  return true;
}

void Admission::admit_within_hosts() {
  for (std::size_t index = 0; index < queues_[host].size();) {
    Execution& execution = queues_[host][index];
    if (!admit(execution, Level::host, 0)) {
      return;
    }
    if (execution.wants(Level::host)) {
      ++index;
    } else {
      queues_[host].erase(execution);
    }
  }
}

/// Goes through two queues in their common order, and leaves the second where no paced execution
/// could be admitted any more.
void Admission::admit_across_hosts() {
  std::size_t free = 0;
  std::size_t result = 0;
  std::uint64_t ahead = 0;
  while (true) {
    const bool more_free = free < queues_[unpaced].size();
    const bool more_results = paced_ != 0 && ahead <= reach_ && result < queues_[unfinished].size();
    if (more_results &&
        (!more_free || MoreUrgent{}(&queues_[unfinished][result], &queues_[unpaced][free]))) {
      Execution& execution = queues_[unfinished][result++];
      if (bool& paced = execution.still_paced; paced) {
        if (!admit(execution, Level::job, ahead)) {
          return;
        }
        paced = execution.wants(Level::job);
        paced_ -= paced ? 0 : 1;
      } else if (execution.outstanding() == 0) {
        queues_[unfinished].erase(execution);
        --result;
      }
      ahead += execution.outstanding();
    } else if (more_free) {
      Execution& execution = queues_[unpaced][free++];
      if (!admit(execution, Level::job, 0)) {
        return;
      }
      if (!execution.wants(Level::job)) {
        queues_[unpaced].erase(execution);
        --free;
      }
    } else {
      return;
    }
  }
}

}  // namespace pushmesh::collective

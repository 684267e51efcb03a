#include "ops/collective/execution.h"

#include <algorithm>

#include "memory/buffer.h"

namespace pushmesh::collective {

using Action = Plan::Action;

void Execution::prepare(Ticket ticket, const PriorityKey& priority_key, const Buffer& input,
                        const Buffer& output, DeviceMemory* device) {
  device_ = device;
  ticket_ = ticket;
  priority_key_ = priority_key;
  Block staging;
  if (plan_.staging_size != 0) {
    staging = context_.memory().heap_of(device).allocate(plan_.staging_size);
  }
  spaces_ = {input, output, staging.buffer()};
  prepare_steps();
  executor_.running.add(*this);
  try {
    executor_.admission.add(*this);
  } catch (const std::exception&) {
    executor_.running.remove(*this);
    throw;
  }
  staging_ = std::move(staging);
}

void Execution::start() {
  active_ = true;
  credit_moved_ = !plan_.units.empty();
  for (const Party& party : parties_) {
    if (active_ && party.peer != nullptr && party.peer->gone()) {
      on_departure(*party.peer);
    }
  }
  work();
}

void Execution::prepare_steps() {
  cause_ = {};
  told_ = 0;
  parties_.resize(plan_.parties.size());
  for (std::size_t index = 0; index < parties_.size(); ++index) {
    Party& party = parties_[index];
    party.peer = std::cmp_equal(index, plan_.self)
                     ? nullptr
                     : &executor_.members.at(plan_.parties[index].node);
    party.sends.clear();
    party.receives.clear();
  }
  while (steps_.size() < plan_.steps.size()) {
    steps_.emplace_back();
  }
  scratch_.resize(plan_.units.size());
  charged_.assign(plan_.units.size(), false);
  if (context_.self().role == Role::server) {
    straggling_.resize(plan_.units.size());
  }
  next_unit_ = {};
  held_units_ = {};
  ready_.clear();
  // No step is taken and then lost for want of memory.
  ready_.reserve(plan_.steps.size());
  unsettled_.reserve(plan_.steps.size());
  taken_ = progress_ = 0;
  unfinished_ = plan_.steps.size();
  for (int index = 0; std::cmp_less(index, unfinished_); ++index) {
    Plan::Step& planned = plan_.steps[index];
    Step& step = steps_[index];
    step.execution = this;
    step.index = index;
    step.state = Step::State::waiting;
    step.grant.reset();
    step.send.clear();
    step.recv.clear();
    if (planned.action == Action::send) {
      step.number = static_cast<std::uint32_t>(parties_[planned.party].sends.size());
      parties_[planned.party].sends.push_back(index);
      ++planned.waits;  // For its grant.
    } else if (planned.action == Action::receive) {
      step.number = static_cast<std::uint32_t>(parties_[planned.party].receives.size());
      parties_[planned.party].receives.push_back(index);
      // A party's ticket comes with its first grant.
      planned.waits += plan_.parties[planned.party].ticket == 0 ? 1 : 0;
    }
    if (planned.waits == 0 && planned.action != Action::admit) {
      ready_.push_back(index);
    }
  }
}

Buffer Execution::locate(const Location& place, std::uint64_t size) const {
  const Buffer& whole = place.space == Location::Space::scratch
                            ? scratch_[place.unit].first.buffer()
                            : spaces_[static_cast<std::size_t>(place.space)];
  if (place.offset > whole.size || size > whole.size - place.offset) {
    fail(Code::internal, "a plan reaches beyond its buffer");
  }
  return whole.slice(place.offset, size);
}

bool Execution::wants(Level level) {
  std::size_t& next = next_unit_[static_cast<std::size_t>(level)];
  while (next < plan_.units.size() && plan_.units[next].level != level) {
    ++next;
  }
  return next < plan_.units.size() && cause_.ok();
}

const Plan::Unit* Execution::next_unit(Level level) {
  const auto index = static_cast<std::size_t>(level);
  return wants(level) && held_units_[index] < plan_.depth ? &plan_.units[next_unit_[index]]
                                                          : nullptr;
}

void Execution::admit(Level level) {
  const std::size_t unit = next_unit_[static_cast<std::size_t>(level)]++;
  ++held_units_[static_cast<std::size_t>(level)];
  charged_[unit] = true;
  ready_.push_back(plan_.units[unit].admit);
}

void Execution::set_straggling(int unit, bool straggling) {
  if (unit >= 0 && !straggling_.empty()) {
    executor_.clock.set_waiting(straggling_[unit], straggling);
  }
}

void Execution::free_unit(int unit) {
  if (charged_[unit]) {
    set_straggling(unit, false);
    charged_[unit] = false;
    scratch_[unit] = {};
    --held_units_[static_cast<std::size_t>(plan_.units[unit].level)];
    executor_.admission.refund(plan_.units[unit].level, cost_of(plan_.units[unit]));
    credit_moved_ = true;
  }
}

void Execution::work() {
  if (!active_ || working_) {
    return;
  }
  working_ = true;
  while (cause_.ok() && (taken_ < ready_.size() || credit_moved_)) {
    try {
      if (taken_ < ready_.size()) {
        take(ready_[taken_++]);
      } else {
        credit_moved_ = false;
        executor_.admission.run();
      }
    } catch (const std::exception&) {
      owner_.on_trouble(current_failure());
    }
  }
  working_ = false;
  const auto busy = [&](const Party& party) { return may_be_touched_by(party); };
  if (cause_.ok() ? unfinished_ == 0 : unsettled_.empty() && std::ranges::none_of(parties_, busy)) {
    end();
  }
}

void Execution::take(int index) {
  const Plan::Step& planned = plan_.steps[index];
  Step& step = steps_[index];
  switch (planned.action) {
    case Action::receive:
      post_receive(index);
      return;
    case Action::send:
      step.send.add(locate(planned.place, planned.size));
      // A term is best added where it lies, which saves a copy.
      rendezvous_of(index).send(step.send, {&*step.grant, 1}, priority_key_.priority,
                                planned.term && device_ == nullptr);
      step.state = Step::State::moving;
      return;
    case Action::admit:
      if (const std::uint64_t size = plan_.units[planned.place.unit].size; size != 0) {
        scratch_[planned.place.unit] = {
            context_.memory().heap_of(device_).allocate(size),
            Charge(context_.memory().budget(), size, Budget::Use::scratch)};
      }
      break;
    case Action::release:
      free_unit(planned.place.unit);
      break;
    default:
      step.work = compute(planned);
      if (device_ != nullptr) {
        unsettled_.push_back(index);
        context_.revisit(*this);
        return;
      }
  }
  complete(index);
}

void Execution::post_receive(int index) {
  const Plan::Step& planned = plan_.steps[index];
  Step& step = steps_[index];
  step.state = Step::State::moving;
  step.recv.may_borrow = planned.term && device_ == nullptr;
  try {
    rendezvous_of(index).post(step.recv, locate(planned.place, planned.size));
    send_grant(*parties_[planned.party].peer, {.theirs = plan_.parties[planned.party].ticket,
                                               .ours = ticket_,
                                               .number = step.number,
                                               .region = step.recv.grant().front()});
  } catch (const std::exception&) {
    rendezvous_of(index).revoke(step.recv);
    throw;
  }
}

void Execution::advance() {
  std::erase_if(unsettled_, [&](int index) {
    const bool ended = device_ != nullptr ? !steps_[index].work.running()
                                          : taken_ == ready_.size() || !cause_.ok();
    if (ended) {
      complete(index);
    }
    return ended;
  });
  if (!unsettled_.empty()) {
    context_.revisit(*this);
  }
  work();
}

DeviceWork Execution::compute(const Plan::Step& step) {
  const auto inputs = std::span(plan_.inputs).subspan(step.first_input, step.input_count);
  const Buffer output = locate(step.place, step.size);
  if (step.action == Action::copy) {
    const Buffer input = locate(inputs.front().value.place, step.size);
    if (input.data == output.data) {
      return {};
    }
    if (device_ != nullptr) {
      return device_->copy(output, input);
    }
    copy_block(output.data, input.data, step.size);
    return {};
  }
  const Plan::Formula& formula = step.formula;
  executor_.terms.clear();
  for (const Plan::Input& input : inputs) {
    executor_.terms.push_back(
        {find_term(input, formula.count * input.dtype.bits / 8), input.dtype, input.scale});
  }
  const Combination work{formula.reduction, executor_.terms, output.data,    formula.dtype,
                         formula.count,     formula.scale,   formula.divisor};
  if (device_ != nullptr) {
    return device_->combine(work);
  }
  if (context_.self().role != Role::server) {
    executor_.reduce_pool.combine(work);
  } else {
    set_straggling(step.place.unit, false);
    const Time start = Clock::now();
    executor_.reduce_pool.combine(work);
    executor_.clock.add_summation(Clock::now() - start);
  }
  return_loans(inputs);
  return {};
}

void Execution::satisfy(int step) {
  if (--plan_.steps[step].waits == 0) {
    ready_.push_back(step);
  }
}

void Execution::complete(int index) {
  const Plan::Step& planned = plan_.steps[index];
  steps_[index].state = Step::State::done;
  --unfinished_;
  progress_ += planned.progress;
  credit_moved_ = credit_moved_ || planned.progress != 0;
  for (int edge = planned.first_edge; edge >= 0; edge = plan_.edges[edge].next) {
    satisfy(plan_.edges[edge].to);
  }
}

/// A transfer that ends short is followed by its party's abort.
void Execution::on_step_moved(Step& step) {
  const Plan::Step& planned = plan_.steps[step.index];
  if (step.state != Step::State::moving || step.recv.pending() || step.send.pending()) {
    return;
  }
  paths_ |= step.recv.paths() | step.send.paths();
  if (cause_.ok() && step.recv.complete() && step.send.complete()) {
    if (planned.action == Action::receive) {
      set_straggling(planned.place.unit, true);
    }
    if (step.recv.borrowed()) {
      // One sum for each poll: between two, the peer's grants are answered, so that it never runs
      // dry, and the result leaves while it is still in the cache.
      unsettled_.push_back(step.index);
      context_.revisit(*this);
      return;
    }
    complete(step.index);
  }
  work();
}

/// Throws peer_lost for a loan that has been taken back.
const std::byte* Execution::find_term(const Plan::Input& input, std::uint64_t size) {
  const int index = input.value.step;
  if (index < 0 || !steps_[index].recv.borrowed()) {
    return locate(input.value.place, size).data;
  }
  const std::byte* term = rendezvous_of(index).view_loan(steps_[index].recv);
  if (term == nullptr) {
    const Peer& lender = *parties_[plan_.steps[index].party].peer;
    throw Error(
        {Code::peer_lost, lender.name() + " was lost while its part was being added", lender.id()});
  }
  return term;
}

/// A lender that has given this node up has taken its memory back, and the sum is not believed.
void Execution::return_loans(std::span<const Plan::Input> inputs) {
  for (const Plan::Input& input : inputs) {
    if (const int index = input.value.step; index >= 0 && steps_[index].recv.borrowed()) {
      find_term(input, 0);
      rendezvous_of(index).return_loan(steps_[index].recv);
    }
  }
}

void Execution::on_grant(const Grant& grant) {
  const int index = party_of(plan_, grant.from->id());
  if (index < 0 || grant.theirs == 0 || grant.number >= parties_[index].sends.size()) {
    fail_malformed("a grant is for no transfer");
  }
  const Party& party = parties_[index];
  Step& step = steps_[party.sends[grant.number]];
  if (step.grant || grant.region.size < plan_.steps[step.index].size) {
    fail_malformed("a grant does not fit its transfer");
  }
  if (std::exchange(plan_.parties[index].ticket, grant.theirs) == 0) {
    std::ranges::for_each(party.receives, [&](int receive) { satisfy(receive); });
    if (!cause_.ok()) {
      tell_of_abort(index);
    }
  }
  if (!cause_.ok()) {
    grant.from->rendezvous().decline(grant.region);
    return;
  }
  step.grant = grant.region;
  satisfy(step.index);
  work();
}

bool Execution::still_needs(const Party& party) const {
  return std::ranges::any_of(party.receives,
                             [&](int step) { return steps_[step].state != Step::State::done; }) ||
         std::ranges::any_of(party.sends, [&](int step) {
           return steps_[step].state == Step::State::waiting || !steps_[step].send.complete();
         });
}

std::vector<NodeId> Execution::awaited() const {
  std::vector<NodeId> nodes;
  for (const Party& party : parties_) {
    if (party.peer != nullptr &&
        (may_be_touched_by(party) || (cause_.ok() && still_needs(party)))) {
      nodes.push_back(party.peer->id());
    }
  }
  return nodes;
}

void Execution::on_departure(const Peer& peer) {
  const int index = party_of(plan_, peer.id());
  if (index < 0) {
    return;
  }
  if (!peer.left_cleanly() || still_needs(parties_[index])) {
    owner_.on_trouble(peer.close_status());
  }
  // One that finishes first may leave before this side has seen its link let go of our sends.
  for (const int send : parties_[index].sends) {
    if (active_ && cause_.ok() && steps_[send].state == Step::State::moving) {
      complete(send);
    }
  }
  work();
}

/// If memory runs out in the middle of this, it is called again.
void Execution::abort(const Status& cause) {
  cause_ = cause_.ok() ? cause : cause_;
  for (; told_ < parties_.size(); ++told_) {
    if (parties_[told_].peer != nullptr) {
      tell_of_abort(static_cast<int>(told_));
      cancel_transfers(parties_[told_]);
    }
  }
  if (!unsettled_.empty()) {
    context_.revisit(*this);  // It may be this very call that failed.
  }
  work();
}

void Execution::tell_of_abort(int party) {
  send_abort(*parties_[party].peer, {ticket_, plan_.parties[party].ticket, cause_});
}

void Execution::cancel_transfers(const Party& party) {
  if (party.sends.empty() && party.receives.empty()) {
    return;
  }
  Rendezvous& rendezvous = party.peer->rendezvous();
  for (const int index : party.sends) {
    if (Step& step = steps_[index]; step.state == Step::State::waiting && step.grant) {
      rendezvous.decline(*step.grant);
    } else {
      rendezvous.cancel(step.send);
    }
  }
  for (const int index : party.receives) {
    rendezvous.cancel(steps_[index].recv);
  }
  party.peer->flush();
}

bool Execution::may_be_touched_by(const Party& party) const {
  return std::ranges::any_of(party.receives,
                             [&](int step) { return steps_[step].recv.pending(); }) ||
         std::ranges::any_of(party.sends, [&](int step) { return steps_[step].send.pending(); });
}

void Execution::end() {
  active_ = false;
  if (!cause_.ok()) {
    for (int unit = 0; std::cmp_less(unit, plan_.units.size()); ++unit) {
      free_unit(unit);
    }
  }
  staging_.reset();
  executor_.admission.remove(*this);
  executor_.running.remove(*this);
  owner_.on_quiet();
  if (!cause_.ok()) {
    executor_.admission.run();
  }
}

}  // namespace pushmesh::collective

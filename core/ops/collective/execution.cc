#include "ops/collective/execution.h"

#include <algorithm>

#include "memory/buffer.h"
#include "transfer/preposted.h"

namespace pushmesh::collective {

using Action = Plan::Action;

void Execution::prepare(Ticket ticket, const Work& work, const Buffer& input, const Buffer& output,
                        DeviceMemory* device) {
  if (plan_ != work.plan) {
    plan_ = work.plan;
  }
  device_ = device;
  ticket_ = ticket;
  priority_key_ = work.priority_key;
  Block staging;
  if (plan_->staging_size != 0) {
    staging = context_.memory().heap_of(device).allocate(plan_->staging_size);
  }
  spaces_ = {input, output, staging.buffer()};
  prepare_steps(work.tickets);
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
  credit_moved_ = !plan_->units.empty();
  const Status trouble = attempt([&] {
    for (Party& party : parties_) {
      const Plan::Partner& planned = *party.planned;
      if (planned.queried) {
        send_grant(*party.peer, {.type = Message::query, .theirs = party.ticket, .ours = ticket_});
      }
      if (!party.peer->linked()) {
        party.peer->connect();
        executor_.linking.emplace(party.peer, this);
      }
      open(party);
    }
  });
  if (!trouble.ok()) {
    owner_.on_trouble(trouble);
  }
  for (const Party& party : parties_) {
    if (active_ && party.peer->gone()) {
      on_departure(*party.peer);
    }
  }
  work();
}

/// A grant or an announcement needs the link, and the other side's ticket.
void Execution::open(Party& party) {
  if (!party.open && party.ticket != 0 && party.peer->linked()) {
    party.open = true;
    for (const int receive : party.planned->receives) {
      satisfy(receive);
    }
    for (const int send : party.planned->sends) {
      if (plan_->steps[send].announced) {
        satisfy(send);
      }
    }
  }
}

void Execution::on_link(const Peer& peer) {
  if (const int index = plan_->partner_of(peer.id()); index >= 0) {
    open(parties_[index]);
    work();
  }
}

void Execution::prepare_steps(std::span<const Entry> tickets) {
  cause_ = {};
  told_ = 0;
  parties_.resize(plan_->partners.size());
  for (std::size_t index = 0; index < parties_.size(); ++index) {
    Party& party = parties_[index];
    const Plan::Partner& planned = plan_->partners[index];
    party.planned = &planned;
    party.peer = &executor_.members.at(planned.node);
    party.ticket = planned.party < std::ssize(tickets) ? tickets[planned.party].ticket : 0;
    party.heard = party.open = false;
  }
  while (steps_.size() < plan_->steps.size()) {
    steps_.emplace_back();
  }
  scratch_.resize(plan_->units.size());
  charged_.assign(plan_->units.size(), false);
  if (context_.self().role == Role::server) {
    straggling_.resize(plan_->units.size());
  }
  next_unit_ = {};
  held_units_ = {};
  ready_.clear();
  // No step is taken and then lost for want of memory.
  ready_.reserve(plan_->steps.size());
  unsettled_.reserve(plan_->steps.size());
  taken_ = progress_ = 0;
  unfinished_ = plan_->steps.size();
  for (int index = 0; std::cmp_less(index, unfinished_); ++index) {
    const Plan::Step& planned = plan_->steps[index];
    Step& step = steps_[index];
    step.execution = this;
    step.index = index;
    step.state = Step::State::waiting;
    step.grant.reset();
    step.announcement.reset();
    step.send.clear();
    step.recv.clear();
    // The side that goes first waits for open() too, and the other for its word.
    const bool receives = planned.action == Action::receive;
    step.waits = planned.waits + (receives || planned.action == Action::send ? 1 : 0) +
                 (receives && planned.announced ? 1 : 0);
    if (step.waits == 0 && planned.action != Action::admit) {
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
  while (next < plan_->units.size() && plan_->units[next].level != level) {
    ++next;
  }
  return next < plan_->units.size() && cause_.ok();
}

const Plan::Unit* Execution::next_unit(Level level) {
  const auto index = static_cast<std::size_t>(level);
  return wants(level) && held_units_[index] < plan_->depth ? &plan_->units[next_unit_[index]]
                                                           : nullptr;
}

void Execution::admit(Level level) {
  const std::size_t unit = next_unit_[static_cast<std::size_t>(level)]++;
  ++held_units_[static_cast<std::size_t>(level)];
  charged_[unit] = true;
  ready_.push_back(plan_->units[unit].admit);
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
    --held_units_[static_cast<std::size_t>(plan_->units[unit].level)];
    executor_.admission.refund(plan_->units[unit].level, cost_of(plan_->units[unit]));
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
  const Plan::Step& planned = plan_->steps[index];
  Step& step = steps_[index];
  switch (planned.action) {
    case Action::receive:
      planned.announced ? accept(index) : post_receive(index);
      return;
    case Action::send:
      start_send(index);
      return;
    case Action::admit:
      if (const std::uint64_t size = plan_->units[planned.place.unit].size; size != 0) {
        scratch_[planned.place.unit] = {
            context_.memory().heap_of(device_).allocate(size),
            Charge(context_.memory().budget(), size, Budget::Use::scratch)};
      }
      break;
    case Action::release:
      free_unit(planned.place.unit);
      break;
    case Action::join:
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

void Execution::start_send(int index) {
  const Plan::Step& planned = plan_->steps[index];
  const Party& party = parties_[planned.partner];
  Step& step = steps_[index];
  Rendezvous& rendezvous = rendezvous_of(index);
  step.send.add(locate(planned.place, planned.size));
  if (!planned.announced) {
    // A term is best added where it lies, which saves a copy.
    rendezvous.send(step.send, {&*step.grant, 1}, priority_key_.priority,
                    planned.term && device_ == nullptr);
    step.state = Step::State::moving;
    return;
  }
  step.state = Step::State::moving;
  const RegionId offer = rendezvous.preposted().best_fit(Service::collective, step.send);
  const Announcement announcement = rendezvous.announce(step.send, priority_key_.priority, offer);
  // An offer that is used and never claimed would stay, so the link cannot go on without this.
  party.peer->with_link([&](Link&) {
    send_grant(*party.peer, {.type = Message::announce,
                             .theirs = party.ticket,
                             .ours = ticket_,
                             .number = planned.number,
                             .region = {.size = planned.size},
                             .announcement = announcement});
  });
}

/// Takes up an announced term, and grants a buffer for the next call's.
void Execution::accept(int index) {
  constexpr std::size_t most_offers = 2;
  const Plan::Step& planned = plan_->steps[index];
  Step& step = steps_[index];
  Rendezvous& rendezvous = rendezvous_of(index);
  step.state = Step::State::moving;
  parties_[planned.partner].peer->with_link([&](Link&) {
    rendezvous.accept(step.recv, Service::collective, *std::exchange(step.announcement, {}),
                      planned.size);
    if (!cause_.ok()) {
      return;
    }
    if (step.recv.awaits_grant()) {
      rendezvous.post(step.recv, locate(planned.place, planned.size));
      rendezvous.grant(step.recv);
    }
    const PrepostedBuffers::Wanted next{{.size = planned.size}};
    rendezvous.preposted().offer(Service::collective, {&next, 1}, context_.memory().heap(),
                                 most_offers);
  });
  if (cause_.ok() && !step.recv.parts.empty()) {
    on_step_moved(step);  // Its bytes may have come already.
  }
}

void Execution::post_receive(int index) {
  const Plan::Step& planned = plan_->steps[index];
  Step& step = steps_[index];
  step.state = Step::State::moving;
  step.recv.may_borrow = planned.term && device_ == nullptr;
  try {
    rendezvous_of(index).post(step.recv, locate(planned.place, planned.size));
    const Party& party = parties_[planned.partner];
    send_grant(*party.peer, {.theirs = party.ticket,
                             .ours = ticket_,
                             .number = planned.number,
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
  const auto inputs = std::span(plan_->inputs).subspan(step.first_input, step.input_count);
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
  if (--steps_[step].waits == 0) {
    ready_.push_back(step);
  }
}

void Execution::complete(int index) {
  const Plan::Step& planned = plan_->steps[index];
  steps_[index].state = Step::State::done;
  --unfinished_;
  progress_ += planned.progress;
  credit_moved_ = credit_moved_ || planned.progress != 0;
  for (int edge = planned.first_edge; edge >= 0; edge = plan_->edges[edge].next) {
    satisfy(plan_->edges[edge].to);
  }
}

/// A transfer that ends short is followed by its party's abort.
void Execution::on_step_moved(Step& step) {
  const Plan::Step& planned = plan_->steps[step.index];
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
  if (index >= 0 && plan_->steps[index].announced) {
    return steps_[index].recv.parts.front().buffer.data;
  }
  if (index < 0 || !steps_[index].recv.borrowed()) {
    return locate(input.value.place, size).data;
  }
  const std::byte* term = rendezvous_of(index).view_loan(steps_[index].recv);
  if (term == nullptr) {
    const Peer& lender = *parties_[plan_->steps[index].partner].peer;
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
  const int index = plan_->partner_of(grant.from->id());
  if (index < 0 || grant.theirs == 0) {
    fail_malformed("a grant is for no transfer");
  }
  if (grant.type == Message::query) {
    return;  // It hears of a failure like any other partner.
  }
  Party& party = parties_[index];
  const bool announced = grant.type == Message::announce;
  const std::vector<int>& steps = announced ? party.planned->receives : party.planned->sends;
  if (grant.number >= steps.size()) {
    fail_malformed("a grant is for no transfer");
  }
  Step& step = steps_[steps[grant.number]];
  const Plan::Step& planned = plan_->steps[step.index];
  if (step.grant || announced != planned.announced || grant.region.size < planned.size) {
    fail_malformed("a grant does not fit its transfer");
  }
  party.heard = true;
  step.grant = grant.region;
  step.announcement = announced ? std::optional(grant.announcement) : std::nullopt;
  const bool untold = std::exchange(party.ticket, grant.theirs) == 0;
  if (cause_.ok()) {
    open(party);
    satisfy(step.index);
  } else {
    if (untold) {
      tell_of_abort(party);
    }
    cancel_transfer(step);
  }
  work();
}

/// Whether a server has yet to show that it was dispatched. No worker can have finished then.
bool Execution::undispatched() const {
  return std::ranges::any_of(parties_, [](const Party& party) {
    return party.planned->node.role == Role::server && !party.planned->sends.empty() &&
           !party.heard;
  });
}

void Execution::on_unknown(const Peer& peer, const Status& cause) {
  if (const int index = plan_->partner_of(peer.id());
      index >= 0 && (undispatched() || (!parties_[index].heard && still_needs(parties_[index])))) {
    owner_.on_trouble(cause);
  }
}

bool Execution::still_needs(const Party& party) const {
  return std::ranges::any_of(party.planned->receives,
                             [&](int step) { return steps_[step].state != Step::State::done; }) ||
         std::ranges::any_of(party.planned->sends, [&](int step) {
           return steps_[step].state == Step::State::waiting || !steps_[step].send.complete();
         });
}

std::vector<NodeId> Execution::awaited() const {
  std::vector<NodeId> nodes;
  for (const Party& party : parties_) {
    if (may_be_touched_by(party) || (cause_.ok() && still_needs(party))) {
      nodes.push_back(party.peer->id());
    }
  }
  return nodes;
}

void Execution::on_departure(const Peer& peer) {
  const int index = plan_->partner_of(peer.id());
  if (index < 0) {
    return;
  }
  if (!peer.left_cleanly() || still_needs(parties_[index]) || undispatched()) {
    owner_.on_trouble(peer.close_status());
  }
  // One that finishes first may leave before this side has seen its link let go of our sends.
  for (const int send : plan_->partners[index].sends) {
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
    const Party& party = parties_[told_];
    if (party.planned->listener || still_needs(party) || may_be_touched_by(party)) {
      tell_of_abort(party);
    }
    cancel_transfers(party);
  }
  if (!unsettled_.empty()) {
    context_.revisit(*this);  // It may be this very call that failed.
  }
  work();
}

void Execution::tell_of_abort(const Party& party) {
  send_abort(*party.peer, {ticket_, party.ticket, cause_});
}

void Execution::cancel_transfer(Step& step) {
  Rendezvous& rendezvous = rendezvous_of(step.index);
  if (plan_->steps[step.index].action == Action::receive) {
    if (step.announcement) {
      accept(step.index);
    }
    rendezvous.cancel(step.recv);
  } else if (step.state == Step::State::waiting && step.grant) {
    rendezvous.decline(*step.grant);
  } else {
    rendezvous.cancel(step.send);
  }
}

void Execution::cancel_transfers(const Party& party) {
  if (party.open || party.heard) {
    for (const std::vector<int>* steps : {&party.planned->sends, &party.planned->receives}) {
      std::ranges::for_each(*steps, [&](int index) { cancel_transfer(steps_[index]); });
    }
    party.peer->flush();
  }
}

bool Execution::may_be_touched_by(const Party& party) const {
  return std::ranges::any_of(party.planned->receives,
                             [&](int step) { return steps_[step].recv.pending(); }) ||
         std::ranges::any_of(party.planned->sends,
                             [&](int step) { return steps_[step].send.pending(); });
}

void Execution::end() {
  active_ = false;
  if (!cause_.ok()) {
    for (int unit = 0; std::cmp_less(unit, plan_->units.size()); ++unit) {
      free_unit(unit);
    }
  }
  for (const Party& party : parties_) {
    if (!executor_.linking.empty()) {
      executor_.linking.erase({party.peer, this});
    }
    for (const int index : party.planned->receives) {
      steps_[index].recv.parts.clear();  // With any pre-posted buffer.
      steps_[index].recv.charge = {};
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

// The part of Execution that deals with the other parties: grants, aborts and departures.
#include <algorithm>

#include "ops/collective/execution.h"
#include "transfer/preposted.h"

namespace pushmesh::collective {

/// A grant or an announcement needs the link, and the other side's ticket.
void Execution::open(Party& party) {
  if (!party.open && party.ticket != 0 && party.peer->linked()) {
    party.open = true;
    for (const int receive : party.planned->receives) {
      satisfy(receive);
      if (const Plan::Step& planned = plan_->steps[receive]; planned.announced && cause_.ok()) {
        // One for this call's term may stand, and this one, which shares a frame, is for the next.
        const PrepostedBuffers::Wanted next{{.size = planned.size}};
        rendezvous_of(receive).preposted().offer(Service::collective, {&next, 1},
                                                 context_.memory().heap(), 2);
      }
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

void Execution::start_send(int index) {
  const Plan::Step& planned = plan_->steps[index];
  const Party& party = parties_[planned.partner];
  Step& step = steps_[index];
  Rendezvous& rendezvous = rendezvous_of(index);
  step.send.add(locate(planned.place, planned.size));
  if (!planned.announced) {
    // A term is best added where it lies, which saves a copy.
    rendezvous.send(step.send, {&*step.grant, 1}, priority_key_.priority, planned.term);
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

void Execution::accept(int index) {
  const Plan::Step& planned = plan_->steps[index];
  Step& step = steps_[index];
  Rendezvous& rendezvous = rendezvous_of(index);
  step.state = Step::State::moving;
  parties_[planned.partner].peer->with_link([&](Link&) {
    rendezvous.accept(step.recv, Service::collective, *std::exchange(step.announcement, {}),
                      planned.size);
    if (cause_.ok() && step.recv.awaits_grant()) {
      rendezvous.post(step.recv, locate(planned.place, planned.size));
      rendezvous.grant(step.recv);
    }
  });
  if (cause_.ok() && !step.recv.parts.empty()) {
    on_step_moved(step);  // Its bytes may have come already.
  }
}

void Execution::post_receive(int index) {
  const Plan::Step& planned = plan_->steps[index];
  Step& step = steps_[index];
  step.state = Step::State::moving;
  step.recv.may_borrow = planned.term;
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
  if (!unsettled_.empty() || allocating_) {
    context_.revisit(*this);  // It may be this very call that failed.
  }
  work();
}

void Execution::tell_of_abort(const Party& party) {
  send_abort(*party.peer, {ticket_, party.ticket, cause_});
}

void Execution::cancel_transfer(Step& step) {
  Rendezvous& rendezvous = rendezvous_of(step.index);
  if (plan_->steps[step.index].action == Plan::Action::receive) {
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

}  // namespace pushmesh::collective

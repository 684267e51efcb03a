// Terms that are added where they lie, in their sender's memory. That saves a copy of each.
//
// The sender keeps its buffer until the receiver returns the loan or aborts. If it gives the
// receiver up instead, it closes the link, and the receiver finds that out before it believes its
// sum.
#include "ops/collective/execution.h"
#include "ops/collective/planner.h"

namespace pushmesh::collective {

bool Execution::lend(int index) {
  const Plan::Step& planned = plan_.steps[index];
  Step& step = steps_[index];
  if (planned.term && device_ == nullptr) {
    step.loan = parties_[planned.party].peer->lend(locate(planned.place, planned.size));
  }
  if (step.loan) {
    step.state = Step::State::lent;
    tell(index, Message::loan, *step.loan);
  }
  return step.loan.has_value();
}

void Execution::on_loan(const Grant& loan) {
  const std::vector<int>& receives = parties_[party_of(plan_, loan.from->id())].receives;
  const int index = loan.number < receives.size() ? receives[loan.number] : -1;
  if (index < 0 || !plan_.steps[index].term || steps_[index].state != Step::State::moving ||
      steps_[index].loan || loan.region.size != plan_.steps[index].size) {
    fail_malformed("a loan does not fit its grant");
  }
  if (!cause_.ok()) {
    return;
  }
  Step& step = steps_[index];
  if (device_ != nullptr || loan.from->map(loan.region).data == nullptr) {
    tell(index, Message::returned, step.recv.regions().front());
    return;
  }
  step.loan = loan.region;
  loan.from->revoke(step.recv);
  set_straggling(plan_.steps[index].place.unit, true);
  // One sum for each poll: between two, the peer's grants are answered, so that it never runs dry,
  // and the result leaves while it is still in the cache.
  unsettled_.push_back(index);
  context_.revisit(*this);
}

void Execution::on_return(const Grant& loan) {
  const std::vector<int>& sends = parties_[party_of(plan_, loan.from->id())].sends;
  const int index = loan.number < sends.size() ? sends[loan.number] : -1;
  if (index < 0 || steps_[index].state != Step::State::lent) {
    fail_malformed("what was returned was not lent");
  }
  steps_[index].state = Step::State::waiting;
  if (loan.region.size == 0) {
    complete(index);
  } else if (cause_.ok()) {
    start_writing(index);
  }
  work();
}

/// Throws peer_lost for a loan that has been taken back.
const std::byte* Execution::find_term(const Plan::Input& input, std::uint64_t size) {
  const int index = input.value.step;
  if (index < 0 || !steps_[index].loan) {
    return locate(input.value.place, size).data;
  }
  Peer& lender = *parties_[plan_.steps[index].party].peer;
  const std::byte* term = lender.map(*steps_[index].loan).data;
  if (term == nullptr) {
    throw Error(
        {Code::peer_lost, lender.name() + " was lost while its part was being added", lender.id()});
  }
  return term;
}

void Execution::return_loans(std::span<const Plan::Input> inputs) {
  for (const Plan::Input& input : inputs) {
    if (input.value.step >= 0 && steps_[input.value.step].loan) {
      find_term(input, 0);
      tell(input.value.step, Message::returned, {});
    }
  }
}

}  // namespace pushmesh::collective

#include "ops/collective/job.h"

#include "ops/collective/collectives.h"

namespace pushmesh::collective {

Job::Job(Collectives& collectives)
    : Operation(collectives.mesh(), ""),
      collectives_(collectives),
      execution_(collectives.workshop(), *this) {}

void Job::take_tensors(const Tensor* input, const Tensor* output, Operand::Reach reach) {
  const Tensor* either = input != nullptr ? input : output;
  if (either == nullptr ||
      (output != nullptr && std::pair(output->device.type, output->device.id) !=
                                std::pair(either->device.type, either->device.id))) {
    reach = Operand::Reach::host;
  }
  has_input_ = input != nullptr;
  in_place_ = has_input_ && input == output;
  output_rows_.reset();
  if (has_input_) {
    input_.assign(*input, in_place_ ? Operand::Use::destination : Operand::Use::source,
                  mesh().memory(), reach);
  }
  if (output != nullptr) {
    if (!in_place_) {
      output_.assign(*output, Operand::Use::destination, mesh().memory(), reach);
    }
    output_rows_ = row_count(*output);
  }
  device_ = reach == Operand::Reach::host ? nullptr : mesh().memory().kind_of(either->device);
}

void Job::set_aside() {
  input_.release();
  output_.release();
  forget_outcome();
}

void Job::open(Kind kind, const Submission& submission, bool self_sufficient) {
  ticket_ = collectives_.enrol(*this);
  set_verb(kind_name(kind));
  try {
    begin(submission);
  } catch (const std::exception&) {
    collectives_.discharge(*this);
    throw;
  }
  announce_at_once_ = submission.will_wait || self_sufficient;
  cause_ = {};
  result_ = {.rank = -1};
  stage_ = Stage::loading;
  bulk_.set(mesh().pulse(), !self_sufficient);
  shielded([&] {
    if (has_input_ && !gated()) {
      input_.load();
    }
    if (input_.copying()) {
      mesh().revisit(*this);
    }
  });
}

void Job::proceed() {
  if (has_input_) {
    input_.load();
  }
  advance();
}

void Job::launch() {
  stage_ = Stage::waiting;
  announce();
  // One that was cancelled while it loaded still takes its place in the order, and fails there.
  if (failed() && (stage_ == Stage::waiting || stage_ == Stage::running)) {
    abort();
  }
}

void Job::execute(const Agreement& agreement) {
  const int leader = first_present(agreement.calls);
  Urgency urgency{
      INT32_MIN, 0, {Role::worker, agreement.group.ranks[leader]}, agreement.calls[leader].ticket};
  for (const Description& call : agreement.calls) {
    if (call.present()) {
      urgency.priority = std::max(urgency.priority, call.priority);
      urgency.stamp = std::max(urgency.stamp, call.stamp);
    }
  }
  const Status trouble = attempt([&] {
    prepare_output(agreement.calls);
    make_plan(agreement, mesh().self(), plan());
    if (urgency.leader == mesh().self()) {
      collectives_.summon_servers(agreement, plan());
    }
    prepare(urgency);
  });
  if (trouble.ok()) {
    run();
    return;
  }
  // A server that has been summoned hears of it from them, or when its grant is refused.
  fail(trouble);
  const Status cause = cause_for_others();
  for (int member = 0; member < agreement.group.size(); ++member) {
    const NodeId peer{Role::worker, agreement.group.ranks[member]};
    if (const Description& call = agreement.calls[member];
        call.present() && peer != mesh().self()) {
      send_abort(company().channel(peer), {ticket_, call.ticket, 0, cause});
    }
  }
  if (trouble.code() == Code::peer_lost) {
    throw Error(trouble);  // The agreement is malformed, which costs its sender's link.
  }
}

void Job::execute(const Urgency& urgency) {
  const Status trouble = attempt([&] { prepare(urgency); });
  if (trouble.ok()) {
    run();
    return;
  }
  fail(trouble);
  for (const Plan::Party& party : plan().parties) {
    if (party.node != mesh().self()) {
      send_abort(company().channel(party.node), {ticket_, party.ticket, 0, cause_for_others()});
    }
  }
}

void Job::prepare(const Urgency& urgency) {
  const Memory& memory = mesh().memory();
  const Buffer source = has_input_ ? input_.buffer(memory) : Buffer{};
  const Buffer target = output_rows_ ? output().buffer(memory) : allocated_.buffer();
  execution_.prepare(ticket_, urgency, source, target, device_);
}

void Job::run() {
  stage_ = Stage::running;
  execution_.start();
  for (const Grant& grant : std::exchange(early_grants_, {})) {
    on_grant(grant);
  }
}

void Job::on_grant(const Grant& grant) {
  if (stage_ == Stage::waiting) {
    early_grants_.push_back(grant);
  } else if (stage_ == Stage::running) {
    execution_.on_grant(grant);
  } else {
    collectives_.refuse(grant);
  }
}

void Job::on_abort(const Channel& from, const Abort& abort) {
  if (stage_ == Stage::running) {
    execution_.on_abort(from, abort);
  }
  fail(abort.cause);
}

void Job::on_departure(const Channel& peer) {
  if (stage_ == Stage::running) {
    execution_.on_departure(peer);
  }
}

void Job::on_absence(const Channel& peer) {
  if (stage_ == Stage::waiting) {
    on_absence_while_waiting(peer);
  }
}

const Company& Job::company() const { return collectives_.company(); }

void Job::on_done(const Channel& /*from*/, Bytes /*contents*/) {
  fail_malformed("an operation was ended that carried nothing");
}

void Job::fail(const Status& cause) {
  if (stage_ >= Stage::ending) {
    return;
  }
  if (!failed()) {
    cause_ = cause;
    note_failure(cause);
    cancel(cause.code(), cause.message());
  } else if (stage_ == Stage::running) {
    execution_.work();
  }
}

Status Job::cause_for_others() const {
  const Code code = status().code();
  if (!cause_.ok() && code != Code::out_of_memory && code != Code::internal) {
    return cause_;
  }
  const std::string self = to_string(mesh().member(mesh().self()));
  if (const Status& loss = mesh().first_loss();
      !loss.ok() && (code == Code::closed || code == Code::cancelled)) {
    return consequence_of(loss, self,
                          code == Code::closed ? "has closed since" : "has cancelled it since");
  }
  if (code == Code::closed) {
    return {Code::peer_lost, self + " closed before it had finished", mesh().self()};
  }
  return {code == Code::timeout ? code : Code::remote_error,
          fmt::format("{} gave it up ({})", self, status().message()), mesh().self()};
}

void Job::abort() {
  if (stage_ == Stage::loading) {
    mesh().revisit(*this);
  } else if (stage_ == Stage::running) {
    const Status cause = cause_for_others();
    collectives_.note_abort(ticket_, cause);
    execution_.abort(cause);
  } else if (stage_ == Stage::waiting) {
    const Status cause = cause_for_others();
    collectives_.note_abort(ticket_, cause);
    stage_ = Stage::ending;
    withdraw(cause);
    for (const Grant& grant : std::exchange(early_grants_, {})) {
      send_abort(*grant.from, {ticket_, grant.theirs, 0, cause});
    }
    advance();
  } else if (stage_ == Stage::ending) {
    advance();
  }
}

void Job::force() {
  if (stage_ == Stage::loading) {
    collectives_.clear_way_for(*this);
  } else if (stage_ == Stage::running) {
    for (const NodeId peer : execution_.awaited()) {
      give_up_on(company().channel(peer));
    }
  }
}

void Job::succeed() {
  stage_ = Stage::ending;
  if (!failed() && output_rows_) {
    output().store(*output_rows_);
  }
  advance();
}

void Job::advance() {
  if (input_.copying() || output_.copying()) {
    mesh().revisit(*this);
  }
  if (revisit_due()) {
    return;
  }
  if (stage_ == Stage::loading) {
    collectives_.launch_loaded();
  } else if (stage_ == Stage::ending) {
    stage_ = Stage::ended;
    note_paths(input_.paths() | output_.paths() | execution_.take_paths());
    input_.release();
    output_.release();
    bulk_.set(mesh().pulse(), false);
    collectives_.discharge(*this);
    finish();
  }
}

std::vector<NodeId> Job::awaited_nodes() const {
  return stage_ == Stage::running ? execution_.awaited() : nodes_while_waiting();
}

std::string Job::awaited() const {
  return stage_ == Stage::running ? to_string(execution_.awaited()) : awaited_while_waiting();
}

}  // namespace pushmesh::collective

#include "ops/collective/group_op.h"

#include "ops/collective/collectives.h"

namespace pushmesh::collective {

GroupOp::GroupOp(Collectives& collectives)
    : Operation(collectives.context(), ""),
      collectives_(collectives),
      execution_(collectives.executor(), *this) {}

void GroupOp::take_tensors(const Tensor* input, const Tensor* output, Operand::Reach reach) {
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
                  context().memory(), reach);
  }
  if (output != nullptr) {
    if (!in_place_) {
      output_.assign(*output, Operand::Use::destination, context().memory(), reach);
    }
    output_rows_ = row_count(*output);
  }
  device_ = reach == Operand::Reach::host ? nullptr : context().memory().kind_of(either->device);
}

void GroupOp::set_aside() {
  input_.release();
  output_.release();
  forget_outcome();
}

void GroupOp::open(Kind kind, const Submission& submission, bool self_sufficient) {
  ticket_ = collectives_.add_pending(*this);
  set_verb(kind_name(kind));
  try {
    begin(submission);
  } catch (const std::exception&) {
    collectives_.remove_pending(*this);
    throw;
  }
  announce_at_once_ = submission.will_wait || self_sufficient;
  cause_ = {};
  result_ = {.rank = -1};
  stage_ = Stage::loading;
  bulk_.set(context().activity(), !self_sufficient);
  shielded([&] {
    if (has_input_ && !gated()) {
      input_.load();
    }
    if (input_.copying()) {
      context().revisit(*this);
    }
  });
}

void GroupOp::proceed() {
  if (has_input_) {
    input_.load();
  }
  advance();
}

void GroupOp::launch() {
  stage_ = Stage::waiting;
  announce();
  // One that was cancelled while it loaded still takes its place in the order, and fails there.
  if (failed() && (stage_ == Stage::waiting || stage_ == Stage::running)) {
    abort();
  }
}

void GroupOp::execute(const Agreement& agreement) {
  const int leader = first_present(agreement.calls);
  PriorityKey priority_key{
      INT32_MIN, 0, {Role::worker, agreement.group.ranks[leader]}, agreement.calls[leader].ticket};
  for (const Description& call : agreement.calls) {
    if (call.present()) {
      priority_key.priority = std::max(priority_key.priority, call.priority);
      priority_key.stamp = std::max(priority_key.stamp, call.stamp);
    }
  }
  const Status trouble = attempt([&] {
    prepare_output(agreement.calls);
    make_plan(agreement, context().self(), plan());
    if (priority_key.leader == context().self()) {
      collectives_.dispatch_to_servers(agreement, plan());
    }
    prepare(priority_key);
  });
  if (trouble.ok()) {
    run();
    return;
  }
  // A server that has been dispatched hears of it from them, or when its grant is refused.
  fail(trouble);
  const Status cause = cause_for_others();
  for (int member = 0; member < agreement.group.size(); ++member) {
    const NodeId peer{Role::worker, agreement.group.ranks[member]};
    if (const Description& call = agreement.calls[member];
        call.present() && peer != context().self()) {
      send_abort(members().at(peer), {ticket_, call.ticket, cause});
    }
  }
  if (trouble.code() == Code::peer_lost) {
    throw Error(trouble);  // The agreement is malformed, which costs its sender's link.
  }
}

void GroupOp::execute(const PriorityKey& priority_key) {
  const Status trouble = attempt([&] { prepare(priority_key); });
  if (trouble.ok()) {
    run();
    return;
  }
  fail(trouble);
  for (const Plan::Party& party : plan().parties) {
    if (party.node != context().self()) {
      send_abort(members().at(party.node), {ticket_, party.ticket, cause_for_others()});
    }
  }
}

void GroupOp::prepare(const PriorityKey& priority_key) {
  const Memory& memory = context().memory();
  const Buffer source = has_input_ ? input_.buffer(memory) : Buffer{};
  const Buffer target = output_rows_ ? output().buffer(memory) : allocated_.buffer();
  execution_.prepare(ticket_, priority_key, source, target, device_);
}

void GroupOp::run() {
  stage_ = Stage::running;
  execution_.start();
  for (const Grant& grant : std::exchange(early_grants_, {})) {
    on_grant(grant);
  }
}

void GroupOp::on_grant(const Grant& grant) {
  if (stage_ == Stage::waiting) {
    early_grants_.push_back(grant);
  } else if (stage_ == Stage::running) {
    execution_.on_grant(grant);
  } else {
    collectives_.refuse(grant);
  }
}

void GroupOp::on_departure(const Peer& peer) {
  if (stage_ == Stage::running) {
    execution_.on_departure(peer);
  }
}

void GroupOp::on_absence(const Peer& peer) {
  if (stage_ == Stage::waiting) {
    on_absence_while_waiting(peer);
  }
}

const Membership& GroupOp::members() const { return collectives_.members(); }

void GroupOp::on_done(const Peer& /*from*/, Bytes /*contents*/) {
  fail_malformed("an operation was ended that carried nothing");
}

void GroupOp::fail(const Status& cause) {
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

Status GroupOp::cause_for_others() const {
  const Code code = status().code();
  if (!cause_.ok() && code != Code::out_of_memory && code != Code::internal) {
    return cause_;
  }
  const std::string self = to_string(context().members().member(context().self()));
  if (const Status& loss = context().members().first_loss();
      !loss.ok() && (code == Code::closed || code == Code::cancelled)) {
    return consequence_of(loss, self,
                          code == Code::closed ? "has closed since" : "has cancelled it since");
  }
  if (code == Code::closed) {
    return {Code::peer_lost, self + " closed before it had finished", context().self()};
  }
  return {code == Code::timeout ? code : Code::remote_error,
          fmt::format("{} gave it up ({})", self, status().message()), context().self()};
}

void GroupOp::abort() {
  if (stage_ == Stage::loading) {
    context().revisit(*this);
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
      grant.from->rendezvous().decline(grant.region);
      send_abort(*grant.from, {ticket_, grant.theirs, cause});
    }
    advance();
  } else if (stage_ == Stage::ending) {
    advance();
  }
}

void GroupOp::force() {
  if (stage_ == Stage::loading && ordered()) {
    collectives_.clear_way_for(*this);
  } else if (stage_ == Stage::running) {
    for (const NodeId peer : execution_.awaited()) {
      give_up_on(members().at(peer));
    }
  }
}

void GroupOp::succeed() {
  stage_ = Stage::ending;
  if (!failed() && output_rows_) {
    output().store(*output_rows_);
  }
  advance();
}

void GroupOp::advance() {
  if (input_.copying() || output_.copying()) {
    context().revisit(*this);
  }
  if (revisit_due()) {
    return;
  }
  if (stage_ == Stage::loading && !ordered()) {
    shielded([&] { launch(); });
  } else if (stage_ == Stage::loading) {
    collectives_.launch_loaded();
  } else if (stage_ == Stage::ending) {
    stage_ = Stage::ended;
    note_paths(input_.paths() | output_.paths() | execution_.take_paths());
    input_.release();
    output_.release();
    bulk_.set(context().activity(), false);
    collectives_.remove_pending(*this);
    finish();
  }
}

std::vector<NodeId> GroupOp::awaited_nodes() const {
  return stage_ == Stage::running ? execution_.awaited() : nodes_while_waiting();
}

std::string GroupOp::awaited() const {
  return stage_ == Stage::running ? to_string(execution_.awaited()) : awaited_while_waiting();
}

}  // namespace pushmesh::collective

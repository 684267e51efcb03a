#include "ops/collective/group_op.h"

#include <algorithm>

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
  reservation_.reset();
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
  early_grants_.clear();
  result_ = {.rank = -1};
  result_size_ = 0;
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
  workers_.clear();
  announce();
  // One that was cancelled while it loaded still takes its place in the order, and fails there.
  if (failed() && (stage_ == Stage::waiting || stage_ == Stage::running)) {
    abort();
  }
}

void GroupOp::execute(const Agreement& agreement, const Summary& total, std::uint32_t epoch,
                      int self) {
  Execution::Work work{.tickets = agreement.entries};
  const Status trouble = attempt([&] {
    work.plan = collectives_.planner().plan(agreement, total.fields[Summary::digest], epoch, self,
                                            members());
    work.priority_key = {total.priority,
                         total.stamp,
                         {Role::worker, agreement.group->ranks[agreement.leader]},
                         agreement.entries[agreement.leader].ticket};
    dispatched_ = work.plan->servers;
    for (const Entry& entry : agreement.entries) {
      if (!agreement.servers.empty() && entry.ticket != 0 && entry.member != self &&
          self < agreement.size()) {
        workers_.emplace_back(agreement.group->ranks[entry.member], entry.ticket);
      }
    }
    collectives_.dispatch(*agreement.group, total, work.plan->servers, ticket_);
  });
  if (trouble.ok()) {
    execute(work);
  } else {
    fail(trouble);
  }
}

void GroupOp::execute(const Execution::Work& work) {
  const Status trouble = attempt([&] {
    const Memory& memory = context().memory();
    const Buffer source = has_input_ ? input_.buffer(memory) : Buffer{};
    const Buffer target = output_rows_ ? output().buffer(memory) : allocated_.buffer();
    execution_.prepare(ticket_, work,
                       {source, target, device_, reservation_.get(), result_size_, &allocated_});
  });
  if (!trouble.ok()) {
    fail(trouble);
    return;
  }
  stage_ = Stage::running;
  execution_.start();
  // Any of them may end it, and none adds to them.
  for (const Grant& grant : early_grants_) {
    on_grant(grant);
  }
  early_grants_.clear();
}

void GroupOp::on_unknown(const Peer& peer, const Status& cause) {
  if (stage_ == Stage::running) {
    execution_.on_unknown(peer, cause);
  }
}

void GroupOp::on_grant(const Grant& grant) {
  if (stage_ == Stage::waiting) {
    early_grants_.push_back(grant);
  } else if (stage_ == Stage::running) {
    execution_.on_grant(grant);
  } else {
    collectives_.refuse(grant, collectives_.given_up(ticket_));
  }
}

void GroupOp::on_departure(const Peer& peer) {
  if (stage_ != Stage::running) {
    return;
  }
  if (peer.id().role == Role::server && std::ranges::count(dispatched_, peer.id().rank) != 0 &&
      execution_.undispatched()) {
    for (const auto& [rank, ticket] : workers_) {
      send_abort(members().at(rank), {ticket_, ticket, peer.close_status()});
    }
  }
  execution_.on_departure(peer);
}

void GroupOp::check_dispatchers() {
  if (stage_ != Stage::running || workers_.empty() || failed() || !execution_.undispatched()) {
    return;
  }
  const std::int32_t culprit = members().culprit([this](std::int32_t rank) {
    return std::ranges::count(workers_, rank, &std::pair<std::int32_t, Ticket>::first) != 0;
  });
  if (culprit >= 0) {
    fail(members().absence_status(culprit));
  }
}

void GroupOp::on_absence(const Peer& peer) {
  if (stage_ == Stage::waiting) {
    on_absence_while_waiting(peer);
  }
}

const Membership& GroupOp::members() const { return collectives_.members(); }

void GroupOp::on_done(const Peer& /*from*/) {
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
      collectives_.refuse(grant, cause);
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
    reservation_.reset();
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

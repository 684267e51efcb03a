#include "ops/collective/collectives.h"

#include <algorithm>

#include "base/threads.h"
#include "engine/prepared.h"

namespace pushmesh::collective {
namespace {

/// A worker's cores are its application's. A server leaves some to the network stack.
int summing_threads(Role role) {
  return role == Role::server ? std::clamp(usable_cores() / 2, 1, 8) : 1;
}

}  // namespace

Collectives::Collectives(Context& context, Epochs::Ask ask)
    : context_(context),
      members_(context.members()),
      everyone_(Group::create_standing(members_.epoch_members().ranks)),
      epochs_(context, *this, std::move(ask)),
      executor_{context, members_, Admission(context.settings().sum_window, members_),
                ReducePool(summing_threads(context.self().role), context.settings().cores)},
      negotiator_(context, everyone_) {
  context.serve(Service::collective, *this);
}

void Collectives::check_startable(const Group* group) const {
  context_.check_open();
  epochs_.check_settled();
  if (group != nullptr && !group->standing() && everyone()->size() != context_.roster().workers) {
    for (const std::int32_t rank : group->ranks) {
      if (!members_.in_epoch(rank)) {
        fail(Code::invalid_argument,
             "the group has worker {}, which is not among the members since the last regroup()",
             rank);
      }
    }
  }
  check_room();
}

void Collectives::check_room() const {
  if (ops_.size() >= max_pending) {
    fail(Code::invalid_argument,
         "{} collectives, barriers, sends and recvs are pending already; wait for one",
         max_pending);
  }
}

template <typename Op>
class Collectives::PreparedCall final : public Prepared {
 public:
  PreparedCall(Collectives& collectives, Op& op, const Arguments& call,
               const Submission& submission)
      : Prepared(submission), collectives_(collectives), op_(op), call_(call) {
    const bool away = call.root != collectives.context().self().rank;
    if (away && call.kind == Kind::scatter) {
      call_.input = keep_ignored();
    } else if (call.input != nullptr) {
      call_.input = keep({call.input, 1});
    }
    if (away && (call.kind == Kind::reduce || call.kind == Kind::gather)) {
      call_.output = keep_ignored();
    } else if (call.output != nullptr) {
      call_.output = call.output == call.input ? call_.input : keep({call.output, 1});
    }
    call_.splits = keep_splits(call.splits);
  }

 private:
  /// Each member's GPU reaches a replay in its own time, so its place among calls cannot match it.
  std::string name_capture() override {
    if (std::string own = Prepared::name_capture();
        !own.empty() || call_.kind == Kind::send || call_.kind == Kind::recv) {
      return own;
    }
    const Group& group = call_.group ? *call_.group : *collectives_.everyone();
    return fmt::format("graph capture {}", ++collectives_.captures_[{group.id, group.ranks}]);
  }

  void launch() override {
    collectives_.check_startable(call_.group.get());
    if (changed_ || !op_.stays_checked(call_)) {
      changed_ = true;
      op_.check(call_, submission());
      changed_ = false;
    }
    op_.submit(submission());
    collectives_.launch(op_);
  }

  Collectives& collectives_;
  Op& op_;
  Arguments call_;
};

template <typename Op>
GroupOp& Collectives::submit(std::unique_ptr<Op> op, const Arguments& call,
                             const Submission& submission) {
  op->check(call, submission);
  op->submit(submission);
  return launch(*op.release());
}

template <typename Op>
GroupOp& Collectives::prepare(std::unique_ptr<Op> op, const Arguments& call,
                              const Submission& submission) {
  op->check(call, submission);
  op->set_aside();
  op->prepared = std::make_unique<PreparedCall<Op>>(*this, *op, call, submission);
  return *op.release();
}

Demand Collectives::demand_of(const Arguments& call, const Tensor& tensor) {
  check_startable(call.group.get());
  if (reduces(call.kind)) {
    call.reduce_options.check(call.kind, tensor.dtype);
  }
  return {{call.kind, call.reduce_options, tensor.dtype, checked_bytes(tensor)},
          negotiator_.butterfly_of(call.group ? call.group : everyone_).counts(),
          context_.roster().servers,
          context_.settings().sum_window};
}

GroupOp& Collectives::submit(const Arguments& call, const Submission& submission) {
  check_startable(call.group.get());
  return call.kind >= Kind::send ? submit(spare_p2p_.take(*this), call, submission)
                                 : submit(spare_collectives_.take(*this), call, submission);
}

GroupOp& Collectives::prepare(const Arguments& call, const Submission& submission) {
  check_startable(call.group.get());
  return call.kind >= Kind::send ? prepare(spare_p2p_.take(*this), call, submission)
                                 : prepare(spare_collectives_.take(*this), call, submission);
}

const std::shared_ptr<BarrierTree>& Collectives::barriers_of(Scope scope) {
  std::shared_ptr<BarrierTree>& tree = barriers_[static_cast<std::size_t>(scope) - 1];
  if (!tree) {
    tree = std::make_shared<BarrierTree>(context_, scope);
  }
  return tree;
}

template <typename Visit>
void Collectives::for_each_scope(const Visit& visit) {
  for (const std::shared_ptr<BarrierTree>& tree : barriers_) {
    if (tree) {
      visit(*tree);
    }
  }
}

GroupOp& Collectives::barrier(Scope scope, const Submission& submission) {
  context_.check_open();
  if (scope == Scope::workers && context_.self().role == Role::worker) {
    epochs_.check_settled();
  }
  const std::shared_ptr<BarrierTree>& tree = barriers_of(scope);
  check_room();
  std::unique_ptr<Barrier> op = spare_barriers_.take(*this);
  op->submit(tree, submission);
  return launch(*op.release());
}

GroupOp& Collectives::launch(GroupOp& op) {
  if ((loading_.empty() || !op.ordered()) && op.loaded()) {
    op.shielded([&] { op.launch(); });
  } else if (op.ordered()) {
    const auto place =
        op.replayed() ? std::ranges::find_if(loading_, &GroupOp::gated) : loading_.end();
    if (!op.shielded([&] { loading_.insert(place, &op); })) {
      op.launch();  // To end it. Its place in the order no longer matters.
    } else if (op.replayed()) {
      launch_loaded();
    }
  }
  return op;
}

void Collectives::launch_loaded() {
  while (!loading_.empty() && loading_.front()->loaded()) {
    GroupOp& op = *loading_.front();
    loading_.pop_front();
    op.shielded([&] { op.launch(); });
  }
}

void Collectives::clear_way_for(const GroupOp& op) {
  for (GroupOp* earlier : loading_) {
    if (earlier == &op) {
      return;
    }
    earlier->cancel(
        Code::cancelled,
        fmt::format("its CUDA stream held up a later {}, which had been given up", op.title()));
  }
}

std::uint64_t Collectives::next_stamp(const Group& group, Kind kind) {
  if (std::exchange(group.epoch, members_.epoch()) != members_.epoch()) {
    group.calls = 0;
  }
  if (kind == Kind::join) {
    return std::exchange(group.calls, 0);
  }
  ++group.calls;
  return ++stamp_;
}

GroupOp* Collectives::find(Ticket ticket) {
  GroupOp* const* op = ops_.find(ticket);
  return op == nullptr ? nullptr : *op;
}

void Collectives::on_message(Peer& from, std::uint8_t type, Reader body) {
  const auto message = static_cast<Message>(type);
  const bool from_worker = from.id().role == Role::worker;
  const bool between_workers = from_worker && context_.self().role == Role::worker;
  if (between_workers && !epochs_.admits(from, message, body)) {
    return;
  }
  if (message <= Message::roll && between_workers) {
    negotiator_.on_message(from, message, body);
  } else if (message >= Message::grant && message <= Message::done) {
    on_addressed(from, message, body);
  } else if (message == Message::envelope && between_workers) {
    matcher_.on_envelope(from, body);
  } else if (message == Message::barrier) {
    if (!between_workers) {
      body.varint(0);
    }
    on_barrier(from, body);
  } else if (message == Message::dispatch && from_worker && !between_workers) {
    on_dispatch(from.id().rank, body);
  } else {
    fail_malformed("a collective's message is out of place");
  }
}

void Collectives::on_barrier(const Peer& from, Reader& body) {
  const auto scope = body.fixed<Scope>();
  if (scope < Scope::workers || scope > Scope::all) {
    fail_malformed("a barrier has an unknown scope");
  }
  // A newcomer may have the rank of a member, and be told by its neighbours.
  if (scope == Scope::workers || !members_.member(context_.self()).newcomer()) {
    barriers_of(scope)->on_message(from, body);
  }
}

/// A message for the operation with a ticket.
void Collectives::on_addressed(Peer& from, Message type, Reader& body) {
  if (type <= Message::query) {
    const Grant grant = read_grant(from, type, body);
    if (GroupOp* op = find(grant.ours)) {
      op->on_grant(grant);
    } else {
      refuse(grant, given_up(grant.ours));
    }
  } else if (type == Message::abort) {
    on_abort(from, read_abort(body));
  } else if (type == Message::unknown) {
    const Abort answer = read_abort(body);
    if (GroupOp* op = find(answer.receiver)) {
      op->on_unknown(from, answer.cause);
    }
  } else if (GroupOp* op = find(read_ticket(body)); op != nullptr && op->waiting()) {
    op->on_done(from);
  }
}

void Collectives::on_room(Peer& peer) {
  epochs_.on_link(peer);
  // Any of them may end, and others with it.
  for (auto& linking = executor_.linking; peer.linked();) {
    const auto first = linking.lower_bound({&peer, nullptr});
    if (first == linking.end() || first->first != &peer) {
      return;
    }
    linking.extract(first).value().second->on_link(peer);
  }
}

void Collectives::note_abort(Ticket ticket, const Status& cause) {
  auto& [latest, failure] = failures_[ticket % failures_.size()];
  if (failure.ok() || !IssuedBefore{}(ticket, latest)) {
    latest = ticket;
    failure = cause;
  }
}

Status Collectives::given_up(Ticket ticket) const {
  // If a later operation has taken the place, its loss will do: one loss fails many operations at
  // once.
  if (const auto& [latest, failure] = failures_[ticket % failures_.size()];
      !failure.ok() &&
      (latest == ticket || (failure.code() == Code::peer_lost && IssuedBefore{}(ticket, latest)))) {
    return failure;
  }
  return {Code::remote_error,
          to_string(context_.members().member(context_.self())) + " has given it up",
          context_.self()};
}

void Collectives::refuse(const Grant& grant, const Status& cause) {
  Peer& peer = *grant.from;
  peer.with_link([&](Link&) {
    if (grant.type == Message::grant) {
      peer.rendezvous().decline(grant.region);
    } else if (grant.type == Message::announce) {
      RecvRequest& request = unwanted_.emplace_back().request;
      peer.rendezvous().accept(request, Service::collective, grant.announcement, grant.region.size);
      peer.rendezvous().cancel(request);
    }
    send_abort(peer, {grant.ours, grant.theirs, cause},
               grant.type == Message::query ? Message::unknown : Message::abort);
  });
}

void Collectives::on_abort(Peer& from, const Abort& abort) {
  if (abort.sender != 0 && matcher_.drop(from, abort.sender)) {
    return;
  }
  if (abort.receiver != 0) {
    if (GroupOp* op = find(abort.receiver)) {
      op->fail(abort.cause);
    }
    return;
  }
  if (const Execution* execution =
          executor_.running.find(members_.index_of(from.id()), abort.sender)) {
    find(execution->ticket())->fail(abort.cause);
  }
}

void Collectives::on_departure(Peer& peer) {
  try {
    const auto [role, rank] = peer.id();
    if (role == Role::worker && members_.in_epoch(rank) && &members_.at(rank) == &peer) {
      matcher_.drop_all(peer);
      on_absence(rank);
    } else if (role == Role::server && context_.roster().elastic) {
      server_weights_.clear();
    }
    for (GroupOp* op : ops_.values()) {
      op->on_departure(peer);
    }
    for_each_scope([](BarrierTree& tree) { tree.on_absence(); });
  } catch (const std::bad_alloc&) {
    // Some members may have had an outcome or an abort, and the others would wait for theirs.
    try {
      context_.disconnect_all("this node left its job when it ran out of memory");
    } catch (const std::bad_alloc&) {
      context_.disconnect_all("out of memory");  // Short enough to need none.
    }
    throw;
  }
}

void Collectives::on_absence(std::int32_t rank) {
  negotiator_.on_absence(rank);
  for_each_scope([](BarrierTree& tree) { tree.on_absence(); });
  for (GroupOp* op : ops_.values()) {
    op->on_absence(members_.at(rank));
  }
}

void Collectives::on_arrival(Peer& peer) {
  if (peer.id().role == Role::worker) {
    epochs_.on_arrival(peer.id().rank);
  } else {
    server_weights_.clear();
  }
  retry_dispatches();
}

void Collectives::on_contact() {
  epochs_.watch_scheduler();
  retry_dispatches();
}

void Collectives::end_epoch() {
  const Status cause = members_.absence_status(context_.self().rank);
  for (GroupOp* op : ops_.values()) {
    op->fail(cause);
  }
  matcher_.refuse_all(cause);
  for_each_scope([](BarrierTree& tree) { tree.on_absence(); });
}

void Collectives::begin_epoch() {
  everyone_ = Group::create_standing(members_.epoch_members().ranks);
  captures_.clear();
  negotiator_.clear();
  barriers_[static_cast<std::size_t>(Scope::workers) - 1].reset();
  server_weights_.clear();
  stamp_ = 0;
}

void Collectives::on_tick() {
  epochs_.watch_scheduler();
  negotiator_.on_tick();
  if (!members_.absentees().empty()) {
    std::ranges::for_each(ops_.values(), &GroupOp::check_dispatchers);
  }
  unwanted_.remove_if([](const Unwanted& term) { return !term.request.pending(); });
  for_each_scope([](BarrierTree& tree) { tree.on_tick(); });
  if (idle()) {
    constexpr std::size_t few = 4;
    reduces_.resize(std::min(reduces_.size(), few));
    idle_reduces_.clear();
    for (const auto& share : reduces_) {
      take_back(*share);
    }
  }
}

}  // namespace pushmesh::collective

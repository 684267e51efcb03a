#include "ops/collective/collectives.h"

#include <algorithm>

#include "base/threads.h"
#include "engine/prepared.h"
#include "ops/collective/description.h"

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
      groups_(members_),
      epochs_(context, *this, std::move(ask)),
      executor_{context, members_, Admission(context.settings().sum_window),
                ReducePool(summing_threads(context.self().role), context.settings().cores)},
      coordinator_(context, *this, groups_) {
  context.serve(Service::collective, *this);
}

void Collectives::check_startable(const Group* group) const {
  context_.check_open();
  if (group == nullptr || !group->scoped() || group->id == PUSHMESH_SCOPE_WORKERS) {
    epochs_.check_settled();
  }
  if (group != nullptr && !group->standing() && everyone()->size() != context_.roster().workers) {
    for (const std::int32_t rank : group->ranks) {
      if (!members_.in_epoch(rank)) {
        fail(Code::invalid_argument,
             "the group has worker {}, which is not among the members since the last regroup()",
             rank);
      }
    }
  }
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

GroupOp& Collectives::barrier(Scope scope, const Submission& submission) {
  context_.check_open();
  const Role role = context_.self().role;
  if (scope != Scope::all && (scope == Scope::workers) != (role == Role::worker)) {
    fail(Code::invalid_argument, "a {} cannot enter a barrier of {}", role_name(role),
         scope == Scope::workers ? "workers" : "servers");
  }
  const std::shared_ptr<const Group>& group = groups_[static_cast<std::uint64_t>(scope)];
  if (!group) {
    fail(Code::invalid_argument, "a barrier with servers is only for nodes that started the job");
  }
  return submit({.kind = Kind::barrier, .group = group}, submission);
}

GroupOp& Collectives::launch(GroupOp& op) {
  if ((loading_.empty() || !op.ordered()) && op.loaded()) {
    op.shielded([&] { op.launch(); });
  } else if (op.ordered() && !op.shielded([&] { loading_.push_back(&op); })) {
    op.launch();  // To end it. Its place in the order no longer matters.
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

void Collectives::describe_host(Description& description) {
  if (host_ < 0) {
    host_ = context_.self().rank;
    for (const std::int32_t rank : everyone()->ranks) {
      host_ = members_.at(rank).capabilities().same_host ? std::min(host_, rank) : host_;
    }
    // A lost server is passed over only once the application has said that it expects losses.
    const bool forgiving = context_.roster().elastic || members_.epoch() > 1;
    barred_servers_.clear();
    for (std::int32_t rank = 0; rank < context_.roster().servers; ++rank) {
      const Peer& server = context_.peer({Role::server, rank});
      if (server.capabilities().same_host || (forgiving && server.gone())) {
        barred_servers_.push_back(rank);
      }
    }
  }
  description.host = host_;
  description.barred_servers = barred_servers_;
}

GroupOp* Collectives::find(Ticket ticket) {
  GroupOp* const* op = ops_.find(ticket);
  return op == nullptr ? nullptr : *op;
}

Collective* Collectives::find_waiting(Ticket ticket) {
  GroupOp* op = find(ticket);
  return op != nullptr && op->waiting() ? op->as_collective() : nullptr;
}

void Collectives::on_message(Peer& from, std::uint8_t type, Reader body) {
  const auto message = static_cast<Message>(type);
  const bool from_worker = from.id().role == Role::worker;
  const bool between_workers = from_worker && context_.self().role == Role::worker;
  if (between_workers && !epochs_.admits(from, message, body)) {
    return;
  }
  if (message == Message::announce) {
    coordinator_.on_announce(from, body);
  } else if (message == Message::grant) {
    const Grant grant = read_grant(from, body);
    if (GroupOp* op = find(grant.ours)) {
      op->on_grant(grant);
    } else {
      refuse(grant);
    }
  } else if (message == Message::done) {
    on_done(from, body);
  } else if (message == Message::abort) {
    on_abort(from, read_abort(body));
  } else if (message == Message::report) {
    if (Collective* op = find_waiting(read_ticket(body))) {
      op->on_report(body.text());
    }
  } else if (message == Message::agreed && between_workers) {
    on_relayed_agreement(from, body);
  } else if (message == Message::envelope && between_workers) {
    matcher_.on_envelope(from, body);
  } else if (message == Message::dispatch && from_worker && !between_workers) {
    on_dispatch(body);
  } else {
    fail_malformed("a collective's message is out of place");
  }
}

void Collectives::on_done(const Peer& from, Reader& body) {
  GroupOp* op = find(read_ticket(body));
  const Bytes contents = body.sized();
  if (op != nullptr && op->waiting()) {
    op->on_done(from, contents);
  } else if (body.left() != 0) {
    const std::uint64_t id = body.varint(Group::first_named - 1);
    const bool current = body.varint() == members_.epoch() || id != PUSHMESH_SCOPE_WORKERS;
    if (current && groups_[id]) {
      pass_on(*groups_[id]);
    }
  }
}

/// Gives the release of a withdrawn barrier to the next one, which keeps this member in step.
void Collectives::pass_on(const Group& group) {
  Collective* next = nullptr;
  ops_.for_each([&](const GroupOp* op) {
    Collective* barrier = find_waiting(op->ticket());
    if (barrier != nullptr && &barrier->group() == &group &&
        (next == nullptr || IssuedBefore{}(op->ticket(), next->ticket()))) {
      next = barrier;
    }
  });
  if (next != nullptr) {
    next->pass();
  } else {
    ++group.passes;
  }
}

void Collectives::on_agreed(const Group& group, const Descriptions& calls) {
  if (group.has_one_coordinator()) {
    if (const Status trouble = attempt([&] { relay(group, calls); }); !trouble.ok()) {
      return refuse_round(group, calls, trouble);
    }
  }
  if (Collective* own =
          find_waiting(calls[group.index_of(members_.index_of(context_.self()))].ticket)) {
    own->on_agreed(calls);
  }
}

/// Some members may have had the agreement, and wait for this one's part.
void Collectives::refuse_round(const Group& group, const Descriptions& calls,
                               const Status& trouble) {
  const Status cause(
      Code::remote_error,
      fmt::format("{} could not pass it on: {}",
                  to_string(context_.members().member(context_.self())), trouble.message()),
      context_.self());
  for (int member = 1; member < group.size(); ++member) {
    if (calls[member].present()) {
      send_abort(members_.at(group.ranks[member]), {calls[0].ticket, calls[member].ticket, cause});
    }
  }
  if (GroupOp* own = find(calls[0].ticket)) {
    own->fail(trouble);
  }
}

void Collectives::relay(const Group& group, const Descriptions& calls) {
  const Description& first = calls[first_present(calls)];
  if (first.eager) {
    reduced_.resize(first.payload.size());
    reduce_eager(calls, reduced_.data(), executor_.terms);
  }
  const std::size_t bound = max_varint_size + group.bound() + bound_of(calls);
  for (int member = 1; member < group.size(); ++member) {
    Peer& to = members_.at(group.ranks[member]);
    const Ticket ticket = calls[member].ticket;
    if (ticket != 0 && group.scoped()) {
      to.send(Service::collective, Message::done, 4 * max_varint_size, [&](Writer& out) {
        out.varint(ticket);
        out.sized({});
        out.varint(group.id);
        out.varint(members_.epoch());
      });
    } else if (ticket != 0 && first.kind == Kind::barrier) {
      send_note(to, Message::done, ticket, {});
    } else if (ticket != 0 && first.eager) {
      send_note(to, Message::done, ticket, reduced_);
    } else if (ticket != 0) {
      to.send_soon(Service::collective, Message::agreed, bound, [&](Writer& out) {
        out.varint(ticket);
        group.write_ranks(out);
        write_descriptions(out, calls);
      });
    }
  }
}

void Collectives::on_relayed_agreement(Peer& from, Reader& body) {
  const Ticket ticket = read_ticket(body);
  const auto group = Group::read(body, Group::first_named, context_.roster().workers);
  read_descriptions(body, group->size(), relayed_);
  if (Collective* op = find_waiting(ticket)) {
    if (op->group().ranks != group->ranks || from.id().rank != group->ranks[0] ||
        !op->is_described_in(relayed_) || !validate(*group, relayed_).ok()) {
      fail_malformed("an agreement is not for its call");
    }
    op->on_agreed(relayed_);
    return;
  }
  // It was given up after the coordinator had decided, and the others are about to wait for it.
  for (int member = 0; member < group->size(); ++member) {
    const NodeId peer{Role::worker, group->ranks[member]};
    if (relayed_[member].present() && peer != context_.self()) {
      send_abort(members_.at(peer), {ticket, relayed_[member].ticket, given_up(ticket)});
    }
  }
}

void Collectives::on_refused(const Group& group, std::int32_t rank, Ticket ticket,
                             const Status& cause) {
  if (rank != members_.index_of(context_.self())) {
    if (group.has_one_coordinator()) {
      send_abort(members_.at(rank), {0, ticket, cause});
    }
  } else if (GroupOp* op = find(ticket)) {
    op->fail(cause);
  }
}

void Collectives::dispatch_to_servers(const Agreement& agreement, const Plan& plan) {
  for (const Plan::Party& party : plan.parties) {
    if (party.node.role == Role::server) {
      context_.peer(party.node)
          .send_soon(Service::collective, Message::dispatch,
                     max_varint_size + agreement.group.bound() + bound_of(agreement.calls),
                     [&](Writer& out) {
                       out.varint(members_.last_arrival());
                       agreement.group.write_ranks(out);
                       write_descriptions(out, agreement.calls);
                     });
    }
  }
}

/// A worker may be ready, and have called, a moment before this side has its link.
void Collectives::on_room(Peer& /*peer*/) {
  if (fully_linked_ || context_.self().role != Role::server) {
    return;
  }
  fully_linked_ = std::ranges::all_of(context_.roster().members, [&](const Member& member) {
    return member.id.role != Role::worker || context_.peer(member.id).linked() ||
           context_.peer(member.id).gone();
  });
  for (const auto& message : std::exchange(early_dispatches_, {})) {
    Reader body(message);
    on_dispatch(body);
  }
}

void Collectives::on_dispatch(Reader& body) {
  if (!fully_linked_) {
    const Bytes message = body.raw(body.left());
    early_dispatches_.emplace_back(message.begin(), message.end());
    return;
  }
  const std::uint64_t last_arrival = body.varint();
  const auto group = Group::read(body, Group::first_named, context_.roster().workers);
  read_descriptions(body, group->size(), relayed_);
  if (!validate(*group, relayed_).ok()) {
    fail_malformed("a server was sent calls that disagree");
  }
  if (context_.closed()) {
    return;  // The workers will see it leave.
  }
  for (int member = 0; member < group->size(); ++member) {
    if (relayed_[member].present() &&
        context_.members().member({Role::worker, group->ranks[member]}).arrival > last_arrival) {
      return;  // A party has been replaced since, and the others will see that it is gone.
    }
  }
  if (idle_reduces_.empty()) {
    if (idle_reduces_.capacity() <= reduces_.size()) {
      idle_reduces_.reserve(2 * reduces_.size() + 1);
    }
    take_back(*reduces_.emplace_back(std::make_unique<ServerReduce>(*this)));
  }
  ServerReduce& share = *idle_reduces_.back();
  idle_reduces_.pop_back();
  share.start({*group, relayed_, context_.roster().servers});
}

void ServerReduce::on_removed() noexcept { collectives_.take_back(*this); }

void Collectives::note_abort(Ticket ticket, const Status& cause) {
  if (cause.code() == Code::peer_lost) {
    auto& [latest, loss] = losses_[ticket % losses_.size()];
    if (loss.ok() || !IssuedBefore{}(ticket, latest)) {
      latest = ticket;
      loss = cause;
    }
  }
}

Status Collectives::given_up(Ticket ticket) const {
  // If a later operation has taken the place, its loss will do: one loss fails many operations at
  // once.
  if (const auto& [latest, loss] = losses_[ticket % losses_.size()];
      !loss.ok() && !IssuedBefore{}(latest, ticket)) {
    return loss;
  }
  return {Code::remote_error,
          to_string(context_.members().member(context_.self())) + " has given it up",
          context_.self()};
}

void Collectives::refuse(const Grant& grant) {
  grant.from->rendezvous().decline(grant.region);
  send_abort(*grant.from, {grant.ours, grant.theirs, given_up(grant.ours)});
}

void Collectives::on_abort(Peer& from, const Abort& abort) {
  if (abort.sender != 0 &&
      (coordinator_.poison(members_.index_of(from.id()), abort.sender, abort.cause) ||
       matcher_.drop(from, abort.sender))) {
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
      host_ = -1;
    }
    for (GroupOp* op : ops_.values()) {
      op->on_departure(peer);
      if (!op->ordered()) {
        op->on_absence(peer);  // Its coordinator need not be of an epoch.
      }
    }
    coordinator_.on_disruption();
    on_room(peer);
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
  coordinator_.on_absence(rank);
  for (GroupOp* op : ops_.values()) {
    op->on_absence(members_.at(rank));
  }
}

void Collectives::on_arrival(Peer& peer) {
  if (peer.id().role == Role::worker) {
    epochs_.on_arrival(peer.id().rank);
  } else {
    host_ = -1;
  }
}

void Collectives::end_epoch() {
  const Status cause = members_.absence_status(context_.self().rank);
  for (GroupOp* op : ops_.values()) {
    op->fail(cause);
  }
  matcher_.refuse_all(cause);
  coordinator_.on_disruption();
}

void Collectives::begin_epoch() {
  groups_.enter_epoch(members_);
  coordinator_.clear();
  host_ = -1;
  stamp_ = 0;
}

void Collectives::on_tick() {
  coordinator_.on_tick();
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

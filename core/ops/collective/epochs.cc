#include "ops/collective/epochs.h"

#include "ops/collective/collectives.h"

namespace pushmesh::collective {

Regroup::Regroup(Epochs& epochs, const Submission& submission)
    : Operation(epochs.context_, "regroup"), epochs_(epochs) {
  begin(submission);
}

std::string Regroup::awaited() const { return epochs_.awaited(); }

std::vector<NodeId> Regroup::awaited_nodes() const { return epochs_.lagging(); }

void Regroup::succeed(const EpochMembers& epoch_members) {
  ranks_.assign(epoch_members.ranks.begin(), epoch_members.ranks.end());
  result_ = {.rows = ranks_.data(), .row_count = ranks_.size(), .rank = epoch_members.senior};
  finish();
}

void Regroup::abort() {
  epochs_.call_ = nullptr;
  finish();
}

void Regroup::fail(const Status& cause) {
  note_failure(cause);
  abort();
}

Epochs::Epochs(Context& context, Collectives& collectives, Ask ask)
    : collectives_(collectives),
      members_(context.members()),
      context_(context),
      ask_(std::move(ask)),
      stage_(members_.epoch() == 0 ? Stage::outside : Stage::settled),
      spoken_(static_cast<std::size_t>(context_.roster().workers), members_.epoch()) {}

Operation& Epochs::regroup(std::int32_t min_workers, const Submission& submission) {
  context_.check_open();
  if (min_workers < 0 || min_workers > context_.roster().workers) {
    fail(Code::invalid_argument, "min_workers is {}, but the job has room for {} workers",
         min_workers, context_.roster().workers);
  }
  if (submission.start) {
    fail(Code::invalid_argument, "regroup has no tensors, and does not start after a stream");
  }
  if (call_ != nullptr) {
    fail(Code::invalid_argument, "a regroup is pending already; wait for it");
  }
  Regroup& call = *(call_ = new Regroup(*this, submission));
  min_workers_ = min_workers;
  scheduler_due_ = never;
  call.shielded([&] {
    if (stage_ == Stage::answered) {
      conclude();
    } else if (members_.cut_off() && !may_await_scheduler()) {
      call.fail(members_.contact_status());
    } else if (stage_ == Stage::settled) {
      stage_ = Stage::draining;
      members_.note_regrouping(context_.self().rank, context_.members().first_loss());
      collectives_.end_epoch();
      if (collectives_.idle()) {
        on_idle();
      }
    } else if (stage_ != Stage::draining) {
      ask();
    }
  });
  return call;
}

void Epochs::fail_unsettled() const {
  if (members_.contact() == Contact::expelled) {
    throw Error(members_.contact_status());
  }
  fail(Code::invalid_argument, "{}",
       members_.epoch() == 0
           ? "this worker joined a running job; call regroup() before any collective"
           : "this worker's last regroup() has not succeeded; wait for it, or call it again");
}

/// The scheduler's word must not overtake what is waiting for a link.
void Epochs::advance() {
  if (context_.links_pending() && !context_.closed()) {
    context_.revisit(*this);
  } else {
    ask();
  }
}

void Epochs::ask() {
  if (context_.closed() || members_.contact() == Contact::expelled) {
    return;
  }
  if (std::exchange(stage_, Stage::asking) == Stage::draining) {
    told_.assign(spoken_.size(), false);
    members_.for_each_known([&](Peer& peer) { on_link(peer); });
  }
  control::Regroup request{.epoch = members_.epoch(),
                           .min_workers = min_workers_,
                           .loss = control::Loss::of(members_.loss_behind(context_.self().rank))};
  for (const Member& member : context_.roster().members) {
    if (member.id.role == Role::worker && !member.vacant && member.id != context_.self() &&
        context_.peer(member.id).gone() && request.lost.size() < control::Regroup::max_lost) {
      request.lost.push_back(member.incarnation);
    }
  }
  ask_(request);
}

void Epochs::on_link(Peer& peer) {
  const auto [role, rank] = peer.id();
  if (stage_ != Stage::asking || role != Role::worker || !members_.in_epoch(rank) ||
      &members_.at(rank) != &peer || !peer.linked() || told_[rank]) {
    return;
  }
  told_[rank] = true;
  const Status& loss = members_.loss_behind(context_.self().rank);
  peer.send(Service::collective, Message::regrouping, max_varint_size + status_bound(loss),
            [&](Writer& out) {
              out.varint(members_.epoch());
              write_status(out, loss);
            });
}

void Epochs::on_regrouping(std::int32_t rank, std::uint32_t epoch, const Status& loss) {
  if (epoch == members_.epoch() && members_.in_epoch(rank) && !members_.at(rank).linked()) {
    note_regrouping(rank, loss_as_seen_by(context_.self(), loss, {Role::worker, rank}));
  }
}

void Epochs::note_regrouping(std::int32_t rank, const Status& loss) {
  members_.note_regrouping(rank, loss);
  collectives_.on_absence(rank);
}

void Epochs::on_epoch_members(const EpochMembers& epoch_members) {
  if (stage_ != Stage::asking || context_.closed()) {
    return;
  }
  stage_ = Stage::answered;
  members_.enter(epoch_members);
  collectives_.begin_epoch();
  for (const Held& held : std::exchange(held_, {})) {
    if (held.from->gone()) {
      continue;
    }
    try {
      Reader body(held.body);
      collectives_.on_message(*held.from, static_cast<std::uint8_t>(held.type), body);
    } catch (const Error& error) {
      held.from->disconnect(error.what());
    }
  }
  if (call_ != nullptr) {
    conclude();
  }
}

void Epochs::conclude() {
  stage_ = Stage::settled;
  std::exchange(call_, nullptr)->succeed(members_.epoch_members());
}

bool Epochs::may_await_scheduler() const { return members_.admits() && !context_.roster().hosted; }

void Epochs::watch_scheduler() {
  if (members_.contact() == Contact::expelled) {
    stage_ = Stage::outside;
  }
  if (call_ == nullptr || !members_.cut_off()) {
    scheduler_due_ = never;
    return;
  }
  const Duration patience = context_.settings().rejoin_time(context_.roster().service());
  scheduler_due_ = std::min(scheduler_due_, after(context_.now(), patience));
  if (!may_await_scheduler() || context_.now() >= scheduler_due_) {
    call_->fail(members_.contact_status());
  }
}

bool Epochs::screen(Peer& from, Message type, std::uint32_t epoch, Reader whole, Reader& body) {
  const std::int32_t rank = from.id().rank;
  spoken_[rank] = std::max(spoken_[rank], epoch);
  if (spoken_[rank] > members_.epoch()) {
    // None of its operations can end without us, so each has sent little but its call and its
    // abort.
    if (stage_ != Stage::asking || held_.size() >= 4 * max_pending * spoken_.size()) {
      fail_malformed("a message is of an epoch that has not begun");
    }
    const Bytes rest = whole.raw(whole.left());
    held_.push_back({&from, type, {rest.begin(), rest.end()}});
    return false;
  }
  const bool current = epoch == members_.epoch() && members_.in_epoch(rank);
  if (type == Message::regrouping) {
    if (current) {
      note_regrouping(rank, read_loss(body, from.id(), context_.self()));
    }
    return false;
  }
  // What is addressed to a ticket is always heard, since buffers are quiet only after it.
  if ((epoch == 0 && type >= Message::barrier && type != Message::envelope) ||
      (current && (settled() || stage_ == Stage::answered))) {
    return true;
  }
  if (type == Message::envelope) {
    collectives_.matcher().refuse(from, body, members_.absence_status(context_.self().rank));
  }
  return false;
}

std::vector<NodeId> Epochs::lagging() const {
  if (members_.epoch() == 0) {
    return {};
  }
  std::vector<NodeId> others;
  for (const std::int32_t rank : members_.epoch_members().ranks) {
    if (rank != context_.self().rank && !members_.absent(rank)) {
      others.push_back({Role::worker, rank});
    }
  }
  return others;
}

std::string Epochs::awaited() const {
  if (stage_ == Stage::draining) {
    return "its own collectives to end";
  }
  if (members_.cut_off()) {
    return "the scheduler to come back";
  }
  if (members_.epoch() == 0) {
    return "the job's workers to call it too";
  }
  if (const std::vector<NodeId> others = lagging(); !others.empty()) {
    return to_string(others) + " to call it";
  }
  return min_workers_ > 1 ? fmt::format("newcomers to make up {} workers", min_workers_)
                          : "the scheduler, or for the newcomers that another worker asked for";
}

}  // namespace pushmesh::collective

#include "ops/store/table.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <utility>

#include "ops/store/partition.h"

namespace pushmesh::store {

bool SnapshotFence::admits(const Request& request) const {
  return mode_ == Mode::open || (mode_ == Mode::reads ? !is_change(request.head.kind)
                                                      : request.head.change < cut_[request.worker]);
}

void SnapshotFence::arrive(Request request) {
  if (!holds(request.worker) && admits(request)) {
    let_pass(std::move(request));
  } else {
    held_[request.worker].push_back(std::move(request));
  }
}

void SnapshotFence::let_pass(Request request) {
  passed_[request.worker] = request.head.change + (is_change(request.head.kind) ? 1 : 0);
  pass_(std::move(request));
}

SnapshotFence::Counts SnapshotFence::close() {
  mode_ = Mode::closed;
  Counts counts = cut_ = passed_;
  std::ranges::transform(counts, made_, counts.begin(), std::ranges::max);
  return counts;
}

void SnapshotFence::aim_at(Counts cut) {
  cut_ = std::move(cut);
  enter(Mode::closed);
}

void SnapshotFence::admit_reads() { enter(Mode::reads); }

void SnapshotFence::open() { enter(Mode::open); }

void SnapshotFence::enter(Mode mode) {
  mode_ = mode;
  for (std::list<Request>& held : held_) {
    while (!held.empty() && admits(held.front())) {
      Request request = std::move(held.front());
      held.pop_front();
      let_pass(std::move(request));
    }
  }
}

namespace {

/// A worker's first few small requests are never refused for lack of memory.
constexpr std::size_t uncharged_backlog = 64;

/// What a shard borrows while it looks up so many keys and merges their repeats.
std::uint64_t scratch_for(std::uint64_t keys) { return keys < 4096 ? 0 : 48 * keys; }

/// Why `pushes` cannot make one step, or ok.
Status conflict_in(const std::vector<Request*>& pushes) {
  const Request& first = *pushes.front();
  for (const Request* push : pushes) {
    if (!push->refusal.ok()) {
      return push->refusal;
    }
    if (push->learning_rate() != first.learning_rate()) {
      return {
          Code::mismatch,
          fmt::format("worker {} pushed with a learning rate of {}, and worker {} with {}",
                      first.worker, first.learning_rate(), push->worker, push->learning_rate())};
    }
  }
  return {};
}

}  // namespace

Table::Table(Partition& partition, TableState state)
    : partition_(partition),
      name_(std::move(state.listing.name)),
      id_(hash_of(name_)),
      shard_(std::move(state.shard)),
      declaration_(state.listing.declaration),
      layout_(declaration_),
      learning_rate_(state.learning_rate),
      steps_(shard_ ? shard_->progress().step : 0),
      lineage_(state.lineage),
      loss_(std::move(state.loss)),
      ledger_(std::move(state.ledger)),
      queues_(partition.workers()) {}

Listing Table::listing() const { return {name_, declaration_, ledger_.left()}; }

bool Table::stranded() const {
  if (!synchronous() || busy_) {
    return false;
  }
  const Cohort founders = Cohort::founders(partition_.context().roster().founders());
  return std::ranges::any_of((cohort_ ? *cohort_ : founders).members, [&](WorkerId worker) {
    return !has_left(worker) && !absence(worker, cohort()).ok();
  });
}

void Table::check_whole() const {
  if (lost()) {
    throw Error(loss_);
  }
}

void Table::lose(const Status& why) {
  unwinding_ = loss_ = why;
  if (replacement_) {
    partition_.discard(std::move(replacement_), true);
  }
  if (!retired_) {
    partition_.replicator().on_changed(*this);
  }
  advance();
}

void Table::retire() {
  retired_ = true;
  lose({Code::unavailable, "the table has moved to another server"});
}

void Table::recall(const Listing& known) {
  if (!lost()) {
    return;
  }
  if (!is_declared(declaration_)) {
    layout_ = RowLayout(declaration_ = known.declaration);
  }
  ledger_.add_left(known.left);
}

// Servers may have counted different pushes by now, so all of them start again.
void Table::unwind() {
  const Status why = std::exchange(unwinding_, {});
  for (std::list<Request>& queue : queues_) {
    while (!queue.empty()) {
      finish(queue.front(), why);
    }
  }
  ledger_.forget_pushes();
  partition_.clock().set_waiting(straggling_, false);
  if (shard_) {
    partition_.discard(std::move(shard_), true);
  }
}

void Table::declare(const Declaration* wanted) {
  check_whole();
  Declaration result = declaration_;
  if (wanted != nullptr) {
    const bool restored = lineage_ != 0;
    try {
      result = restored ? completed(*wanted, declaration_) : *wanted;
      if (const std::string list = differences(declaration_, result);
          !list.empty() && is_declared(declaration_)) {
        fail(Code::mismatch, "{}", list);
      }
    } catch (const Error& error) {
      fail(Code::mismatch, "the table was {} with {}", restored ? "restored" : "declared",
           error.what());
    }
  }
  if (!is_declared(declaration_)) {
    result.stated |= PUSHMESH_FIELD_WIDTH;
    (replacement_ ? replacement_ : shard_)->redeclare(declaration_ = result);
    partition_.replicator().on_changed(*this);
  }
}

Declaration Table::restored_as(const Declaration& saved) const {
  if (!is_declared(declaration_)) {
    return saved;
  }
  // Workers have handles, and their tensors must go on fitting.
  Declaration declaration = declaration_;
  declaration.stated |= PUSHMESH_FIELD_DTYPE;
  declaration.stated_flags |= PUSHMESH_TABLE_DENSE;
  try {
    return completed(declaration, saved);
  } catch (const Error& error) {
    fail(Code::mismatch, "the snapshot has the table \"{}\" with {}", name_, error.what());
  }
}

void Table::replace(std::shared_ptr<Shard> shard, std::uint32_t lineage) {
  shard->redeclare(declaration_ = restored_as(shard->declaration()));
  layout_ = shard->layout();
  learning_rate_ = declaration_.learning_rate;
  steps_ = shard->progress().step;
  lineage_ = lineage;
  loss_ = {};
  replacement_ = std::move(shard);
  partition_.replicator().on_changed(*this);
  advance();
}

void Table::on_left(WorkerId worker) {
  ledger_.add_left({worker});
  partition_.replicator().on_left(*this, worker);
  advance();
}

void Table::accept(Request request) {
  const Head& head = request.head;
  if (lost()) {
    partition_.reply(*request.from, {.id = head.id}, loss_);
    return;
  }
  if (head.kind == Kind::push && declaration_.consistency != PUSHMESH_CONSISTENCY_ASYNC) {
    if (!request.cohort->has(request.sender())) {
      partition_.reply(*request.from, {.id = head.id},
                       {Code::invalid_argument,
                        "a worker that joined the running job must call regroup() before it pushes "
                        "to a synchronous or bounded table"});
      return;
    }
    if (synchronous() && request.cohort->interim()) {
      partition_.reply(*request.from, {.id = head.id},
                       {Code::invalid_argument,
                        "this worker's last regroup() has not succeeded; wait for it, or call it "
                        "again"});
      return;
    }
    if (request.cohort->id > cohort()) {
      cohort_ = request.cohort;
    }
  }
  std::list<Request>& queue = queues_[request.worker];
  if (queue.size() >= uncharged_backlog && request.refusal.ok()) {
    request.charge_backlog(partition_.budget());
  }
  if (is_change(head.kind) && head.change < ledger_.next(request.worker)) {
    const Status outcome = ledger_.outcome(request.worker, head.change);
    request.settled = true;
    request.applied = outcome.ok();
    request.refusal = outcome.ok() ? request.refusal : outcome;
  }
  queue.push_back(std::move(request));
  reported_ = false;
  advance();
}

Request* Table::fresh_push(std::int32_t worker) {
  Request* const first = queues_[worker].empty() ? nullptr : &queues_[worker].front();
  const bool fresh = first != nullptr && first->head.kind == Kind::push && !first->settled &&
                     !has_left(first->sender());
  return fresh ? first : nullptr;
}

void Table::advance() {
  for (bool moved = true; moved && !busy_;) {
    if (!unwinding_.ok()) {
      unwind();
    }
    if (replacement_) {
      partition_.discard(std::exchange(shard_, std::exchange(replacement_, nullptr)));
    }
    if (replicated()) {
      partition_.replicator().advance();
    }
    moved = synchronous() && step_together();
    // In turns that go on from the last time, so that slow requests starve nobody.
    for (std::size_t count = 0; count < queues_.size() && !busy_; ++count) {
      turn_ = turn_ + 1 == queues_.size() ? 0 : turn_ + 1;
      moved = (!queues_[turn_].empty() && serve(static_cast<std::int32_t>(turn_))) || moved;
    }
  }
}

bool Table::serve(std::int32_t worker) {
  Request& request = queues_[worker].front();
  const Kind kind = request.head.kind;
  const bool makes_change = is_change(kind) && !request.settled;
  if (makes_change && partition_.read_only()) {
    return false;
  }
  if (kind == Kind::push && (makes_change || request.refusal.ok())) {
    return serve_push(request);
  }
  if (!makes_change && (request.settled || !request.refusal.ok())) {
    finish(request, request.refusal);
  } else if (kind == Kind::pull) {
    pull(request);
  } else if (kind == Kind::query) {
    answer_query(request);
  } else if (kind == Kind::leave || !request.refusal.ok()) {
    settle(request, Status(request.refusal));
  } else {
    run(
        request.head.pushed,
        [&] {
          const Charge scratch(partition_.budget(), scratch_for(request.head.pushed));
          shard_->assign(request.batch());
        },
        [&](const Status& outcome) { settle(request, outcome); });
  }
  return true;
}

bool Table::serve_push(Request& request) {
  if (!request.settled) {
    if (has_left(request.sender())) {
      settle(request, {Code::invalid_argument, "this worker has left the table"});
    } else if (synchronous()) {
      return false;
    } else {
      step({&request}, Status(request.refusal));
    }
    return true;
  }
  if (const std::vector<WorkerId> awaited = laggards(request); !awaited.empty()) {
    const Status loss = loss_among(awaited, request.cohort->id);
    if (!loss.ok()) {
      finish(request, loss);
    }
    return !loss.ok();
  }
  pull(request);
  return true;
}

// The pushes of an earlier cohort come first.
bool Table::step_together() {
  std::vector<Request*> pushes;
  for (std::int32_t worker = 0; worker < std::ssize(queues_); ++worker) {
    Request* const push = fresh_push(worker);
    if (push != nullptr && !pushes.empty() && push->cohort->id < pushes.front()->cohort->id) {
      pushes.clear();
    }
    if (push != nullptr && (pushes.empty() || push->cohort->id == pushes.front()->cohort->id)) {
      pushes.push_back(push);
    }
  }
  if (pushes.empty() || partition_.read_only()) {
    partition_.clock().set_waiting(straggling_, false);
    return false;
  }
  const std::vector<WorkerId> awaited = laggards(*pushes.front());
  const Status refusal =
      awaited.empty() ? conflict_in(pushes) : loss_among(awaited, pushes.front()->cohort->id);
  partition_.clock().set_waiting(straggling_, !awaited.empty() && refusal.ok());
  if (straggling_) {
    return false;
  }
  step(pushes, refusal);
  return true;
}

void Table::step(const std::vector<Request*>& pushes, const Status& refusal) {
  const auto sequel = [this, pushes](const Status& outcome) {
    partition_.clock().add_summation(std::exchange(stepping_, {}));
    if (outcome.ok() && !replacement_) {
      steps_ = shard_->progress().step;
      learning_rate_ = pushes.front()->learning_rate();
    }
    settle(pushes, outcome);
  };
  if (!refusal.ok()) {
    sequel(refusal);
    return;
  }
  std::vector<Batch> batches;
  std::uint64_t keys = 0;
  for (const Request* push : pushes) {
    batches.push_back(push->batch());
    keys += push->head.pushed;
  }
  run(
      keys,
      [this, batches = std::move(batches), keys, rate = pushes.front()->learning_rate()] {
        const Time start = Clock::now();
        const Charge scratch(partition_.budget(), scratch_for(keys));
        shard_->step(batches, rate);
        stepping_ = Clock::now() - start;
      },
      sequel);
}

void Table::settle(std::span<Request* const> changes, const Status& outcome) {
  if (replicated()) {
    partition_.replicator().record(*this, changes, outcome);
  }
  for (Request* change : changes) {
    const Head& head = change->head;
    ledger_.enter(change->worker, head.kind, head.change, change->cohort->id, outcome.ok());
    change->settled = true;
    change->applied = outcome.ok();
    if (!outcome.ok() || head.kind != Kind::push) {
      finish(*change, outcome);
    }
  }
}

void Table::settle(Request& change, const Status& outcome) { settle(std::array{&change}, outcome); }

void Table::pull(Request& request) {
  if (request.head.pulled == 0) {
    finish(request, {});
    return;
  }
  run(
      request.head.pulled, [&] { shard_->pull(request.pulled(), request.answer.data()); },
      [&](const Status& outcome) { finish(request, outcome); });
}

void Table::answer_query(Request& request) {
  const std::uint64_t copies = partition_.replicator().backs_up(*this) ? 2 : 1;
  request.answer = Payload(encode(4 * max_varint_size, [&](Writer& out) {
    out.varint(layout_.dense_rows == 0 ? shard_->rows().size() : 0);
    out.varint(copies * shard_->rows().bytes());
    out.varint(shard_->progress().step);
    out.varint(copies);
  }));
  finish(request, {});
}

void Table::finish(Request& request, const Status& outcome) {
  if (!retired_) {
    partition_.reply(*request.from,
                     {.id = request.head.id, .applied = request.applied, .lineage = lineage_},
                     outcome, std::move(request.answer), declaration_.copies == 1);
  }
  queues_[request.worker].pop_front();
}

std::vector<WorkerId> Table::laggards(const Request& push) {
  std::vector<WorkerId> awaited;
  // A push that is sent again has waited already if a later change has been made.
  if (declaration_.consistency !=
          (push.settled ? PUSHMESH_CONSISTENCY_BOUNDED : PUSHMESH_CONSISTENCY_SYNC) ||
      push.head.change + 1 < ledger_.next(push.worker)) {
    return awaited;
  }
  const std::uint32_t cohort = push.cohort->id;
  const std::uint64_t own = ledger_.pushes(push.worker, cohort);
  for (const WorkerId other : push.cohort->members) {
    const Request* const theirs = fresh_push(other.rank);
    const bool lags = push.settled
                          ? ledger_.pushes(other.rank, cohort) + declaration_.staleness < own &&
                                !partition_.closed(other) && !has_moved_on(other, cohort)
                          : theirs == nullptr || theirs->cohort->id != cohort;
    if (lags && !has_left(other)) {
      awaited.push_back(other);
    }
  }
  return awaited;
}

const Cohort& Table::next_cohort(WorkerId worker) const {
  const std::list<Request>& queue = queues_[worker.rank];
  return queue.empty() ? partition_.cohort_of(worker.rank) : *queue.front().cohort;
}

Status Table::absence(WorkerId worker, std::uint32_t cohort) const {
  const std::list<Request>& queue = queues_[worker.rank];
  if (queue.empty() || queue.front().sender() > worker) {
    if (Status gone = partition_.absence(worker); !gone.ok()) {
      return gone;
    }
  }
  if (!has_moved_on(worker, cohort)) {
    return {};
  }
  const std::string name = to_string(worker.node());
  const char* deed = "has called regroup() without its push for this step";
  const Status& cause = next_cohort(worker).cause;
  return cause.ok() ? Status(Code::peer_lost, fmt::format("{} {}", name, deed), worker.node())
                    : consequence_of(cause, name, deed);
}

// One that has gone is the reason why others have regrouped.
Status Table::loss_among(const std::vector<WorkerId>& workers, std::uint32_t cohort) const {
  Status loss;
  for (const WorkerId worker : workers) {
    if (Status why = absence(worker, cohort); !why.ok()) {
      if (!partition_.absence(worker).ok()) {
        return why;
      }
      loss = loss.ok() ? why : loss;
    }
  }
  return loss;
}

void Table::report() {
  if (busy_ || std::exchange(reported_, true)) {
    return;
  }
  for (const std::list<Request>& queue : queues_) {
    if (!queue.empty() && queue.front().head.kind == Kind::push) {
      const Request& push = queue.front();
      std::vector<NodeId> awaited;
      std::ranges::transform(laggards(push), std::back_inserter(awaited), &WorkerId::node);
      if (!awaited.empty()) {
        partition_.note(*push.from, push.head.id, to_string(awaited) + " to push");
      }
    }
  }
}

void Table::run(std::uint64_t keys, const Helper::Work& work, const Helper::Sequel& sequel) {
  busy_ = shard_->is_slow(keys) && partition_.helper().run(work, [this, kept = shared_from_this(),
                                                                  sequel](const Status& outcome) {
    busy_ = false;
    sequel(outcome);
    advance();
    partition_.on_table_idle();
  });
  if (!busy_) {
    sequel(attempt(work));
  }
}

}  // namespace pushmesh::store

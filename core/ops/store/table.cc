#include "ops/store/table.h"

#include <utility>

#include "ops/store/server.h"

namespace pushmesh::store {

bool SnapshotFence::admits(const Request& request) const {
  return mode_ == Mode::open ||
         (mode_ == Mode::reads ? !is_change(request.head.kind) : short_of_cut(request.worker));
}

void SnapshotFence::arrive(Request request) {
  if (!holds(request.worker) && admits(request)) {
    let_pass(std::move(request));
  } else {
    held_[request.worker].push_back(std::move(request));
  }
}

void SnapshotFence::let_pass(Request request) {
  passed_[request.worker] += is_change(request.head.kind) ? 1 : 0;
  pass_(std::move(request));
}

const SnapshotFence::Counts& SnapshotFence::close() {
  mode_ = Mode::closed;
  return cut_ = passed_;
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

/// A few milliseconds of work. Less is not worth two thread switches.
constexpr std::uint64_t slow_effort = std::uint64_t{16} << 20;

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

Table::Table(Server& server, Listing listing, std::shared_ptr<Shard> shard)
    : server_(server),
      name_(std::move(listing.name)),
      shard_(std::move(shard)),
      declaration_(listing.declaration),
      layout_(declaration_),
      learning_rate_(declaration_.learning_rate),
      workers_(server.peers()) {}

Listing Table::listing() const {
  Listing listing{name_, declaration_};
  for (std::int32_t worker = 0; worker < std::ssize(workers_); ++worker) {
    if (workers_[worker].left) {
      listing.left.insert(worker);
    }
  }
  return listing;
}

bool Table::stranded() const {
  if (!synchronous() || busy_) {
    return false;
  }
  for (std::int32_t worker = 0; worker < server_.context().roster().founders(); ++worker) {
    const WorkerState& state = workers_[worker];
    if (!state.left && state.queue.empty() && (is_newcomer(worker) || server_.gone(worker))) {
      return true;
    }
  }
  return false;
}

void Table::check_whole() const {
  if (lost()) {
    throw Error(loss_);
  }
}

void Table::lose(const Status& why) {
  unwinding_ = loss_ = why;
  if (replacement_) {
    server_.discard(std::move(replacement_), true);
  }
  advance();
}

void Table::recall(const Listing& known) {
  if (!lost()) {
    return;
  }
  if (!is_declared(declaration_)) {
    layout_ = RowLayout(declaration_ = known.declaration);
  }
  for (const std::int32_t worker : known.left) {
    if (worker >= std::ssize(workers_)) {
      fail_malformed("a table was left by a worker that does not exist");
    }
    workers_[worker].left = true;
  }
}

// Servers may have counted different pushes by now, so all of them start again.
void Table::unwind() {
  const Status why = std::exchange(unwinding_, {});
  for (WorkerState& state : workers_) {
    while (!state.queue.empty()) {
      finish(state.queue.front(), why);
    }
    state.pushes = 0;
  }
  server_.clock().set_waiting(straggling_, false);
  if (shard_) {
    server_.discard(std::move(shard_), true);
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
  advance();
}

void Table::on_left(std::int32_t worker) {
  workers_[worker].left = true;
  advance();
}

// Servers admit a newcomer at different moments, so they could not agree on its first step.
void Table::on_newcomer(std::int32_t worker) {
  if (declaration_.consistency == PUSHMESH_CONSISTENCY_ASYNC) {
    workers_[worker].left = false;
  }
}

bool Table::is_newcomer(std::int32_t worker) const {
  return server_.context().members().member({Role::worker, worker}).newcomer();
}

void Table::accept(Request request) {
  const Kind kind = request.head.kind;
  if (lost()) {
    server_.reply(*request.from, {.id = request.head.id}, loss_);
    return;
  }
  if (declaration_.consistency != PUSHMESH_CONSISTENCY_ASYNC && is_newcomer(request.worker) &&
      (kind == Kind::push || kind == Kind::leave)) {
    server_.reply(*request.from, {.id = request.head.id},
                  {Code::invalid_argument,
                   "a worker that joined the running job can push only to asynchronous tables"});
    return;
  }
  std::list<Request>& queue = workers_[request.worker].queue;
  if (queue.size() >= uncharged_backlog && request.refusal.ok()) {
    request.charge_backlog(server_.budget());
  }
  queue.push_back(std::move(request));
  reported_ = false;
  advance();
}

Request* Table::WorkerState::fresh_push() {
  const bool found =
      !left && !queue.empty() && queue.front().head.kind == Kind::push && !queue.front().stepped;
  return found ? &queue.front() : nullptr;
}

void Table::advance() {
  for (bool moved = true; moved && !busy_;) {
    if (!unwinding_.ok()) {
      unwind();
    }
    if (replacement_) {
      server_.discard(std::exchange(shard_, std::exchange(replacement_, nullptr)));
    }
    moved = synchronous() && step_together();
    // In turns that go on from the last time, so that slow requests starve nobody.
    for (std::size_t count = 0; count < workers_.size() && !busy_; ++count) {
      turn_ = turn_ + 1 == workers_.size() ? 0 : turn_ + 1;
      moved = (!workers_[turn_].queue.empty() && serve(static_cast<std::int32_t>(turn_))) || moved;
    }
  }
}

bool Table::serve(std::int32_t worker) {
  WorkerState& state = workers_[worker];
  Request& request = state.queue.front();
  const Kind kind = request.head.kind;
  if (kind == Kind::push) {
    return serve_push(worker);
  }
  if (!request.refusal.ok()) {
    finish(request, request.refusal);
  } else if (kind == Kind::pull) {
    pull(request);
  } else if (kind == Kind::query) {
    answer_query(request);
  } else if (server_.read_only()) {
    return false;
  } else if (kind == Kind::leave) {
    state.left = true;
    finish(request, {});
  } else {
    run(
        request.head.pushed,
        [&] {
          const Charge scratch(server_.budget(), scratch_for(request.head.pushed));
          shard_->assign(request.batch());
        },
        [&](const Status& outcome) {
          request.applied = outcome.ok();
          finish(request, outcome);
        });
  }
  return true;
}

bool Table::serve_push(std::int32_t worker) {
  Request& request = workers_[worker].queue.front();
  if (workers_[worker].left) {
    finish(request, {Code::invalid_argument, "this worker has left the table"});
    return true;
  }
  if (!request.stepped) {
    if (synchronous() || server_.read_only()) {
      return false;
    }
    step({&request}, Status(request.refusal));
    return true;
  }
  if (const std::vector<NodeId> awaited = laggards(worker); !awaited.empty()) {
    const Status loss = loss_among(awaited);
    if (!loss.ok()) {
      finish(request, loss);
    }
    return !loss.ok();
  }
  pull(request);
  return true;
}

bool Table::step_together() {
  std::vector<Request*> pushes;
  for (WorkerState& state : workers_) {
    if (Request* push = state.fresh_push()) {
      pushes.push_back(push);
    }
  }
  if (pushes.empty() || server_.read_only()) {
    server_.clock().set_waiting(straggling_, false);
    return false;
  }
  const std::vector<NodeId> awaited = laggards(pushes.front()->worker);
  const Status refusal = awaited.empty() ? conflict_in(pushes) : loss_among(awaited);
  server_.clock().set_waiting(straggling_, !awaited.empty() && refusal.ok());
  if (straggling_) {
    return false;
  }
  step(pushes, refusal);
  return true;
}

void Table::step(const std::vector<Request*>& pushes, const Status& refusal) {
  const auto sequel = [this, pushes](const Status& outcome) {
    server_.clock().add_summation(std::exchange(stepping_, {}));
    if (outcome.ok() && !replacement_) {
      steps_ = shard_->progress().step;
      learning_rate_ = pushes.front()->learning_rate();
    }
    for (Request* push : pushes) {
      ++workers_[push->worker].pushes;
      push->stepped = true;
      push->applied = outcome.ok();
      if (!outcome.ok()) {
        finish(*push, outcome);
      }
    }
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
        const Charge scratch(server_.budget(), scratch_for(keys));
        shard_->step(batches, rate);
        stepping_ = Clock::now() - start;
      },
      sequel);
}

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
  request.answer = Payload(encode(3 * max_varint_size, [&](Writer& out) {
    out.varint(layout_.dense_rows == 0 ? shard_->rows().size() : 0);
    out.varint(shard_->rows().bytes());
    out.varint(shard_->progress().step);
  }));
  finish(request, {});
}

void Table::finish(Request& request, const Status& outcome) {
  server_.reply(*request.from,
                {.id = request.head.id, .applied = request.applied, .lineage = lineage_}, outcome,
                std::move(request.answer));
  workers_[request.worker].queue.pop_front();
}

std::vector<NodeId> Table::laggards(std::int32_t worker) {
  const WorkerState& own = workers_[worker];
  const bool stepped = own.queue.front().stepped;
  std::vector<NodeId> awaited;
  if (declaration_.consistency !=
      (stepped ? PUSHMESH_CONSISTENCY_BOUNDED : PUSHMESH_CONSISTENCY_SYNC)) {
    return awaited;
  }
  for (std::int32_t other = 0; other < server_.context().roster().founders(); ++other) {
    WorkerState& state = workers_[other];
    const bool lags =
        stepped ? state.pushes + declaration_.staleness < own.pushes && !server_.closed(other)
                : state.fresh_push() == nullptr;
    if (lags && !state.left) {
      awaited.push_back({Role::worker, other});
    }
  }
  return awaited;
}

Status Table::loss_among(const std::vector<NodeId>& workers) const {
  for (const NodeId worker : workers) {
    if (is_newcomer(worker.rank)) {
      return {Code::peer_lost,
              to_string(worker) + " has been replaced, and only asynchronous tables outlast that",
              worker};
    }
    if (server_.gone(worker.rank) && workers_[worker.rank].queue.empty()) {
      const Peer& peer = server_.peer(worker.rank);
      const char* advice = " without its push; a worker with fewer steps must leave the table";
      return {
          Code::peer_lost,
          fmt::format("{}{}", peer.close_status().message(), peer.left_by_choice() ? advice : ""),
          peer.close_status().peer()};
    }
  }
  return {};
}

void Table::report() {
  if (busy_ || std::exchange(reported_, true)) {
    return;
  }
  for (WorkerState& state : workers_) {
    if (!state.queue.empty() && state.queue.front().head.kind == Kind::push) {
      const Request& push = state.queue.front();
      if (const std::vector<NodeId> awaited = laggards(push.worker); !awaited.empty()) {
        server_.note(*push.from, push.head.id, to_string(awaited) + " to push");
      }
    }
  }
}

void Table::run(std::uint64_t keys, const Helper::Work& work, const Helper::Sequel& sequel) {
  busy_ =
      shard_->effort(keys) >= slow_effort &&
      server_.helper().run(work, [this, kept = shared_from_this(), sequel](const Status& outcome) {
        busy_ = false;
        sequel(outcome);
        advance();
        server_.on_table_idle();
      });
  if (!busy_) {
    sequel(attempt(work));
  }
}

}  // namespace pushmesh::store

#include "ops/store/partition.h"

#include <algorithm>
#include <utility>

namespace pushmesh::store {
namespace {

Status no_table() { return {Code::invalid_argument, "the table has been dropped"}; }

}  // namespace

Partition::Partition(Rpc& rpc, std::int32_t part, SumClock& clock, const Enter& enter)
    : rpc_(rpc),
      part_(part),
      clock_(clock),
      primary_(part == context().self().rank),
      term_{.origin = rpc.arrival(context().self())},
      founders_(std::make_shared<Cohort>(Cohort::founders(context().roster().founders()))),
      cohorts_(workers(), founders_),
      last_closed_(workers()),
      catalog_(*this),
      fence_(workers(), [this](Request request) { pass_on(std::move(request)); }),
      replicator_(*this),
      snapshots_(*this, enter),
      helper_("pushmesh-store", enter, context().settings()) {
  for (std::int32_t rank = 0; rank < workers(); ++rank) {
    fence_.restart(rank, rpc.worker_id(rank).first_change());
  }
}

void Partition::stop() {
  snapshots_.disk().stop();
  helper_.stop();
}

void Partition::on_delivery(Peer& from, Message message) {
  const Head& head = message.head;
  if (from.id().role == Role::server) {
    on_replication(from, std::move(message));
  } else if (head.kind == Kind::probe || head.kind == Kind::fence) {
    probes_.push_back({&from, head});
    answer_probes();
  } else if (primary_ && head.term == term_.takeovers) {
    on_request(from, std::move(message));
  } else if (head.kind != Kind::hello) {
    post(from, {.kind = Kind::moved});
  }
}

// The workers' requests.

void Partition::on_request(Peer& worker, Message message) {
  const Head head = message.head;
  const std::int32_t rank = worker.id().rank;
  if (head.kind == Kind::open) {
    open(worker, message);
  } else if (head.kind <= Kind::resume) {
    Request request{std::move(message), rank, &worker};
    prepare(request);
    fence_.arrive(std::move(request));
    snapshots_.advance();
  } else if (head.kind == Kind::invalidate) {
    Table* table = catalog_.find(head.table);
    if (table != nullptr && !table->lost() && table->lineage() == head.lineage) {
      table->lose(rpc_.status_of(message));
    }
    reply(worker, {.id = head.id}, {});
  } else if (head.kind <= Kind::settle) {
    on_loss_message(rank, message);
  } else {
    snapshots_.on_delivery(rank, message);
  }
}

void Partition::on_loss_message(std::int32_t rank, const Message& message) {
  if (!message.refusal.ok()) {
    throw Error(message.refusal);
  }
  Reader in(message.payload.bytes());
  if (message.head.kind == Kind::hello) {
    fence_.restart(rank, in.varint());
    catalog_.on_hello(rank, read_listings(in));
    snapshots_.advance();
  } else if (message.head.kind == Kind::survey) {
    catalog_.on_survey(rank, in);
  } else {
    catalog_.on_settle(in);
  }
}

void Partition::open(Peer& worker, const Message& message) {
  Head head{.id = message.head.id};
  Payload answer;
  const Status outcome = attempt([&] {
    Reader in(message.payload.bytes());
    const std::string name(in.text());
    check_table_name(name);
    const bool declares = in.left() != 0;
    Declaration wanted = declares ? read_stated_declaration(in) : Declaration{};
    wanted.stated |= PUSHMESH_FIELD_WIDTH;
    check_copies(wanted, rpc_.parts());
    const Table& table = catalog_.open(name, declares ? &wanted : nullptr);
    head.lineage = table.lineage();
    answer = Payload(encode(stated_declaration_size + 3 * max_varint_size, [&](Writer& out) {
      write_stated_declaration(out, table.declaration());
      out.varint(table.steps());
      out.varint(table.cohort());
      out.varint(table.stranded() ? 1 : 0);
    }));
  });
  reply(worker, head, outcome, std::move(answer));
}

// The room for the answer is found first, so that no push is applied and then refused.
void Partition::prepare(Request& request) {
  const Head& head = request.head;
  if (request.sender() != rpc_.worker_id(request.worker)) {
    fail_malformed("a request for a table has another worker's number");
  }
  if (head.kind == Kind::resume) {
    read_cohort(request);
    return;
  }
  if (!request.refusal.ok()) {
    return;
  }
  const Table* table = catalog_.find(head.table);
  if (table == nullptr) {
    request.refusal = no_table();
    return;
  }
  if (!request.fits(table->layout())) {
    fail_malformed("a request for a table has the wrong size");
  }
  request.refusal = attempt([&] {
    table->check_whole();
    request.answer = rpc_.allocate(head.pulled * table->layout().value_bytes);
  });
}

void Partition::read_cohort(Request& resume) const {
  if (!resume.refusal.ok()) {
    throw Error(resume.refusal);
  }
  Reader in(resume.payload.bytes());
  Cohort cohort{static_cast<std::uint32_t>(in.varint(UINT32_MAX))};
  cohort.cause = read_status(in);
  for (std::int32_t last = -1; in.left() != 0; last = cohort.members.back().rank) {
    const WorkerId member = cohort.members.emplace_back(read_worker_id(in));
    if (member.rank <= last || member.rank >= workers()) {
      fail_malformed("a list of workers makes no sense");
    }
  }
  const auto same = std::ranges::find(cohorts_, cohort.id, &Cohort::id);
  if (same != cohorts_.end() && !cohort.interim()) {
    resume.cohort = *same;
  } else {
    resume.cohort = std::make_shared<Cohort>(std::move(cohort));
  }
}

void Partition::pass_on(Request request) {
  if (request.head.kind == Kind::resume) {
    cohorts_[request.worker] = request.cohort;
    advance_tables();
  } else if (Table* table = catalog_.find(request.head.table)) {
    request.cohort = cohorts_[request.worker];
    table->accept(std::move(request));
  } else {
    reply(*request.from, {.id = request.head.id}, no_table());
  }
}

// Changes of membership.

void Partition::on_gone(Peer& peer) {
  const auto [role, rank] = peer.id();
  if (role == Role::worker) {
    if (backup_) {
      backup_->report_departure(rank);
    }
    if (peer.left_cleanly()) {
      last_closed_[rank] = rpc_.arrival(peer.id());
    }
    advance_tables();
    catalog_.on_gone(rank);
    snapshots_.on_gone(rank);
  } else if (&peer == &other()) {
    replicator_.on_backup_gone();
    advance_tables();
    snapshots_.advance();
  }
}

void Partition::on_newcomer(Peer& peer) {
  const auto [role, rank] = peer.id();
  if (role == Role::worker) {
    fence_.restart(rank, rpc_.worker_id(rank).first_change());
    cohorts_[rank] = founders_;
    advance_tables();
  } else if (&peer == &other() && primary_) {
    if (catalog_.complete() && catalog_.tables().empty()) {
      post(peer, {.kind = Kind::pristine});
    }
    replicator_.start();
    replicator_.advance();
  } else if (&peer == &other()) {
    probes_.push_back({nullptr, {.kind = Kind::probe, .change = rpc_.arrival(peer.id())}});
    answer_probes();
  }
}

void Partition::on_pristine() {
  if (primary_ && term_ == Term{.origin = rpc_.arrival(context().self())}) {
    catalog_.on_complete();
  }
}

bool Partition::gone(std::int32_t rank) const {
  const Peer& worker = rpc_.worker(rank);
  return worker.gone() && !fence_.holds(rank) &&
         (worker.left_cleanly() || replicator_.agrees_on_loss(rpc_.worker_id(rank)));
}

Status Partition::absence(WorkerId worker) const {
  if (rpc_.worker_id(worker.rank).arrival > worker.arrival) {
    return {Code::peer_lost,
            to_string(worker.node()) + " has been replaced; call regroup() to go on with the table",
            worker.node()};
  }
  if (!gone(worker.rank)) {
    return {};
  }
  const Peer& peer = rpc_.worker(worker.rank);
  const char* advice = " without its push; a worker with fewer steps must leave the table";
  return {Code::peer_lost,
          fmt::format("{}{}", peer.close_status().message(), peer.left_by_choice() ? advice : ""),
          peer.close_status().peer()};
}

bool Partition::closed(WorkerId worker) const {
  if (rpc_.worker_id(worker.rank).arrival <= worker.arrival) {
    return gone(worker.rank) && rpc_.worker(worker.rank).left_cleanly();
  }
  return worker.arrival == 0 ? context().members().founder_closed(worker.rank)
                             : last_closed_[worker.rank] == worker.arrival;
}

// Changes of role.

void Partition::on_replication(Peer& server, Message message) {
  const Head head = message.head;
  if (head.kind == Kind::leaving) {
    on_leaving(server);
  } else if (head.kind == Kind::staying) {
    staying_ = &server;
    ++context().activity().events;
  } else if (head.kind >= Kind::confirm) {
    if (primary_ && head.term == term_.takeovers) {
      replicator_.on_message(message);
    }
    if (head.kind == Kind::departed) {
      advance_tables();
      snapshots_.advance();
    }
  } else if (head.kind != Kind::follow) {
    if (backup_ && backup_->follows(server, head)) {
      backup_->on_entry(std::move(message));
    }
  } else if (!primary_ || head.term > term_.takeovers) {
    step_down();
    backup_ = std::make_shared<Backup>(*this, server, head);
    answer_probes();
  }
}

void Partition::advance_backup() {
  if (backup_) {
    backup_->advance();
  }
}

void Partition::answer_probes() {
  advance_backup();
  if (backup_ && !backup_->idle()) {
    return;
  }
  for (const auto& [worker, head] : std::exchange(probes_, {})) {
    if (head.kind == Kind::fence) {
      if (!primary_ || term_.takeovers < head.term) {
        step_down();
      }
    } else if (backup_ && backup_->synced() && backup_->primary_arrival() < head.change) {
      take_over();
    } else if (worker == nullptr && !primary_ && part_ == context().self().rank) {
      // Both copies are lost, and somebody must be there to restore a snapshot to.
      step_down();
      lead({.origin = static_cast<std::uint32_t>(head.change)});
    }
    if (worker != nullptr) {
      post(*worker,
           {.id = head.id, .kind = Kind::standing, .applied = primary_, .change = term_.origin});
    }
  }
}

void Partition::take_over() {
  const std::shared_ptr<Backup> backup = std::exchange(backup_, nullptr);
  context().log()(LogLevel::info, "{} takes over the tables' rows from {}",
                  to_string(context().self()), to_string(other().id()));
  catalog_.adopt(backup->retire(), backup->standing());
  lead({backup->term().origin, backup->term().takeovers + 1});
  replicator_.start(true);
  replicator_.advance();
}

void Partition::lead(Term term) {
  primary_ = true;
  term_ = term;
  for (std::int32_t rank = 0; rank < workers(); ++rank) {
    std::uint64_t made = 0;
    for (const auto& [id, table] : catalog_.tables()) {
      made = std::max(made, table->ledger().next(rank));
    }
    fence_.restart(rank, rpc_.worker_id(rank).first_change(), made);
    cohorts_[rank] = founders_;
  }
  tell_workers_to_probe();
}

void Partition::step_down() {
  if (const std::shared_ptr<Backup> backup = std::exchange(backup_, nullptr)) {
    for (TableState& table : backup->retire()) {
      discard(std::move(table.shard));
    }
  }
  replicator_.stop();
  catalog_.clear();
  if (std::exchange(primary_, false)) {
    for (std::int32_t rank = 0; rank < workers(); ++rank) {
      fence_.restart(rank, 0);
    }
    snapshots_.abandon();
    tell_workers_to_probe();
  }
}

void Partition::tell_workers_to_probe() {
  for (std::int32_t rank = 0; rank < workers(); ++rank) {
    post(rpc_.worker(rank), {.kind = Kind::moved});
  }
}

// Draining.

Status Partition::objection_to_drain() const {
  const bool last = other().gone() || leaving_ == &other();
  const auto objection = [&](const std::string& table) {
    return Status(
        Code::invalid_argument,
        fmt::format("it has the only up-to-date copy of some rows of the table \"{}\"", table));
  };
  if (backup_ && backup_->synced() && last && backup_->any_table() != nullptr) {
    return objection(*backup_->any_table());
  }
  for (const auto& [id, table] : catalog_.tables()) {
    if (!table->lost() && (last || !replicator_.backs_up(*table))) {
      return objection(table->name());
    }
  }
  return {};
}

bool Partition::has_rows() const {
  const auto whole = [](const auto& entry) { return !entry.second->lost(); };
  return (backup_ && backup_->any_table() != nullptr) ||
         std::ranges::any_of(catalog_.tables(), whole);
}

bool Partition::may_leave() const {
  return objection_to_drain().ok() &&
         (!has_rows() || other().gone() || (staying_ == &other() && replicator_.caught_up()));
}

// Of two that drain at once, the one with the lower rank stays until it has been relieved.
void Partition::on_leaving(Peer& server) {
  advance_backup();
  if (staying_ != &server && (!draining() || context().self().rank < server.id().rank)) {
    leaving_ = &server;
    post(server, {.kind = Kind::staying});
  }
}

void Partition::advance_tables() {
  for (const auto& [id, table] : catalog_.tables()) {
    table->advance();
  }
}

void Partition::on_tick() {
  advance_backup();
  for (const auto& [id, table] : catalog_.tables()) {
    table->report();
  }
  replicator_.on_tick();
  if (draining()) {
    ++context().activity().events;  // may_leave() changes without any news for the application.
    if (has_rows() && asked_to_stay_ != &other()) {
      asked_to_stay_ = &other();
      post(other(), {.kind = Kind::leaving});
    }
  }
}

void Partition::send(Peer& to, Head head, const Payload& payload) {
  head.part = part_;
  head.term = term_.takeovers;
  rpc_.send(to, head, payload);
}

void Partition::post(Peer& to, Head head, Bytes payload) {
  head.part = part_;
  head.term = term_.takeovers;
  rpc_.send_or_disconnect(to, head, payload);
}

void Partition::reply(Peer& worker, Head head, const Status& outcome, Payload answer,
                      bool unreplicated) {
  if (worker.gone() || !primary_) {
    return;
  }
  head.kind = Kind::reply;
  head = rpc_.head_of(outcome, head);
  if (!outcome.ok()) {
    answer = Payload::of_text(outcome.message());
  }
  if (unreplicated) {
    send(worker, head, answer);
  } else {
    replicator_.reply(worker, head, std::move(answer));
  }
}

void Partition::note(Peer& worker, std::uint32_t id, std::string_view awaited) {
  send(worker, {.id = id, .kind = Kind::note}, Payload::of_text(awaited));
}

void Partition::discard(std::shared_ptr<Shard> shard, bool lost) {
  if (!shard) {
    return;
  }
  auto holder = std::make_shared<std::shared_ptr<Shard>>(std::move(shard));
  Helper& thread = lost ? snapshots_.disk() : helper_;
  std::ignore = thread.run([holder] { holder->reset(); }, [](const Status&) {});
}

}  // namespace pushmesh::store

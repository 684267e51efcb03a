#include "ops/store/replicator.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "ops/store/manifest.h"
#include "ops/store/partition.h"

namespace pushmesh::store {
namespace {

/// A push waits for one such piece of rows at most.
constexpr std::size_t piece_bytes = std::size_t{512} << 10;
constexpr Duration retry_interval = std::chrono::seconds(10);

}  // namespace

Replicator::Replicator(Partition& partition) : partition_(partition) {}

void Replicator::start(bool forced) {
  started_ = started_ || forced;
  if (!started_) {
    return;
  }
  on_backup_gone();
  Peer& other = partition_.other();
  backup_arrival_ = partition_.rpc().arrival(other.id());
  if (other.gone()) {
    return;
  }
  backup_ = &other;
  departed_.assign(partition_.workers(), 0);
  append({.kind = Kind::follow, .change = partition_.term().origin}, {});
  for (const auto& [id, table] : partition_.catalog().tables()) {
    enrol(*table, false);
  }
  copying_ = true;
}

void Replicator::stop() {
  held_.clear();
  on_backup_gone();
  started_ = false;
}

void Replicator::on_backup_gone() {
  backup_ = nullptr;
  copies_.clear();
  copying_ = urgent_ = synced_ = false;
  sent_ = confirmed_ = last_rows_ = last_urgent_ = synced_at_ = 0;
  warned_.assign(partition_.workers(), nullptr);
  for (const HeldReply& reply : std::exchange(held_, {})) {
    deliver(*reply.worker, reply.head, reply.payload);
  }
}

void Replicator::on_changed(const Table& table) {
  if (!started_ && table.replicated()) {
    start(true);
  }
  if (backup_ != nullptr) {
    enrol(table, true);
    advance();
  }
}

// The backup lists the other tables too, so that it knows them for lost if it takes over.
void Replicator::enrol(const Table& table, bool urgent) {
  if (table.replicated()) {
    copies_[table.id()] = {.urgent = urgent};
    copying_ = true;
  } else {
    copies_.erase(table.id());
    describe(table, false);
  }
}

void Replicator::on_erased(std::uint64_t table) {
  copies_.erase(table);
  append({.kind = Kind::forget, .table = table}, {});
}

void Replicator::on_left(const Table& table, WorkerId worker) {
  if (logs(table)) {
    append({.id = static_cast<std::uint32_t>(worker.rank),
            .kind = Kind::leave,
            .applied = 1,
            .table = table.id(),
            .change = worker.first_change()},
           {});
  }
}

void Replicator::on_standing() {
  if (synced_) {
    const Catalog::Standing standing = partition_.catalog().standing();
    append({.kind = Kind::synced, .applied = standing.complete, .change = standing.origins}, {});
  }
}

bool Replicator::logs(const Table& table) const {
  const auto found = copies_.find(table.id());
  return found != copies_.end() &&
         (found->second.stage == Copy::Stage::sending || found->second.stage == Copy::Stage::whole);
}

bool Replicator::backs_up(const Table& table) const {
  const auto found = copies_.find(table.id());
  return synced_ && found != copies_.end() && found->second.stage == Copy::Stage::whole;
}

void Replicator::record(const Table& table, std::span<Request* const> changes,
                        const Status& outcome) {
  if (!logs(table)) {
    return;
  }
  for (const Request* change : changes) {
    Head head = partition_.rpc().head_of(outcome, change->head);
    head.id = static_cast<std::uint32_t>(change->worker);
    head.lineage = change->cohort->id;
    head.applied = change == changes.back();
    if (outcome.ok()) {
      append(head, change->payload);
    } else {
      append(head, Payload::of_text(outcome.message()));
    }
  }
}

void Replicator::append(Head head, const Payload& payload) {
  if (backup_ == nullptr) {
    return;
  }
  ++sent_;
  const Status sent = attempt([&] { partition_.send(*backup_, head, payload); });
  if (!sent.ok()) {
    Rpc::give_up(*backup_, sent);
  }
}

void Replicator::describe(const Table& table, bool with_rows) {
  ++sent_;
  const Status sent = attempt([&] {
    const Head head{.kind = Kind::describe,
                    .applied = with_rows && table.shard()->rows().size() == 0,
                    .table = table.id(),
                    .learning_rate = std::bit_cast<std::uint64_t>(table.learning_rate()),
                    .lineage = table.lineage()};
    std::vector<std::byte> bytes = encode_listings({}, {table.listing()});
    const Progress none;
    const Progress& progress = with_rows ? table.shard()->progress() : none;
    const std::size_t bound =
        status_bound(table.loss()) + progress_bound(progress) + table.ledger().bound();
    std::ranges::copy(encode(bound,
                             [&](Writer& out) {
                               write_status(out, table.loss());
                               if (with_rows) {
                                 write_progress(out, progress);
                                 table.ledger().write(out);
                               }
                             }),
                      std::back_inserter(bytes));
    partition_.send(*backup_, head, partition_.rpc().copy_of(bytes));
  });
  if (!sent.ok()) {
    Rpc::give_up(*backup_, sent);
  }
}

// Rows that are created meanwhile need not be sent, since the log creates them at the backup too.
void Replicator::send_rows(const Table& table, Copy& copy) {
  const Shard& shard = *table.shard();
  const std::span<const Index::Bucket> buckets = shard.rows().index().buckets();
  if (std::exchange(copy.buckets, buckets.size()) != buckets.size()) {
    copy.bucket = 0;  // The index has grown, which has moved the keys.
  }
  const std::size_t stride = shard.layout().stride;
  std::vector<Key> keys;
  std::vector<RowId> ids;
  while (copy.bucket < buckets.size() && keys.size() * (sizeof(Key) + stride) < piece_bytes) {
    const Index::Bucket& bucket = buckets[copy.bucket++];
    keys.insert(keys.end(), bucket.keys.begin(), bucket.keys.begin() + bucket.count);
    ids.insert(ids.end(), bucket.rows.begin(), bucket.rows.begin() + bucket.count);
  }
  Payload piece = partition_.rpc().allocate(keys.size() * (sizeof(Key) + stride));
  Writer out({piece.data(), piece.size()});
  out.raw(std::as_bytes(std::span(keys)));
  shard.rows().sweep(ids, [&](std::size_t, const std::byte* row) { out.raw({row, stride}); });
  const bool last = copy.bucket == buckets.size();
  append({.kind = Kind::rows,
          .applied = last,
          .pushed = static_cast<std::uint32_t>(keys.size()),
          .table = table.id()},
         piece);
  last_rows_ = sent_;
  copy.stage = last ? Copy::Stage::whole : Copy::Stage::sending;
}

void Replicator::decline(const Table& table, NodeId server, const Status& why) {
  Context& context = partition_.context();
  context.log()(LogLevel::warning, "the table \"{}\" has one copy at present, since {} refused: {}",
                table.name(), to_string(server), why.message());
  copies_[table.id()] = {.stage = Copy::Stage::declined, .retry = context.now() + retry_interval};
  describe(table, false);
}

void Replicator::advance() {
  if (!copying_) {
    return;
  }
  bool urgent = false;
  bool behind = false;
  for (auto& [id, copy] : copies_) {
    const Table& table = *partition_.catalog().find(id);
    const bool was_urgent = copy.urgent;
    if (copy.stage == Copy::Stage::due && table.at_rest()) {
      describe(table, true);
      copy.stage = table.shard()->rows().size() == 0 ? Copy::Stage::whole : Copy::Stage::sending;
    }
    if (copy.stage == Copy::Stage::sending && table.at_rest() && confirmed_ >= last_rows_) {
      if (const Status sent = attempt([&] { send_rows(table, copy); }); !sent.ok()) {
        decline(table, partition_.context().self(), sent);
      }
    }
    const bool unfinished = copy.stage <= Copy::Stage::sending;
    copy.urgent = was_urgent && unfinished;
    last_urgent_ = was_urgent ? sent_ : last_urgent_;
    urgent = urgent || copy.urgent;
    behind = behind || (unfinished && !copy.urgent);
  }
  urgent_ = urgent;
  copying_ = urgent || behind;
  if (!behind && !std::exchange(synced_, true)) {
    on_standing();
    synced_at_ = sent_;
  }
  release();
}

void Replicator::on_tick() {
  for (auto& [id, copy] : copies_) {
    if (partition_.context().now() >= copy.retry) {
      copy = {};
      copying_ = true;
    }
  }
  advance();
}

void Replicator::on_message(const Message& message) {
  const Head& head = message.head;
  if (backup_ == nullptr) {
    return;
  }
  if (head.kind == Kind::confirm && head.change <= sent_) {
    confirmed_ = head.change;
    advance();
    release();
  } else if (head.kind == Kind::declined) {
    if (const Table* table = partition_.catalog().find(head.table); table && logs(*table)) {
      decline(*table, backup_->id(), partition_.rpc().status_of(message));
      advance();
    }
  } else if (head.kind == Kind::departed && head.id < departed_.size()) {
    departed_[head.id] = head.change;
  } else {
    fail_malformed("a backup's message makes no sense");
  }
}

void Replicator::reply(Peer& worker, const Head& head, Payload payload) {
  if (held_.empty() && !urgent_ && confirmed_ == sent_) {
    deliver(worker, head, payload);
  } else {
    held_.push_back({sent_, &worker, head, std::move(payload)});
  }
}

void Replicator::release() {
  while (!held_.empty() && !urgent_ &&
         confirmed_ >= std::max(held_.front().position, last_urgent_)) {
    const HeldReply reply = std::move(held_.front());
    held_.pop_front();
    deliver(*reply.worker, reply.head, reply.payload);
  }
}

void Replicator::deliver(Peer& worker, const Head& head, const Payload& payload) {
  const Status sent = attempt([&] {
    if (started_ && backup_ == nullptr && warned_[worker.id().rank] != &worker && !worker.gone()) {
      warned_[worker.id().rank] = &worker;
      partition_.send(worker, {.kind = Kind::alone, .change = backup_arrival_}, {});
    }
    partition_.send(worker, head, payload);
  });
  if (!sent.ok()) {
    Rpc::give_up(worker, sent);
  }
}

}  // namespace pushmesh::store

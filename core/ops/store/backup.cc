#include "ops/store/backup.h"

#include <bit>
#include <utility>

#include "ops/store/manifest.h"
#include "ops/store/partition.h"

namespace pushmesh::store {

Backup::Backup(Partition& partition, Peer& primary, const Head& follow)
    : partition_(partition),
      primary_(&primary),
      primary_arrival_(partition.rpc().arrival(primary.id())),
      term_{static_cast<std::uint32_t>(follow.change), follow.term} {
  tell({.kind = Kind::confirm, .change = ++position_});
  for (std::int32_t rank = 0; rank < partition.workers(); ++rank) {
    if (partition.rpc().worker(rank).gone()) {
      report_departure(rank);
    }
  }
}

void Backup::tell(Head head, Bytes payload) {
  head.part = partition_.part();
  head.term = term_.takeovers;
  partition_.rpc().send_or_disconnect(*primary_, head, payload);
}

void Backup::report_departure(std::int32_t rank) {
  const Membership& members = partition_.context().members();
  const Member& worker = members.member({Role::worker, rank});
  tell({.id = static_cast<std::uint32_t>(rank),
        .kind = Kind::departed,
        .change = (worker.vacant ? members.member(members.self()) : worker).arrival + 1U});
}

void Backup::on_entry(Message entry) {
  advance();
  const bool may_wait = is_change(entry.head.kind) && idle();
  entries_.push_back(std::move(entry));
  may_wait ? confirm_first() : advance();
}

// An entry is confirmed before it is replayed, so that the worker does not wait for that. It is as
// safe here as in the rows, since a takeover waits until all have been replayed.
void Backup::confirm_first() {
  if (!std::exchange(first_confirmed_, true)) {
    ++position_;
    if (const Head& head = entries_.front().head; !is_change(head.kind) || head.applied != 0) {
      tell({.kind = Kind::confirm, .change = position_});
    }
  }
}

void Backup::advance() {
  while (!busy_ && !retired_ && !entries_.empty()) {
    confirm_first();
    Message entry = std::move(entries_.front());
    entries_.pop_front();
    first_confirmed_ = false;
    if (const Status outcome = attempt([&] { replay(std::move(entry)); }); !outcome.ok()) {
      synced_ = false;
      retire();
      primary_->disconnect(fmt::format("its log could not be replayed: {}", outcome.message()));
    }
  }
}

void Backup::replay(Message entry) {
  const Head head = entry.head;
  const auto found = replicas_.find(head.table);
  if (head.kind == Kind::synced) {
    synced_ = true;
    standing_ = {head.applied != 0, head.change};
  } else if (head.kind == Kind::describe) {
    describe(entry);
  } else if (found == replicas_.end()) {
    if (head.kind != Kind::forget) {
      fail_malformed("an entry of the log is for an unknown table");
    }
  } else if (head.kind == Kind::forget) {
    discard(found->second);
    replicas_.erase(found);
  } else if (!entry.refusal.ok()) {
    step_.clear();
    decline(head.table, entry.refusal);
  } else if (!found->second.state.shard) {
    return;
  } else if (head.kind == Kind::rows) {
    add_rows(found->second, std::move(entry));
  } else if (is_change(head.kind) &&
             step_.size() < static_cast<std::size_t>(partition_.workers())) {
    step_.push_back(std::move(entry));
    if (head.applied != 0) {
      change(found->second, std::exchange(step_, {}));
    }
  } else {
    fail_malformed("an entry of the log makes no sense");
  }
}

void Backup::describe(const Message& entry) {
  if (!entry.refusal.ok()) {
    throw Error(entry.refusal);
  }
  const Head& head = entry.head;
  Reader in(entry.payload.bytes());
  std::vector<Listing> listed = read_listings(in);
  if (listed.size() != 1 || hash_of(listed.front().name) != head.table) {
    fail_malformed("the description of a table makes no sense");
  }
  if (const auto old = replicas_.extract(head.table)) {
    discard(old.mapped());
  }
  Replica& replica =
      replicas_.emplace(head.table, Replica{{std::move(listed.front()), partition_.workers()}})
          .first->second;
  TableState& state = replica.state;
  state.learning_rate = std::bit_cast<double>(head.learning_rate);
  state.lineage = head.lineage;
  state.loss = read_status(in);
  if (in.left() == 0) {
    return;
  }
  Progress progress = read_progress(in);
  state.ledger.read(in);
  replica.whole = head.applied != 0;
  const Status made = attempt([&] {
    state.shard = std::make_shared<Shard>(state.listing.declaration, partition_.rpc().parts(),
                                          partition_.budget(), std::move(progress));
  });
  if (!made.ok()) {
    decline(head.table, made);
  }
}

void Backup::add_rows(Replica& replica, Message entry) {
  const std::uint32_t count = entry.head.pushed;
  const std::size_t stride = replica.state.shard->layout().stride;
  if (entry.payload.size() != count * (sizeof(Key) + stride)) {
    fail_malformed("a piece of a table has the wrong size");
  }
  replica.whole = entry.head.applied != 0;
  run(replica, count, [count, stride, piece = std::move(entry.payload)](Shard& shard) {
    const std::byte* const bytes = piece.bytes().data();
    std::vector<const std::byte*> rows(count);
    for (std::size_t index = 0; index < count; ++index) {
      rows[index] = bytes + count * sizeof(Key) + index * stride;
    }
    shard.restore({reinterpret_cast<const Key*>(bytes), count}, rows);
  });
}

void Backup::change(Replica& replica, std::vector<Message> changes) {
  TableState& state = replica.state;
  const Head last = changes.back().head;
  std::uint64_t keys = 0;
  for (const Message& each : changes) {
    const Head& head = each.head;
    const bool made = head.code == Code::ok;
    if (head.id >= static_cast<std::uint32_t>(partition_.workers()) || head.code != last.code ||
        (made && !each.fits(state.shard->layout()))) {
      fail_malformed("a change in the log makes no sense");
    }
    const auto rank = static_cast<std::int32_t>(head.id);
    state.ledger.enter(rank, head.kind, head.change, head.lineage, made);
    if (!made) {
      state.ledger.keep_refusal(rank, head.change, partition_.rpc().status_of(each));
    }
    keys += head.pushed;
  }
  if (last.code != Code::ok || last.kind == Kind::leave) {
    return;
  }
  const auto rate = std::bit_cast<double>(last.learning_rate);
  state.learning_rate = last.kind == Kind::push ? rate : state.learning_rate;
  run(replica, keys, [kind = last.kind, rate, changes = std::move(changes)](Shard& shard) {
    if (kind == Kind::assign) {
      shard.assign(changes.back().batch());
      return;
    }
    std::vector<Batch> batches(changes.size());
    std::ranges::transform(changes, batches.begin(), &Message::batch);
    shard.step(batches, rate);
  });
}

void Backup::run(Replica& replica, std::uint64_t keys, const std::function<void(Shard&)>& work) {
  const std::shared_ptr<Shard> shard = replica.state.shard;
  const std::uint64_t table = hash_of(replica.state.listing.name);
  const auto sequel = [this, table](const Status& outcome) {
    if (!outcome.ok() && !retired_) {
      decline(table, outcome);
    }
  };
  busy_ = shard->is_slow(keys) &&
          partition_.helper().run([work, shard] { work(*shard); },
                                  [this, kept = shared_from_this(), sequel](const Status& outcome) {
                                    busy_ = false;
                                    sequel(outcome);
                                    advance();
                                    partition_.on_backup_idle();
                                  });
  if (!busy_) {
    sequel(attempt([&] { work(*shard); }));
  }
}

void Backup::decline(std::uint64_t table, const Status& why) {
  discard(replicas_.at(table));
  tell(partition_.rpc().head_of(why, {.kind = Kind::declined, .table = table}),
       Payload::of_text(why.message()).bytes());
}

void Backup::discard(Replica& replica) {
  if (replica.state.shard) {
    partition_.discard(std::move(replica.state.shard));
  }
}

const std::string* Backup::any_table() const {
  for (const auto& [id, replica] : replicas_) {
    if (replica.whole && replica.state.shard) {
      return &replica.state.listing.name;
    }
  }
  return nullptr;
}

std::vector<TableState> Backup::retire() {
  retired_ = true;
  entries_.clear();
  std::vector<TableState> tables;
  for (auto& [id, replica] : std::exchange(replicas_, {})) {
    if (!replica.whole || !synced_) {
      discard(replica);
    }
    tables.push_back(std::move(replica.state));
  }
  return tables;
}

}  // namespace pushmesh::store

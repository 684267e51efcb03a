#include "ops/store/snapshots.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <filesystem>
#include <iterator>
#include <map>
#include <optional>
#include <set>

#include "ops/store/folder.h"
#include "ops/store/partition.h"

namespace pushmesh::store {

// What the files of Snapshots share.

struct Snapshots::Session {
  /// A save goes through draining and written, a restore through loaded and installed, and a drop
  /// through sealed.
  enum class Stage : std::uint8_t {
    queued,
    begun,
    draining,
    written,
    loaded,
    installed,
    sealed,
    done,
    swept
  };

  Session(Peer& from, const Head& head, const std::string& directory, std::string_view given)
      : worker(&from), id(head.id), kind(head.kind), name(given) {
    if (kind == Kind::drop) {
      check_table_name(name);
    } else {
      folder.emplace(directory, name, released);
    }
  }

  PeerRef worker;
  std::uint32_t id;
  Kind kind;
  std::string name;
  Stage stage = Stage::queued;
  bool wrote = false;
  bool abandoned = false;          ///< The tables and the folder are another primary's by now.
  std::set<std::int32_t> unaware;  ///< The workers that have yet to acknowledge the last notice.
  std::atomic<bool> released{false};
  bool working = false;  ///< What follows belongs to the disk's thread meanwhile.

  std::optional<Folder> folder;
  Manifest manifest;
  std::map<std::uint64_t, double> rates;  ///< By table, those that the worker has just set.
  std::optional<Manifest> replaced;
  std::optional<std::pair<ShardEntry, File>> written;
  std::vector<std::shared_ptr<Shard>> loaded;
};

/// The payload of a reply that says only that all went well.
inline std::vector<std::byte> nothing() { return {}; }

template <typename Make>
void Snapshots::reply(Session& session, Status outcome, const Make& make) {
  Payload answer;
  if (outcome.ok()) {
    outcome = attempt([&] { answer = partition_.rpc().copy_of(make()); });
  }
  partition_.reply(*session.worker, {.id = session.id}, outcome, std::move(answer));
}

Snapshots::Snapshots(Partition& partition, const Enter& enter)
    : partition_(partition),
      directory_(partition.context().settings().snapshot_dir),
      disk_("pushmesh-disk", enter, partition.context().settings()) {
  std::error_code error;
  if (const auto absolute = std::filesystem::absolute(directory_, error); !error) {
    directory_ = absolute;
  }
}

Snapshots::~Snapshots() = default;

void Snapshots::on_delivery(std::int32_t rank, const Message& message) {
  Peer& worker = partition_.rpc().worker(rank);
  const Head& head = message.head;
  const auto found = std::ranges::find_if(
      sessions_, [&](const auto& each) { return each->worker == &worker && each->id == head.id; });
  Reader in(message.payload.bytes());
  if (head.kind == Kind::acknowledge) {
    while (in.left() != 0) {
      if (Table* table = partition_.catalog().find(in.fixed<std::uint64_t>())) {
        table->on_left(partition_.rpc().worker_id(rank));
      }
    }
    on_acknowledged(rank, head.id);
  } else if (!message.refusal.ok()) {
    partition_.reply(worker, {.id = head.id}, message.refusal);
  } else if (head.kind == Kind::save || head.kind == Kind::restore || head.kind == Kind::drop) {
    sessions_.push_back(std::make_unique<Session>(worker, head, directory_, in.text()));
  } else if (head.kind == Kind::release && found == sessions_.end()) {
    partition_.reply(worker, {.id = head.id}, {});
  } else if (head.kind == Kind::release) {
    (*found)->released = true;
  } else if (found != sessions_.end() && !(*found)->working) {
    on_request(**found, head, in);
  } else {
    fail_malformed("a message about a snapshot is out of place");
  }
  advance();
}

void Snapshots::on_request(Session& session, const Head& head, Reader in) {
  using Stage = Session::Stage;
  const auto is = [&](Kind kind, Kind of, Stage stage) {
    return head.kind == kind && session.kind == of && session.stage == stage;
  };
  if (is(Kind::write, Kind::save, Stage::begun)) {
    session.manifest.token = in.fixed<std::uint64_t>();
    SnapshotFence::Counts cut(partition_.workers());
    std::ranges::generate(cut, [&] { return in.varint(); });
    while (in.left() != 0) {
      double& rate = session.rates[in.fixed<std::uint64_t>()];
      check_learning_rate(rate = std::bit_cast<double>(in.fixed<std::uint64_t>()));
    }
    session.stage = Stage::draining;
    partition_.fence().aim_at(std::move(cut));
  } else if (is(Kind::commit, Kind::save, Stage::written)) {
    commit(session, in);
  } else if (is(Kind::load, Kind::restore, Stage::begun)) {
    load(session);
  } else if (is(Kind::install, Kind::restore, Stage::loaded)) {
    install(session, head.lineage | 1);
  } else if (is(Kind::publish, Kind::restore, Stage::installed)) {
    publish(session);
  } else if (is(Kind::seal, Kind::drop, Stage::begun)) {
    seal(session);
  } else if (is(Kind::erase, Kind::drop, Stage::sealed)) {
    session.stage = Stage::done;
    partition_.catalog().erase(session.name);
    reply(session, {}, nothing);
  } else {
    fail_malformed("a message about a snapshot is out of order");
  }
}

void Snapshots::on_gone(std::int32_t worker) {
  for (const auto& session : sessions_) {
    if (session->worker->id().rank == worker) {
      session->released = true;
    }
  }
  on_acknowledged(worker, notices_);
  advance();
}

void Snapshots::abandon() {
  for (const auto& session : sessions_) {
    session->released = true;
    session->abandoned = true;
  }
  advance();
}

void Snapshots::advance() {
  while (!sessions_.empty() && !sessions_.front()->working) {
    Session& session = *sessions_.front();
    if (session.released) {
      end(session);
    } else if (session.stage == Session::Stage::queued) {
      lock(session);
    } else if (session.stage == Session::Stage::draining && at_cut()) {
      write(session);
    } else {
      return;
    }
  }
}

// Part 0 holds the lock for the whole job, since a session begins there and it alone removes
// files.
void Snapshots::lock(Session& session) {
  session.stage = Session::Stage::begun;
  if (!session.folder || partition_.part() != 0) {
    begin(session, {});
    return;
  }
  const bool exclusive = session.kind == Kind::save;
  const auto held = std::make_shared<bool>(false);
  run(
      session, [&session, exclusive, held] { *held = session.folder->try_lock(exclusive); },
      [this, &session, exclusive, held](const Status& outcome) {
        if (*held || !outcome.ok()) {
          begin(session, outcome);
          return;
        }
        partition_.note(*session.worker, session.id,
                        "another job that uses a snapshot of this name");
        const auto locked = [this, &session](const Status& waited) { begin(session, waited); };
        if (!start(session, [&session, exclusive] { session.folder->lock(exclusive); }, locked)) {
          locked({Code::unavailable, "another job is using a snapshot of this name"});
        }
      });
}

void Snapshots::begin(Session& session, const Status& outcome) {
  reply(session, outcome, [&] {
    if (session.kind != Kind::save) {
      return nothing();
    }
    partition_.catalog().check_whole();
    const SnapshotFence::Counts counts = partition_.fence().close();
    return encode(counts.size() * max_varint_size, [&](Writer& out) {
      std::ranges::for_each(counts, [&](std::uint64_t count) { out.varint(count); });
    });
  });
}

void Snapshots::notify(Session& session, Head head, Bytes payload) {
  head.id = ++notices_;
  for (std::int32_t worker = 0; worker < partition_.workers(); ++worker) {
    if (!partition_.rpc().worker(worker).gone()) {
      session.unaware.insert(worker);
      partition_.post(partition_.rpc().worker(worker), head, payload);
    }
  }
  partition_.note(*session.worker, session.id, "the other workers to take notice");
}

void Snapshots::on_acknowledged(std::int32_t worker, std::uint32_t notice) {
  if (sessions_.empty() || notice != notices_) {
    return;
  }
  Session& session = *sessions_.front();
  if (session.unaware.erase(worker) != 0 && session.unaware.empty()) {
    reply(session, {}, nothing);
  }
}

// Only part 0 removes whole files, since only it knows whether they have become the snapshot.
void Snapshots::end(Session& session) {
  using Stage = Session::Stage;
  session.unaware.clear();
  if (session.stage == Stage::installed && !session.abandoned) {
    // Other servers may still have the rows of before.
    for (const TableEntry& saved : session.manifest.tables) {
      if (Table* table = partition_.catalog().find(hash_of(saved.name))) {
        table->lose({Code::mismatch,
                     fmt::format("the table \"{}\" is lost, since its restoring was cut short; {}",
                                 saved.name, remedy_for_loss)});
      }
    }
  }
  partition_.fence().open();
  partition_.advance_tables();
  if (std::exchange(session.stage, Stage::swept) == Stage::swept) {
    partition_.reply(*session.worker, {.id = session.id}, {});
    sessions_.pop_front();
    return;
  }
  const auto tidy = [&session,
                     sweeps = session.wrote && !session.abandoned && partition_.part() == 0] {
    session.loaded.clear();
    if (sweeps) {
      session.folder->sweep(std::nullopt);
    }
    session.folder.reset();
  };
  run(session, tidy, [](const Status&) {});
}

bool Snapshots::start(Session& session, const Helper::Work& work, const Helper::Sequel& sequel) {
  session.working = disk_.run(work, [this, &session, sequel](const Status& outcome) {
    session.working = false;
    sequel(outcome);
    advance();
  });
  return session.working;
}

void Snapshots::run(Session& session, const Helper::Work& work, const Helper::Sequel& sequel) {
  if (!start(session, work, sequel)) {
    sequel(attempt(work));
  }
}

// A server's rounds of a save.

bool Snapshots::at_cut() const {
  for (std::int32_t worker = 0; worker < partition_.workers(); ++worker) {
    if (partition_.fence().short_of_cut(worker) && !partition_.gone(worker)) {
      return false;
    }
  }
  return std::ranges::none_of(partition_.catalog().tables(),
                              [](const auto& entry) { return entry.second->busy(); });
}

void Snapshots::write(Session& session) {
  session.stage = Session::Stage::done;
  if (const Status loss = attempt([&] { partition_.catalog().check_whole(); }); !loss.ok()) {
    reply(session, loss, nothing);
    return;
  }
  std::vector<NamedShard> shards;
  std::vector<StepCount> counts;
  for (const auto& [id, table] : partition_.catalog().tables()) {
    Declaration declaration = table->declaration();
    const auto rate = session.rates.find(id);
    declaration.learning_rate = rate != session.rates.end() ? rate->second : table->learning_rate();
    shards.push_back({table->name(), table->shard()});
    session.manifest.tables.push_back({table->name(), declaration, table->shard()->progress()});
    if (table->synchronous()) {
      counts.push_back({table->name(), table->steps(), table->lineage()});
    }
  }
  std::ranges::sort(session.manifest.tables, {}, &TableEntry::name);
  session.stage = Session::Stage::written;
  session.wrote = true;
  partition_.fence().admit_reads();

  const auto copy_rows = [&session, shards, rank = partition_.part()] {
    if (rank == 0) {
      session.folder->sweep(session.manifest.token);
    }
    session.written = session.folder->write_shard(session.manifest.token, rank, shards);
  };
  const auto answer = [this, &session, counts](const Status& outcome) {
    reply(session, outcome, [&] {
      std::vector<std::byte> bytes = encode_step_counts(counts);
      std::ranges::copy(encode_shard_entry(session.written->first), std::back_inserter(bytes));
      return bytes;
    });
    session.written.reset();
  };
  run(session, copy_rows, [this, &session, answer](const Status& outcome) {
    // Pushes need not wait for the disk.
    partition_.fence().open();
    partition_.advance_tables();
    if (outcome.ok()) {
      run(session, [&] { session.written->second.sync(); }, answer);
    } else {
      answer(outcome);
    }
  });
}

void Snapshots::commit(Session& session, Reader in) {
  for (std::int32_t rank = 0; rank < partition_.rpc().parts(); ++rank) {
    session.manifest.shards.push_back(read_shard_entry(in));
  }
  session.stage = Session::Stage::done;
  // A whole job with tables may also replace a snapshot that cannot be read.
  const bool doubtful = session.manifest.tables.empty() || !partition_.catalog().complete();
  const auto look = [&session, doubtful] {
    if (doubtful && session.folder->has_snapshot()) {
      session.replaced = session.folder->read_manifest();
    }
  };
  const auto answer = [this, &session](const Status& outcome) { reply(session, outcome, nothing); };
  run(session, look, [this, &session, answer](const Status& read) {
    const Status verdict = read.ok() ? attempt([&] { check_replaceable(session); }) : read;
    if (verdict.ok()) {
      run(session, [&] { session.folder->commit(session.manifest); }, answer);
    } else {
      answer(verdict);
    }
  });
}

void Snapshots::check_replaceable(const Session& session) const {
  if (!session.replaced) {
    return;
  }
  for (const TableEntry& old : session.replaced->tables) {
    if (session.manifest.tables.empty()) {
      fail(Code::invalid_argument,
           "this job has no tables, and would replace a snapshot that has some, such as \"{}\"; "
           "restore it first, or choose another name",
           old.name);
    }
    partition_.catalog().check_accounted_for(old.name);
  }
}

// A server's rounds of a restore, and of a drop: the sessions that change which tables it has.

void Snapshots::load(Session& session) {
  const auto read = [&session, &budget = partition_.budget(), rank = partition_.part(),
                     servers = partition_.rpc().parts()] {
    session.manifest = session.folder->read_manifest();
    Loader loader(session.manifest, rank, servers, budget);
    session.folder->read_shards(session.manifest, loader);
    session.loaded = loader.take();
  };
  run(session, read, [&](const Status& outcome) {
    reply(session, outcome, [&] {
      check_declarations(session);
      session.stage = Session::Stage::loaded;
      return encode(max_varint_size, [&](Writer& out) { out.fixed(session.manifest.token); });
    });
  });
}

void Snapshots::check_declarations(const Session& session) const {
  for (const TableEntry& saved : session.manifest.tables) {
    if (const Table* table = partition_.catalog().find(saved.name)) {
      std::ignore = table->restored_as(saved.declaration);
    }
  }
}

void Snapshots::install(Session& session, std::uint32_t lineage) {
  reply(session, {}, [&] {
    // Again, since a table may have been declared meanwhile.
    check_declarations(session);
    session.stage = Session::Stage::installed;
    for (std::size_t index = 0; index < session.loaded.size(); ++index) {
      const TableEntry& saved = session.manifest.tables[index];
      Table& table = partition_.catalog().find_or_add({saved.name, saved.declaration});
      table.replace(std::move(session.loaded[index]), lineage);
    }
    return nothing();
  });
}

void Snapshots::publish(Session& session) {
  std::vector<Listing> tables;
  tables.reserve(session.manifest.tables.size());
  for (const TableEntry& saved : session.manifest.tables) {
    tables.push_back({saved.name, partition_.catalog().find(saved.name)->declaration()});
  }
  session.stage = Session::Stage::done;
  partition_.catalog().on_complete();
  notify(session, {.kind = Kind::restored}, encode_listings({}, tables));
}

// Once a worker has acknowledged, none of its requests can reach a new table of this name.
void Snapshots::seal(Session& session) {
  const Status found = attempt([&] {
    if (Table* table = partition_.catalog().find(session.name)) {
      table->lose({Code::invalid_argument,
                   fmt::format("the table \"{}\" is being dropped; if that failed, drop it again",
                               session.name)});
    }
  });
  if (!found.ok()) {
    reply(session, found, nothing);
    return;
  }
  session.stage = Session::Stage::sealed;
  notify(session, {.kind = Kind::dropped, .table = hash_of(session.name)}, {});
}

}  // namespace pushmesh::store

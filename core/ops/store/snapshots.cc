#include "ops/store/snapshots.h"

#include <algorithm>
#include <filesystem>

#include "ops/store/folder.h"
#include "ops/store/server.h"

namespace pushmesh::store {
namespace {

std::vector<std::byte> nothing() { return {}; }

}  // namespace

struct Snapshots::Session {
  /// In the order in which a save, or else a restore, goes through them.
  enum class Stage : std::uint8_t { queued, begun, draining, written, loaded, done, swept };

  Session(const Channel& from, const Head& head, const std::string& directory,
          std::string_view name)
      : worker(from),
        id(head.id),
        saves(head.kind == Kind::save),
        folder(directory, name, released) {}

  const Channel& worker;
  std::uint32_t id;
  bool saves;
  Stage stage = Stage::queued;
  std::atomic<bool> released{false};
  bool working = false;  ///< What follows belongs to the disk's thread meanwhile.

  Folder folder;
  Manifest manifest;
  std::optional<std::pair<ShardEntry, File>> written;
  std::vector<std::shared_ptr<Shard>> loaded;
};

Snapshots::Snapshots(Server& server, const Enter& enter)
    : server_(server),
      directory_(server.mesh().settings().snapshot_dir),
      disk_("pushmesh-disk", enter, server.mesh().settings()) {
  std::error_code error;
  if (const auto absolute = std::filesystem::absolute(directory_, error); !error) {
    directory_ = absolute;
  }
}

Snapshots::~Snapshots() = default;

void Snapshots::on_parcel(std::int32_t rank, const Parcel& parcel) {
  const Channel& worker = server_.peer(rank);
  const Head& head = parcel.head;
  const auto found = std::ranges::find_if(
      sessions_, [&](const auto& each) { return &each->worker == &worker && each->id == head.id; });
  Reader in(parcel.payload.bytes());
  if (!parcel.refusal.ok()) {
    server_.reply(worker, head.id, parcel.refusal);
  } else if (head.kind == Kind::save || head.kind == Kind::restore) {
    sessions_.push_back(std::make_unique<Session>(worker, head, directory_, in.text()));
  } else if (head.kind == Kind::release && found == sessions_.end()) {
    server_.reply(worker, head.id, {});
  } else if (head.kind == Kind::release) {
    (*found)->released = true;
  } else if (found != sessions_.end() && !(*found)->working) {
    on_request(**found, head.kind, in);
  } else {
    fail_malformed("a message about a snapshot is out of place");
  }
  advance();
}

void Snapshots::on_request(Session& session, Kind kind, Reader in) {
  using Stage = Session::Stage;
  if (kind == Kind::write && session.saves && session.stage == Stage::begun) {
    session.manifest.token = in.fixed<std::uint64_t>();
    Gate::Counts cut(server_.peers());
    std::ranges::generate(cut, [&] { return in.varint(); });
    session.stage = Stage::draining;
    server_.gate().aim_at(std::move(cut));
  } else if (kind == Kind::commit && session.stage == Stage::written) {
    commit(session, in);
  } else if (kind == Kind::load && !session.saves && session.stage == Stage::begun) {
    load(session);
  } else if (kind == Kind::install && session.stage == Stage::loaded) {
    install(session);
  } else {
    fail_malformed("a message about a snapshot is out of order");
  }
}

void Snapshots::on_gone(std::int32_t worker) {
  for (const auto& session : sessions_) {
    if (session->worker.id().rank == worker) {
      session->released = true;
    }
  }
  advance();
}

void Snapshots::advance() {
  while (!sessions_.empty() && !sessions_.front()->working) {
    Session& session = *sessions_.front();
    if (session.released) {
      end(session);
    } else if (session.stage == Session::Stage::queued) {
      begin(session);
    } else if (session.stage == Session::Stage::draining && at_cut()) {
      write(session);
    } else {
      return;
    }
  }
}

void Snapshots::begin(Session& session) {
  session.stage = Session::Stage::begun;
  reply(session, {}, [&] {
    const Gate::Counts counts = session.saves ? server_.gate().close() : Gate::Counts();
    return encode(counts.size() * max_varint_size, [&](Writer& out) {
      std::ranges::for_each(counts, [&](std::uint64_t count) { out.varint(count); });
    });
  });
}

bool Snapshots::at_cut() const {
  for (std::int32_t worker = 0; worker < server_.peers(); ++worker) {
    if (server_.gate().short_of_cut(worker) && !server_.gone(worker)) {
      return false;
    }
  }
  return std::ranges::none_of(server_.tables(), &Table::busy);
}

void Snapshots::write(Session& session) {
  std::vector<NamedShard> shards;
  for (const auto& table : server_.tables()) {
    shards.push_back({table->name(), table->shard()});
    session.manifest.tables.push_back(
        {table->name(), table->declaration(), table->shard()->progress()});
  }
  std::ranges::sort(session.manifest.tables, {}, &TableEntry::name);
  session.stage = Session::Stage::written;
  server_.gate().admit_reads();

  const auto copy_rows = [&session, shards, rank = server_.mesh().self().rank] {
    if (rank == 0) {
      session.folder.sweep(session.manifest.token);
    }
    session.written = session.folder.write_shard(session.manifest.token, rank, shards);
  };
  const auto answer = [this, &session](const Status& outcome) {
    reply(session, outcome, [&] { return encode_shard_entry(session.written->first); });
    session.written.reset();
  };
  run(session, copy_rows, [this, &session, answer](const Status& outcome) {
    // Pushes need not wait for the disk.
    server_.gate().open();
    server_.advance_tables();
    if (outcome.ok()) {
      run(session, [&] { session.written->second.sync(); }, answer);
    } else {
      answer(outcome);
    }
  });
}

void Snapshots::commit(Session& session, Reader in) {
  for (std::int32_t rank = 0; rank < server_.mesh().roster().servers; ++rank) {
    session.manifest.shards.push_back(read_shard_entry(in));
  }
  session.stage = Session::Stage::done;
  run(
      session, [&] { session.folder.commit(session.manifest); },
      [&](const Status& outcome) { reply(session, outcome, nothing); });
}

void Snapshots::load(Session& session) {
  const auto read = [&session, &budget = server_.budget(), rank = server_.mesh().self().rank,
                     servers = server_.mesh().roster().servers] {
    session.manifest = session.folder.read_manifest();
    Loader loader(session.manifest, rank, servers, budget);
    session.folder.read_shards(session.manifest, loader);
    session.loaded = loader.take();
  };
  run(session, read, [&](const Status& outcome) {
    reply(session, outcome, [&] {
      check_layouts(session);
      session.stage = Session::Stage::loaded;
      return encode(max_varint_size, [&](Writer& out) { out.fixed(session.manifest.token); });
    });
  });
}

void Snapshots::check_layouts(const Session& session) const {
  for (const TableEntry& saved : session.manifest.tables) {
    if (const Table* table = server_.find(saved.name)) {
      const std::string list = layout_differences(saved.declaration, table->declaration());
      if (!list.empty()) {
        fail(Code::mismatch, "the snapshot has the table \"{}\" with {}", saved.name, list);
      }
    }
  }
}

void Snapshots::install(Session& session) {
  session.stage = Session::Stage::done;
  reply(session, {}, [&] {
    // Again, since a table may have been declared meanwhile.
    check_layouts(session);
    for (std::size_t index = 0; index < session.loaded.size(); ++index) {
      const std::string& name = session.manifest.tables[index].name;
      if (Table* table = server_.find(name)) {
        table->replace(std::move(session.loaded[index]));
      } else {
        server_.add(name, std::move(session.loaded[index]), false);
      }
    }
    return nothing();
  });
}

// Only server 0 removes whole files, since only it knows whether they have become the snapshot.
void Snapshots::end(Session& session) {
  using Stage = Session::Stage;
  server_.gate().open();
  server_.advance_tables();
  const bool wrote = session.saves && session.stage >= Stage::draining;
  if (std::exchange(session.stage, Stage::swept) == Stage::swept) {
    server_.reply(session.worker, session.id, {});
    sessions_.pop_front();
    return;
  }
  const auto tidy = [&session, sweeps = wrote && server_.mesh().self().rank == 0] {
    session.loaded.clear();
    if (sweeps) {
      session.folder.sweep(std::nullopt);
    }
  };
  run(session, tidy, [](const Status&) {});
}

void Snapshots::run(Session& session, const Helper::Work& work, const Helper::Sequel& sequel) {
  session.working = disk_.run(work, [this, &session, sequel](const Status& outcome) {
    session.working = false;
    sequel(outcome);
    advance();
  });
  if (!session.working) {
    sequel(attempt(work));
  }
}

template <typename Make>
void Snapshots::reply(Session& session, Status outcome, const Make& make) {
  Payload answer;
  if (outcome.ok()) {
    outcome = attempt([&] { answer = server_.copy_of(make()); });
  }
  server_.reply(session.worker, session.id, outcome, std::move(answer));
}

}  // namespace pushmesh::store

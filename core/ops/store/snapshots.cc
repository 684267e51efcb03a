#include "ops/store/snapshots.h"

#include <algorithm>
#include <bit>
#include <filesystem>

#include "ops/store/session.h"

namespace pushmesh::store {

Snapshots::Snapshots(Server& server, const Enter& enter)
    : server_(server),
      directory_(server.context().settings().snapshot_dir),
      disk_("pushmesh-disk", enter, server.context().settings()) {
  std::error_code error;
  if (const auto absolute = std::filesystem::absolute(directory_, error); !error) {
    directory_ = absolute;
  }
}

Snapshots::~Snapshots() = default;

void Snapshots::on_delivery(std::int32_t rank, const Message& message) {
  Peer& worker = server_.peer(rank);
  const Head& head = message.head;
  const auto found = std::ranges::find_if(
      sessions_, [&](const auto& each) { return each->worker == &worker && each->id == head.id; });
  Reader in(message.payload.bytes());
  if (head.kind == Kind::acknowledge) {
    while (in.left() != 0) {
      if (Table* table = server_.catalog().find(in.fixed<std::uint64_t>())) {
        table->on_left(rank);
      }
    }
    on_acknowledged(rank, head.id);
  } else if (!message.refusal.ok()) {
    server_.reply(worker, {.id = head.id}, message.refusal);
  } else if (head.kind == Kind::save || head.kind == Kind::restore || head.kind == Kind::drop) {
    sessions_.push_back(std::make_unique<Session>(worker, head, directory_, in.text()));
  } else if (head.kind == Kind::release && found == sessions_.end()) {
    server_.reply(worker, {.id = head.id}, {});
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
    SnapshotFence::Counts cut(server_.peers());
    std::ranges::generate(cut, [&] { return in.varint(); });
    while (in.left() != 0) {
      double& rate = session.rates[in.fixed<std::uint64_t>()];
      check_learning_rate(rate = std::bit_cast<double>(in.fixed<std::uint64_t>()));
    }
    session.stage = Stage::draining;
    server_.fence().aim_at(std::move(cut));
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
    server_.catalog().erase(session.name);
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

// Server 0 holds the lock for the whole job, since a session begins there and it alone removes
// files.
void Snapshots::lock(Session& session) {
  session.stage = Session::Stage::begun;
  if (!session.folder || server_.context().self().rank != 0) {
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
        server_.note(*session.worker, session.id, "another job that uses a snapshot of this name");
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
    server_.catalog().check_whole();
    const SnapshotFence::Counts& counts = server_.fence().close();
    return encode(counts.size() * max_varint_size, [&](Writer& out) {
      std::ranges::for_each(counts, [&](std::uint64_t count) { out.varint(count); });
    });
  });
}

void Snapshots::notify(Session& session, Head head, Bytes payload) {
  head.id = ++notices_;
  for (std::int32_t worker = 0; worker < server_.peers(); ++worker) {
    if (server_.peer(worker).linked() && !server_.peer(worker).gone()) {
      session.unaware.insert(worker);
      server_.send_or_disconnect(worker, head, payload);
    }
  }
  server_.note(*session.worker, session.id, "the other workers to take notice");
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

// Only server 0 removes whole files, since only it knows whether they have become the snapshot.
void Snapshots::end(Session& session) {
  using Stage = Session::Stage;
  session.unaware.clear();
  if (session.stage == Stage::installed) {
    // Other servers may still have the rows of before.
    for (const TableEntry& saved : session.manifest.tables) {
      if (Table* table = server_.catalog().find(hash_of(saved.name))) {
        table->lose({Code::mismatch,
                     fmt::format("the table \"{}\" is lost, since its restoring was cut short; {}",
                                 saved.name, remedy_for_loss)});
      }
    }
  }
  server_.fence().open();
  server_.advance_tables();
  if (std::exchange(session.stage, Stage::swept) == Stage::swept) {
    server_.reply(*session.worker, {.id = session.id}, {});
    sessions_.pop_front();
    return;
  }
  const auto tidy = [&session, sweeps = session.wrote && server_.context().self().rank == 0] {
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

}  // namespace pushmesh::store

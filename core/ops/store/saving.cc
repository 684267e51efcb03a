// A server's rounds of a save.
#include <algorithm>
#include <iterator>

#include "ops/store/session.h"

namespace pushmesh::store {

bool Snapshots::at_cut() const {
  for (std::int32_t worker = 0; worker < server_.peers(); ++worker) {
    if (server_.fence().short_of_cut(worker) && !server_.gone(worker)) {
      return false;
    }
  }
  return std::ranges::none_of(server_.catalog().tables(),
                              [](const auto& entry) { return entry.second->busy(); });
}

void Snapshots::write(Session& session) {
  session.stage = Session::Stage::done;
  if (const Status loss = attempt([&] { server_.catalog().check_whole(); }); !loss.ok()) {
    reply(session, loss, nothing);
    return;
  }
  std::vector<NamedShard> shards;
  std::vector<StepCount> counts;
  for (const auto& [id, table] : server_.catalog().tables()) {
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
  server_.fence().admit_reads();

  const auto copy_rows = [&session, shards, rank = server_.context().self().rank] {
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
    server_.fence().open();
    server_.advance_tables();
    if (outcome.ok()) {
      run(session, [&] { session.written->second.sync(); }, answer);
    } else {
      answer(outcome);
    }
  });
}

void Snapshots::commit(Session& session, Reader in) {
  for (std::int32_t rank = 0; rank < server_.context().roster().servers; ++rank) {
    session.manifest.shards.push_back(read_shard_entry(in));
  }
  session.stage = Session::Stage::done;
  // A whole job with tables may also replace a snapshot that cannot be read.
  const bool doubtful = session.manifest.tables.empty() || !server_.catalog().complete();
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
    server_.catalog().check_accounted_for(old.name);
  }
}

}  // namespace pushmesh::store

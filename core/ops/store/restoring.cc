// A server's rounds of a restore, and of a drop: the sessions that change which tables it has.
#include "ops/store/session.h"

namespace pushmesh::store {

void Snapshots::load(Session& session) {
  const auto read = [&session, &budget = server_.budget(), rank = server_.context().self().rank,
                     servers = server_.context().roster().servers] {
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
    if (const Table* table = server_.catalog().find(saved.name)) {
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
      Table& table = server_.catalog().find_or_add({saved.name, saved.declaration});
      table.replace(std::move(session.loaded[index]), lineage);
    }
    return nothing();
  });
}

void Snapshots::publish(Session& session) {
  std::vector<Listing> tables;
  tables.reserve(session.manifest.tables.size());
  for (const TableEntry& saved : session.manifest.tables) {
    tables.push_back({saved.name, server_.catalog().find(saved.name)->declaration()});
  }
  session.stage = Session::Stage::done;
  server_.catalog().on_restored();
  notify(session, {.kind = Kind::restored}, encode_listings({}, tables));
}

// Once a worker has acknowledged, none of its requests can reach a new table of this name.
void Snapshots::seal(Session& session) {
  const Status found = attempt([&] {
    if (Table* table = server_.catalog().find(session.name)) {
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

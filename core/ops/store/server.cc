#include "ops/store/server.h"

#include <utility>

namespace pushmesh::store {
namespace {

Payload payload_of(std::string_view text) {
  return Payload(as_bytes(text.substr(0, Payload::max_carried)));
}

}  // namespace

Server::Server(Mesh& mesh, const Enter& enter)
    : Endpoint(mesh),
      gate_(peers(),
            [this](Request request) {
              Table& table = *tables_[request.head.table];
              table.accept(std::move(request));
            }),
      snapshots_(*this, enter),
      helper_("pushmesh-store", enter, mesh.settings()) {
  for (std::int32_t rank = 0; rank < peers(); ++rank) {
    gate_.resume(rank, first_change(rank));
    closed_.push_back(peer(rank).gone());
  }
}

void Server::stop() {
  snapshots_.stop();
  helper_.stop();
}

Table* Server::find(const std::string& name) const {
  const auto found = numbers_.find(name);
  return found == numbers_.end() ? nullptr : tables_[found->second].get();
}

void Server::add(const std::string& name, std::shared_ptr<Shard> shard, bool declared) {
  tables_.push_back(std::make_unique<Table>(*this, name, std::move(shard), declared));
  numbers_[name] = static_cast<std::uint32_t>(tables_.size() - 1);
}

void Server::on_parcel(std::int32_t rank, Parcel parcel) {
  const Head head = parcel.head;
  if (head.kind == Kind::open) {
    Payload answer;
    const Status outcome = attempt([&] { answer = open(Reader(parcel.payload.bytes())); });
    reply(peer(rank), head.id, outcome, std::move(answer));
  } else if (head.kind <= Kind::query) {
    Request request{std::move(parcel), rank, &peer(rank)};
    prepare(request);
    gate_.arrive(std::move(request));
    snapshots_.advance();
  } else if (head.kind == Kind::count) {
    gate_.resume(rank, Reader(parcel.payload.bytes()).varint());
    snapshots_.advance();
  } else {
    snapshots_.on_parcel(rank, parcel);
  }
}

Payload Server::open(Reader in) {
  const std::string name(in.text());
  check_table_name(name);
  const bool declares = in.left() != 0;
  const Declaration wanted = declares ? read_declaration(in) : Declaration{};
  if (Table* table = find(name)) {
    table->declare(declares ? &wanted : nullptr);
  } else if (declares) {
    add(name, std::make_shared<Shard>(wanted, mesh().roster().servers, budget()), true);
  } else {
    fail(Code::invalid_argument, "there is no such table; declare it, or restore a snapshot");
  }
  return Payload(encode(max_varint_size + declaration_size, [&](Writer& out) {
    out.varint(numbers_[name]);
    write_declaration(out, find(name)->declaration());
  }));
}

// The room for the answer is found first, so that no push is applied and then refused.
void Server::prepare(Request& request) {
  const Head& head = request.head;
  if (head.table >= tables_.size() || (head.same_keys != 0 && head.pushed != head.pulled)) {
    fail_malformed("a request for a table makes no sense");
  }
  if (!request.refusal.ok()) {
    return;
  }
  const std::uint64_t row = tables_[head.table]->layout().value_bytes;
  if (request.payload.size() != head.payload_size(row)) {
    fail_malformed("a request for a table has the wrong size");
  }
  request.refusal = attempt([&] { request.answer = allocate(head.pulled * row); });
}

void Server::on_gone(std::int32_t rank) {
  if (!mesh().member({Role::worker, rank}).newcomer()) {
    closed_[rank] = peer(rank).left_cleanly();
  }
  advance_tables();
  snapshots_.on_gone(rank);
}

void Server::on_newcomer(std::int32_t rank) {
  gate_.resume(rank, first_change(rank));
  for (const auto& table : tables_) {
    table->on_newcomer(rank);
  }
}

void Server::advance_tables() {
  for (const auto& table : tables_) {
    table->advance();
  }
}

void Server::on_tick() {
  for (const auto& table : tables_) {
    table->report();
  }
}

void Server::reply(const Channel& worker, std::uint32_t id, const Status& outcome, Payload answer) {
  if (worker.gone()) {
    return;
  }
  send(worker.id().rank,
       {.id = id, .kind = Kind::reply, .code = outcome.code(), .lost_worker = outcome.peer().rank},
       outcome.ok() ? std::move(answer) : payload_of(outcome.message()));
}

void Server::note(const Channel& worker, std::uint32_t id, std::string_view awaited) {
  if (!worker.gone()) {
    send(worker.id().rank, {.id = id, .kind = Kind::note}, payload_of(awaited));
  }
}

void Server::discard(std::shared_ptr<Shard> shard) {
  auto holder = std::make_shared<std::shared_ptr<Shard>>(std::move(shard));
  std::ignore = helper_.run([holder] { holder->reset(); }, [](const Status&) {});
}

}  // namespace pushmesh::store

#include "ops/store/server.h"

#include <utility>

namespace pushmesh::store {

Catalog::Catalog(Server& server) : server_(server), replaced_(server.context().self()) {
  const Context& context = server.context();
  const std::uint32_t arrival = context.members().member(context.self()).arrival;
  complete_ = arrival == 0;
  for (std::int32_t worker = 0; worker < server.peers(); ++worker) {
    if (context.members().member({Role::worker, worker}).arrival < arrival &&
        !server.peer(worker).gone()) {
      silent_.insert(worker);
    }
  }
}

Table* Catalog::find(std::uint64_t id) const {
  const auto found = tables_.find(id);
  return found == tables_.end() ? nullptr : found->second.get();
}

Table* Catalog::find(const std::string& name) const {
  Table* table = find(hash_of(name));
  if (table != nullptr && table->name() != name) {
    fail(Code::invalid_argument, "the names \"{}\" and \"{}\" have one hash; choose another", name,
         table->name());
  }
  return table;
}

Table& Catalog::open(const std::string& name, const Declaration* wanted) {
  if (Table* table = find(name)) {
    table->declare(wanted);
    return *table;
  }
  check_accounted_for(name);
  if (wanted == nullptr) {
    fail(Code::invalid_argument, "there is no such table; declare it, or restore a snapshot");
  }
  auto table = std::make_shared<Table>(
      server_, Listing{name, *wanted},
      std::make_shared<Shard>(*wanted, server_.context().roster().servers, server_.budget()));
  return *tables_.emplace(hash_of(name), std::move(table)).first->second;
}

Table& Catalog::find_or_add(const Listing& table) {
  if (Table* found = find(table.name)) {
    return *found;
  }
  auto added = std::make_shared<Table>(server_, table, nullptr);
  added->lose(loss_of(table.name));
  return *tables_.emplace(hash_of(table.name), std::move(added)).first->second;
}

void Catalog::erase(const std::string& name) {
  if (!complete_) {
    dropped_.insert(name);
  }
  tables_.erase(hash_of(name));
}

void Catalog::check_whole() const {
  for (const auto& [id, table] : tables_) {
    table->check_whole();
  }
  if (!complete_ && dropped_.empty()) {
    fail_incomplete();
  }
}

void Catalog::check_accounted_for(const std::string& name) const {
  if (!complete_ && !dropped_.contains(name) && find(name) == nullptr) {
    fail_incomplete();
  }
}

void Catalog::on_hello(std::int32_t worker, const std::vector<Listing>& tables) {
  if (silent_.erase(worker) == 0) {
    fail_malformed("a worker greets a server that is not new to it");
  }
  add_lost(tables);
  founders_heard_ += server_.context().members().member({Role::worker, worker}).newcomer() ? 0 : 1;
  complete_ = complete_ || founders_heard_ == server_.peers();
  answer_surveys();
}

void Catalog::on_survey(std::int32_t worker, Reader in) {
  const std::uint64_t generation = in.varint();
  const auto newest = static_cast<std::int32_t>(in.varint(server_.context().roster().servers - 1));
  if (generation > surveyed_) {
    surveyed_ = generation;
    replaced_ = {Role::server, newest};
    dropped_.clear();
    for (const auto& [id, table] : tables_) {
      table->lose(loss_of(table->name()));
    }
  }
  surveys_[worker] = generation;
  answer_surveys();
}

void Catalog::on_settle(Reader in) {
  if (const std::uint64_t generation = in.varint(); generation > settled_) {
    const bool complete = in.varint(1) != 0;
    add_lost(read_listings(in));
    complete_ = complete_ || complete;
    settled_ = generation;
  }
}

void Catalog::on_gone(std::int32_t worker) {
  surveys_.erase(worker);
  silent_.erase(worker);
  answer_surveys();
}

void Catalog::add_lost(const std::vector<Listing>& tables) {
  for (const Listing& table : tables) {
    find_or_add(table).recall(table);
  }
}

void Catalog::answer_surveys() {
  if (!silent_.empty() || surveys_.empty()) {
    return;
  }
  std::vector<Listing> lost;
  for (const auto& [id, table] : tables_) {
    if (table->lost()) {
      lost.push_back(table->listing());
    }
  }
  for (const auto& [worker, generation] : std::exchange(surveys_, {})) {
    server_.send_or_disconnect(worker, {.kind = Kind::losses},
                               encode_listings({generation, complete_ ? 1U : 0U}, lost));
  }
}

Status Catalog::loss_of(const std::string& name) const {
  return {Code::peer_lost,
          fmt::format("{} has been replaced, and its rows of \"{}\" are lost; {}",
                      to_string(replaced_), name, remedy_for_loss),
          replaced_};
}

void Catalog::fail_incomplete() const {
  throw Error({Code::peer_lost,
               fmt::format("{} has been replaced, and no node is left that knows which tables the "
                           "job had; restore a snapshot, or drop a table to start it afresh",
                           to_string(replaced_)),
               replaced_});
}

namespace {

Status no_table() { return {Code::invalid_argument, "the table has been dropped"}; }

}  // namespace

Server::Server(Context& context, const Enter& enter)
    : Rpc(context),
      catalog_(*this),
      fence_(peers(), [this](Request request) { pass_on(std::move(request)); }),
      snapshots_(*this, enter),
      helper_("pushmesh-store", enter, context.settings()) {
  for (std::int32_t rank = 0; rank < peers(); ++rank) {
    fence_.resume(rank, first_change(rank));
  }
}

void Server::stop() {
  snapshots_.disk().stop();
  helper_.stop();
}

void Server::on_delivery(std::int32_t rank, Message message) {
  const Head head = message.head;
  if (head.kind == Kind::open) {
    open(peer(rank), message);
  } else if (head.kind <= Kind::query) {
    Request request{std::move(message), rank, &peer(rank)};
    prepare(request);
    fence_.arrive(std::move(request));
    snapshots_.advance();
  } else if (head.kind == Kind::invalidate) {
    Table* table = catalog_.find(head.table);
    if (table != nullptr && !table->lost() && table->lineage() == head.lineage) {
      table->lose(status_of(message));
    }
    reply(peer(rank), {.id = head.id}, {});
  } else if (head.kind <= Kind::settle) {
    on_loss_message(rank, message);
  } else {
    snapshots_.on_delivery(rank, message);
  }
}

void Server::on_loss_message(std::int32_t rank, const Message& message) {
  if (!message.refusal.ok()) {
    throw Error(message.refusal);
  }
  Reader in(message.payload.bytes());
  if (message.head.kind == Kind::hello) {
    fence_.resume(rank, in.varint());
    catalog_.on_hello(rank, read_listings(in));
    snapshots_.advance();
  } else if (message.head.kind == Kind::survey) {
    catalog_.on_survey(rank, in);
  } else {
    catalog_.on_settle(in);
  }
}

void Server::open(const Peer& worker, const Message& message) {
  Head head{.id = message.head.id};
  Payload answer;
  const Status outcome = attempt([&] {
    Reader in(message.payload.bytes());
    const std::string name(in.text());
    check_table_name(name);
    const bool declares = in.left() != 0;
    Declaration wanted = declares ? read_stated_declaration(in) : Declaration{};
    wanted.stated |= PUSHMESH_FIELD_WIDTH;
    const Table& table = catalog_.open(name, declares ? &wanted : nullptr);
    head.lineage = table.lineage();
    answer = Payload(encode(stated_declaration_size + 2 * max_varint_size, [&](Writer& out) {
      write_stated_declaration(out, table.declaration());
      out.varint(table.steps());
      out.varint(table.stranded() ? 1 : 0);
    }));
  });
  reply(worker, head, outcome, std::move(answer));
}

// The room for the answer is found first, so that no push is applied and then refused.
void Server::prepare(Request& request) {
  const Head& head = request.head;
  if (head.same_keys != 0 && head.pushed != head.pulled) {
    fail_malformed("a request for a table makes no sense");
  }
  if (!request.refusal.ok()) {
    return;
  }
  const Table* table = catalog_.find(head.table);
  if (table == nullptr) {
    request.refusal = no_table();
    return;
  }
  const std::uint64_t row = table->layout().value_bytes;
  if (request.payload.size() != head.payload_size(row)) {
    fail_malformed("a request for a table has the wrong size");
  }
  request.refusal = attempt([&] {
    table->check_whole();
    request.answer = allocate(head.pulled * row);
  });
}

void Server::pass_on(Request request) {
  if (Table* table = catalog_.find(request.head.table)) {
    table->accept(std::move(request));
  } else {
    reply(*request.from, {.id = request.head.id}, no_table());
  }
}

void Server::on_gone(std::int32_t rank) {
  advance_tables();
  catalog_.on_gone(rank);
  snapshots_.on_gone(rank);
}

void Server::on_newcomer(std::int32_t rank) {
  fence_.resume(rank, first_change(rank));
  for (const auto& [id, table] : catalog_.tables()) {
    table->on_newcomer(rank);
  }
}

void Server::advance_tables() {
  for (const auto& [id, table] : catalog_.tables()) {
    table->advance();
  }
}

void Server::on_tick() {
  for (const auto& [id, table] : catalog_.tables()) {
    table->report();
  }
}

void Server::reply(const Peer& worker, Head head, const Status& outcome, Payload answer) {
  if (worker.gone()) {
    return;
  }
  head.kind = Kind::reply;
  send(worker.id().rank, head_of(outcome, head),
       outcome.ok() ? std::move(answer) : Payload::of_text(outcome.message()));
}

void Server::note(const Peer& worker, std::uint32_t id, std::string_view awaited) {
  if (!worker.gone()) {
    send(worker.id().rank, {.id = id, .kind = Kind::note}, Payload::of_text(awaited));
  }
}

void Server::discard(std::shared_ptr<Shard> shard, bool lost) {
  auto holder = std::make_shared<std::shared_ptr<Shard>>(std::move(shard));
  Helper& thread = lost ? snapshots_.disk() : helper_;
  std::ignore = thread.run([holder] { holder->reset(); }, [](const Status&) {});
}

}  // namespace pushmesh::store

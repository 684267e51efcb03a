#include "ops/store/server.h"

#include <utility>

namespace pushmesh::store {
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
  snapshots_.stop();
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

void Server::discard(std::shared_ptr<Shard> shard) {
  auto holder = std::make_shared<std::shared_ptr<Shard>>(std::move(shard));
  std::ignore = helper_.run([holder] { holder->reset(); }, [](const Status&) {});
}

}  // namespace pushmesh::store

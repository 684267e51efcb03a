#include "ops/store/catalog.h"

#include <utility>

#include "ops/store/server.h"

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

}  // namespace pushmesh::store

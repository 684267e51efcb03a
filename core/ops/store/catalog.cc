#include "ops/store/catalog.h"

#include <utility>

#include "ops/store/partition.h"

namespace pushmesh::store {

Catalog::Catalog(Partition& partition)
    : partition_(partition), replaced_(partition.context().self()) {
  const Context& context = partition.context();
  const std::uint32_t arrival = context.members().member(context.self()).arrival;
  complete_ = arrival == 0;
  for (std::int32_t worker = 0; worker < partition.workers(); ++worker) {
    if (context.members().member({Role::worker, worker}).arrival < arrival &&
        !partition.rpc().worker(worker).gone()) {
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
  TableState state({name, *wanted}, partition_.workers());
  state.shard = std::make_shared<Shard>(*wanted, partition_.rpc().parts(), partition_.budget());
  Table& table = add(std::move(state));
  partition_.replicator().on_changed(table);
  return table;
}

Table& Catalog::add(TableState state) {
  auto table = std::make_shared<Table>(partition_, std::move(state));
  return *tables_.emplace(table->id(), table).first->second;
}

Table& Catalog::find_or_add(const Listing& table) {
  if (Table* found = find(table.name)) {
    return *found;
  }
  Table& added = add({{table.name, table.declaration}, partition_.workers()});
  added.lose(loss_of(table.name));
  return added;
}

void Catalog::erase(const std::string& name) {
  if (!complete_) {
    dropped_.insert(name);
  }
  tables_.erase(hash_of(name));
  partition_.replicator().on_erased(hash_of(name));
}

void Catalog::on_complete() {
  complete_ = true;
  partition_.replicator().on_standing();
}

void Catalog::adopt(std::vector<TableState> tables, Standing standing) {
  complete_ = standing.complete;
  origins_ = standing.origins;
  replaced_ = partition_.other().id();
  fate_ = "has gone";
  for (TableState& table : tables) {
    if (!table.shard && table.loss.ok()) {
      table.loss = loss_of(table.listing.name);
    }
    add(std::move(table));
  }
}

void Catalog::clear() {
  for (const auto& [id, table] : std::exchange(tables_, {})) {
    table->retire();
  }
  surveyed_ = settled_ = origins_ = 0;
  complete_ = false;
  surveys_.clear();
  silent_.clear();
  dropped_.clear();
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
    return;
  }
  add_lost(tables);
  founders_heard_ +=
      partition_.context().members().member({Role::worker, worker}).newcomer() ? 0 : 1;
  complete_ = complete_ || founders_heard_ == partition_.workers();
  answer_surveys();
}

void Catalog::on_survey(std::int32_t worker, Reader in) {
  const std::uint64_t generation = in.varint();
  const auto newest = static_cast<std::int32_t>(in.varint(partition_.rpc().parts() - 1));
  const std::uint64_t origins = in.varint();
  if (generation > surveyed_) {
    const bool all_lost = origins > origins_;
    surveyed_ = generation;
    origins_ = std::max(origins_, origins);
    replaced_ = {Role::server, newest};
    fate_ = all_lost ? "has been replaced" : "has gone";
    dropped_.clear();
    for (const auto& [id, table] : tables_) {
      if (all_lost || table->declaration().copies == 1) {
        table->lose(loss_of(table->name()));
      }
    }
    partition_.replicator().on_standing();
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
    partition_.replicator().on_standing();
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
    partition_.post(partition_.rpc().worker(worker), {.kind = Kind::losses},
                    encode_listings({generation, complete_ ? 1U : 0U}, lost));
  }
}

Status Catalog::loss_of(const std::string& name) const {
  return {Code::peer_lost,
          fmt::format("{} {}, and its rows of \"{}\" are lost; {}", to_string(replaced_), fate_,
                      name, remedy_for_loss),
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

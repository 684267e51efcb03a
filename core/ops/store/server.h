#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "engine/journal.h"
#include "ops/store/helper.h"
#include "ops/store/loss_agreement.h"
#include "ops/store/rpc.h"
#include "ops/store/snapshots.h"
#include "ops/store/table.h"

namespace pushmesh::store {

/// A server's tables, with those that are lost. It is the server's side of a LossAgreement.
class Catalog : Immovable {
 public:
  explicit Catalog(Server& server);

  /// By the hashes of their names.
  [[nodiscard]] const std::map<std::uint64_t, std::shared_ptr<Table>>& tables() const {
    return tables_;
  }
  [[nodiscard]] Table* find(std::uint64_t id) const;
  /// Throws invalid_argument if another name has the same hash.
  [[nodiscard]] Table* find(const std::string& name) const;

  /// Opens the table, or creates it if it is `wanted`. Throws why it cannot.
  Table& open(const std::string& name, const Declaration* wanted);
  /// The table that a snapshot's shard goes to.
  Table& find_or_add(const Listing& table);
  void erase(const std::string& name);

  /// Throws why a snapshot would lack something.
  void check_whole() const;
  /// Whether it has every table of the job, if only as lost.
  [[nodiscard]] bool complete() const { return complete_; }
  /// Throws peer_lost if the job may have had this table, and no node knows of it any more.
  void check_accounted_for(const std::string& name) const;
  /// From now on the job's tables are the snapshot's, and those that are here.
  void on_restored() { complete_ = true; }

  void on_hello(std::int32_t worker, const std::vector<Listing>& tables);
  void on_survey(std::int32_t worker, Reader in);
  void on_settle(Reader in);
  void on_gone(std::int32_t worker);

 private:
  void add_lost(const std::vector<Listing>& tables);
  void answer_surveys();
  [[nodiscard]] Status loss_of(const std::string& name) const;
  [[noreturn]] void fail_incomplete() const;

  Server& server_;
  std::map<std::uint64_t, std::shared_ptr<Table>> tables_;

  std::uint64_t surveyed_ = 0;  ///< Generations.
  std::uint64_t settled_ = 0;
  NodeId replaced_;                                ///< The last server that was.
  std::map<std::int32_t, std::uint64_t> surveys_;  ///< By worker, the generation it asked about.

  /// A new server is, once it hears so from another, or has the tables of all the workers that the
  /// job has ever had.
  bool complete_;
  std::set<std::int32_t> silent_;  ///< Workers from before this server that have yet to say hello.
  std::int32_t founders_heard_ = 0;
  std::set<std::string> dropped_;  ///< While it is not complete.
};

/// The store at a server.
class Server final : public Rpc {
 public:
  Server(Context& context, const Enter& enter);
  ~Server() override { stop(); }

  /// Ends the helper threads, once the context is closed. The caller does not hold the engine's
  /// lock.
  void stop();

  void on_tick() override;

  // The rest is for tables and snapshots.

  Catalog& catalog() { return catalog_; }
  void advance_tables();

  SnapshotFence& fence() { return fence_; }
  Helper& helper() { return helper_; }
  SumClock& clock() { return clock_; }

  /// Whether a snapshot is being written, so that no shard may change.
  [[nodiscard]] bool read_only() const { return fence_.read_only(); }
  /// Whether nothing more of `worker` will reach a table.
  [[nodiscard]] bool gone(std::int32_t worker) const {
    return peer(worker).gone() && !fence_.holds(worker);
  }

  /// Whether the worker that started the job with this rank has closed, and nothing more of it
  /// will.
  [[nodiscard]] bool closed(std::int32_t worker) const {
    return context().members().founder_closed(worker) && (gone(worker) || !peer(worker).gone());
  }

  /// These do nothing if the worker is gone, whoever has its rank now.
  void reply(const Peer& worker, Head head, const Status& outcome, Payload answer = {});
  void note(const Peer& worker, std::uint32_t id, std::string_view awaited);
  void on_table_idle() { snapshots_.advance(); }

  /// Frees `shard` on a helper thread, since unmapping gigabytes takes a while. One that is `lost`
  /// goes before any later restore, which may need its memory.
  void discard(std::shared_ptr<Shard> shard, bool lost = false);

 private:
  void on_delivery(std::int32_t rank, Message message) override;
  void on_gone(std::int32_t rank) override;
  void on_newcomer(std::int32_t rank) override;
  void open(const Peer& worker, const Message& message);
  void prepare(Request& request);
  void pass_on(Request request);
  void on_loss_message(std::int32_t rank, const Message& message);

  SumClock clock_;
  Catalog catalog_;
  SnapshotFence fence_;
  Snapshots snapshots_;
  Helper helper_;
};

}  // namespace pushmesh::store

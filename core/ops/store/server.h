#pragma once

#include <memory>
#include <string_view>

#include "engine/journal.h"
#include "ops/store/catalog.h"
#include "ops/store/helper.h"
#include "ops/store/rpc.h"
#include "ops/store/snapshots.h"
#include "ops/store/table.h"

namespace pushmesh::store {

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

  /// Frees `shard` on the helper thread, since unmapping gigabytes takes a while.
  void discard(std::shared_ptr<Shard> shard);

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

#pragma once

#include <list>

#include "engine/journal.h"
#include "ops/store/partition.h"
#include "ops/store/rpc.h"

namespace pushmesh::store {

/// The store at a server: its own part of the tables, and the part that it backs up. A server of a
/// spare rank has neither.
class Server final : public Rpc {
 public:
  Server(Context& context, const Enter& enter);
  ~Server() override { stop(); }

  /// Ends the helper threads, once the context is closed. The caller does not hold the engine's
  /// lock.
  void stop();

  void on_tick() override;
  void on_draining(Peer& /*server*/) override { on_tick(); }
  [[nodiscard]] bool busy_with(const Peer& worker) const override;
  [[nodiscard]] Status objection_to_drain() const override;

  SumClock& clock() { return clock_; }
  /// Throws unless this server is one of the part's two.
  Partition& partition(std::int32_t part);

 private:
  void on_delivery(Peer& from, Message message) override;
  void on_gone(Peer& peer) override;
  void on_newcomer(Peer& peer) override;

  SumClock clock_;
  std::list<Partition> partitions_;
  bool drain_held_ = false;  ///< That has been logged.
};

}  // namespace pushmesh::store

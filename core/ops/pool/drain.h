#pragma once

#include <vector>

#include "engine/context.h"

namespace pushmesh::pool {

/// A server's side of leaving the pool.
class Drain final : public Protocol {
 public:
  /// `context` has assembled.
  explicit Drain(Context& context);

  /// Tells the workers, unless that has been done. Throws if leaving would lose something.
  void begin();
  /// Follows begin(). Whether closing the server would now fail nothing.
  [[nodiscard]] bool complete() const;

  void on_message(Peer& from, std::uint8_t type, Reader body) override;
  void on_departure(Peer& peer) override;
  void on_arrival(Peer& peer) override;
  void add_waits(Time now, monitor::Report& report) const override;

 private:
  void release(const Peer& worker);

  Context& context_;
  Time began_ = never;
  std::vector<bool> awaited_;  ///< By rank, the workers that have yet to release this server.
};

}  // namespace pushmesh::pool

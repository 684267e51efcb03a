#pragma once

#include <span>
#include <string>
#include <vector>

#include "engine/context.h"
#include "pushmesh/collective.h"

namespace pushmesh::pool {

class ServerPool;

/// One call of watch_servers.
class Watch final : public Operation {
 public:
  /// `known` is ascending.
  Watch(ServerPool& pool, std::vector<std::int32_t> known, const Submission& submission);

  /// Null unless it has succeeded.
  [[nodiscard]] const pushmesh_result* result() const { return succeeded() ? &result_ : nullptr; }
  [[nodiscard]] std::string awaited() const override { return "a server to come or go"; }
  [[nodiscard]] bool logs_stall() const override { return false; }
  [[nodiscard]] bool logs_failure() const override { return false; }
  void recycle() noexcept override { delete this; }

  /// Ends it if `live` is news, or if this worker has been expelled.
  void compare(const std::vector<std::int32_t>& live);

 private:
  void proceed() override {}
  void abort() override;

  ServerPool& pool_;
  std::vector<std::int32_t> known_;
  std::vector<std::int64_t> ranks_;
  pushmesh_result result_{};
};

/// A worker's view of the live servers, and its side of their draining.
class ServerPool final : public Protocol {
 public:
  /// `context` has assembled.
  explicit ServerPool(Context& context);

  /// Ascending.
  [[nodiscard]] std::vector<std::int32_t> ranks() const;
  /// 0 unless a live server has `rank`.
  [[nodiscard]] std::uint64_t incarnation(std::int32_t rank) const;
  /// The caller recycles the operation once it has ended.
  Operation& watch(std::span<const std::int32_t> known, Submission submission);

  void on_message(Peer& from, std::uint8_t type, Reader body) override;
  void on_departure(Peer& peer) override { on_change(peer); }
  void on_arrival(Peer& peer) override { on_change(peer); }
  void on_draining(Peer& server) override { on_change(server); }
  void on_contact() override { tell_watches(); }
  void on_tick() override;

 private:
  friend class Watch;

  /// A server that this worker has yet to release.
  struct Draining {
    PeerRef server;
    Time grace_ends;
  };

  void on_change(const Peer& peer);
  void tell_watches();

  Context& context_;
  std::vector<Watch*> watches_;
  std::vector<Draining> draining_;
};

}  // namespace pushmesh::pool

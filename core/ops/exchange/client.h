#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <memory>
#include <span>
#include <vector>

#include "base/id_table.h"
#include "base/priority_queue.h"
#include "base/recycling.h"
#include "engine/operation.h"
#include "ops/exchange/call.h"

namespace pushmesh::exchange {

/// Requests to one or more servers, as one operation.
class PushPull final : public Operation {
 public:
  explicit PushPull(Client& client);

  /// Throws if an argument is bad.
  void bind(std::span<const pushmesh_exchange> exchanges, const Submission& submission);
  /// Follows bind(). If it throws, it has sent nothing.
  void start(const Submission& submission, bool traced);
  /// Binds it, after which Operation::prepared starts it.
  void prepare(std::span<const pushmesh_exchange> exchanges, const Submission& submission,
               const std::atomic<bool>& traced);

  /// Null unless the operation has succeeded and has such a call.
  [[nodiscard]] const pushmesh_reply* reply(std::size_t index) const;

  [[nodiscard]] std::string awaited() const override;
  [[nodiscard]] std::vector<NodeId> awaited_nodes() const override;
  void recycle() noexcept override;

  /// A server said no. The other calls go on, since their servers may be waiting for a full batch.
  void call_failed(const Status& cause) { note_failure(cause); }
  /// A server is gone, which is reported at once.
  void call_lost(const Status& cause);
  void call_ended(std::uint32_t paths);

 private:
  class PreparedCalls;

  void refuse();
  void end_traces();
  void proceed() override;
  void abort() override;
  void force() override;

  Client& client_;
  ReusedVector<std::unique_ptr<Call>> calls_;
  const Peer* lost_ = nullptr;  ///< A server that bind() has found out of service.
  std::size_t unfinished_ = 0;
};

/// What a worker keeps for one server.
struct ServerState {
  /// The number of the last request that pushed `key`. Keys share entries, which only makes the
  /// worker release an offer that it could have used.
  std::uint64_t& last_push(std::uint64_t key) {
    return last_pushes[(key * 0x9e3779b97f4a7c15) >> 56];
  }
  bool pushed_since(std::span<const std::uint64_t> keys, std::uint64_t request) {
    return std::ranges::any_of(keys, [&](std::uint64_t key) { return last_push(key) >= request; });
  }

  CreditWindow window;
  PriorityQueue<Call, HigherPriority> queued;
  SentSchemas schemas;
  std::uint64_t requests_sent = 0;
  std::array<std::uint64_t, 256> last_pushes{};
};

/// A worker's side of the exchange: sends calls as credit allows, and routes what comes back.
class Client final : public Protocol {
 public:
  /// `context` has assembled.
  explicit Client(Context& context);

  /// The caller recycles the operation once it has ended.
  PushPull& submit(std::span<const pushmesh_exchange> exchanges, const Submission& submission,
                   bool traced);
  /// The same checks, after which Operation::prepared starts it.
  PushPull& prepare(std::span<const pushmesh_exchange> exchanges, const Submission& submission,
                    const std::atomic<bool>& traced);

  void on_message(Peer& from, std::uint8_t type, Reader body) override;
  void on_departure(Peer& peer) override;
  void on_arrival(Peer& peer) override;
  void on_room(Peer& peer) override;
  [[nodiscard]] bool busy_with(const Peer& server) const override {
    return !servers_[server.id().rank].queued.empty();
  }

  // For calls and operations.
  [[nodiscard]] Context& context() const { return context_; }
  ServerState& state_of(const Peer& server) { return servers_[server.id().rank]; }
  std::uint32_t remember(Call& call) { return sent_.insert(&call); }
  void withdraw(Call& call);
  void send_queued(Peer& server);
  void forget(std::uint32_t id) { sent_.erase(id); }
  void take_back(std::unique_ptr<PushPull> operation, bool bulky) noexcept {
    spares_.give(std::move(operation), bulky);
  }

 private:
  Context& context_;
  std::vector<ServerState> servers_;
  IdTable<Call*> sent_;
  ObjectPool<PushPull> spares_;
};

}  // namespace pushmesh::exchange

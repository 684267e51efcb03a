#pragma once

#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "base/id_table.h"
#include "base/recycling.h"
#include "engine/context.h"
#include "engine/credits.h"
#include "ops/exchange/offers.h"
#include "ops/exchange/push_pull.h"

namespace pushmesh::exchange {

/// A worker's side of the exchange: sends calls as credit allows, and routes what comes back.
class Client final : public Protocol {
 public:
  /// `context` has assembled.
  explicit Client(Context& context);

  /// The caller recycles the operation once it has ended.
  PushPull& submit(std::span<const pushmesh_exchange> exchanges, const Submission& submission,
                   bool traced);

  PushPull& prepare(std::span<const pushmesh_exchange> exchanges, const Submission& submission,
                    const std::atomic<bool>& traced);

  void on_message(Peer& from, std::uint8_t type, Reader& body) override;
  void on_departure(Peer& peer) override;
  void on_arrival(Peer& peer) override;
  void on_room(Peer& peer) override;

  // For calls and operations.

  [[nodiscard]] Context& context() const { return context_; }
  void enqueue(Call& call);
  void withdraw(Call& call);
  void send_queued(Peer& server);
  void forget(const Peer& server, std::uint32_t id) {
    sent_.erase(id);
    state_of(server).offers.on_call_ended(
        id);  // Ids are unique, whichever server has the state by now.
  }
  void take_back(std::unique_ptr<PushPull> operation, bool bulky) noexcept {
    spares_.give(std::move(operation), bulky);
  }

 private:
  struct ServerState {
    Window window;
    Offers offers;
    std::deque<Call*> queued;  ///< Highest priority first, then oldest first.
  };

  ServerState& state_of(const Peer& server) {
    return servers_[static_cast<std::size_t>(server.id().rank)];
  }
  static bool can_send(const ServerState& state_of, Call& call);
  static void send(ServerState& state_of, Call& call, std::uint32_t id);
  Call* find(const Peer& server, Reader& body);

  Context& context_;
  std::vector<ServerState> servers_;
  IdTable<Call*> sent_;
  ObjectPool<PushPull> spares_;
};

}  // namespace pushmesh::exchange

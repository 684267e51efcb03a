#pragma once

#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "base/id_table.h"
#include "base/recycling.h"
#include "engine/credits.h"
#include "engine/mesh.h"
#include "ops/exchange/offers.h"
#include "ops/exchange/push_pull.h"

namespace pushmesh::exchange {

/// A worker's side of the exchange: sends calls as credit allows, and routes what comes back.
class Client final : public Protocol {
 public:
  /// `mesh` has assembled.
  explicit Client(Mesh& mesh);

  /// The caller recycles the operation once it has ended.
  PushPull& submit(std::span<const pushmesh_exchange> exchanges, const Submission& submission,
                   bool traced);

  PushPull& prepare(std::span<const pushmesh_exchange> exchanges, const Submission& submission,
                    const std::atomic<bool>& traced);

  void on_message(Channel& from, std::uint8_t type, Reader& body) override;
  void on_departure(Channel& peer) override;
  void on_arrival(Channel& peer) override;
  void on_room(Channel& peer) override;

  // For calls and operations.

  [[nodiscard]] Mesh& mesh() const { return mesh_; }
  void enqueue(Call& call);
  void withdraw(Call& call);
  void send_queued(Channel& server);
  void forget(const Channel& server, std::uint32_t id) {
    sent_.erase(id);
    lane(server).offers.on_call_ended(id);  // Ids are unique, whichever server has the lane by now.
  }
  void take_back(std::unique_ptr<PushPull> operation, bool bulky) noexcept {
    spares_.give(std::move(operation), bulky);
  }

 private:
  struct Lane {
    Window window;
    Offers offers;
    std::deque<Call*> queued;  ///< Highest priority first, then oldest first.
  };

  Lane& lane(const Channel& server) { return lanes_[static_cast<std::size_t>(server.id().rank)]; }
  static bool can_send(const Lane& lane, Call& call);
  static void send(Lane& lane, Call& call, std::uint32_t id);
  Call* find(const Channel& server, Reader& body);

  Mesh& mesh_;
  std::vector<Lane> lanes_;
  IdTable<Call*> sent_;
  Spares<PushPull> spares_;
};

}  // namespace pushmesh::exchange

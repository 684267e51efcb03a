#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "base/recycling.h"
#include "engine/operation.h"
#include "engine/peer.h"
#include "memory/budget.h"
#include "memory/heap.h"
#include "ops/exchange/slots.h"
#include "pushmesh/server.h"
#include "wire/tensor_codec.h"

namespace pushmesh::exchange {

class Response;
class Server;

/// How much the application needs a request that has not been given room yet.
enum class Demand : std::uint8_t { none, if_room, required };

/// One request, from the server's side. This is its data; Server and Intake move it along.
struct Request final : Task, Immovable {
  enum class Stage : std::uint8_t {
    arriving,   ///< Waiting for its slots, for room, or for its bytes.
    ready,      ///< Waiting for the application.
    delivered,  ///< Waiting for an answer.
    answering,
    dropping,  ///< Never to be delivered, but bytes that were on their way must land first.
    over,
  };

  struct Push {
    CheckedLayout layout;
    Buffer place;  ///< Where its bytes are, or will land. `data` is null until that is decided.
    bool eager = false;
    Block block;
    Slot* slot = nullptr;
    DeviceWork copy;
    const DeviceMemory* copier = nullptr;  ///< The device that was given `copy`.
  };

  struct Pull {
    CheckedLayout layout;
    std::optional<Region> region;  ///< None if the reply is to carry it.
  };

  explicit Request(Server& owner) : server(owner) {}
  ~Request() = default;

  /// Reads a request message. Throws if it is malformed.
  void read(Peer& from, Reader body);

  [[nodiscard]] bool bulky() const;
  [[nodiscard]] bool traced() const;
  /// The bytes of the pool that a grant would take, once it is bound.
  [[nodiscard]] std::uint64_t room_needed() const;
  /// Whether a copy to a device is still running. If so, the request will be advanced again.
  bool copying();
  void advance() override;

  Server& server;
  PeerRef worker;
  std::uint32_t id = 0;
  std::uint8_t flags = 0;
  Stage stage = Stage::over;
  Demand demand = Demand::none;
  bool bound = false;       ///< It holds all its slots.
  bool granted = false;     ///< The worker knows where to write, or has nothing to write.
  bool abandoned = false;   ///< The worker has cancelled it, or is gone.
  bool lent = false;        ///< The application has a handle.
  bool replied = false;     ///< The worker has had its one reply.
  bool large = false;       ///< Some tensor is not carried.
  std::uint64_t offer = 0;  ///< The one that it uses, or 0.
  std::uint64_t arrival = 0;
  Time since;               ///< When it came, to within a tick.
  std::uint32_t paths = 0;  ///< A union of the pushmesh_path that its pushes took.
  std::uint64_t credit = 0;
  std::uint64_t expected = 0;            ///< Push bytes that must land.
  Charge charge;                         ///< For the blocks of the pushes that are not carried.
  std::size_t position = 0;              ///< Among its worker's unanswered requests.
  std::array<std::uint64_t, 4> trace{};  ///< Received, dispatched, response start, response sent.
  Response* response = nullptr;
  std::shared_ptr<Engine> holder;  ///< Keeps the node alive while the application has a handle.

  pushmesh_request_info info{};
  ReusedVector<Push> pushes;
  ReusedVector<Pull> pulls;
  std::vector<Tensor> tensors;  ///< The pushes, then the pulls.
  std::vector<std::uint64_t> keys;
  std::vector<std::byte> storage;  ///< The metadata and the carried pushes.
  RecvRequest recv{*this};
};

/// Whether `a` is delivered before `b`, other things being equal.
inline bool precedes(const Request* a, const Request* b) {
  return a->info.priority != b->info.priority ? a->info.priority > b->info.priority
                                              : a->arrival < b->arrival;
}

}  // namespace pushmesh::exchange

#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "base/recycling.h"
#include "engine/context.h"
#include "ops/exchange/request.h"

namespace pushmesh::exchange {

/// The memory that a server has set aside behind its offers to workers; see messages.h.
class Reservations {
 public:
  struct Reservation final : Task, Immovable {
    struct Place {
      std::uint64_t key = 0;
      Buffer buffer;
      Block block;
      Slot* slot = nullptr;
    };

    ~Reservation() = default;
    /// Bytes may land before their request arrives. They are counted, and that is all.
    void advance() override {}

    [[nodiscard]] std::size_t bound() const;
    void write(Writer& out, std::uint64_t requests_seen) const;

    std::uint64_t id = 0;
    PeerRef worker;
    Charge charge;
    bool exclusive = false;
    bool recalled = false;
    ReusedVector<Place> places;
    RecvRequest recv{*this};
  };

  Reservations(Context& context, Heap& pool);

  /// Sets aside places like those of the large pushes of `answered`, with no more than `room` bytes
  /// from the pool. Null if that is not possible, or not worth it.
  const Reservation* make(const Request& answered, std::uint64_t room);

  /// Gives the places to `request`, which has just been read. Throws if they do not fit it.
  void redeem(std::uint64_t id, Request& request);

  void on_decline(const Peer& worker, std::uint64_t id);
  void on_departure(const Peer& worker);

  /// Asks for the slots that were cut from the tensor at `origin`. Returns whether all are back.
  bool recall(const std::byte* origin);
  /// The bytes of the pool that all offers hold.
  [[nodiscard]] std::uint64_t pooled() const { return pooled_; }
  /// Asks for those bytes.
  void recall_pooled();
  /// The workers that have yet to answer a recall.
  [[nodiscard]] std::vector<NodeId> recalled_from() const;

 private:
  using List = std::vector<std::unique_ptr<Reservation>>;

  List& list_of(const Peer& worker) { return lists_[static_cast<std::size_t>(worker.id().rank)]; }
  List::iterator find(const Peer& worker, std::uint64_t id);
  static void send_recall(Reservation& reservation);
  void discard(List& list, List::iterator entry);

  Context& context_;
  Heap& pool_;
  std::vector<List> lists_;
  std::uint64_t last_id_ = 0;
  std::uint64_t pooled_ = 0;
  ObjectPool<Reservation> spares_;
};

}  // namespace pushmesh::exchange

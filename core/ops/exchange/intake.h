#pragma once

#include <cstdint>
#include <vector>

#include "engine/context.h"
#include "ops/exchange/request.h"
#include "ops/exchange/slots.h"

namespace pushmesh::exchange {

/// Finds memory for arriving requests, in a registered slot or in the heap, and brings them to
/// `ready`. A push that nobody has asked for is fetched only within the `prefetch` option, and
/// none beyond the node's budget.
class Intake {
 public:
  struct Refusal {
    Request* request;
    Status why;
  };

  explicit Intake(Context& context);

  Slots& slots() { return slots_; }
  /// Where pushes without a slot go.
  [[nodiscard]] Heap& heap() const { return context_.memory().heap_of(device_); }

  /// Takes a new request, or one whose slots must be looked up again.
  void add(Request& request);
  void remove(Request& request);

  /// Counts the blocks that a request has from an offer.
  void adopt_blocks(const Request& request);
  /// How much of the pool all offers together may hold.
  [[nodiscard]] std::uint64_t room_for_offers() const;
  [[nodiscard]] bool waits_for_slots(const Peer& worker) const;

  /// Gives room to all that can have it, and appends those that never can.
  void run(std::vector<Refusal>& refusals);
  /// Something has changed that could let a request go on.
  void stir() { stirred_ = !arriving_.empty(); }
  [[nodiscard]] bool stirred() const { return stirred_; }

  void on_delivery(const Request& request);
  void free_slots(Request& request);
  void free_blocks(Request& request, bool delivered);

 private:
  struct Wanted {
    Request::Push* push;
    Slot* slot;
  };

  [[nodiscard]] bool must_queue_behind_others(const Request& request) const;
  [[nodiscard]] std::uint64_t prefetch_limit() const;
  void advance(Request& request);
  void bind(Request& request);
  void grant(Request& request);
  void send_grant(Request& request);
  void allocate_for_eager(Request& request);
  void place(Request& request);
  void make_ready(Request& request);

  Context& context_;
  Slots slots_;
  DeviceMemory* device_;
  Budget& budget_;
  std::uint64_t unread_ = 0;        ///< Bytes charged to requests that have not been delivered.
  std::vector<Request*> arriving_;  ///< In order of delivery.
  std::vector<const Request*> unbound_;
  std::vector<Wanted> wanted_;
  bool stirred_ = false;
  bool short_of_room_ = false;  ///< A request waits for room that later ones must not take.
};

}  // namespace pushmesh::exchange

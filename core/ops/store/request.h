#pragma once

#include <bit>
#include <cstdint>

#include "engine/peer.h"
#include "ops/store/payload.h"
#include "ops/store/shard.h"

namespace pushmesh::store {

/// A message for a table, whose payload has the size that its head implies unless it was refused.
struct Request : Message {
  std::int32_t worker = 0;
  PeerRef from;
  Payload answer;        ///< Room for the rows to pull.
  Charge backlog;        ///< For small payloads, once many requests are waiting.
  bool stepped = false;  ///< A push has had its step.
  bool applied = false;  ///< It has changed the table.

  [[nodiscard]] Batch batch() const {
    return {keys().first(head.pushed), payload.bytes().data() + keys().size_bytes()};
  }
  [[nodiscard]] Keys pulled() const { return keys().last(head.pulled); }
  /// Charges for the payloads that are too small to have their own charges, or else refuses.
  void charge_backlog(Budget& budget) {
    const auto small = [](const Payload& each) {
      return each.size() <= Payload::max_eager ? each.size() : 0;
    };
    refusal = attempt([&] { backlog = Charge(budget, small(payload) + small(answer)); });
    if (!refusal.ok()) {
      payload = {};
      answer = {};
    }
  }

  [[nodiscard]] double learning_rate() const { return std::bit_cast<double>(head.learning_rate); }

 private:
  [[nodiscard]] Keys keys() const {
    return {reinterpret_cast<const Key*>(payload.bytes().data()), head.key_count()};
  }
};

}  // namespace pushmesh::store

#pragma once

#include <cstddef>
#include <cstdint>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/node_id.h"
#include "ops/collective/messages.h"

namespace pushmesh::collective {

struct IndexEntry {
  enum class State : std::uint8_t { absent, listed, hashed };

  State state = State::absent;
  std::size_t position = 0;  ///< While it is listed.
};

/// Finds what a node's ticket belongs to. Only failures and rolls ask, so items are merely listed
/// when they are added, and are hashed at the next question.
///
/// An item has an `IndexEntry index_entry`, and `for_each_ticket(visit)` calls `visit(owner,
/// ticket)`, where the owner is a node or a series. Its tickets do not change while it is in the
/// index, except from 0.
template <typename Item>
class TicketIndex {
 public:
  void add(Item& item) {
    unhashed_.push_back(&item);
    item.index_entry = {IndexEntry::State::listed, unhashed_.size() - 1};
  }

  /// Does nothing if it is not in the index.
  void remove(Item& item) noexcept {
    const IndexEntry entry = std::exchange(item.index_entry, {});
    if (entry.state == IndexEntry::State::absent) {
      return;
    }
    if (entry.state == IndexEntry::State::listed) {
      Item* last = unhashed_.back();
      unhashed_.pop_back();
      if (last != &item) {
        last->index_entry.position = entry.position;
        unhashed_[entry.position] = last;
      }
    }
    if (!hashed_.empty()) {
      item.for_each_ticket([&](std::int32_t node, Ticket ticket) {
        if (const auto found = hashed_.find(key_of(node, ticket));
            found != hashed_.end() && found->second == &item) {
          hashed_.erase(found);
        }
      });
    }
  }

  /// Null if there is none.
  Item* find(std::int32_t node, Ticket ticket) {
    for (; !unhashed_.empty(); unhashed_.pop_back()) {
      hash(*unhashed_.back());
      unhashed_.back()->index_entry.state = IndexEntry::State::hashed;
    }
    const auto found = hashed_.find(key_of(node, ticket));
    return found == hashed_.end() ? nullptr : found->second;
  }

  /// Forgets all items, which must not be removed afterwards.
  void clear() {
    unhashed_.clear();
    hashed_.clear();
  }

 private:
  static std::uint64_t key_of(std::int32_t node, Ticket ticket) {
    return static_cast<std::uint64_t>(node) << 32 | ticket;
  }

  void hash(Item& item) {
    item.for_each_ticket([&](std::int32_t node, Ticket ticket) {
      if (ticket != 0) {
        hashed_.insert_or_assign(key_of(node, ticket), &item);
      }
    });
  }

  std::vector<Item*> unhashed_;
  std::unordered_map<std::uint64_t, Item*> hashed_;
};

}  // namespace pushmesh::collective

#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "ops/collective/summary.h"

namespace pushmesh::collective {

/// The calls of all members, read from their last summary. Every party that reads it finds the
/// same mismatch, in the same words, or makes its part of the same plan.
struct Agreement {
  /// A server with one card to itself has this weight.
  static constexpr std::uint8_t card_weight = 8;

  /// Returns ok, or a mismatch with both sides' values. Throws if `total` is malformed.
  Status read(const Group& members, const Summary& total);
  /// For an alltoall, finds the rows that concern `self`. `near` is the summary of its host.
  void read_rows(int self, std::span<const std::uint64_t> splits, const Summary& total,
                 const Summary& near);

  [[nodiscard]] int size() const { return group->size(); }
  /// The rows that go from one member to another in a call that joins rows. For an alltoall they
  /// are known only if this node sends, relays or receives them, and are 0 otherwise.
  [[nodiscard]] std::uint64_t rows(int from, int to) const;
  [[nodiscard]] std::uint64_t row_bytes() const { return call.bytes_of(call.row_length()); }

  const Group* group = nullptr;
  Description call;  ///< The first caller's.
  int leader = 0;    ///< The first caller.
  int root = -1;
  bool on_device = false;
  std::vector<Entry> entries;  ///< By member; empty for a call that needs none.
  /// By rank, how much of an allreduce a server can take; 0 if it is to take none.
  std::vector<std::uint8_t> servers;
  /// Those of an alltoall, without data, ordered by destination and then by source.
  std::vector<Piece> pieces;
};

}  // namespace pushmesh::collective

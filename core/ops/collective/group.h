#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "wire/codec.h"

namespace pushmesh::collective {

/// Workers that call collectives together. A member's index is its place in `ranks`.
struct Group {
  /// The workers that assembled the team. The id of an epoch's workers is 0.
  static std::shared_ptr<const Group> everyone(std::int32_t workers);

  /// Throws invalid_argument unless `ranks` are different workers.
  static std::shared_ptr<const Group> create(std::span<const std::int32_t> ranks,
                                             std::string_view name, std::int32_t workers);

  /// Reads what write_ranks() wrote.
  static std::shared_ptr<const Group> read(Reader& in, std::uint64_t id, std::int32_t workers);
  void write_ranks(Writer& out) const;
  [[nodiscard]] std::size_t bound() const { return (ranks.size() + 1) * max_varint_size; }

  [[nodiscard]] int size() const { return static_cast<int>(ranks.size()); }
  /// -1 for a worker that is not a member.
  [[nodiscard]] int index_of(std::int32_t rank) const;

  /// In a small group every member is a coordinator and decides for itself, which saves a trip.
  [[nodiscard]] std::span<const std::int32_t> coordinators() const {
    constexpr std::size_t small = 8;
    return std::span(ranks).first(ranks.size() <= small ? ranks.size() : 1);
  }
  [[nodiscard]] bool has_one_coordinator() const { return coordinators().size() < ranks.size(); }

  std::uint64_t id = 0;
  std::vector<std::int32_t> ranks;
  /// How many collectives this node has called since it last joined, and in which epoch.
  mutable std::uint64_t calls = 0;
  mutable std::uint32_t epoch = 0;
};

}  // namespace pushmesh::collective

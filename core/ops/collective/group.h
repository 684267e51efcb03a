#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "pushmesh/node.h"
#include "wire/codec.h"

namespace pushmesh::collective {

enum class Scope : std::uint8_t {
  workers = PUSHMESH_SCOPE_WORKERS,
  servers = PUSHMESH_SCOPE_SERVERS,
  all = PUSHMESH_SCOPE_ALL,
};

/// Nodes that call collectives together. A member's index is its place in `ranks`. Only the group
/// of a Scope can hold servers, whose entries there are their Membership::index_of().
struct Group {
  /// The id of the groups that every node knows: the epoch's workers, and those of barriers.
  static constexpr std::uint64_t standing_id = 0;

  /// Throws invalid_argument unless `ranks` are different workers.
  static std::shared_ptr<const Group> create(std::span<const std::int32_t> ranks,
                                             std::string_view name, std::int32_t workers);

  /// Reads the `runs` of another node's group.
  static std::shared_ptr<const Group> read(Bytes runs, std::uint64_t id, std::int32_t workers);
  static std::shared_ptr<const Group> create_standing(std::vector<std::int32_t> ranks);

  [[nodiscard]] int size() const { return static_cast<int>(ranks.size()); }
  /// -1 for a worker that is not a member.
  [[nodiscard]] int index_of(std::int32_t rank) const;

  [[nodiscard]] bool standing() const { return id == standing_id; }

  std::uint64_t id = 0;
  std::vector<std::int32_t> ranks;
  /// The ranks as they travel: for each run of evenly spaced ones its first, stride and length.
  std::vector<std::byte> runs;
  /// How many collectives this node has called since it last joined, and in which epoch.
  mutable std::uint64_t calls = 0;
  mutable std::uint32_t epoch = 0;
};

}  // namespace pushmesh::collective

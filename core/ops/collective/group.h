#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "engine/membership.h"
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
  /// Ids below this are of groups that every node knows: 0 is the epoch's workers, and the others
  /// are those of the barriers of each Scope.
  static constexpr std::uint64_t first_named = 4;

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

  [[nodiscard]] bool standing() const { return id < first_named; }
  /// Its calls are barriers, which match only each other and are withdrawn if they fail.
  [[nodiscard]] bool scoped() const { return id != 0 && standing(); }
  /// Why a barrier with servers can never be passed again, or ok.
  [[nodiscard]] Status disruption(const Membership& members) const;

  /// In a small group every member is a coordinator and decides for itself, which saves a trip.
  [[nodiscard]] std::span<const std::int32_t> coordinators() const {
    constexpr std::size_t small = 8;
    return std::span(ranks).first(ranks.size() <= small && !scoped() ? ranks.size() : 1);
  }
  [[nodiscard]] bool has_one_coordinator() const { return coordinators().size() < ranks.size(); }

  std::uint64_t id = 0;
  std::vector<std::int32_t> ranks;
  /// How many collectives this node has called since it last joined, and in which epoch.
  mutable std::uint64_t calls = 0;
  mutable std::uint32_t epoch = 0;
  /// Releases from its barriers that crossed a withdrawal. The others have passed, so a retry does.
  mutable std::size_t passes = 0;
};

/// The groups that every node knows, by id. One that this node cannot be in is null.
class StandingGroups {
 public:
  explicit StandingGroups(const Membership& members);

  /// Those of workers are made anew.
  void enter_epoch(const Membership& members);
  const std::shared_ptr<const Group>& operator[](std::uint64_t id) const { return groups_[id]; }

 private:
  std::array<std::shared_ptr<const Group>, Group::first_named> groups_;
};

}  // namespace pushmesh::collective

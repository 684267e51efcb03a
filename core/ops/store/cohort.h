// Who takes part in the steps of synchronous and bounded tables.
#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>
#include <vector>

#include "base/node_id.h"
#include "base/settings.h"
#include "base/status.h"
#include "wire/codec.h"

namespace pushmesh::store {

/// One of the workers that have had a rank.
struct WorkerId {
  /// A worker numbers its changes from here on, so counts never go back when it is replaced.
  [[nodiscard]] std::uint64_t first_change() const { return std::uint64_t{arrival} << 40; }
  static WorkerId of_change(std::int32_t rank, std::uint64_t change) {
    return {rank, static_cast<std::uint32_t>(change >> 40)};
  }
  [[nodiscard]] NodeId node() const { return {Role::worker, rank}; }
  auto operator<=>(const WorkerId&) const = default;

  std::int32_t rank = 0;
  std::uint32_t arrival = 0;  ///< See Member.
};

inline constexpr std::size_t worker_id_bound = 2 * max_varint_size;

inline void write_worker_id(Writer& out, WorkerId worker) {
  out.varint(static_cast<std::uint64_t>(worker.rank));
  out.varint(worker.arrival);
}

inline WorkerId read_worker_id(Reader& in) {
  return {static_cast<std::int32_t>(in.varint(max_nodes)),
          static_cast<std::uint32_t>(in.varint(UINT32_MAX))};
}

/// The members of an epoch. Servers take no part in a regroup, so each worker tells them where in
/// its requests a cohort begins. A step is made of one cohort's pushes, and so every server finds
/// the same steps, whenever it hears of arrivals and departures.
///
/// A worker that waits in a regroup is in an *interim* cohort, with the members of the last. That
/// ends the others' waits for its pushes, or they would never get to the regroup.
struct Cohort {
  static Cohort founders(std::int32_t count) {
    Cohort cohort;
    for (std::int32_t rank = 0; rank < count; ++rank) {
      cohort.members.push_back({rank});
    }
    return cohort;
  }

  [[nodiscard]] bool has(WorkerId worker) const {
    return std::ranges::binary_search(members, worker);
  }

  [[nodiscard]] bool interim() const { return id % 2 != 0; }

  /// Twice the epoch, plus 1 if it is interim; 0 for the workers that started the job.
  std::uint32_t id = 0;
  std::vector<WorkerId> members;  ///< Ascending.
  Status cause;                   ///< Of an interim one: the loss that made the worker regroup.
};

}  // namespace pushmesh::store

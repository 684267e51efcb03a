#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "ops/store/handles.h"
#include "ops/store/repeats.h"

namespace pushmesh::store {

/// Sorts the keys of one call out to their servers, each key once however often it was given.
class Route {
 public:
  /// `keys` are those of the caller's rows, in order.
  Route(const Handle& table, Keys keys, std::int32_t servers);

  [[nodiscard]] std::uint32_t count(std::int32_t server) const {
    return starts_[server + 1] - starts_[server];
  }

  /// These two return the end of what they have written.
  std::byte* write_keys(std::int32_t server, std::byte* out) const;
  std::byte* write_values(std::int32_t server, const std::byte* values, Merger::Mode mode,
                          std::byte* out) const;

  /// Copies each of a server's `rows` to all its places in `output`.
  void scatter(std::int32_t server, const std::byte* rows, std::byte* output) const;

 private:
  /// Indices of distinct keys.
  [[nodiscard]] std::span<const std::uint32_t> share(std::int32_t server) const {
    return std::span(order_).subspan(starts_[server], count(server));
  }
  /// How much of the row at `position` the caller's tensor has: a dense table's last is short.
  [[nodiscard]] std::size_t length(std::uint32_t position) const {
    return std::min<std::uint64_t>(layout_.value_bytes, bytes_ - position * layout_.value_bytes);
  }

  Dtype dtype_;
  RowLayout layout_;
  std::uint64_t bytes_;
  Repeats repeats_;
  std::vector<std::uint32_t> order_;
  std::vector<std::uint32_t> starts_;
};

}  // namespace pushmesh::store

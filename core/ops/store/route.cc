#include "ops/store/route.h"

#include <cstring>
#include <numeric>

namespace pushmesh::store {

Route::Route(const Handle& table, Keys keys, std::int32_t servers)
    : dtype_(table.declaration().dtype),
      layout_(table.declaration()),
      bytes_(layout_.dense_rows != 0 ? table.declaration().width * dtype_.bits / 8
                                     : keys.size() * layout_.value_bytes),
      repeats_(keys),
      order_(repeats_.distinct().size()),
      starts_(servers + 1) {
  const Keys distinct = repeats_.distinct();
  if (servers == 1) {
    std::iota(order_.begin(), order_.end(), 0);
    starts_.back() = static_cast<std::uint32_t>(distinct.size());
    return;
  }
  const Placement placement(table.name(), layout_, servers);
  std::vector<std::uint32_t> owners(distinct.size());
  for (std::size_t index = 0; index < distinct.size(); ++index) {
    owners[index] = placement.owner(distinct[index]);
    ++starts_[owners[index] + 1];
  }
  std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
  std::vector<std::uint32_t> ends = starts_;
  for (std::uint32_t index = 0; index < distinct.size(); ++index) {
    order_[ends[owners[index]]++] = index;
  }
}

std::byte* Route::write_keys(std::int32_t server, std::byte* out) const {
  for (const std::uint32_t index : share(server)) {
    std::memcpy(out, &repeats_.distinct()[index], sizeof(Key));
    out += sizeof(Key);
  }
  return out;
}

std::byte* Route::write_values(std::int32_t server, const std::byte* values, Merger::Mode mode,
                               std::byte* out) const {
  const std::size_t size = layout_.value_bytes;
  const auto row_at = [&](std::uint32_t position) { return values + position * size; };
  Merger merger(mode, dtype_, layout_.width);
  for (const std::uint32_t index : share(server)) {
    if (const std::byte* row = merger.merge(repeats_, index, row_at, out); row != out) {
      const std::size_t given = length(repeats_.first(index));
      std::memcpy(out, row, given);
      std::fill(out + given, out + size, std::byte{});
    }
    out += size;
  }
  return out;
}

void Route::scatter(std::int32_t server, const std::byte* rows, std::byte* output) const {
  const std::size_t size = layout_.value_bytes;
  for (const std::uint32_t index : share(server)) {
    for (auto at = repeats_.first(index); at != Repeats::end; at = repeats_.next(at)) {
      std::memcpy(output + at * size, rows, length(at));
    }
    rows += size;
  }
}

}  // namespace pushmesh::store

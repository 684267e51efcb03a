#include "ops/store/shard.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <utility>

#include "kernels/float_mode.h"
#include "ops/store/keys.h"

namespace pushmesh::store {
namespace {

/// Several workers' batches as one.
class Union {
 public:
  Union(std::span<const Batch> batches, const Declaration& table, const RowLayout& layout)
      : merger_(table.update == PUSHMESH_UPDATE_ASSIGN ? Merger::Mode::last : Merger::Mode::sum,
                table.dtype, layout.width,
                has(table, PUSHMESH_TABLE_MEAN) ? static_cast<std::uint32_t>(batches.size()) : 1),
        room_(layout.value_bytes) {
    std::vector<Key> keys;
    for (const Batch& batch : batches) {
      keys.insert(keys.end(), batch.keys.begin(), batch.keys.end());
      for (std::size_t index = 0; index < batch.keys.size(); ++index) {
        values_.push_back(batch.values + index * layout.value_bytes);
      }
    }
    repeats_.emplace(keys);
    merger_.reserve(batches.size());
  }

  [[nodiscard]] Keys keys() const { return repeats_->distinct(); }

  /// Valid until the next call.
  const std::byte* values(std::size_t index) {
    return merger_.merge(
        *repeats_, index, [&](std::uint32_t position) { return values_[position]; }, room_.data());
  }

 private:
  Merger merger_;
  std::vector<std::byte> room_;
  std::vector<const std::byte*> values_;
  std::optional<Repeats> repeats_;
};

}  // namespace

Shard::Shard(const Declaration& declaration, std::uint64_t servers, Budget& budget,
             Progress progress)
    : declaration_(declaration),
      layout_(declaration),
      progress_(std::move(progress)),
      rows_(layout_.stride, budget) {
  rows_.reserve(std::min(layout_.dense_rows, layout_.dense_rows / servers + 1));
}

bool Shard::is_slow(std::uint64_t keys) const {
  // Bytes for a few milliseconds of work. Less is not worth two thread switches.
  constexpr std::uint64_t many = std::uint64_t{16} << 20;
  const Index& index = rows_.index();
  const bool may_grow = layout_.dense_rows == 0 && rows_.size() + keys > index.capacity();
  keys += progress_.history_full() ? rows_.size() : 0;
  return keys * (layout_.stride + sizeof(Index::Bucket)) + (may_grow ? 3 * index.bytes() : 0) >=
         many;
}

std::vector<RowId> Shard::look_up(Keys keys) {
  std::vector<RowId> ids(keys.size());
  if (!recent_.recall(keys, ids.data())) {
    rows_.index().find(keys, ids.data());
    if (std::ranges::find(ids, no_row) == ids.end()) {
      recent_.remember(keys, ids);
    }
  }
  return ids;
}

std::vector<RowId> Shard::admit(Keys keys, Fill fill) {
  std::vector<RowId> ids = look_up(keys);
  std::vector<Key> missing;
  std::vector<std::size_t> places;
  for (std::size_t index = 0; index < keys.size(); ++index) {
    if (ids[index] == no_row) {
      missing.push_back(keys[index]);
      places.push_back(index);
    }
  }
  if (!missing.empty()) {
    create(missing, places, fill, ids);
    recent_.remember(keys, ids);
  }
  return ids;
}

void Shard::create(Keys keys, std::span<const std::size_t> places, Fill fill,
                   std::span<RowId> ids) {
  const Repeats repeats(keys);
  const Keys fresh = repeats.distinct();
  rows_.reserve(rows_.size() + fresh.size());
  for (std::size_t index = 0; index < fresh.size(); ++index) {
    const RowId id = rows_.add(fresh[index]);
    if (fill == Fill::initial) {
      initialize(declaration_, fresh[index], layout_.width, rows_.at(id));
      start_state(declaration_, layout_.width, rows_.at(id));
    }
    for (auto at = repeats.first(index); at != Repeats::end; at = repeats.next(at)) {
      ids[places[at]] = id;
    }
  }
}

// A stamp of 0 marks a row that has never been pushed, and so has no velocity.
Drift Shard::drift_of(const std::byte* row) const {
  std::uint64_t stamp = 0;
  if (layout_.stamped) {
    std::memcpy(&stamp, row + layout_.stride - sizeof stamp, sizeof stamp);
  }
  return stamp == 0 ? Drift{}
                    : progress_.drift_since(stamp, has(declaration_, PUSHMESH_TABLE_NESTEROV));
}

void Shard::catch_up(std::byte* row, std::uint64_t stamp) const {
  if (!layout_.stamped) {
    return;
  }
  if (const Drift drift = drift_of(row); drift.travel != 0 || drift.decay != 1) {
    coast(declaration_, layout_.width, drift, row, row);
    slow_down(declaration_, layout_.width, drift, row);
  }
  std::memcpy(row + layout_.stride - sizeof stamp, &stamp, sizeof stamp);
}

void Shard::step(std::span<const Batch> pushes, double learning_rate) {
  const kernels::StandardFloatMode mode;
  std::optional<Union> merged;
  if (pushes.size() > 1) {
    merged.emplace(pushes, declaration_, layout_);
  }
  const std::vector<RowId> ids = admit(merged ? merged->keys() : pushes.front().keys);
  if (progress_.history_full()) {
    for (RowId id = 0; id < rows_.size(); ++id) {
      catch_up(rows_.at(id), progress_.step);
    }
    progress_.forget();
  }
  if (layout_.stamped) {
    progress_.record(learning_rate, declaration_.momentum);
  }
  const Rule rule(declaration_, progress_.step + 1, learning_rate);
  rows_.sweep(ids, [&](std::size_t index, std::byte* row) {
    catch_up(row, progress_.step + 1);
    rule.apply(
        row, merged ? merged->values(index) : pushes.front().values + index * layout_.value_bytes);
  });
  ++progress_.step;
}

void Shard::assign(const Batch& batch) {
  const kernels::StandardFloatMode mode;
  rows_.sweep(admit(batch.keys), [&](std::size_t index, std::byte* row) {
    catch_up(row, progress_.step);
    std::memcpy(row, batch.values + index * layout_.value_bytes, layout_.value_bytes);
  });
}

// It leaves a row that lags behind as it is, so that reading never changes how later steps round.
void Shard::pull(Keys keys, std::byte* values) {
  const kernels::StandardFloatMode mode;
  rows_.sweep(look_up(keys), [&](std::size_t index, const std::byte* row) {
    std::byte* output = values + index * layout_.value_bytes;
    if (row == nullptr) {
      initialize(declaration_, keys[index], layout_.width, output);
    } else if (const Drift drift = drift_of(row); drift.travel != 0) {
      coast(declaration_, layout_.width, drift, row, output);
    } else {
      std::memcpy(output, row, layout_.value_bytes);
    }
  });
}

void Shard::restore(Keys keys, std::span<const std::byte* const> rows) {
  rows_.sweep(admit(keys, Fill::none), [&](std::size_t index, std::byte* row) {
    std::memcpy(row, rows[index], layout_.stride);
  });
}

}  // namespace pushmesh::store

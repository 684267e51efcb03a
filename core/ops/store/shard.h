#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "base/immovable.h"
#include "ops/store/declaration.h"
#include "ops/store/rows.h"
#include "ops/store/rule.h"

namespace pushmesh::store {

/// One server's part of a table. Whatever throws out_of_memory has changed nothing. Const calls may
/// run on several threads at once.
class Shard : Immovable {
 public:
  /// Reserves all the memory of a dense table, whose rows are spread over `servers`.
  Shard(const Declaration& declaration, std::uint64_t servers, Budget& budget,
        Progress progress = {});

  [[nodiscard]] const Declaration& declaration() const { return declaration_; }
  [[nodiscard]] const RowLayout& layout() const { return layout_; }
  [[nodiscard]] const Progress& progress() const { return progress_; }
  [[nodiscard]] const Rows& rows() const { return rows_; }

  /// `declaration` has the same layout.
  void redeclare(const Declaration& declaration) { declaration_ = declaration; }

  /// Whether a call with so many keys may take long enough to be worth another thread.
  [[nodiscard]] bool is_slow(std::uint64_t keys) const;

  /// Takes one step with `pushes`, merged in their order.
  void step(std::span<const Batch> pushes, double learning_rate);

  void assign(const Batch& batch);

  /// Creates no rows, and may run beside const calls.
  void pull(Keys keys, std::byte* values);

  /// Takes whole rows from a snapshot.
  void restore(Keys keys, std::span<const std::byte* const> rows);

 private:
  enum class Fill : std::uint8_t { initial, none };

  /// The rows of `keys`, with no_row for those that are missing.
  std::vector<RowId> look_up(Keys keys);
  /// The same, but missing rows are created.
  std::vector<RowId> admit(Keys keys, Fill fill = Fill::initial);
  /// Gives `ids[places[i]]` a new row for `keys[i]`, which may repeat.
  void create(Keys keys, std::span<const std::size_t> places, Fill fill, std::span<RowId> ids);
  [[nodiscard]] Drift drift_of(const std::byte* row) const;
  void catch_up(std::byte* row, std::uint64_t stamp) const;

  Declaration declaration_;
  RowLayout layout_;
  Progress progress_;
  Rows rows_;
  RecentLookups recent_;
};

}  // namespace pushmesh::store

#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "ops/store/index.h"

namespace pushmesh::store {

/// The rows of the last few lists of keys. Training pushes the keys that it has just pulled, and
/// comparing two lists costs far less than a cache miss in the index for each key.
class RecentLookups {
 public:
  /// Fills `rows` and returns true if it knows `keys`.
  bool recall(Keys keys, RowId* rows) const {
    return std::ranges::any_of(lookups_, [&](const Lookup& lookup) {
      const bool same = std::ranges::equal(lookup.keys, keys);
      if (same) {
        std::copy_n(lookup.rows.begin(), keys.size(), rows);
      }
      return same;
    });
  }

  /// `rows` has a row for each key.
  void remember(Keys keys, std::span<const RowId> rows) {
    constexpr std::size_t fewest = 64;
    constexpr std::size_t most = 16384;
    if (keys.size() >= fewest && keys.size() <= most) {
      Lookup& lookup = lookups_[next_++ % lookups_.size()];
      lookup.keys.clear();
      lookup.rows.assign(rows.data(), rows.data() + keys.size());
      lookup.keys.assign(keys.begin(), keys.end());
    }
  }

 private:
  struct Lookup {
    std::vector<Key> keys;
    std::vector<RowId> rows;
  };

  std::array<Lookup, 4> lookups_;
  std::size_t next_ = 0;
};

}  // namespace pushmesh::store

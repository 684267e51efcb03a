#include "ops/store/index.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "wire/secrets.h"

namespace pushmesh::store {

static_assert(sizeof(Index::Bucket) == 64);

Index::Index(const Index& old, std::uint64_t capacity, Budget& budget) : salt_(old.salt_) {
  const std::uint64_t count = std::bit_ceil(capacity / (bucket_size - 1) + 1);
  charge_ = Charge(budget, count * sizeof(Bucket), Budget::Use::tables);
  pages_ = map_pages(charge_.bytes());
  buckets_ = {reinterpret_cast<Bucket*>(pages_.get()), count};
  if (old.buckets_.empty()) {
    // A snapshot lists keys in the order of one index, and they would pile up in another like it.
    std::memcpy(&salt_, random_digest().data(), sizeof salt_);
  }
  for (const Bucket& bucket : old.buckets_) {
    for (std::uint32_t slot = 0; slot < bucket.count; ++slot) {
      insert(bucket.keys[slot], bucket.rows[slot]);
    }
  }
}

RowId Index::find(Key key) const {
  for (std::size_t at = home(key);; at = wrap(at + 1)) {
    const Bucket& bucket = buckets_[at];
    unsigned matches = 0;
    for (std::uint32_t slot = 0; slot < bucket_size; ++slot) {
      matches |= static_cast<unsigned>(bucket.keys[slot] == key) << slot;
    }
    matches &= (1U << bucket.count) - 1;
    if (matches != 0) {
      return bucket.rows[std::countr_zero(matches)];
    }
    if (bucket.count < bucket_size) {
      return no_row;
    }
  }
}

void Index::find(Keys keys, RowId* rows) const {
  if (buckets_.empty()) {
    std::fill_n(rows, keys.size(), no_row);
    return;
  }
  constexpr std::size_t lead = 24;
  for (std::size_t index = 0; index < keys.size() + lead; ++index) {
    if (index < keys.size()) {
      __builtin_prefetch(&buckets_[home(keys[index])]);
    }
    if (index >= lead) {
      rows[index - lead] = find(keys[index - lead]);
    }
  }
}

void Index::insert(Key key, RowId row) {
  std::size_t at = home(key);
  while (buckets_[at].count == bucket_size) {
    at = wrap(at + 1);
  }
  Bucket& bucket = buckets_[at];
  bucket.keys[bucket.count] = key;
  bucket.rows[bucket.count++] = row;
}

}  // namespace pushmesh::store

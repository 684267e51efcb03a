#include "ops/store/keys.h"

#include <bit>

#include "base/status.h"

namespace pushmesh::store {

Repeats::Repeats(Keys keys) {
  if (keys.size() > max_keys) {
    fail(Code::invalid_argument, "{} keys are too many at once; the limit is {}", keys.size(),
         max_keys);
  }
  // Each slot has the latest position of a key. Few collide, so the branches are predictable.
  std::vector<std::uint32_t> latest(std::bit_ceil(4 * keys.size()), end);
  const std::size_t mask = latest.size() - 1;
  distinct_.resize(keys.size());
  first_.resize(keys.size());
  next_.assign(keys.size(), end);
  std::size_t count = 0;
  for (std::uint32_t position = 0; position < keys.size(); ++position) {
    const Key key = keys[position];
    std::size_t slot = mix(key) & mask;
    while (latest[slot] != end && keys[latest[slot]] != key) {
      slot = (slot + 1) & mask;
    }
    if (latest[slot] == end) {
      distinct_[count] = key;
      first_[count++] = position;
    } else {
      next_[latest[slot]] = position;
    }
    latest[slot] = position;
  }
  distinct_.resize(count);
}

}  // namespace pushmesh::store

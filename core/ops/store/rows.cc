#include "ops/store/rows.h"

#include <sys/mman.h>

#include <cerrno>
#include <cstring>
#include <utility>

#include "base/status.h"
#include "wire/secrets.h"

namespace pushmesh::store {

void Unmap::operator()(std::byte* data) const { munmap(data, size); }

Pages map_pages(std::size_t size) {
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) {
    const int error = errno;
    fail_system(fmt::format("cannot map {} bytes for a table", size), error);
  }
  // Both are only advice. A fork would make every later write to a row copy its page.
  madvise(data, size, MADV_DONTFORK);
  if (size >= std::size_t{4} << 20) {
    madvise(data, size, MADV_HUGEPAGE);
  }
  return {static_cast<std::byte*>(data), Unmap{size}};
}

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

Rows::Rows(std::size_t stride, Budget& budget)
    : stride_(stride),
      first_chunk_bits_(static_cast<int>(std::bit_width((std::size_t{64} << 10) / stride))),
      budget_(budget) {}

void Rows::reserve(std::uint64_t count) {
  if (count >= no_row) {
    fail(Code::out_of_memory, "a server holds fewer than {} rows of one table; add servers",
         no_row);
  }
  if (count * stride_ <= charge_.bytes()) {
    return;
  }
  Charge more(budget_, count * stride_ - charge_.bytes(), Budget::Use::tables);
  const auto rows_in = [&](std::size_t chunk) {
    return std::uint64_t{1} << (first_chunk_bits_ + chunk);
  };
  while (rows_in(chunks_.size()) - rows_in(0) < count) {
    chunks_.push_back(map_pages(rows_in(chunks_.size()) * stride_));
  }
  if (count > index_.capacity()) {
    index_ = Index(index_, count, budget_);
  }
  charge_.absorb(std::move(more));
}

}  // namespace pushmesh::store

#include "ops/store/rows.h"

#include <utility>

namespace pushmesh::store {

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

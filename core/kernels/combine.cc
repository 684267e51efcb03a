// Cuts a combination into what the vector loops take: a few sources at a time, in whole tiles.
#include "kernels/combine.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <type_traits>

#include "base/status.h"
#include "kernels/element.h"
#include "kernels/float_mode.h"
#include "kernels/range.h"

namespace pushmesh {
namespace kernels {
namespace {

/// Hardware prefetchers follow only so many streams.
constexpr std::size_t max_sources = 12;

/// Partial results of this size stay in the first-level cache.
constexpr std::size_t block_bytes = 8192;

std::size_t width(Dtype dtype) { return dtype.bits / 8; }

/// How many elements of `work` fill `bytes` in the type that is worked in.
std::size_t elements_in(std::size_t bytes, const Combination& work) {
  return bytes >> std::countr_zero(width(working_dtype(work.dtype)));
}

/// `work` has at most max_sources terms, and `range` is less than a tile.
void run_padded(const Target& target, const Combination& work, Range range, Pass pass) {
  using Tile = std::array<std::byte, tile_bytes>;
  alignas(64) std::array<Tile, max_sources> tiles;
  alignas(64) Tile result;
  std::array<Source, max_sources> sources;
  const std::size_t count = range.last - range.first;
  for (std::size_t i = 0; i < work.terms.size(); ++i) {
    const Term& term = work.terms[i];
    const std::size_t size = count * width(term.dtype);
    std::memcpy(tiles[i].data(), term.data + range.first * width(term.dtype), size);
    std::memset(tiles[i].data() + size, 0, tile_bytes - size);
    sources[i] = pass.sources[i];
    sources[i].data = tiles[i].data();
  }
  pass.sources = sources.data();
  pass.output = result.data();
  pass.count = elements_in(tile_bytes, work);
  target.run(pass);
  std::memcpy(work.output + range.first * width(work.dtype), result.data(),
              count * width(work.dtype));
}

/// `work` has at most max_sources terms.
void combine_few(const Target& target, const Combination& work, Range range) {
  std::array<Source, max_sources> sources;
  for (std::size_t i = 0; i < work.terms.size(); ++i) {
    const Term& term = work.terms[i];
    sources[i] = {term.data + range.first * width(term.dtype), term.scale, *element_of(term.dtype)};
  }
  Pass pass{.reduction = work.reduction,
            .element = *element_of(work.dtype),
            .divisor = work.divisor,
            .sources = sources.data(),
            .source_count = work.terms.size(),
            .output = work.output + range.first * width(work.dtype),
            .count = (range.last - range.first) & ~(elements_in(tile_bytes, work) - 1),
            .scale = work.scale};
  // Multiplying is faster, and for a power of two gives the same bits.
  if (pass.divisor > 1 && pass.scale == 1 && std::has_single_bit(pass.divisor)) {
    pass.scale = 1.0 / pass.divisor;
    pass.divisor = 1;
  }
  if (pass.count > 0) {
    target.run(pass);
  }
  if (range.first + pass.count < range.last) {
    run_padded(target, work, {range.first + pass.count, range.last}, pass);
  }
}

/// Block by block, with the result so far as the first term of each further group.
void combine_many(const Target& target, const Combination& work, Range range) {
  alignas(64) std::array<std::byte, block_bytes> partial;
  const Dtype partial_dtype = working_dtype(work.dtype);
  const std::size_t block = elements_in(block_bytes, work);
  std::array<Term, max_sources> group;
  for (std::uint64_t first = range.first; first < range.last; first += block) {
    const Range part{0, std::min<std::uint64_t>(block, range.last - first)};
    std::size_t size = 0;
    for (const Term& term : work.terms) {
      if (size == group.size()) {
        combine_few(target, {work.reduction, group, partial.data(), partial_dtype}, part);
        group[0] = {partial.data(), partial_dtype};
        size = 1;
      }
      group[size++] = {term.data + first * width(term.dtype), term.dtype, term.scale};
    }
    Combination last = work;
    last.terms = std::span(group).first(size);
    last.output += first * width(work.dtype);
    combine_few(target, last, part);
  }
}

/// The exact sum of the terms over the divisor, rounded down. No instruction set divides vectors of
/// integers, so one version serves all.
template <typename Integer>
void divide_sum(const Combination& work, Range range) {
  using Wide = std::conditional_t<sizeof(Integer) == 8, __int128, std::int64_t>;
  constexpr std::size_t block = block_bytes / sizeof(Wide);
  const Wide divisor = work.divisor;
  std::array<Wide, block> sums;
  for (std::uint64_t first = range.first; first < range.last; first += block) {
    const std::size_t count = std::min<std::uint64_t>(block, range.last - first);
    std::fill_n(sums.begin(), count, 0);
    for (const Term& term : work.terms) {
      for (std::size_t i = 0; i < count; ++i) {
        Integer value;
        std::memcpy(&value, term.data + (first + i) * sizeof value, sizeof value);
        sums[i] += value;
      }
    }
    for (std::size_t i = 0; i < count; ++i) {
      const Wide sum = sums[i];
      const auto value = static_cast<Integer>((sum < 0 ? sum - (divisor - 1) : sum) / divisor);
      std::memcpy(work.output + (first + i) * sizeof value, &value, sizeof value);
    }
  }
}

void combine_vectors(const Target& target, const Combination& work, Range range) {
  if (work.terms.size() <= max_sources) {
    combine_few(target, work, range);
  } else {
    combine_many(target, work, range);
  }
}

void divide_integers(const Target& target, Combination work, Range range) {
  const Term reduced{work.output, work.dtype};
  if (work.reduction != Reduction::sum) {
    combine_vectors(target, work, range);
    work.terms = {&reduced, 1};
  }
  with_integer(*element_of(work.dtype),
               [&](auto zero) { divide_sum<decltype(zero)>(work, range); });
}

}  // namespace

void combine_range(const Target& target, const Combination& work, Range range) noexcept {
  const StandardFloatMode mode;
  if (work.divisor > 1 &&
      (work.dtype.code == PUSHMESH_DTYPE_INT || work.dtype.code == PUSHMESH_DTYPE_UINT)) {
    divide_integers(target, work, range);
  } else {
    combine_vectors(target, work, range);
  }
}

}  // namespace kernels

bool is_reducible(Dtype dtype) { return kernels::element_of(dtype).has_value(); }

bool is_floating(Dtype dtype) { return *kernels::element_of(dtype) <= kernels::Element::float64; }

void kernels::check(const Combination& work) {
  if (!is_reducible(work.dtype)) {
    fail(Code::internal, "cannot combine into {}", dtype_name(work.dtype));
  }
  if (work.terms.empty() || work.divisor == 0) {
    fail(Code::internal, "cannot combine {} terms with a divisor of {}", work.terms.size(),
         work.divisor);
  }
  bool scaled = work.scale != 1;
  for (const Term& term : work.terms) {
    if (!same_dtype(term.dtype, work.dtype) &&
        !(is_reducible(term.dtype) &&
          same_dtype(working_dtype(term.dtype), working_dtype(work.dtype)))) {
      fail(Code::internal, "cannot combine {} into {}", dtype_name(term.dtype),
           dtype_name(work.dtype));
    }
    scaled = scaled || term.scale != 1;
  }
  if (scaled && !is_floating(work.dtype)) {
    fail(Code::internal, "cannot scale {}", dtype_name(work.dtype));
  }
}

void combine(const Combination& work) {
  kernels::check(work);
  kernels::combine_range(kernels::usable_targets().back(), work, {0, work.count});
}

}  // namespace pushmesh

/** @file
 * The options and results of collectives.
 */
#ifndef PUSHMESH_REDUCTION_HPP
#define PUSHMESH_REDUCTION_HPP

#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "pushmesh/collective.h"
#include "pushmesh/op.hpp"
#include "pushmesh/tensor.hpp"

namespace pushmesh::inline v0 {

enum class Reduction : std::int32_t {
  sum = PUSHMESH_REDUCE_SUM,
  mean = PUSHMESH_REDUCE_MEAN,
  min = PUSHMESH_REDUCE_MIN,
  max = PUSHMESH_REDUCE_MAX,
  product = PUSHMESH_REDUCE_PRODUCT
};

enum class Schedule : std::int32_t {
  automatic = PUSHMESH_SCHEDULE_AUTO,
  ring = PUSHMESH_SCHEDULE_RING
};

enum class Compression : std::int32_t {
  none = PUSHMESH_COMPRESS_NONE,
  float16 = PUSHMESH_COMPRESS_FLOAT16,
  bfloat16 = PUSHMESH_COMPRESS_BFLOAT16
};

/** How to reduce; see pushmesh_reduce_options. */
struct ReduceOptions {
  Reduction op = Reduction::sum;
  Schedule schedule = Schedule::automatic;
  Compression compression = Compression::none;
  std::optional<double> prescale{};
  std::optional<double> postscale{};
};

/** The result of gather, allgather or alltoall. It owns the output that the library allocated. */
class Gathered {
 public:
  explicit Gathered(Op finished) noexcept : op_(std::move(finished)) {}

  /** A view of the result that a prepared operation keeps. */
  explicit Gathered(const pushmesh_result* kept) noexcept : op_(nullptr), kept_(kept) {}

  /** The rows from each member; none off the root of a gather. */
  [[nodiscard]] std::span<const std::int64_t> rows() const& noexcept {
    const pushmesh_result* result = find();
    return result != nullptr ? std::span(result->rows, result->row_count)
                             : std::span<const std::int64_t>();
  }
  void rows() const&& = delete;

  /** The output, if the call was given none. */
  [[nodiscard]] Tensor tensor() const& {
    const pushmesh_result* result = find();
    if (result == nullptr || result->tensor == nullptr) {
      throw InvalidArgument("the call had an output of its own, or was not made at the root");
    }
    return Tensor(*result->tensor);
  }
  void tensor() const&& = delete;

 private:
  [[nodiscard]] const pushmesh_result* find() const noexcept {
    return kept_ != nullptr ? kept_ : pushmesh_op_result(op_.native());
  }

  Op op_;
  const pushmesh_result* kept_ = nullptr;
};

/** The result of recv. */
struct Received {
  int sender;
  std::int64_t rows;
};

/** The result of regroup. */
struct Members {
  std::vector<int> ranks; /**< Ascending. */
  int senior;             /**< A member of the longest standing, from which to broadcast state. */
};

namespace detail {

/** Passes ReduceOptions to a C function that is called in the same expression. */
class Recipe {
 public:
  explicit Recipe(const ReduceOptions& how) noexcept {
    c_.size = sizeof c_;
    c_.reduction = static_cast<std::int32_t>(how.op);
    c_.schedule = static_cast<std::int32_t>(how.schedule);
    c_.compression = static_cast<std::int32_t>(how.compression);
    c_.flags = (how.prescale ? std::uint32_t{PUSHMESH_REDUCE_PRESCALE} : 0U) |
               (how.postscale ? std::uint32_t{PUSHMESH_REDUCE_POSTSCALE} : 0U);
    c_.prescale = how.prescale.value_or(1);
    c_.postscale = how.postscale.value_or(1);
  }

  operator const pushmesh_reduce_options*() const noexcept { return &c_; }

 private:
  pushmesh_reduce_options c_{};
};

inline Gathered gathered(Op& finished) { return Gathered(std::move(finished)); }

inline int last_to_join(Op& finished) { return pushmesh_op_result(finished.native())->rank; }

inline Members members(Op& finished) {
  const pushmesh_result* result = pushmesh_op_result(finished.native());
  return {{result->rows, result->rows + result->row_count}, result->rank};
}

inline Received received(Op& finished) {
  const pushmesh_result* result = pushmesh_op_result(finished.native());
  return {result->rank, *result->rows};
}

}  // namespace detail

}  // namespace pushmesh::inline v0

#endif

#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kernels/combine.h"
#include "memory/tensor.h"
#include "ops/collective/group.h"
#include "ops/collective/messages.h"
#include "pushmesh/collective.h"

namespace pushmesh::collective {

enum class Kind : std::uint8_t {
  allreduce,
  reduce,
  reduce_scatter,
  broadcast,
  allgather,
  gather,
  scatter,
  alltoall,
  barrier,
  join,
  send,
  recv,
};

const char* kind_name(Kind kind);
inline bool reduces(Kind kind) { return kind <= Kind::reduce_scatter; }
inline bool has_root(Kind kind) {
  return kind == Kind::reduce || kind == Kind::broadcast || kind == Kind::gather ||
         kind == Kind::scatter;
}
/// Whether the output is made of rows from each member.
inline bool joins_rows(Kind kind) {
  return kind == Kind::allgather || kind == Kind::gather || kind == Kind::alltoall;
}

/// How to reduce.
struct ReduceOptions {
  std::int32_t reduction = PUSHMESH_REDUCE_SUM;
  std::int32_t schedule = PUSHMESH_SCHEDULE_AUTO;
  std::int32_t compression = PUSHMESH_COMPRESS_NONE;
  double prescale = 1;
  double postscale = 1;

  friend bool operator==(const ReduceOptions&, const ReduceOptions&) = default;

  /// Throws invalid_argument unless it suits such a call.
  void check(Kind kind, Dtype dtype) const;
  [[nodiscard]] Reduction operation() const;
  [[nodiscard]] bool mean() const { return reduction == PUSHMESH_REDUCE_MEAN; }
};

/// "sum", "mean, ring, prescale 0.5".
std::string to_string(const ReduceOptions& reduce_options);

/// The dtype that kernels work on, which for complex numbers is that of their parts.
Dtype component_of(Dtype dtype);

/// A call, as far as the members' calls must be alike.
struct Description {
  /// The digest leaves out the rows where members may differ in them. It is a few bytes long, and
  /// no hash: equal digests are equal calls, and one that differs can be explained.
  void write_digest(std::vector<std::byte>& digest) const;
  /// Throws if it is malformed.
  void read_digest(Bytes digest, std::uint64_t rows);

  /// The input, without data; for a scatter, just its dtype.
  [[nodiscard]] Tensor layout() const {
    return {.ndim = static_cast<std::int32_t>(shape.size()), .dtype = dtype, .shape = shape.data()};
  }
  [[nodiscard]] std::uint64_t count() const { return element_count(layout()); }
  /// The numbers that kernels see.
  [[nodiscard]] std::uint64_t components() const {
    return count() * (dtype.code == PUSHMESH_DTYPE_COMPLEX ? 2 : 1);
  }
  /// Elements in one row.
  [[nodiscard]] std::uint64_t row_length() const;
  [[nodiscard]] std::uint64_t bytes_of(std::uint64_t elements) const {
    return (elements * element_bits(dtype) + 7) / 8;
  }
  /// What a partial sum is kept in, so that it is not rounded to a narrow float.
  [[nodiscard]] Dtype sum_dtype() const;
  /// An integer mean is exact only if all its terms meet in one place.
  [[nodiscard]] bool allows_partial_sums() const {
    return !reduce_options.mean() || is_floating(component_of(dtype));
  }

  Kind kind = Kind::barrier;
  std::int32_t root = -1;
  ReduceOptions reduce_options;
  Dtype dtype{PUSHMESH_DTYPE_UINT, 8, 1};
  std::vector<std::int64_t> shape;
};

/// "broadcast of float32[4] (16 bytes) with root 1".
std::string to_string(const Description& call);

}  // namespace pushmesh::collective

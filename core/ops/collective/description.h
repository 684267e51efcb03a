#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/recycling.h"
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

/// One member's call, as the others come to know it.
struct Description {
  void write(Writer& out, bool with_payload) const;
  /// `payload` then points into the message. Throws if it is malformed.
  void read(Reader& in);
  [[nodiscard]] std::size_t bound() const;
  /// Makes `payload` outlive the message or buffer that it points to.
  void keep_payload();

  [[nodiscard]] bool present() const { return ticket != 0; }
  /// The input, without data; for a scatter away from its root, the output.
  [[nodiscard]] Tensor layout() const {
    return {.ndim = static_cast<std::int32_t>(shape.size()), .dtype = dtype, .shape = shape.data()};
  }
  [[nodiscard]] std::uint64_t count() const { return element_count(layout()); }
  /// Elements in one row.
  [[nodiscard]] std::uint64_t row_length() const;
  [[nodiscard]] std::uint64_t bytes_of(std::uint64_t elements) const {
    return (elements * element_bits(dtype) + 7) / 8;
  }

  Ticket ticket = 0;  ///< 0 for a member that has not called, or has joined.
  Kind kind = Kind::barrier;
  std::int32_t root = -1;
  std::int32_t priority = 0;
  std::uint64_t stamp = 0;  ///< How many collectives the member has called.
  ReduceOptions reduce_options;
  Dtype dtype{PUSHMESH_DTYPE_UINT, 8, 1};
  std::vector<std::int64_t> shape;
  std::optional<std::uint64_t> output_count;  ///< None if there is no output yet, or none at all.
  std::vector<std::uint64_t> splits;
  std::int32_t host = 0;  ///< The lowest rank among the workers that share its memory.
  std::vector<std::int32_t> barred_servers;  ///< They share its host, or it has lost them.
  bool on_device = false;  ///< Its tensors stay there, which calls for larger parts.
  bool given_up = false;   ///< It failed before its input was ready, and only keeps its place.
  bool eager = false;      ///< The input rides along, and there is no plan.
  Bytes payload;
  std::vector<std::byte> kept;
};

/// One for each member, by index.
using Descriptions = ReusedVector<Description>;

/// All of them, without payloads.
void write_descriptions(Writer& out, const Descriptions& descriptions);
void read_descriptions(Reader& in, int members, Descriptions& descriptions);
std::size_t bound_of(const Descriptions& descriptions);

/// The index of the first member that has called. There is one.
int first_present(const Descriptions& descriptions);

// Whether the members' calls fit together. Every party reaches the same outcome, in the same words.

/// Ok, or a mismatch with both sides' values.
Status validate(const Group& group, const Descriptions& calls);

/// For a call that joins rows, how many go from one member to another.
inline std::uint64_t rows_sent(const Description& from, int to) {
  return from.kind == Kind::alltoall ? from.splits[static_cast<std::size_t>(to)]
                                     : row_count(from.layout());
}

}  // namespace pushmesh::collective

#include "ops/collective/description.h"

#include <array>
#include <bit>
#include <cmath>

#include "transfer/schema.h"

namespace pushmesh::collective {

const char* kind_name(Kind kind) {
  static constexpr std::array names{"allreduce", "reduce", "reduce_scatter", "broadcast",
                                    "allgather", "gather", "scatter",        "alltoall",
                                    "barrier",   "join",   "send",           "recv"};
  return names[static_cast<std::size_t>(kind)];
}

Dtype component_of(Dtype dtype) {
  if (dtype.code == PUSHMESH_DTYPE_COMPLEX) {
    return {PUSHMESH_DTYPE_FLOAT, static_cast<std::uint8_t>(dtype.bits / 2), dtype.lanes};
  }
  return dtype;
}

void ReduceOptions::check(Kind kind, Dtype dtype) const {
  if (reduction < 0 || reduction > PUSHMESH_REDUCE_PRODUCT || schedule < 0 ||
      schedule > PUSHMESH_SCHEDULE_RING || compression < 0 ||
      compression > PUSHMESH_COMPRESS_BFLOAT16) {
    fail(Code::invalid_argument, "unknown reduction {}, schedule {} or compression {}", reduction,
         schedule, compression);
  }
  if (!is_reducible(component_of(dtype)) ||
      (dtype.code == PUSHMESH_DTYPE_COMPLEX && operation() != Reduction::sum) ||
      (dtype.code == PUSHMESH_DTYPE_BOOL && mean())) {
    fail(Code::invalid_argument, "{} cannot be reduced by {}", dtype_name(dtype), to_string(*this));
  }
  if (prescale != 1 || postscale != 1) {
    if (!is_floating(component_of(dtype)) || !std::isfinite(prescale) ||
        !std::isfinite(postscale)) {
      fail(Code::invalid_argument, "scales must be finite, and the dtype floating; here {} on {}",
           to_string(*this), dtype_name(dtype));
    }
  }
  const bool ring = schedule == PUSHMESH_SCHEDULE_RING;
  const bool compressed = compression != PUSHMESH_COMPRESS_NONE;
  if ((ring || compressed) && (kind != Kind::allreduce || (ring && compressed))) {
    fail(Code::invalid_argument, "the ring and compression are for allreduce, one at a time");
  }
  if (compressed && !same_dtype(dtype, {PUSHMESH_DTYPE_FLOAT, 32, 1})) {
    fail(Code::invalid_argument, "compression is for float32, not {}", dtype_name(dtype));
  }
}

Reduction ReduceOptions::operation() const {
  return std::array{Reduction::sum, Reduction::sum, Reduction::min, Reduction::max,
                    Reduction::product}[static_cast<std::size_t>(reduction)];
}

std::string to_string(const ReduceOptions& reduce_options) {
  std::string text =
      std::array{"sum", "mean", "min", "max", "product"}.at(reduce_options.reduction);
  text += reduce_options.schedule == PUSHMESH_SCHEDULE_RING ? ", ring" : "";
  text += std::array{"", ", sent as float16", ", sent as bfloat16"}.at(reduce_options.compression);
  text += reduce_options.prescale != 1 ? fmt::format(", prescale {}", reduce_options.prescale) : "";
  text +=
      reduce_options.postscale != 1 ? fmt::format(", postscale {}", reduce_options.postscale) : "";
  return text;
}

std::uint64_t Description::row_length() const {
  std::uint64_t length = 1;
  for (std::size_t axis = 1; axis < shape.size(); ++axis) {
    length *= static_cast<std::uint64_t>(shape[axis]);
  }
  return length;
}

Dtype Description::sum_dtype() const {
  const Dtype component = component_of(dtype);
  return is_floating(component) && component.bits < 32 ? Dtype{PUSHMESH_DTYPE_FLOAT, 32, 1}
                                                       : component;
}

void Description::write_digest(std::vector<std::byte>& digest) const {
  digest.resize(8 * max_varint_size + layout_bound(layout()));
  Writer out(digest);
  out.fixed(kind);
  out.fixed(dtype);
  out.varint(shape.size());
  for (std::size_t axis = joins_rows(kind) ? 1 : 0; axis < shape.size(); ++axis) {
    out.varint(static_cast<std::uint64_t>(shape[axis]));
  }
  if (has_root(kind)) {
    out.varint(static_cast<std::uint64_t>(root));
  }
  if (reduces(kind) && reduce_options != ReduceOptions{}) {
    out.varint(static_cast<std::uint64_t>(reduce_options.reduction));
    out.varint(static_cast<std::uint64_t>(reduce_options.schedule));
    out.varint(static_cast<std::uint64_t>(reduce_options.compression));
    // Adding 0 turns -0 into the 0 that it equals.
    out.fixed(std::bit_cast<std::uint64_t>(reduce_options.prescale + 0.0));
    out.fixed(std::bit_cast<std::uint64_t>(reduce_options.postscale + 0.0));
  }
  digest.resize(out.size());
}

void Description::read_digest(Bytes digest, std::uint64_t rows) {
  Reader in(digest);
  kind = static_cast<Kind>(in.varint(static_cast<std::uint64_t>(Kind::join)));
  dtype = in.fixed<Dtype>();
  shape.resize(in.varint(max_dimensions));
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    shape[axis] = static_cast<std::int64_t>(axis == 0 && joins_rows(kind) ? rows : in.varint());
  }
  checked_bytes(layout());
  root = has_root(kind) ? static_cast<std::int32_t>(in.varint(INT32_MAX)) : -1;
  reduce_options = {};
  if (reduces(kind) && in.left() != 0) {
    reduce_options = {
        static_cast<std::int32_t>(in.varint()), static_cast<std::int32_t>(in.varint()),
        static_cast<std::int32_t>(in.varint()), std::bit_cast<double>(in.fixed<std::uint64_t>()),
        std::bit_cast<double>(in.fixed<std::uint64_t>())};
  }
  if (reduces(kind)) {
    reduce_options.check(kind, dtype);
  }
}

std::string to_string(const Description& call) {
  std::string text = kind_name(call.kind);
  if (reduces(call.kind)) {
    text += fmt::format(" ({})", to_string(call.reduce_options));
  }
  if (call.kind < Kind::barrier) {
    text += " of " + (call.kind == Kind::scatter ? std::string(dtype_name(call.dtype))
                                                 : describe(call.layout()));
  }
  return has_root(call.kind) ? fmt::format("{} with root {}", text, call.root) : text;
}

}  // namespace pushmesh::collective

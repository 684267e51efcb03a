#include "ops/collective/description.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "transfer/schema.h"

namespace pushmesh::collective {
namespace {

template <typename Number>
void write_list(Writer& out, const std::vector<Number>& list) {
  out.varint(list.size());
  for (const Number number : list) {
    out.varint(static_cast<std::uint64_t>(number));
  }
}

template <typename Number>
void read_list(Reader& in, std::vector<Number>& list, std::uint64_t most) {
  list.resize(in.varint(in.left()));
  for (Number& number : list) {
    number = static_cast<Number>(in.varint(most));
  }
}

constexpr std::uint64_t most_elements = max_tensor_bytes * 8;

}  // namespace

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

std::size_t Description::bound() const {
  return (17 + splits.size() + barred_servers.size()) * max_varint_size + layout_bound(layout()) +
         payload.size();
}

void Description::write(Writer& out, bool with_payload) const {
  out.varint(ticket);
  if (!present()) {
    return;
  }
  out.fixed(kind);
  out.signed_varint(root);
  out.signed_varint(priority);
  out.varint(stamp);
  write_layout(out, layout());
  out.varint(output_count ? *output_count + 1 : 0);
  if (reduces(kind)) {
    out.varint(static_cast<std::uint64_t>(reduce_options.reduction));
    out.varint(static_cast<std::uint64_t>(reduce_options.schedule));
    out.varint(static_cast<std::uint64_t>(reduce_options.compression));
    out.fixed(std::bit_cast<std::uint64_t>(reduce_options.prescale));
    out.fixed(std::bit_cast<std::uint64_t>(reduce_options.postscale));
  }
  write_list(out, splits);
  out.varint(static_cast<std::uint64_t>(host));
  write_list(out, barred_servers);
  out.fixed(static_cast<std::uint8_t>((on_device ? 1 : 0) | (given_up ? 2 : 0)));
  out.fixed(static_cast<std::uint8_t>(eager && with_payload));
  if (eager && with_payload) {
    out.raw(payload);
  }
}

void Description::read(Reader& in) {
  // Until the end, so that one that fails to read counts as absent.
  ticket = 0;
  payload = {};
  const Ticket given = read_ticket(in);
  if (given == 0) {
    return;
  }
  kind = static_cast<Kind>(in.varint(static_cast<std::uint64_t>(Kind::send)));
  root = static_cast<std::int32_t>(in.signed_varint());
  priority = static_cast<std::int32_t>(in.signed_varint());
  stamp = in.varint();
  dtype = read_layout(in, shape).dtype;
  const std::uint64_t size = checked_bytes(layout());
  const std::uint64_t output = in.varint(most_elements + 1);
  output_count = output == 0 ? std::nullopt : std::optional(output - 1);
  reduce_options = {};
  if (reduces(kind)) {
    reduce_options = {
        static_cast<std::int32_t>(in.varint()), static_cast<std::int32_t>(in.varint()),
        static_cast<std::int32_t>(in.varint()), std::bit_cast<double>(in.fixed<std::uint64_t>()),
        std::bit_cast<double>(in.fixed<std::uint64_t>())};
    reduce_options.check(kind, dtype);
  }
  read_list(in, splits, row_count(layout()));
  host = static_cast<std::int32_t>(in.varint(INT32_MAX));
  read_list(in, barred_servers, INT32_MAX);
  const auto marks = in.fixed<std::uint8_t>();
  on_device = (marks & 1) != 0;
  given_up = (marks & 2) != 0;
  eager = in.fixed<std::uint8_t>() != 0;
  payload = in.raw(eager ? size : 0);
  ticket = given;
}

void Description::keep_payload() {
  kept.assign(payload.begin(), payload.end());
  payload = kept;
}

void write_descriptions(Writer& out, const Descriptions& descriptions) {
  for (const Description& description : descriptions) {
    description.write(out, false);
  }
}

void read_descriptions(Reader& in, int members, Descriptions& descriptions) {
  descriptions.resize(static_cast<std::size_t>(members));
  for (Description& description : descriptions) {
    description.read(in);
  }
  if (std::ranges::none_of(descriptions, &Description::present)) {
    fail_malformed("a collective has no members");
  }
}

std::size_t bound_of(const Descriptions& descriptions) {
  std::size_t bound = 0;
  for (const Description& description : descriptions) {
    bound += description.bound();
  }
  return bound;
}

int first_present(const Descriptions& descriptions) {
  return static_cast<int>(std::ranges::find_if(descriptions, &Description::present) -
                          descriptions.begin());
}

namespace {

std::string summary(const Description& call) {
  std::string text = kind_name(call.kind);
  if (reduces(call.kind)) {
    text += fmt::format(" ({})", to_string(call.reduce_options));
  }
  if (call.kind < Kind::barrier) {
    text += " of " + describe(call.layout());
  }
  return has_root(call.kind) ? fmt::format("{} with root {}", text, call.root) : text;
}

/// Null if they agree.
const char* difference(const Description& a, const Description& b) {
  if (a.kind != b.kind || a.reduce_options != b.reduce_options) {
    return "operation";
  }
  if (a.root != b.root) {
    return "root";
  }
  if (!same_dtype(a.dtype, b.dtype)) {
    return "dtype";
  }
  if (a.kind == Kind::scatter) {
    return nullptr;
  }
  const std::size_t free_axes = joins_rows(a.kind) && !a.shape.empty() ? 1 : 0;
  const bool alike = a.shape.size() == b.shape.size() && a.eager == b.eager &&
                     std::ranges::equal(std::span(a.shape).subspan(free_axes),
                                        std::span(b.shape).subspan(free_axes));
  return alike ? nullptr : "shape";
}

std::string check_joined(const Group& group, const Descriptions& calls, const Description& first) {
  const bool optional = first.kind == Kind::allreduce || first.kind == Kind::reduce ||
                        first.kind == Kind::broadcast || first.kind == Kind::barrier;
  for (int index = 0; index < group.size(); ++index) {
    if (!calls[index].present() && (!optional || group.ranks[index] == first.root)) {
      return fmt::format("worker {} has called join(), but {} cannot go on without it",
                         group.ranks[index], summary(first));
    }
  }
  return {};
}

std::string check_pieces(const Group& group, const Descriptions& calls, const Description& whole) {
  std::uint64_t total = 0;
  std::string counts;
  for (const Description& call : calls) {
    total += call.output_count.value_or(0);
  }
  if (total == whole.count()) {
    return {};
  }
  for (int index = 0; index < group.size(); ++index) {
    counts += fmt::format("{}{} at worker {}", index == 0 ? "" : ", ",
                          calls[index].output_count.value_or(0), group.ranks[index]);
  }
  return fmt::format("the input is {}, with {} elements, but the outputs have {}: {}",
                     describe(whole.layout()), whole.count(), total, counts);
}

std::string check_rows(const Group& group, const Descriptions& calls) {
  if (calls[0].kind == Kind::alltoall && std::ranges::any_of(calls, [&](const Description& call) {
        return call.splits.size() != calls.size();
      })) {
    return "the splits do not fit the group";
  }
  for (int to = 0; to < group.size(); ++to) {
    if (const auto room = calls[to].output_count) {
      std::uint64_t total = 0;
      for (const Description& from : calls) {
        total += rows_sent(from, to) * from.row_length();
      }
      if (total != *room) {
        return fmt::format("the output of worker {} has {} elements, but the members send it {}",
                           group.ranks[to], *room, total);
      }
    }
  }
  return {};
}

}  // namespace

Status validate(const Group& group, const Descriptions& calls) {
  for (int index = 0; index < group.size(); ++index) {
    if (calls[index].present() && calls[index].given_up) {
      return {Code::remote_error,
              fmt::format("worker {} gave it up before its input was ready", group.ranks[index]),
              {Role::worker, group.ranks[index]}};
    }
  }
  const int leader = first_present(calls);
  const Description& first = calls[leader];
  bool complete = leader == 0;
  for (int index = leader + 1; index < group.size(); ++index) {
    const Description& other = calls[index];
    complete = complete && other.present();
    if (const char* what = other.present() ? difference(first, other) : nullptr) {
      return {Code::mismatch,
              fmt::format("the workers differ in {}: worker {} called {}, but worker {} called {}",
                          what, group.ranks[leader], summary(first), group.ranks[index],
                          summary(other)),
              {Role::worker, group.ranks[index]}};
    }
  }
  if (complete && first.kind == Kind::allreduce) {
    return {};
  }
  std::string problem = check_joined(group, calls, first);
  if (has_root(first.kind) && group.index_of(first.root) < 0) {
    problem = "the root is not a member";
  }
  if (problem.empty() && joins_rows(first.kind)) {
    problem = check_rows(group, calls);
  } else if (problem.empty() && first.kind == Kind::scatter) {
    problem = check_pieces(group, calls, calls[group.index_of(first.root)]);
  } else if (problem.empty() && first.kind == Kind::reduce_scatter) {
    problem = check_pieces(group, calls, first);
  }
  return problem.empty() ? Status() : Status(Code::mismatch, std::move(problem));
}

}  // namespace pushmesh::collective

#include "ops/collective/validate.h"

#include <algorithm>

namespace pushmesh::collective {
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

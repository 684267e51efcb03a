#include "ops/collective/agreement.h"

#include <algorithm>

namespace pushmesh::collective {
namespace {

std::pair<int, int> key_of(const Piece& piece) { return {piece.to, piece.from}; }

Status explain_difference(const Group& group, const Description& first, const Summary& total) {
  Description odd;
  odd.read_digest(total.fields[Summary::odd_digest], total.odd.rows);
  const char* what = "shape";
  if (first.kind != odd.kind || first.reduce_options != odd.reduce_options) {
    what = "operation";
  } else if (first.root != odd.root) {
    what = "root";
  } else if (!same_dtype(first.dtype, odd.dtype)) {
    what = "dtype";
  }
  const std::int32_t rank = group.ranks[total.odd.member];
  return {
      Code::mismatch,
      fmt::format("the workers differ in {}: worker {} called {}, but worker {} called {}", what,
                  group.ranks[total.first.member], to_string(first), rank, to_string(odd)),
      {Role::worker, rank}};
}

std::string check_joined(const Agreement& agreement, Bytes joined) {
  const Kind kind = agreement.call.kind;
  const bool optional = kind == Kind::allreduce || kind == Kind::reduce ||
                        kind == Kind::broadcast || kind == Kind::barrier;
  for (Reader in(joined); in.left() != 0;) {
    const auto member = static_cast<int>(in.varint(agreement.size() - 1));
    if (!optional || member == agreement.root) {
      return fmt::format("worker {} has called join(), but {} cannot go on without it",
                         agreement.group->ranks[member], to_string(agreement.call));
    }
  }
  return {};
}

/// Whether the outputs add up to an input of `whole` elements.
std::string check_shares(const Agreement& agreement, std::uint64_t whole) {
  __uint128_t total = 0;
  for (const Entry& entry : agreement.entries) {
    total += entry.output.value_or(0);
  }
  if (total == whole) {
    return {};
  }
  std::string counts;
  for (const Entry& entry : agreement.entries) {
    counts += fmt::format("{}{} at worker {}", counts.empty() ? "" : ", ", entry.output.value_or(0),
                          agreement.group->ranks[entry.member]);
  }
  return fmt::format("the input has {} elements, but the outputs have {}: {}", whole, total,
                     counts);
}

std::string check_rows(const Agreement& agreement, Bytes totals) {
  __uint128_t rows = 0;
  for (const Entry& entry : agreement.entries) {
    rows += entry.input;
  }
  if (rows * std::max<std::uint64_t>(1, agreement.row_bytes()) > max_tensor_bytes) {
    return "the inputs together are larger than a tensor can be";
  }
  Reader in(totals);
  for (const Entry& entry : agreement.entries) {
    rows = agreement.call.kind == Kind::alltoall ? in.varint() : rows;
    if (const __uint128_t sent = rows * agreement.call.row_length();
        entry.output && sent != *entry.output) {
      return fmt::format("the output of worker {} has {} elements, but the members send it {}",
                         agreement.group->ranks[entry.member], *entry.output, sent);
    }
  }
  return {};
}

}  // namespace

Status Agreement::read(const Group& members, const Summary& total) {
  group = &members;
  leader = total.first.member;
  call.read_digest(total.fields[Summary::digest], total.first.rows);
  if (leader < 0) {
    fail_malformed("a collective has no caller");
  }
  if (total.odd.member >= 0) {
    return explain_difference(members, call, total);
  }
  root = has_root(call.kind) ? members.index_of(call.root) : -1;
  on_device = total.has(Summary::on_device);
  const auto* weights =
      reinterpret_cast<const std::uint8_t*>(total.fields[Summary::servers].data());
  servers.assign(weights, weights + total.fields[Summary::servers].size());
  pieces.clear();

  const bool shared_out = call.kind == Kind::scatter || call.kind == Kind::reduce_scatter;
  const bool needs_all = shared_out || joins_rows(call.kind);
  entries.assign(needs_all || total.has(Summary::planned) ? members.ranks.size() : 0, {});
  for (Reader in(total.fields[Summary::entries]); in.left() != 0 && !entries.empty();) {
    const Entry entry = Entry::read(in, size());
    entries[entry.member] = entry;
  }

  std::string problem = check_joined(*this, total.fields[Summary::joined]);
  if (!problem.empty()) {
    return {Code::mismatch, std::move(problem)};
  }
  const auto absent = [](const Entry& entry) { return entry.ticket == 0; };
  if ((has_root(call.kind) && root < 0) || (needs_all && std::ranges::any_of(entries, absent)) ||
      (!entries.empty() && (absent(entries[leader]) || (root >= 0 && absent(entries[root]))))) {
    fail_malformed("an agreement lacks a member");
  }
  if (joins_rows(call.kind)) {
    problem = check_rows(*this, total.fields[Summary::totals]);
  } else if (shared_out) {
    problem = check_shares(*this, call.kind == Kind::scatter ? entries[root].input : call.count());
  }
  return problem.empty() ? Status() : Status(Code::mismatch, std::move(problem));
}

void Agreement::read_rows(int self, std::span<const std::uint64_t> splits, const Summary& total,
                          const Summary& near) {
  for (int to = 0; to < size(); ++to) {
    if (splits[to] != 0) {
      pieces.push_back({self, to, splits[to]});
    }
  }
  for (const Summary* summary : {&total, &near}) {
    for (Reader in(summary->fields[Summary::pieces]); in.left() != 0;) {
      const Piece piece = Piece::read(in, size());
      if (piece.rows > entries[piece.from].input) {
        fail_malformed("a piece is larger than its input");
      }
      if (piece.from != self && (piece.to == self) == (summary == &total)) {
        pieces.push_back({piece.from, piece.to, piece.rows});
      }
    }
  }
  std::ranges::sort(pieces, {}, key_of);
}

std::uint64_t Agreement::rows(int from, int to) const {
  if (call.kind != Kind::alltoall) {
    return root < 0 || to == root ? entries[from].input : 0;
  }
  const auto found = std::ranges::lower_bound(pieces, std::pair(to, from), {}, key_of);
  return found != pieces.end() && key_of(*found) == std::pair(to, from) ? found->rows : 0;
}

}  // namespace pushmesh::collective

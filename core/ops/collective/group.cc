#include "ops/collective/group.h"

#include <algorithm>

#include "base/status.h"

namespace pushmesh::collective {
namespace {

void check_ranks(std::span<const std::int32_t> ranks, std::int32_t workers) {
  std::vector<bool> seen(static_cast<std::size_t>(workers));
  for (const std::int32_t rank : ranks) {
    if (rank < 0 || rank >= workers) {
      fail(Code::invalid_argument, "there is no worker {}: the job has {} workers", rank, workers);
    }
    if (seen[rank]) {
      fail(Code::invalid_argument, "worker {} is in the group twice", rank);
    }
    seen[rank] = true;
  }
}

/// FNV-1a, which is the same in every build, unlike std::hash.
std::uint64_t mix(std::uint64_t hash, Bytes bytes) {
  for (const std::byte byte : bytes) {
    hash = (hash ^ static_cast<std::uint64_t>(byte)) * 0x100000001b3;
  }
  return hash;
}

std::vector<std::byte> runs_of(std::span<const std::int32_t> ranks) {
  std::vector<std::byte> runs(3 * max_varint_size * ranks.size());
  Writer out(runs);
  while (!ranks.empty()) {
    const std::int32_t stride = ranks.size() > 1 ? ranks[1] - ranks[0] : 0;
    std::size_t length = 1;
    while (length < ranks.size() && ranks[length] - ranks[length - 1] == stride) {
      ++length;
    }
    out.varint(static_cast<std::uint64_t>(ranks[0]));
    out.signed_varint(stride);
    out.varint(length);
    ranks = ranks.subspan(length);
  }
  return {runs.data(), runs.data() + out.size()};
}

}  // namespace

std::shared_ptr<const Group> Group::create_standing(std::vector<std::int32_t> ranks) {
  std::vector<std::byte> runs = runs_of(ranks);
  return std::make_shared<const Group>(Group{standing_id, std::move(ranks), std::move(runs)});
}

std::shared_ptr<const Group> Group::create(std::span<const std::int32_t> ranks,
                                           std::string_view name, std::int32_t workers) {
  check_ranks(ranks, workers);
  const std::uint64_t id =
      mix(mix(0xcbf29ce484222325 + ranks.size(), std::as_bytes(ranks)), as_bytes(name));
  return std::make_shared<const Group>(Group{id | 1, {ranks.begin(), ranks.end()}, runs_of(ranks)});
}

std::shared_ptr<const Group> Group::read(Bytes runs, std::uint64_t id, std::int32_t workers) {
  Group group{.id = id, .runs = {runs.begin(), runs.end()}};
  for (Reader in(group.runs); in.left() != 0;) {
    std::uint64_t rank = in.varint();
    const auto stride = static_cast<std::uint64_t>(in.signed_varint());
    for (auto length = in.varint(workers - group.size()); length != 0; --length, rank += stride) {
      group.ranks.push_back(static_cast<std::int32_t>(rank));
    }
  }
  if (group.ranks.empty()) {
    fail_malformed("a group has no members");
  }
  check_ranks(group.ranks, workers);
  return std::make_shared<const Group>(std::move(group));
}

int Group::index_of(std::int32_t rank) const {
  if (rank >= 0 && rank < size() && ranks[rank] == rank) {
    return rank;
  }
  const auto found = std::ranges::find(ranks, rank);
  return found == ranks.end() ? -1 : static_cast<int>(found - ranks.begin());
}

}  // namespace pushmesh::collective

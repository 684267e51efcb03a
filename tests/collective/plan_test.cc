// How many bytes an allreduce puts on each host's link.
#include "ops/collective/plan.h"

#include <gtest/gtest.h>

#include <map>

namespace pushmesh::collective {
namespace {

constexpr std::int64_t elements = 1 << 22;
constexpr double close = 0.002;

struct Layout {
  int hosts;
  int workers_per_host;
  int servers;
  bool first_server_is_local = false;  ///< On the first workers' host.
  std::int32_t compression = PUSHMESH_COMPRESS_NONE;

  [[nodiscard]] int host_of(NodeId node) const {
    return node.role == Role::worker ? node.rank / workers_per_host : hosts + node.rank;
  }
};

/// What leaves each host, in units of the tensor. Server hosts follow the workers'.
std::map<int, double> outflow(const Layout& layout) {
  const int workers = layout.hosts * layout.workers_per_host;
  std::vector<std::int32_t> ranks(workers);
  std::iota(ranks.begin(), ranks.end(), 0);
  const auto group = Group::create(ranks, "", workers);
  Descriptions calls;
  calls.resize(workers);
  for (int rank = 0; rank < workers; ++rank) {
    calls[rank] = {.ticket = 1,
                   .kind = Kind::allreduce,
                   .reduce_options = {.compression = layout.compression},
                   .dtype = parse_dtype("float32"),
                   .shape = {elements},
                   .host = rank - rank % layout.workers_per_host};
  }
  calls[0].barred_servers.resize(layout.first_server_is_local ? 1 : 0);
  const Agreement agreement{*group, calls, layout.servers};
  Plan plan;
  make_plan(agreement, {Role::worker, 0}, plan);
  std::map<int, double> sent;
  for (const Plan::Party& party : std::vector(plan.parties)) {
    make_plan(agreement, party.node, plan);
    const int host = layout.host_of(party.node);
    for (const Plan::Step& step : plan.steps) {
      if (step.action == Plan::Action::send &&
          layout.host_of(plan.parties[step.party].node) != host) {
        sent[host] += static_cast<double>(step.size) / (4 * elements);
      }
    }
  }
  return sent;
}

TEST(Plan, EveryLinkIsEquallyBusyHoweverManyWorkersShareAHost) {
  for (const Layout layout :
       {Layout{4, 1, 0}, {4, 1, 2}, {4, 3, 2}, {4, 8, 4}, {8, 2, 3}, {2, 1, 1}}) {
    const double n = layout.hosts;
    const double k = layout.servers;
    const std::map<int, double> sent = outflow(layout);
    EXPECT_EQ(sent.size(), layout.hosts + layout.servers);
    for (const auto& [host, share] : sent) {
      EXPECT_NEAR(share, 2 * n * (n - 1) / (n * n + k * n - 2 * k), close) << n << "+" << k;
    }
  }
}

TEST(Plan, SpareServersShareEquallyAndLocalOnesAddNothing) {
  const std::map<int, double> sent = outflow({2, 2, 5, true});
  EXPECT_NEAR(sent.at(0), 1, close);
  EXPECT_FALSE(sent.contains(2));
  EXPECT_NEAR(sent.at(3), 0.5, close);
  EXPECT_TRUE(outflow({1, 4, 2}).empty());
}

TEST(Plan, CompressionHalvesTheBytes) {
  EXPECT_NEAR(outflow({2, 2, 2, false, PUSHMESH_COMPRESS_BFLOAT16}).at(0), 0.5, close);
}

}  // namespace
}  // namespace pushmesh::collective

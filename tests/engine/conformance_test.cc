// Exchanges over every kind of link, from and to every kind of memory.
#include <deque>

#include "support/failure.h"
#include "support/sample.h"
#include "support/team.h"

namespace pushmesh {
namespace {

using exchange::Request;

constexpr std::uint64_t large = 300'000;

class Conformance : public testing::TestWithParam<std::tuple<LinkKind, Place>> {
 protected:
  Sample& at_worker(const Contents& contents, const char* dtype = "uint8") {
    return samples.emplace_back(team.worker().memory(), std::get<1>(GetParam()), contents, dtype);
  }
  Sample& at_server(const Contents& contents, const char* dtype = "uint8") {
    return samples.emplace_back(team.server().memory(), std::get<1>(GetParam()), contents, dtype);
  }
  /// A registered buffer must be contiguous.
  Sample& registered(std::uint64_t size, const std::vector<std::int32_t>& workers) {
    const Place place = std::get<1>(GetParam());
    Sample& buffer = samples.emplace_back(
        team.server().memory(), place == Place::strided ? Place::ordinary : place, Contents(size));
    team.server().server->register_buffer(buffer.tensor(), workers,
                                          std::vector<std::uint64_t>(workers.size()));
    return buffer;
  }
  bool holds(const Request& request, std::size_t index, const Contents& contents) {
    return contents_of(request.info.push[index], team.server().memory()) == contents;
  }

  std::deque<Sample> samples;
  Team team{2, 1, Team::anywhere(std::get<0>(GetParam()).connect)};
};

TEST_P(Conformance, SizesRoundEveryBoundaryArriveBothWays) {
  const std::uint64_t eager = team.worker().context.peer({Role::server, 0}).eager_limit();
  std::vector<std::uint64_t> sizes{(std::uint64_t{4} << 20) + 1};
  for (const std::uint64_t edge : {std::uint64_t{1}, eager, std::uint64_t{64} << 10}) {
    sizes.insert(sizes.end(), {edge - 1, edge, edge + 1});
  }
  for (const std::uint64_t size : sizes) {
    const Sample& pull = at_worker(Contents(size));
    Operation& call = team.push_pull({{at_worker(pattern(size, 1)).tensor()}, {pull.tensor()}});
    Request& request = team.receive();
    EXPECT_TRUE(holds(request, 0, pattern(size, 1))) << size;
    Operation& answer = team.respond(request, {at_server(pattern(size, 2)).tensor()});
    EXPECT_THAT(team.wait(answer), IsOk());
    samples.back().fill(Contents(size));
    EXPECT_THAT(team.wait(call), IsOk());
    EXPECT_TRUE(pull.contents() == pattern(size, 2)) << size;
  }
}

TEST_P(Conformance, OneMessageMixesSmallLargeAndEmptyTensorsAndShortReplies) {
  const std::array<std::uint64_t, 4> sizes{8, large, 0, 2000};
  Team::Tensors tensors{.push_keys = {UINT64_MAX, 7, 7, 0}};
  std::vector<const Sample*> pulls;
  std::vector<Tensor> replies;
  for (const std::uint64_t size : sizes) {
    tensors.push.push_back(at_worker(pattern(size, size), "float32").tensor());
    tensors.pull.push_back(pulls.emplace_back(&at_worker(Contents(size), "bf16"))->tensor());
    replies.push_back(at_server(pattern(size / 2, 5), "bf16").tensor());
  }
  auto& call = team.push_pull(tensors, {.allow_short = true});
  Request& request = team.receive();
  EXPECT_THAT(std::vector(request.info.push_keys, request.info.push_keys + 4), tensors.push_keys);
  team.respond(request, replies);
  ASSERT_THAT(team.wait(call), IsOk());
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    EXPECT_TRUE(holds(request, index, pattern(sizes[index], sizes[index])));
    EXPECT_EQ(call.reply(0)->rows[index], sizes[index] / 4);
    Contents wanted = pattern(sizes[index] / 2, 5);
    wanted.resize(sizes[index]);
    EXPECT_TRUE(pulls[index]->contents() == wanted) << index;
  }
}

TEST_P(Conformance, PushesLandSideBySideAndTheNextOneWaitsForItsSlot) {
  const auto push = [&](int from, std::uint64_t size, std::uint64_t seed) {
    samples.emplace_back(team.worker(from).memory(), std::get<1>(GetParam()), pattern(size, seed));
    team.push_pull({{samples.back().tensor()}}, {}, from);
  };
  push(1, large, 1);
  team.settle();
  const Sample& buffer = registered(2 * large, {0, 1});
  push(0, large, 0);
  push(0, 16, 2);
  std::vector<Request*> batch;
  team.run_until([&] {
    for (Request* request : team.server().server->try_batch({})) {
      batch.push_back(&team.keep_request(*request));
    }
    return !batch.empty();
  });
  team.settle();
  Contents wanted = pattern(large, 0);
  std::ranges::copy(pattern(large, 1), std::back_inserter(wanted));
  EXPECT_TRUE(buffer.contents() == wanted);
  EXPECT_EQ(batch.at(1)->info.push->data, first_byte(buffer.tensor()) + large);
  EXPECT_EQ(team.server().server->try_receive({}), nullptr);

  team.respond(*batch[0], {});
  const Request& next = team.receive();
  EXPECT_EQ(next.info.push->data, first_byte(buffer.tensor()));
  EXPECT_TRUE(holds(next, 0, pattern(16, 2)));
}

TEST_P(Conformance, CancellingAtAnyMomentFreesTheBuffersAndKeepsTheLink) {
  const Sample& reply = at_server(pattern(large, 2));
  Sample& push = at_worker(pattern(large, 1));
  Sample& pull = at_worker(Contents(large));
  bool completed = false;
  for (int steps = 0; !completed; steps += 1 + steps / 3) {
    push.fill(pattern(large, 1));
    Operation& call = team.push_pull({{push.tensor()}, {pull.tensor()}});
    const auto serve = [&] {
      if (Request* request = team.server().server->try_receive({})) {
        EXPECT_TRUE(holds(*request, 0, pattern(large, 1))) << steps;
        team.respond(*request, {reply.tensor()});
        team.server().server->release(*request);
      }
    };
    for (int step = 0; step < steps; ++step) {
      team.step();
      serve();
    }
    completed = call.done();
    call.cancel(Code::cancelled, "enough");
    ASSERT_EQ(team.wait(call).code(), completed ? Code::ok : Code::cancelled);
    EXPECT_TRUE(!completed || pull.contents() == pattern(large, 2));
    push.fill(Contents(large));
    pull.fill(Contents(large));
    team.settle();
    serve();
    // A link with threads of its own can look settled while they work.
    team.run_until([&] { return team.server().context.quiet(); });
    team.settle();
    EXPECT_TRUE(pull.contents() == Contents(large))
        << "written after the cancellation at " << steps;
  }
}

TEST_P(Conformance, AnAnswerArrivesThoughItsServerClosesAtOnce) {
  const Sample& pull = at_worker(Contents(large));
  Operation& call = team.push_pull({{at_worker(pattern(large, 1)).tensor()}, {pull.tensor()}});
  EXPECT_THAT(team.wait(team.respond(team.receive(), {at_server(pattern(large, 2)).tensor()})),
              IsOk());
  team.close(team.server());
  EXPECT_THAT(team.wait(call), IsOk());
  EXPECT_TRUE(pull.contents() == pattern(large, 2));
  EXPECT_THAT(team.wait(team.push_pull({})), FailsWith(Code::peer_lost, "server 0 .* has closed"));
}

TEST_P(Conformance, ALostPeerIsNamedOnBothSides) {
  Operation& call = team.push_pull({{}, {at_worker(Contents(large)).tensor()}});
  Request& request = team.receive();
  Team::kill(team.worker());
  EXPECT_EQ(call.status().code(), Code::peer_lost);
  const Status& outcome = team.wait(team.respond(request, {at_server(Contents(large)).tensor()}));
  EXPECT_THAT(thrown_by([&] { team.receive(); }),
              FailsWith(Code::peer_lost, "worker 0 .* was lost"));
  EXPECT_TRUE(outcome.ok() || outcome.peer() == NodeId(Role::worker, 0)) << outcome;

  Operation& other = team.push_pull({}, {.name = "layer 4"}, 1);
  team.receive();
  Team::kill(team.server());
  EXPECT_THAT(team.wait(other),
              FailsWith(Code::peer_lost, "push_pull \"layer 4\" failed: server 0"));
}

INSTANTIATE_TEST_SUITE_P(Exchange, Conformance,
                         testing::Combine(testing::ValuesIn(link_kinds()),
                                          testing::ValuesIn(all_places)),
                         [](const auto& test) {
                           return std::get<0>(test.param).name + "_" +
                                  place_name(std::get<1>(test.param));
                         });

}  // namespace
}  // namespace pushmesh

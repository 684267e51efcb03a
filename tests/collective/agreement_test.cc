// Disagreements, stalls, join, send and recv, for groups that agree in one step and in several.
#include <random>

#include "collective/scenario.h"
#include "engine/fixture.h"
#include "transfer/preposted.h"

namespace pushmesh {
namespace {

using namespace std::chrono_literals;
using collective::Arguments;
using collective::GroupOp;
using collective::Kind;

class Agreement : public TeamTest, public testing::WithParamInterface<int> {
 protected:
  GroupOp& call(int rank, const Arguments& arguments, const Submission& submission = {}) {
    return team.keep(team.worker(rank).collectives->submit(arguments, submission));
  }
  GroupOp& point_to_point(int rank, Kind kind, const Tensor& tensor, int peer,
                          const Submission& submission = {}) {
    return team.keep(team.worker(rank).p2p(kind, tensor, peer, submission));
  }
  const Tensor* filled(std::size_t count, double value, const char* dtype = "float32") {
    return &sample(encode(std::vector(count, value), dtype), dtype).tensor();
  }
  bool holds(const Tensor* tensor, double value, const char* dtype = "float32") {
    return contents_of(*tensor, Memory()) ==
           encode(std::vector(element_count(*tensor), value), dtype);
  }
  /// Has every worker make the call that `make(rank)` gives, and returns how each ended.
  std::vector<Status> all(const std::function<Arguments(int)>& make) {
    std::vector<GroupOp*> jobs(workers);
    for (int rank = 0; rank < workers; ++rank) {
      jobs[rank] = &call(rank, make(rank));
    }
    std::vector<Status> outcomes(workers);
    std::ranges::transform(jobs, outcomes.begin(), [&](GroupOp* job) { return team.wait(*job); });
    return outcomes;
  }
  void expect_usable() {
    const Tensor* tensor = nullptr;
    EXPECT_THAT(all([&](int) { return Arguments{Kind::allreduce, tensor = filled(5000, 1)}; }),
                testing::Each(IsOk()));
    EXPECT_TRUE(holds(tensor, workers));
  }

  int workers = GetParam();
  int last = workers - 1;
  Team& team = start(workers, 1);
};

TEST_P(Agreement, EveryDisagreementFailsEverywhereWithBothValues) {
  const auto check = [&](const Arguments& usual, const Arguments& odd, const char* words) {
    EXPECT_THAT(all([&](int rank) { return rank == last ? odd : usual; }),
                testing::Each(FailsWith(Code::mismatch, words)));
  };
  const Tensor* small = filled(4, 1);
  const Arguments sum{Kind::allreduce, small};
  check(sum, {Kind::allreduce, filled(50'000, 1)}, "shape: worker 0 .*float32.4.*float32.50000");
  check(sum, {Kind::allreduce, filled(4, 1, "int32")}, "dtype: .*float32.*int32");
  check(sum, {.kind = Kind::allreduce, .input = small, .reduce_options = {PUSHMESH_REDUCE_MAX}},
        "sum.*max");
  check(sum, {Kind::broadcast, small, nullptr, 0}, "operation: .*allreduce.*broadcast");
  check({Kind::broadcast, small, nullptr, 1}, {Kind::broadcast, small, nullptr, 0},
        "root 1.*root 0");
  check({Kind::allgather, small}, {Kind::allgather, small, filled(5, 0)}, "has 5 elements");
  check({Kind::scatter, small, filled(3, 0), 0}, {Kind::scatter, small, filled(3, 0), 0},
        "4 elements");
  expect_usable();
}

TEST_P(Agreement, AMeanThatFitsSurvivesASumThatDoesNot) {
  for (const std::int32_t schedule : {PUSHMESH_SCHEDULE_AUTO, PUSHMESH_SCHEDULE_RING}) {
    for (const std::size_t count : {4, 40'000}) {
      const Tensor* tensor = nullptr;
      all([&](int) {
        return Arguments{.kind = Kind::allreduce,
                         .input = tensor = filled(count, 60'000, "float16"),
                         .reduce_options = {PUSHMESH_REDUCE_MEAN, schedule}};
      });
      EXPECT_TRUE(holds(tensor, 60'000, "float16"));
    }
  }
}

TEST_P(Agreement, AStallIsLoggedAndATimeOutNamesWhatIsPending) {
  std::vector<GroupOp*> jobs;
  jobs.reserve(workers);
  for (int rank = 0; rank < workers; ++rank) {
    jobs.push_back(
        &call(rank, {Kind::allreduce, filled(4, 1)},
              {.timeout = rank == 1 ? 70s : 700s, .name = rank == last ? "bias" : "weight"}));
  }
  testing::internal::CaptureStderr();
  team.pass(59s);
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
  testing::internal::CaptureStderr();
  team.pass(12s);
  const std::string words =
      fmt::format("worker {0} to call it .*allreduce \"bias\" from worker {0}", last);
  EXPECT_THAT(testing::internal::GetCapturedStderr(),
              testing::ContainsRegex("allreduce \"weight\" has waited 60 s for " + words));
  EXPECT_THAT(jobs[1]->status(), FailsWith(Code::timeout, words));
  EXPECT_THAT(jobs[0]->status(), FailsWith(Code::timeout, "worker 1 .* gave it up"));
  EXPECT_THAT(team.wait(call(last, {Kind::allreduce, filled(4, 1)}, {.name = "weight"})),
              FailsWith(Code::timeout, "gave it up"));
  expect_usable();
}

TEST_P(Agreement, ATimeOutNamesWhatOthersHaveGivenUp) {
  call(0, {Kind::allreduce, filled(4, 1)}, {.timeout = 1s, .name = "wieght"});
  GroupOp& job = call(1, {Kind::allreduce, filled(4, 1)}, {.timeout = 2s, .name = "weight"});
  team.pass(3s);
  EXPECT_THAT(job.status(), FailsWith(Code::timeout, "\"wieght\" from worker 0"));
}

TEST_P(Agreement, CallsOfANameMeetInOrderWhicheverAreCancelled) {
  constexpr int length = 12;
  const std::array names{"", "a", "b"};
  std::mt19937 random(1);
  int successes = 0;
  for (int trial = 0; trial < 30; ++trial) {
    std::vector<std::array<int, 3>> made(workers);
    std::vector<std::tuple<GroupOp*, const Tensor*, int>> calls;
    while (std::cmp_less(calls.size(), workers * length * 3)) {
      const auto rank = static_cast<int>(random() % workers);
      const std::size_t name = random() % 3;
      if (made[rank][name] == length) {
        continue;
      }
      const int value = 100 * static_cast<int>(name) + ++made[rank][name];
      const Tensor* tensor = filled(2, value);
      calls.emplace_back(&call(rank, {Kind::allreduce, tensor}, {.name = names[name]}), tensor,
                         value);
      if (random() % workers == 0) {
        std::get<0>(calls[random() % calls.size()])->cancel(Code::cancelled, "enough");
      }
      for (auto steps = random() % 3; steps > 0; --steps) {
        team.step();
      }
    }
    for (const auto& [job, tensor, value] : calls) {
      if (team.wait(*job).ok()) {
        ++successes;
        ASSERT_TRUE(holds(tensor, workers * value));
      }
    }
  }
  EXPECT_GT(successes, 100);
  expect_usable();
}

TEST_P(Agreement, TheOldestOfTooManyAbandonedNamesAreWithdrawnEverywhere) {
  const Tensor* tensor = filled(1, 1);
  const auto abandon = [&](std::string_view name) {
    GroupOp& job = team.worker(1).collectives->submit({Kind::allreduce, tensor}, {.name = name});
    job.cancel(Code::cancelled, "enough");
    team.wait(job);
    job.recycle();
  };
  const auto outcomes = [&](const std::string& name, int absent) {
    std::vector<GroupOp*> jobs;
    for (int rank = 0; rank < workers; ++rank) {
      if (rank != absent) {
        jobs.push_back(&call(rank, {Kind::allreduce, filled(1, 1)}, {.name = name}));
      }
    }
    std::vector<Status> statuses(jobs.size());
    std::ranges::transform(jobs, statuses.begin(), [&](GroupOp* job) { return team.wait(*job); });
    return statuses;
  };
  abandon("");
  abandon("0");
  // This makes the members differ in what they have seen when they reach the limit.
  outcomes("0", 1);
  abandon("0");
  abandon("0");
  team.settle();
  team.worker(last).frozen = true;
  for (std::size_t name = 1; name < collective::max_abandoned + 2; ++name) {
    abandon(std::to_string(name));
  }
  team.settle();
  team.worker(last).frozen = false;
  team.settle();

  const auto refused = testing::Each(FailsWith(Code::remote_error, "worker 1.* gave it up"));
  for (const std::string& name :
       {std::string(), std::string("2"), std::to_string(collective::max_abandoned)}) {
    EXPECT_THAT(outcomes(name, 1), refused) << name;
    EXPECT_THAT(outcomes(name, -1), testing::Each(IsOk())) << name;
  }
  EXPECT_THAT(outcomes("0", -1), testing::Each(IsOk()));
  EXPECT_THAT(outcomes("1", -1), testing::Each(IsOk()));
}

TEST_P(Agreement, ARecvFromAnyoneTakesTheOldestSendAndASendTheOldestRecv) {
  for (const int rank : {2, 1, 2}) {
    point_to_point(rank, Kind::send, *filled(4, rank), 0);
    team.settle();
  }
  for (const int rank : {2, 1, 2}) {
    GroupOp& any = point_to_point(0, Kind::recv, *filled(4, 0), PUSHMESH_ANY_RANK);
    ASSERT_THAT(team.wait(any), IsOk());
    EXPECT_EQ(any.result()->rank, rank);
  }
  std::vector<GroupOp*> recvs;
  for (const int source : {1, int{PUSHMESH_ANY_RANK}, 1}) {
    recvs.push_back(&point_to_point(0, Kind::recv, *filled(4, 0), source));
  }
  for (GroupOp* recv : recvs) {
    EXPECT_FALSE(recv->done());
    EXPECT_THAT(team.wait(point_to_point(1, Kind::send, *filled(4, 1), 0)), IsOk());
    EXPECT_TRUE(recv->done());
  }
}

TEST_P(Agreement, AStalledSendIsLoggedOnce) {
  point_to_point(1, Kind::send, *filled(4, 1), 2, {.tag = 3});
  testing::internal::CaptureStderr();
  team.pass(130s);
  EXPECT_THAT(
      testing::internal::GetCapturedStderr(),
      testing::MatchesRegex("[^\n]*send of worker 1 has waited 60 s for worker 2 [^\n]* tag 3\n"));
}

TEST_P(Agreement, AWorkerThatClosesWithoutCallingIsNamed) {
  GroupOp& early = call(1, {Kind::allreduce, filled(4, 1)}, {.name = "step 9"});
  team.settle();
  team.close(team.worker(last));
  const std::string words = fmt::format("worker {} .* closed without calling it.*join", last);
  EXPECT_THAT(team.wait(early),
              FailsWith(Code::peer_lost, "allreduce \"step 9\" failed: " + words));
  EXPECT_THAT(team.wait(call(0, {Kind::allreduce, filled(4, 1)})),
              FailsWith(Code::peer_lost, words));
}

TEST_P(Agreement, JoinedWorkersAreLeftOutUntilAllHaveJoined) {
  std::vector<GroupOp*> joins{&call(0, {Kind::join})};
  for (const std::size_t count : {4, 30'000}) {
    std::vector<std::pair<const Tensor*, GroupOp*>> sums;
    for (int rank = 1; rank < workers; ++rank) {
      const Tensor* tensor = filled(count, workers);
      sums.emplace_back(tensor, &call(rank, {.kind = Kind::allreduce,
                                             .input = tensor,
                                             .reduce_options = {PUSHMESH_REDUCE_MEAN}}));
    }
    for (const auto& [tensor, job] : sums) {
      EXPECT_THAT(team.wait(*job), IsOk());
      EXPECT_TRUE(holds(tensor, workers - 1));
    }
  }
  for (int rank = 2; rank < workers; ++rank) {
    joins.push_back(&call(rank, {Kind::join}));
  }
  EXPECT_THAT(team.wait(call(1, {Kind::allgather, filled(4, 1)})),
              FailsWith(Code::mismatch, "has called join"));
  EXPECT_FALSE(joins[0]->done());
  joins.push_back(&call(1, {Kind::join}));
  expect_usable();
  for (GroupOp* join : joins) {
    ASSERT_THAT(team.wait(*join), IsOk());
    EXPECT_EQ(join->result()->rank, 1);
  }
}

TEST_P(Agreement, NobodyGoesOnWithoutAWorkerWhoseJoinHasFailed) {
  call(0, {Kind::join}).cancel(Code::cancelled, "enough");
  team.settle();
  GroupOp* sum = nullptr;
  for (int rank = 1; rank < workers; ++rank) {
    sum = &call(rank, {Kind::allreduce, filled(4, 1)});
    call(rank, {Kind::join});
  }
  EXPECT_THAT(team.wait(*sum), FailsWith(Code::remote_error, "a join has failed: worker 0"));
  expect_usable();
}

TEST_P(Agreement, AnUrgentSumOvertakesAndTheServerHoldsOnlyItsWindow) {
  std::vector<GroupOp*> large;
  for (int round = 0; round < 4; ++round) {
    for (int rank = 0; rank < workers; ++rank) {
      large.push_back(&call(rank, {Kind::allreduce, filled(4'000'000 / workers, 0)}));
    }
  }
  for (int step = 0; step < 100; ++step) {
    team.step();
  }
  GroupOp* urgent = nullptr;
  for (int rank = 0; rank < workers; ++rank) {
    urgent = &call(rank, {Kind::allreduce, filled(30'000, 0)}, {.priority = 1, .name = "urgent"});
  }
  EXPECT_THAT(team.wait(*urgent), IsOk());
  EXPECT_FALSE(large.back()->done());
  EXPECT_THAT(team.wait(*large.back()), IsOk());
  EXPECT_GT(team.server().memory().heap().reserved(), 0);
  EXPECT_LE(team.server().memory().heap().reserved(), 8 << 20);
}

TEST_P(Agreement, ARepeatedSumUsesItsPlanAndTheBuffersThatTheLastOneGranted) {
  const auto offers = [&] {
    std::vector<RegionId> ids;
    Rendezvous& rendezvous = team.worker(1).context.peer({Role::worker, 0}).rendezvous();
    for (const PrepostedBuffers::Offer& offer : rendezvous.preposted().offers()) {
      if (offer.id != 0) {
        ids.push_back(offer.id);
      }
    }
    return ids;
  };
  expect_usable();
  team.settle();
  const std::vector<RegionId> first = offers();
  expect_usable();
  team.settle();
  EXPECT_EQ(team.worker(1).collectives->planner().made(), 1);
  ASSERT_EQ(first.size(), 1);
  EXPECT_THAT(offers(), testing::ElementsAre(testing::Ne(first[0])));

  team.pass(11s);
  EXPECT_EQ(team.worker(0).memory().budget().preposted(), 0) << "an idle peer holds none";
  expect_usable();
}

TEST_P(Agreement, SmallTensorsShareFrames) {
  // A node that hears from nobody counts as traffic only the frames that it sends.
  const Activity& activity = team.worker(1).context.activity();
  team.settle();
  const std::uint64_t before = activity.traffic;
  for (int index = 0; index < 100; ++index) {
    call(1, {Kind::allreduce, filled(4, 1)});
  }
  team.settle();
  EXPECT_THAT(activity.traffic - before, testing::AllOf(testing::Gt(0), testing::Lt(20)));
}

TEST_P(Agreement, RecvsMatchByTagAndSourceInOrder) {
  for (const std::size_t count : {4, 30'000}) {
    GroupOp& first = point_to_point(1, Kind::send, *filled(count, 1), 0, {.tag = 7});
    point_to_point(1, Kind::send, *filled(count, 2), 0, {.tag = 7});
    point_to_point(2, Kind::send, *filled(count / 2, 3), 0, {.tag = 8});
    const Tensor* room = filled(count, 3);
    GroupOp& any =
        point_to_point(0, Kind::recv, *room, PUSHMESH_ANY_RANK, {.tag = 8, .allow_short = true});
    ASSERT_THAT(team.wait(any), IsOk());
    EXPECT_EQ(std::pair(any.result()->rank, any.result()->rows[0]),
              std::pair(2, std::int64_t(count / 2)));
    EXPECT_FALSE(first.done());
    for (const double value : {1, 2}) {
      EXPECT_THAT(team.wait(point_to_point(0, Kind::recv, *room, 1, {.tag = 7})), IsOk());
      EXPECT_TRUE(holds(room, value));
    }
    EXPECT_THAT(team.wait(first), IsOk());

    GroupOp& wrong = point_to_point(1, Kind::send, *filled(count + 1, 1), 0);
    const std::string sizes = fmt::format("{} bytes.*{} bytes", 4 * count + 4, 4 * count);
    EXPECT_THAT(team.wait(point_to_point(0, Kind::recv, *room, 1)),
                FailsWith(Code::mismatch, sizes));
    EXPECT_THAT(team.wait(wrong), FailsWith(Code::mismatch, sizes));

    GroupOp& withdrawn = point_to_point(1, Kind::send, *filled(count, 5), 0);
    withdrawn.cancel(Code::cancelled, "enough");
    team.settle();
    point_to_point(1, Kind::send, *filled(count, 6), 0);
    EXPECT_THAT(team.wait(point_to_point(0, Kind::recv, *room, 1)), IsOk());
    EXPECT_TRUE(holds(room, 6));
  }
  GroupOp& orphan = point_to_point(0, Kind::recv, *filled(4, 0), PUSHMESH_ANY_RANK);
  team.close(team.worker(1));
  EXPECT_FALSE(orphan.done());
  Team::kill(team.worker(2));
  EXPECT_THAT(team.wait(orphan), FailsWith(Code::peer_lost, "worker 2"));
  EXPECT_THAT(team.wait(point_to_point(0, Kind::send, *filled(4, 0), 1)),
              FailsWith(Code::peer_lost, "has closed"));
}

TEST_P(Agreement, BadArgumentsAreRefusedBeforeAnythingIsSent) {
  const auto refusal = [&](const Arguments& arguments) {
    return thrown_by([&] { call(0, arguments); });
  };
  const auto refused = [](const char* words) { return FailsWith(Code::invalid_argument, words); };
  const Tensor* tensor = filled(7, 1);
  const Tensor alias = *tensor;
  const std::array<std::int64_t, 2> splits{3, 4};
  EXPECT_THAT(refusal({Kind::allreduce}), refused("`input` is null"));
  EXPECT_THAT(refusal({Kind::allreduce, tensor, filled(8, 1)}), refused("28 bytes.*32 bytes"));
  EXPECT_THAT(refusal({Kind::broadcast, tensor, nullptr, workers}), refused("root .* is not one"));
  EXPECT_THAT(refusal({Kind::alltoall, tensor}), refused("7 rows cannot be shared equally"));
  EXPECT_THAT(refusal({.kind = Kind::alltoall, .input = tensor, .splits = splits}),
              refused("2 splits"));
  EXPECT_THAT(refusal({Kind::reduce_scatter, tensor, &alias}), refused("overlap"));
  EXPECT_THAT(refusal({Kind::reduce_scatter, tensor, tensor}), refused("overlap"));
  EXPECT_THAT(refusal({.kind = Kind::allreduce,
                       .input = filled(4, 1, "int8"),
                       .reduce_options = {.prescale = 2}}),
              refused("prescale 2 on int8"));
  EXPECT_THAT(refusal({.kind = Kind::allreduce, .input = tensor, .reduce_options = {9}}),
              refused("unknown reduction 9"));
  EXPECT_THAT(thrown_by([&] { point_to_point(0, Kind::send, *tensor, 0); }),
              refused("not another"));
  expect_usable();
}

INSTANTIATE_TEST_SUITE_P(Workers, Agreement, testing::Values(3, 9),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace pushmesh

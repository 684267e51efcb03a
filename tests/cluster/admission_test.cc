// Who gets into a job, and what the others are told.
#include <gtest/gtest.h>

#include "cluster/expectations.h"
#include "cluster/simulation.h"

namespace pushmesh::control {
namespace {

using namespace std::chrono_literals;

class Admission : public testing::Test, public Simulation {
 protected:
  Node& arrive(Role role, const Settings& settings = {}) {
    Node& node = start(role, settings);
    run(300ms);
    return node;
  }
  Node& worker(const Settings& settings = {}) { return arrive(Role::worker, settings); }
  Node& server(const Settings& settings = {}) { return arrive(Role::server, settings); }

  static testing::AssertionResult refused(const Node& node, const std::string& text) {
    return says(node.failure, Code::mismatch, text);
  }
};

TEST_F(Admission, AssignsRanksAroundExplicitOnes) {
  start_scheduler({.workers = 3, .servers = 1});
  const Node& first = worker();
  const Node& second = worker();
  const Node& only_server = server();
  const Node& claimant = worker({.rank = 0});
  EXPECT_EQ(claimant.id.rank, 0);
  EXPECT_EQ(first.id.rank, 1);
  EXPECT_EQ(second.id.rank, 2);
  const Roster roster = only_server.roster.value();
  EXPECT_EQ(std::tie(roster.epoch, roster.workers, roster.servers), std::make_tuple(1U, 3, 1));
}

TEST_F(Admission, RefusesNewcomersThatDisagreeAndGoesOn) {
  start_scheduler({});
  const Node& first = worker({.workers = 2, .servers = 0, .rank = 0});
  EXPECT_TRUE(refused(worker({.rank = 0}), "pid 2): its rank is taken by worker 0 (host, pid 1)"));
  EXPECT_TRUE(refused(worker({.workers = 3}), "it has workers=3, but the job has workers=2"));
  EXPECT_TRUE(refused(worker({.servers = 1}), "it has servers=1, but the job has servers=0"));
  EXPECT_TRUE(refused(worker({.rank = 2}), "it has rank=2, but the job has workers=2"));
  EXPECT_TRUE(refused(worker({.team = "b"}), "team=\"b\", but the job has teams=1"));
  EXPECT_TRUE(worker().roster);
  EXPECT_TRUE(refused(worker(), "3 workers, but the job has workers=2 and is full"));
  EXPECT_TRUE(first.departed.empty());
}

TEST_F(Admission, RefusesAnotherVersion) {
  Node& node = start(Role::worker, {});
  node.tamper = [](Message& message) { message = Hello{99}; };
  start_scheduler({.workers = 1});
  run(1s);
  EXPECT_TRUE(
      refused(node, fmt::format("version 99, but the job speaks version {}", protocol_version)));
}

TEST_F(Admission, AJoinCountsOnlyOnTheConnectionThatWasChallenged) {
  start_scheduler({.workers = 2});
  Node& node = start(Role::worker, {});
  Message overheard;
  node.tamper = [&](Message& message) {
    if (std::holds_alternative<Join>(message)) {
      overheard = message;
    }
  };
  run(1s);
  std::get<Join>(overheard).member.incarnation = 999;
  scheduler_messages = 0;
  inject("stranger", overheard);
  EXPECT_EQ(scheduler_messages, 0U)
      << "a seat would have completed the team, and begun a roll call";
  EXPECT_TRUE(worker().roster);
}

TEST_F(Admission, NodesThatCameBeforeTheSizeMustFitIt) {
  start_scheduler({});
  const Node& beyond = worker({.rank = 5});
  const Node& early = worker();
  const Node& surplus = worker();
  EXPECT_TRUE(worker({.workers = 2, .rank = 1}).roster);
  EXPECT_TRUE(refused(beyond, "rank=5, but the job has workers=2"));
  EXPECT_TRUE(refused(surplus, "is full"));
  EXPECT_EQ(early.id.rank, 0);
}

TEST_F(Admission, UnstatedServersAreNone) {
  start_scheduler({});
  const Node& early = server();
  EXPECT_EQ(worker({.workers = 1}).roster.value().servers, 0);
  EXPECT_TRUE(refused(early, "set servers on the workers or the scheduler"));
  EXPECT_TRUE(refused(server(), "set servers on the workers or the scheduler"));
}

TEST_F(Admission, ANodeThatGoesEarlyFreesItsRankAndItsSize) {
  start_scheduler({.peer_timeout = 2s});
  leave(worker({.workers = 5, .rank = 0}));
  run(100ms);
  kill(worker({.workers = 4, .rank = 0}));
  run(100ms);
  worker({.workers = 3, .rank = 0}).frozen = true;
  run(2s);
  Node& last = worker({.workers = 1, .rank = 0});
  EXPECT_TRUE(last.roster);
  leave(last);
  run(1s);
  EXPECT_TRUE(says(outcome(), Code::ok));
}

TEST_F(Admission, ANodeThatThawsJoinsAgain) {
  start_scheduler({.workers = 2, .peer_timeout = 2s});
  Node& node = worker();
  node.frozen = true;
  run(3s);
  node.frozen = false;
  inject(node.connection, Heartbeat{});
  worker();
  EXPECT_TRUE(node.roster);
}

TEST_F(Admission, EveryoneNamesTheSameMissingRanks) {
  start_scheduler({.join_timeout = 20s});
  const Node& first = worker({.workers = 4, .servers = 2, .rank = 1, .join_timeout = 5s});
  const Node& second = worker({.join_timeout = 10s});
  const Node& third = server({.rank = 0});
  run(20s);
  for (const auto& status :
       {first.failure, second.failure, third.failure, outcome().value(), worker().failure}) {
    EXPECT_TRUE(says(status, Code::peer_lost, ": workers 2-3 and server 1 are missing"));
    EXPECT_EQ(status.peer(), (NodeId{Role::worker, 2}));
  }
}

TEST_F(Admission, TimeOutsSayWhatElseIsWrong) {
  const Node& alone = worker({.scheduler = "a:1", .join_timeout = 1s});
  run(1s);
  EXPECT_TRUE(says(alone.failure, Code::peer_lost, "never answered at a:1"));
  start_scheduler({});
  const Node& unsized = worker({.join_timeout = 1s});
  const Node& abandoned = worker({.join_timeout = 5s});
  run(1s);
  EXPECT_TRUE(says(unsized.failure, Code::peer_lost, "set PUSHMESH_WORKERS"));
  kill_scheduler();
  run(5s);
  EXPECT_TRUE(says(abandoned.failure, Code::peer_lost, "stopped answering"));
}

TEST_F(Admission, ClosingTheSchedulerReleasesThoseWhoWait) {
  start_scheduler({.workers = 2});
  const Node& node = worker();
  close_scheduler();
  run(1s);
  EXPECT_TRUE(says(node.failure, Code::peer_lost, "closed before the job assembled: worker 1"));
  EXPECT_TRUE(says(outcome(), Code::closed));
}

TEST_F(Admission, TeamsAreIndependent) {
  start_scheduler({.join_timeout = 10s});
  Node& red = worker({.workers = 1, .team = "red", .teams = 4});
  Node& blue = worker({.workers = 1, .team = "blue"});
  const Node& green = worker({.workers = 2, .team = "green"});
  EXPECT_TRUE(refused(worker({.team = "grey", .teams = 2}), "teams=2, but the job has teams=4"));
  EXPECT_NE(red.roster.value().job, blue.roster.value().job);
  leave(red);
  run(10s);
  EXPECT_TRUE(says(green.failure, Code::peer_lost, "in team \"green\", worker 1 is missing"));
  EXPECT_TRUE(blue.departed.empty());
  EXPECT_FALSE(outcome());
  leave(blue);
  run(1s);
  EXPECT_TRUE(says(outcome(), Code::peer_lost, "nobody came of 1 of the 4 teams"));
}

TEST_F(Admission, ANodeOfTheNextJobWaitsForWorkerZeroToCatchUp) {
  const Settings hosted{.host_scheduler = true, .workers = 2};
  start_scheduler(hosted);
  worker({.rank = 0});
  leave(worker({.rank = 1}));
  run(1s);
  const Node& next = worker({.rank = 1});
  close_scheduler();
  run(1s);
  kill_scheduler();
  start_scheduler(hosted);
  worker({.rank = 0});
  EXPECT_TRUE(next.roster);
}

TEST_F(Admission, AJobTooLargeForTheDescriptorsIsRefused) {
  EXPECT_THROW(start_scheduler({.workers = 11}, 10), Error);
  start_scheduler({}, 10);
  EXPECT_TRUE(says(worker({.workers = 9, .servers = 3}).failure, Code::unavailable,
                   "`ulimit -n` by at least 2"));
}

}  // namespace
}  // namespace pushmesh::control

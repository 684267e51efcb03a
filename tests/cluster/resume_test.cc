// Members that come back to their scheduler, or to its successor.
#include <gtest/gtest.h>

#include "cluster/expectations.h"
#include "cluster/simulation.h"

namespace pushmesh::control {
namespace {

using namespace std::chrono_literals;

class Resuming : public testing::Test, public Simulation {
 protected:
  Resuming() { address = "host:7000"; }

  void assemble(const Settings& settings) {
    start_scheduler(settings);
    for (int rank = 0; rank < settings.workers; ++rank) {
      workers.push_back(&start(Role::worker, {.rank = rank}));
    }
    run(1s);
  }

  void crash() {
    kill_scheduler();
    run(100ms);
  }

  Node& come(Role role = Role::worker) {
    Node& node = start(role, {.elastic = true});
    run(300ms);
    return node;
  }

  std::vector<Node*> workers;
};

TEST_F(Resuming, ASuccessorGoesOnWithTheRanksAndTheCounters) {
  assemble({.workers = 2, .max_workers = 4});
  Node& second = come();
  crash();
  EXPECT_EQ(workers[0]->contact, Contact::interrupted);
  start_scheduler({});
  Node& third = come();
  run(2s);
  EXPECT_EQ(workers[0]->contact, Contact::kept);
  ASSERT_EQ(third.id.rank, 3);
  EXPECT_EQ(third.roster->job, second.roster->job);
  EXPECT_EQ(third.roster->founders(), 2);
  EXPECT_EQ(third.roster->members[3].arrival, 2U);
  EXPECT_EQ(second.arrived.size(), 1U);
  EXPECT_TRUE(second.departed.empty());
}

TEST_F(Resuming, ItWaitsForAMemberOnlyUntilAnotherHasSeenItGo) {
  assemble({.workers = 3});
  crash();
  kill(*workers[2]);
  start_scheduler({});
  run(20s);
  EXPECT_EQ(workers[0]->contact, Contact::interrupted);
  run(11s);
  EXPECT_EQ(workers[0]->departed.count({Role::worker, 2}), 1U);

  crash();
  kill(*workers[1]);
  workers[0]->lost = {{Role::worker, 1}};
  regroup(*workers[0], {.epoch = 1});
  start_scheduler({});
  run(2s);
  EXPECT_EQ(workers[0]->epoch_lists.at(0).ranks, std::vector{0});
  EXPECT_EQ(workers[0]->departed.size(), 2U);
}

TEST_F(Resuming, AnEpochThatOnlySomeHeardOfReachesTheRest) {
  assemble({.workers = 2, .max_workers = 3});
  regroup(*workers[0], {.epoch = 1, .min_workers = 3});
  regroup(*workers[1], {.epoch = 1});
  run(300ms);
  workers[1]->frozen = true;
  Node& newcomer = come();
  regroup(newcomer, {});
  run(300ms);
  crash();
  workers[1]->frozen = false;
  cut(*workers[1]);
  ASSERT_TRUE(workers[1]->epoch_lists.empty());
  workers[1]->listener.regrouped = [&](const EpochMembers&) {
    EXPECT_EQ(workers[1]->arrived.size(), 1U);
  };
  start_scheduler({});
  run(2s);
  for (const Node* node : {workers[0], workers[1], &newcomer}) {
    ASSERT_EQ(node->epoch_lists.size(), 1U);
    EXPECT_EQ(node->epoch_lists[0].epoch, 2U);
    EXPECT_EQ(node->epoch_lists[0].ranks, (std::vector{0, 1, 2}));
  }
}

TEST_F(Resuming, OneThatWasGivenUpStaysOutUnderASuccessor) {
  for (const bool replaced : {false, true}) {
    workers.clear();
    assemble({.workers = 2, .elastic = true});
    stop(*workers[1], true);
    run(31s);
    Node* const successor = replaced ? &come() : nullptr;
    crash();
    stop(*workers[1], false);
    start_scheduler({});
    run(2s);
    EXPECT_EQ(workers[1]->contact, Contact::expelled);
    EXPECT_EQ(workers[0]->contact, Contact::kept);
    EXPECT_EQ(workers[0]->arrived.size(), replaced ? 1U : 0U);
    EXPECT_TRUE(successor == nullptr || successor->contact == Contact::kept);
    kill(*workers[0]);
    crash();
  }
}

TEST_F(Resuming, OneThatWasGivenUpKeepsItsLinksWhereNobodyCanReplaceIt) {
  assemble({.workers = 2});
  stop(*workers[1], true);
  run(31s);
  stop(*workers[1], false);
  run(1s);
  EXPECT_EQ(workers[1]->contact, Contact::ended);
  EXPECT_TRUE(says(workers[1]->cut_off, Code::peer_lost, "gave this node up"));
}

TEST_F(Resuming, ASchedulerThatWasCutOffFromAllTakesThemBack) {
  assemble({.workers = 2, .elastic = true});
  stop(*workers[0], true);
  run(600ms);  // So that they fall silent at different heartbeats.
  stop(*workers[1], true);
  run(40s);
  stop(*workers[0], false);
  stop(*workers[1], false);
  run(2s);
  for (Node* node : workers) {
    EXPECT_EQ(node->contact, Contact::kept);
    EXPECT_TRUE(node->departed.empty());
    leave(*node);
  }
  run(31s);
  EXPECT_TRUE(outcome().value().ok());
}

TEST_F(Resuming, OneThatFreezesDuringTheRecoveryFindsOut) {
  assemble({.workers = 3, .elastic = true});
  crash();
  kill(*workers[2]);
  start_scheduler({});
  run(300ms);
  stop(*workers[1], true);
  run(40s);
  stop(*workers[1], false);
  run(1s);
  EXPECT_EQ(workers[1]->contact, Contact::expelled);
}

TEST_F(Resuming, AConnectionThatIsOnlyResetCostsNothing) {
  assemble({.workers = 2, .elastic = true});
  cut(*workers[1]);
  run(1min);
  EXPECT_EQ(workers[1]->contact, Contact::kept);
  EXPECT_TRUE(workers[0]->departed.empty());
  EXPECT_TRUE(workers[0]->arrived.empty());
}

TEST_F(Resuming, ALeftoverDoesNotTakeOverTheNextJobsScheduler) {
  assemble({.workers = 1});
  stop(*workers[0], true);
  crash();
  start_scheduler({.workers = 2});
  Node& first = start(Role::worker, {});
  run(300ms);
  stop(*workers[0], false);
  run(300ms);
  EXPECT_TRUE(says(workers[0]->cut_off, Code::peer_lost, "an earlier job"));
  start(Role::worker, {});
  run(300ms);
  EXPECT_TRUE(first.roster.has_value());
}

TEST_F(Resuming, LeftoversThatCameFirstMakeWayForTheNextJob) {
  assemble({.workers = 1});
  crash();
  start_scheduler({.workers = 1});
  run(300ms);
  Node& founder = start(Role::worker, {});
  run(300ms);
  EXPECT_EQ(workers[0]->contact, Contact::ended);
  EXPECT_NE(founder.roster.value().job, workers[0]->roster.value().job);

  crash();
  start_scheduler({.workers = 2});
  run(300ms);
  EXPECT_TRUE(says(founder.cut_off, Code::peer_lost, "an earlier job"));
}

TEST_F(Resuming, OneThatWasReplacedDoesNotWinByComingFirst) {
  assemble({.workers = 1, .elastic = true, .rejoin_timeout = forever});
  stop(*workers[0], true);
  run(31s);
  Node& replacement = come();
  stop(replacement, true);
  crash();
  start_scheduler({});
  stop(*workers[0], false);
  run(500ms);
  stop(replacement, false);
  run(2s);
  EXPECT_EQ(workers[0]->contact, Contact::expelled);
  EXPECT_EQ(replacement.contact, Contact::kept);
}

TEST_F(Resuming, NobodyWaitsForASchedulerThatWorkerZeroHosted) {
  assemble({.host_scheduler = true, .workers = 2, .elastic = true});
  crash();
  EXPECT_EQ(workers[1]->contact, Contact::ended);
}

TEST_F(Resuming, NewcomersThatComeBeforeAssemblyWaitForIt) {
  start_scheduler({});
  Node& worker = start(Role::worker, {});
  Node& extra = start(Role::server, {.rank = 2, .elastic = true});
  run(1s);
  const Settings service{.workers = 0, .servers = 2, .max_workers = 1, .max_servers = 3};
  Node& first = start(Role::server, service);
  run(1s);
  EXPECT_EQ(worker.verdicts + extra.verdicts + first.verdicts, 0);
  start(Role::server, service);
  run(1s);
  ASSERT_TRUE(worker.roster && extra.roster) << worker.failure.message() << extra.failure.message();
  EXPECT_TRUE(worker.roster->service());
  EXPECT_EQ(first.arrived.size(), 2U);
}

}  // namespace
}  // namespace pushmesh::control

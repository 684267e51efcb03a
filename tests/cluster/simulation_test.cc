// Whole lives of jobs. PUSHMESH_SEEDS sets how many random ones are run.
#include "cluster/simulation.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "base/options.h"
#include "base/parse.h"
#include "cluster/expectations.h"

namespace pushmesh::control {
namespace {

using namespace std::chrono_literals;
using Node = Simulation::Node;

std::vector<Node*> assemble(Simulation& world, std::int32_t workers) {
  world.start_scheduler({.workers = workers, .peer_timeout = 10s});
  std::vector<Node*> nodes;
  nodes.reserve(workers);
  for (std::int32_t rank = 0; rank < workers; ++rank) {
    nodes.push_back(&world.start(Role::worker, {.rank = rank}));
  }
  world.run(400ms);
  return nodes;
}

std::optional<Status> departure(const Node& witness, const Node& gone) {
  return witness.departed.count(gone.id) == 1
             ? std::optional(witness.departed.find(gone.id)->second)
             : std::nullopt;
}

TEST(Liveness, LossesAreToldInTime) {
  Simulation world;
  const auto nodes = assemble(world, 4);
  world.leave(*nodes[1]);
  world.kill(*nodes[2]);
  nodes[3]->frozen = true;
  world.run(1s);
  EXPECT_TRUE(says(departure(*nodes[0], *nodes[1]), Code::ok));
  EXPECT_TRUE(
      says(departure(*nodes[0], *nodes[2]), Code::peer_lost, "worker 2 (host, pid 3) went"));
  world.run(7s);
  EXPECT_FALSE(departure(*nodes[0], *nodes[3]));
  world.run(2s);
  EXPECT_TRUE(says(departure(*nodes[0], *nodes[3]), Code::peer_lost, "peer_timeout of 10 s"));
  EXPECT_FALSE(world.outcome());
  world.leave(*nodes[0]);
  world.run(1s);
  EXPECT_EQ(world.outcome().value().peer(), nodes[2]->id);
}

TEST(Liveness, ASchedulerThatWasStoppedBlamesNobody) {
  Simulation world;
  const auto nodes = assemble(world, 3);
  world.stall_scheduler(1h);
  world.run(1min);
  world.leave(*nodes[2]);
  world.run(1s);
  EXPECT_FALSE(nodes[2]->protocol) << "its exit waits for the scheduler";
  world.run(1h);
  EXPECT_EQ(nodes[0]->departed.size(), 1U);
  EXPECT_TRUE(says(departure(*nodes[0], *nodes[2]), Code::ok));
}

TEST(Liveness, AClosingSchedulerDeliversWhatItOwes) {
  Simulation world;
  const auto nodes = assemble(world, 3);
  world.leave(*nodes[0]);
  world.run(60ms);
  world.close_scheduler();
  EXPECT_FALSE(world.scheduler_finished());
  world.run(200ms);
  EXPECT_TRUE(world.scheduler_finished());
  EXPECT_EQ(nodes[1]->departed.size(), 1U);
  EXPECT_TRUE(nodes[1]->failure.ok());
}

TEST(Scale, MessagesAreLinearInTheNumberOfNodes) {
  for (const std::int32_t size : {64, 1024}) {
    Simulation world;
    const auto nodes = assemble(world, size);
    for (Node* const node : nodes) {
      ASSERT_EQ(node->roster.value().workers, size);
      node->roster.reset();
      world.leave(*node);
    }
    world.run(1s);
    EXPECT_TRUE(says(world.outcome(), Code::ok));
    EXPECT_EQ(world.rosters_encoded, 1U);
    EXPECT_LE(world.scheduler_messages, 14U * size);
  }
}

/// Starts the nodes of a few teams and their scheduler in any order, with mishaps, and then ends
/// the nodes in any order and manner.
class RandomJob {
 public:
  explicit RandomJob(std::uint32_t seed) : world_(seed) {
    common_.workers = 1 + draw(5);
    common_.servers = draw(4);
    common_.teams = 1 + draw(3);
    common_.peer_timeout = 3s;
    for (int team = 0; team < common_.teams; ++team) {
      for (const Role role : {Role::worker, Role::server}) {
        for (int rank = 0; rank < (role == Role::worker ? common_.workers : common_.servers);
             ++rank) {
          places_.insert(places_.begin() + draw(std::ssize(places_) + 1),
                         {std::to_string(team), {role, rank}});
        }
      }
    }
  }

  void start() {
    const bool told = draw(2) == 0;
    const Settings scheduler = told ? common_ : Settings{.peer_timeout = common_.peer_timeout};
    const int scheduler_turn = draw(std::ssize(places_));
    std::map<std::string, std::size_t> arrivals;
    for (int turn = 0; turn < std::ssize(places_); ++turn) {
      Place& place = places_[turn];
      Settings settings = told && draw(2) == 0 ? Settings() : common_;
      settings.team = place.team;
      place.explicit_rank = draw(2) == 0;
      settings.rank = place.explicit_rank ? std::optional(place.id.rank) : std::nullopt;
      // A mishap of a team's last node would come after assembly, or not, by chance.
      const bool last = ++arrivals[place.team] == places_.size() / common_.teams;
      if (!last && draw(4) == 0) {
        Node& victim = world_.start(place.id.role, settings);
        pause();
        draw(2) == 0 ? world_.kill(victim) : world_.leave(victim);
        world_.run(60ms);
      }
      place.node = &world_.start(place.id.role, settings);
      if (turn == scheduler_turn) {
        world_.start_scheduler(scheduler);
      }
      pause();
      if (!last && draw(4) == 0) {
        world_.cut(*place.node);
        world_.run(300ms);
      }
    }
    world_.run(1s);
  }

  void check_rosters() const {
    std::set<std::pair<std::string, std::string>> rosters;
    std::set<std::uint64_t> jobs;
    for (const Place& place : places_) {
      const Node& node = *place.node;
      ASSERT_TRUE(node.roster) << node.failure.message();
      const Roster roster = node.roster.value();
      EXPECT_EQ(roster.workers, common_.workers);
      EXPECT_EQ(roster.servers, common_.servers);
      EXPECT_EQ(node.id.role, place.id.role);
      EXPECT_TRUE(!place.explicit_rank || node.id == place.id);
      EXPECT_EQ(
          roster.members.at(node.id.rank + (node.id.role == Role::server ? roster.workers : 0))
              .incarnation,
          node.incarnation);
      rosters.emplace(place.team, encode(roster));
      jobs.insert(roster.job);
    }
    EXPECT_EQ(std::ssize(rosters), common_.teams);
    EXPECT_EQ(std::ssize(jobs), common_.teams);
  }

  void end() {
    const bool faults = draw(2) == 0;
    bool any_lost = false;
    for (Place& place : places_) {
      if (draw(8) == 0) {
        world_.stall_scheduler(10s);
        world_.run(10s);
      }
      if (&place == &places_.back()) {
        world_.run(4s);
        check_witness(place);
      }
      place.lost = faults && draw(2) == 0;
      any_lost |= place.lost;
      if (!place.lost) {
        world_.leave(*place.node);
      } else if (draw(2) == 0) {
        world_.kill(*place.node);
      } else {
        place.node->frozen = true;
      }
      pause();
      EXPECT_EQ(place.node->verdicts, 1);
    }
    world_.run(4s);
    EXPECT_TRUE(says(world_.outcome(), any_lost ? Code::peer_lost : Code::ok));
  }

 private:
  struct Place {
    std::string team;
    NodeId id;
    bool explicit_rank = false;
    bool lost = false;
    Node* node = nullptr;
  };

  /// The last node has heard, once and rightly, how each of its team went, and of nobody else.
  void check_witness(const Place& witness) const {
    EXPECT_FALSE(world_.outcome());
    EXPECT_EQ(witness.node->departed.size(), (places_.size() / common_.teams) - 1);
    for (const Place& place : places_) {
      if (place.team == witness.team && &place != &witness) {
        EXPECT_TRUE(
            says(departure(*witness.node, *place.node), place.lost ? Code::peer_lost : Code::ok));
      }
    }
  }

  int draw(std::int64_t bound) {
    return static_cast<int>(world_.draw(static_cast<std::uint32_t>(bound)));
  }
  void pause() { world_.run(1us * draw(draw(3) == 0 ? 700000 : 1000)); }

  Simulation world_;
  Settings common_;
  std::vector<Place> places_;
};

TEST(Simulation, RandomJobsAssembleAndEnd) {
  Environment environment = process_environment();
  environment.try_emplace("PUSHMESH_SEEDS", "300");
  const std::int64_t seeds = parse_integer(environment["PUSHMESH_SEEDS"], 1, INT32_MAX);
  for (std::uint32_t seed = 1; seed <= seeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    RandomJob job(seed);
    job.start();
    ASSERT_NO_FATAL_FAILURE(job.check_rosters());
    job.end();
  }
}

}  // namespace
}  // namespace pushmesh::control

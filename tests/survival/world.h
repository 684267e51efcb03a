// An elastic job in one thread: the real scheduler, members and contexts, on simulated networks.
#pragma once

#include <deque>
#include <list>
#include <memory>
#include <vector>

#include "cluster/simulation.h"
#include "support/team.h"
#include "transport/simulated_link.h"

namespace pushmesh {

/// It links nodes by the rules of Startup, at moments that the seed chooses.
class World : Immovable {
 public:
  struct Process {
    control::Simulation::Node* member = nullptr;
    std::unique_ptr<Actor> actor;  ///< Null until it has its roster.
    std::deque<Member> newcomers;
    bool ready = false;
    bool dead = false;

    [[nodiscard]] bool running() const { return ready && !dead && !actor->frozen; }
  };

  World(std::uint32_t seed, Settings settings);
  ~World();

  Process& start(Role role);
  void kill(Process& process);
  void freeze(Process& process, bool frozen);

  /// Gives some nodes a turn, moves some of what is in flight, and lets `time` pass.
  void step(Duration time);

  std::uint32_t draw(std::uint32_t bound) { return control_.draw(bound); }
  std::list<Process>& processes() { return processes_; }
  control::Simulation& control() { return control_; }

 private:
  Process* find(const Member& member);
  void assemble(Process& process, const Roster& roster, NodeId self);
  void link(Process& process);
  void welcome(Process& process);

  Settings settings_;
  control::Simulation control_;
  SimulatedNetwork network_;
  std::list<Process> processes_;
};

}  // namespace pushmesh

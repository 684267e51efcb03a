// An elastic job in one thread: the real scheduler, members and contexts, on simulated networks.
#pragma once

#include <array>
#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <vector>

#include "cluster/simulation.h"
#include "node/initial_links.h"
#include "support/team.h"
#include "transport/simulated_link.h"

namespace pushmesh {

/// It links nodes by the rules of Startup, at moments that the seed chooses.
class World : Immovable {
 public:
  struct Process {
    control::Simulation::Node* member = nullptr;
    std::unique_ptr<Actor> actor;  ///< Null until it has its roster.
    /// The scheduler's news, from an arrival on. Each returns false until it has been dealt with.
    std::deque<std::function<bool()>> news;
    std::vector<NodeId> initial_peers;
    bool ready = false;
    bool dead = false;
    bool expelled = false;  ///< It has yet to hang up on the scheduler.

    [[nodiscard]] bool running() const { return ready && !dead && !actor->frozen; }
  };

  /// A job of more than `small` nodes makes most of its links on demand.
  World(std::uint32_t seed, Settings settings, std::int32_t small = small_job);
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
  /// A link in the making. Its ends are attached at different times.
  struct Dial {
    std::array<Process*, 2> ends;  ///< The dialer first.
    Time deadline;
    std::array<std::unique_ptr<Link>, 2> links;
    bool answered = false;
  };

  Process* find(const Member& member);
  void assemble(Process& process, const Roster& roster, NodeId self);
  static void tell(Process& process, std::function<void()> event);
  static void welcome(Process& process, const Member& newcomer);
  static bool knows(const Process& process, const Process& other);
  /// Both return whether the dial is over.
  bool call(Dial& dial);
  bool attach(Dial& dial);

  Settings settings_;
  std::int32_t small_;
  control::Simulation control_;
  SimulatedNetwork network_;
  std::list<Process> processes_;
  std::list<Dial> dials_;
};

}  // namespace pushmesh

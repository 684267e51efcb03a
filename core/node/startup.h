#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "base/environment.h"
#include "cluster/scheduler.h"
#include "cluster/scheduler_client.h"
#include "engine/engine.h"
#include "transport/connector.h"

namespace pushmesh {

/// Takes a node into its job, on a thread of its own: finds its address, joins through the
/// scheduler, and links it to its peers. It then keeps the membership until it is destroyed, and in
/// an elastic job links to newcomers. The elder always dials, since only the younger is sure to
/// know of the other.
class Startup : Immovable {
 public:
  /// All are called with the engine's lock held.
  struct Events {
    std::function<void()> assembled;  ///< The context knows its team, and has no links yet.
    std::function<void(const Status& outcome)> ended;
    std::function<void(const EpochMembers& epoch_members)> regrouped;
    std::function<void(const Status& why)> cut_off;
  };

  Startup(Engine& engine, Role role, Events events);
  ~Startup();

  /// Needs the lock, and a node that is ready and not closed.
  void regroup(const control::Regroup& request);

  /// Stops joining and linking. The scheduler hears nothing until destruction.
  void stop();

 private:
  struct Verdict {
    Status status;
    Roster roster;
    NodeId self;
  };

  void run();
  void join_job();
  void open_connector(Time deadline);
  Verdict await_verdict(Member self, Time began);
  void link_peers(const Roster& roster, NodeId self, Time deadline);
  bool is_given_up(const Member& member);
  void await_links(NodeId self, Time deadline);
  void welcome_newcomers();
  void welcome(const Member& newcomer);

  Engine& engine_;
  Settings settings_;
  Environment environment_;  ///< Copied by the thread that may change it, if it will be needed.
  Role role_;
  Events events_;
  Signal stop_;
  bool exposed_ = false;  ///< It listens beyond loopback.

  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<Verdict> verdict_;
  std::deque<Member> newcomers_;
  bool stopping_ = false;

  std::unique_ptr<Scheduler> scheduler_;
  std::unique_ptr<SchedulerClient> scheduler_client_;
  std::unique_ptr<Connector> connector_;
  std::thread thread_;
};

}  // namespace pushmesh

#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "base/environment.h"
#include "cluster/scheduler.h"
#include "cluster/scheduler_client.h"
#include "engine/engine.h"
#include "transport/connector.h"

namespace pushmesh {

/// Takes a node into its job, on a thread of its own: finds its address, joins through the
/// scheduler, and makes its first links. It then keeps the membership until it is destroyed, and
/// makes the links that the context asks for.
class Startup : Immovable {
 public:
  /// All are called with the engine's lock held.
  struct Events {
    std::function<void()> assembled;  ///< The context knows its team, and has no links yet.
    std::function<void(const Status& outcome)> ended;
    std::function<void(const EpochMembers& epoch_members)> regrouped;
    std::function<void(std::int32_t rank, std::uint32_t epoch, const Status& loss)> regrouping;
  };

  Startup(Engine& engine, Role role, Events events);
  ~Startup();

  /// Needs the lock, and a node that is ready and not closed.
  void regroup(const control::Regroup& request);

  /// Stops joining. The scheduler hears nothing until destruction.
  void stop();
  /// Follows stop(). The caller holds no lock.
  void stop_linking();

 private:
  struct Verdict {
    Status status;
    Roster roster;
    NodeId self;
  };

  struct FailedDial {
    NodeId peer;
    Status why;
    Time fatal_at;  ///< Unless the scheduler has given the peer up by then.
  };

  void run();
  void join_job();
  void open_connector(Time deadline);
  Verdict await_verdict(Member self, Time began);
  void accept_links();
  void dial(const Member& member);
  void on_dial_failure(NodeId peer, const Status& why);
  void await_links(std::vector<NodeId> missing);

  /// Runs `event` with the lock, once the newcomers that came before it have been admitted.
  void in_order(std::function<void()> event);
  void on_arrival(const Member& newcomer);
  /// Needs the lock. Returns false if a newcomer's predecessor has yet to be unlinked.
  bool catch_up();
  void follow_arrivals();

  Engine& engine_;
  Settings settings_;
  Environment environment_;  ///< Copied by the thread that may change it, if it will be needed.
  Role role_;
  Events events_;
  Signal stop_;
  bool exposed_ = false;  ///< It listens beyond loopback.

  // Under the engine's lock.
  bool ready_ = false;
  std::vector<FailedDial> failed_dials_;  ///< Until it is ready.
  /// The scheduler's news, from an arrival on. Each returns false until it has been dealt with.
  std::deque<std::function<bool()>> news_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<Verdict> verdict_;
  bool behind_ = false;  ///< There is news to catch up on.
  bool stopping_ = false;

  std::unique_ptr<Scheduler> scheduler_;
  std::unique_ptr<SchedulerClient> scheduler_client_;
  std::unique_ptr<Connector> connector_;
  std::thread thread_;
};

}  // namespace pushmesh

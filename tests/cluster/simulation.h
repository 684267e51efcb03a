// A scheduler and its nodes in one thread, on a simulated network and clock.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <random>
#include <string>

#include "cluster/member_protocol.h"
#include "cluster/scheduler_protocol.h"

namespace pushmesh::control {

/// Like TCP, a connection keeps its order and delivers what was sent before it closed. Connections
/// overtake each other at random.
class Simulation {
 public:
  struct Node {
    std::uint64_t incarnation = 0;
    std::optional<Roster> roster;
    NodeId id;
    Status failure;
    int verdicts = 0;  ///< Calls of `assembled` and `failed`.
    std::multimap<NodeId, Status> departed;
    bool frozen = false;  ///< A frozen node loses its messages and its timers.
    bool stopped = false;
    std::vector<std::function<void()>> unread;
    std::function<void(Message&)> tamper;
    SchedulerClient::Events listener;  ///< Those that are set are called too.
    std::vector<Member> arrived;
    std::vector<EpochMembers> epoch_lists;
    std::multimap<std::int32_t, std::pair<std::uint32_t, Status>> regrouping;  ///< By rank.
    Contact contact = Contact::kept;
    Status cut_off;  ///< Why that is not `kept`.
    std::vector<NodeId> lost;
    std::unique_ptr<MemberProtocol> protocol;  ///< Null once the node has ended.
    Connection connection;
    Time timer = never;
  };

  explicit Simulation(std::uint32_t seed = 1) : random_(seed) {}

  void start_scheduler(Settings settings, std::int64_t capacity = 100000);
  void close_scheduler();
  void kill_scheduler();
  /// Stops the scheduler for a while. When it wakes, its timer is ahead of its input.
  void stall_scheduler(Duration duration);

  Node& start(Role role, const Settings& settings, const Placement& placement = {});
  void regroup(Node& node, const Regroup& request);
  void leave(Node& node);
  void kill(Node& node);
  /// Breaks the node's connection, of which only the node learns.
  void cut(Node& node);

  /// Like cut(), but the scheduler learns of it too.
  void part(Node& node);
  /// Stops a node, or lets it go on. Unlike one that is `frozen`, it then reads what came
  /// meanwhile.
  void stop(Node& node, bool stopped);

  /// A message from a connection that belongs to no node.
  void inject(const Connection& from, const Message& message);

  void run(Duration duration);
  std::uint32_t draw(std::uint32_t bound) { return static_cast<std::uint32_t>(random_() % bound); }

  [[nodiscard]] Time now() const { return now_; }
  [[nodiscard]] std::optional<Status> outcome() const { return scheduler_->outcome(); }
  [[nodiscard]] bool scheduler_finished() const { return scheduler_->finished(); }

  /// Only a scheduler that is given its port can succeed another.
  std::string address = "host:0";
  std::size_t scheduler_messages = 0;  ///< Sent and received.
  std::size_t rosters_encoded = 0;
  std::size_t scheduler_bytes = 0;  ///< Sent.

 private:
  struct Wire {
    Node* node = nullptr;
    bool open = true;  ///< As the scheduler sees it.
    Time last_up;
    Time last_down;
  };

  void at(Time time, std::function<void()> action);
  void carry(Time& last, std::function<void()> action);
  void to_scheduler(std::function<void()> action);
  void to_node(const Connection& connection, std::function<void(Node&)> action);
  void dial(Node& node);
  void hang_up(Node& node);
  void serve(Node& node);
  void serve_scheduler();

  std::mt19937 random_;
  Time now_;
  std::multimap<Time, std::function<void()>> events_;
  std::deque<Node> nodes_;
  std::map<Connection, Wire> wires_;
  std::unique_ptr<SchedulerProtocol> scheduler_;
  Time scheduler_timer_ = never;
  Time stalled_until_;
  std::vector<std::function<void()>> backlog_;
};

}  // namespace pushmesh::control

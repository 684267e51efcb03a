#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "base/clock.h"
#include "base/settings.h"
#include "cluster/messages.h"
#include "cluster/scheduler_client.h"

namespace pushmesh::control {

/// The failure of a node whose scheduler was silent until `join_timeout`; `how` says since when.
Status silent_scheduler(std::string_view how, std::string_view address, Duration join_timeout);

/// A worker's or server's side of the control plane, without I/O. Its driver holds one connection
/// at a time, calls tick() at next_tick(), and sends what take_messages() returns.
class MemberProtocol {
 public:
  MemberProtocol(const Settings& settings, Member self, SchedulerClient::Events events, Time now);

  /// The driver has begun a new connection, which may take any time to come up.
  void dial();

  /// The connection broke. Unless finished(), the driver dials again.
  void disconnected();

  void receive(Message message);
  void tick(Time now);

  void regroup(const Regroup& request, Time now);

  /// Says goodbye. No event follows. `culprit` is as in Leave.
  void leave(Time now, NodeId culprit = {});

  /// The driver cannot go on.
  void abort(const Status& why);

  [[nodiscard]] Time next_tick() const { return deadline_; }
  std::vector<Message> take_messages() { return std::exchange(messages_, {}); }

  /// Whether a scheduler has spoken on the present connection.
  [[nodiscard]] bool answered() const { return answered_; }

  /// That of the scheduler that has answered.
  [[nodiscard]] std::uint64_t scheduler_id() const { return scheduler_id_; }

  /// Whether the scheduler is of no more use. A member of an assembled team goes on without it.
  [[nodiscard]] bool finished() const { return phase_ == Phase::finished; }

 private:
  enum class Phase : std::uint8_t { joining, member, leaving, finished };

  void accept(Roster roster);
  void follow(const Message& message);
  void report(const Departures& departures);
  void report(const Regrouping& news);
  [[nodiscard]] bool is_member(NodeId id) const;
  [[nodiscard]] bool is_peer(NodeId id) const;
  void lose_scheduler(std::string_view how);
  void finish();

  std::string scheduler_;
  Duration join_timeout_;
  Duration peer_timeout_;
  SchedulerClient::Events events_;
  Join join_;
  Phase phase_ = Phase::joining;
  Time deadline_;
  Size size_;
  std::uint64_t scheduler_id_ = 0;
  bool heard_ = false;  ///< Since the last tick.
  bool answered_ = false;
  bool ever_answered_ = false;
  std::vector<Message> messages_;
};

}  // namespace pushmesh::control

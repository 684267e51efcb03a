#pragma once

#include <cstdint>
#include <optional>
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

  void regroup(const Regroup& request);

  /// Says goodbye. No event follows. `culprit` is as in Leave.
  void leave(Time now, NodeId culprit = {});

  /// The driver could not dial, or was turned away. Unless finished(), it tries again.
  void dial_failed(const Status& why);

  [[nodiscard]] Time next_tick() const { return deadline_; }
  std::vector<Message> take_messages() { return std::exchange(messages_, {}); }

  /// Whether a scheduler has spoken on the present connection.
  [[nodiscard]] bool answered() const { return answered_; }

  /// Whether that scheduler has this node as a member.
  [[nodiscard]] bool in_touch() const { return phase_ == Phase::member; }

  /// Whether it has closed. The driver hangs up, and goes on as if the connection had broken.
  [[nodiscard]] bool dismissed() const { return dismissed_; }

  /// For how long the scheduler may be silent.
  [[nodiscard]] Duration patience() const { return patience_; }

  /// That of the scheduler that has answered.
  [[nodiscard]] std::uint64_t scheduler_id() const { return scheduler_id_; }

  /// Whether the scheduler is of no more use. A member of an assembled team goes on without it.
  [[nodiscard]] bool finished() const { return phase_ == Phase::finished; }

 private:
  enum class Phase : std::uint8_t { joining, member, resuming, leaving, finished };

  void on_challenge(const Challenge& challenge);
  void on_refusal(const Refusal& refusal);
  void accept(Roster roster);
  void catch_up(const Resumed& resumed);
  void follow(const Message& message);
  void report(const Departures& departures);
  void report(const Regrouping& news);
  void report(const Member& newcomer);
  void report(const EpochMembers& epoch_members, std::uint32_t arrivals);
  [[nodiscard]] Resume make_resume() const;
  [[nodiscard]] bool is_peer(NodeId id) const;
  void watch_silence(Time now);
  void lose_scheduler(std::string_view how, bool final);
  [[nodiscard]] Status absence(std::string_view how) const;
  void set_contact(Contact contact, const Status& why);
  void abort(const Status& why, Contact contact = Contact::ended);
  void finish();

  std::string scheduler_;
  Duration join_timeout_;
  Duration patience_;
  SchedulerClient::Events events_;
  Join join_;
  Phase phase_ = Phase::joining;
  Contact contact_ = Contact::kept;
  Time deadline_;
  Time heard_at_;
  std::uint64_t scheduler_id_ = 0;
  bool heard_ = false;  ///< Since the last tick.
  bool answered_ = false;
  bool ever_answered_ = false;
  bool dismissed_ = false;
  std::vector<Message> messages_;

  // What the scheduler has said, for a successor to learn.
  Roster shape_;                        ///< Without its members.
  std::vector<std::uint64_t> holders_;  ///< By index, their incarnations; 0 for a vacant rank.
  std::uint32_t arrivals_ = 0;
  EpochRecord epoch_;
  std::uint32_t first_epoch_ = UINT32_MAX;
  std::optional<Regroup> request_;  ///< Until it is answered.
};

}  // namespace pushmesh::control

#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/clock.h"
#include "base/settings.h"
#include "cluster/messages.h"
#include "cluster/recovery.h"
#include "cluster/team.h"

namespace pushmesh::control {

/// One message for any number of nodes, so that it is encoded once.
struct Delivery {
  std::vector<Connection> to;
  Message message;
};

/// The scheduler, without I/O. Its driver calls tick() after each batch of input and at
/// next_tick(), sends what take_deliveries() returns, and reports sends that find no connection.
class SchedulerProtocol {
 public:
  /// `secret` is random, and `capacity` is how many connections the driver can hold. Throws if that
  /// is too few for the size in `settings`.
  SchedulerProtocol(Settings settings, const Digest& secret, std::int64_t capacity, Time now);

  void receive(const Connection& from, const Message& message, Time now);

  /// `connection` is gone, and all that it sent has been received.
  void unreachable(const Connection& connection);

  void tick(Time now);

  /// Ends the scheduler's part. An assembled team goes on, and nodes that still wait are refused.
  void close(Time now);

  [[nodiscard]] Time next_tick() const;
  std::vector<Delivery> take_deliveries() { return std::exchange(deliveries_, {}); }

  /// Random, and no secret.
  [[nodiscard]] std::uint64_t id() const;

  /// The most nodes that the job has had, or is said to have.
  [[nodiscard]] std::int64_t most_nodes() const { return most_nodes_; }

  /// How the job ended, once it has.
  [[nodiscard]] const std::optional<Status>& outcome() const { return outcome_; }

  /// Whether every node has hung up after close(), and so has read all that it was sent.
  [[nodiscard]] bool finished() const { return closing_ && sessions_.empty(); }

  // For StatusPoller.

  /// The node that has joined on `connection`, if any.
  [[nodiscard]] std::optional<monitor::NodeInfo> sight(const Connection& connection) const;
  void for_each_team(const auto& visit) const {
    for (const auto& [name, state] : teams_) {
      visit(name, state.team);
    }
  }
  /// Whom a team lacks for assembling, or for ending its recovery; empty if it does neither.
  [[nodiscard]] std::string missing_from(const std::string& team) const;

 private:
  struct Session {
    std::string team;
    std::uint32_t attempt;
    Duration heard;  ///< On the clock `awake_`.
  };
  struct TeamState {
    Team team;
    /// Those that wait for assembly, recovery or the roll call before they are placed or refused.
    std::map<Connection, Join> contenders;
    std::optional<Recovery> recovery;  ///< While the team is being learnt from its members.
    bool learnt = false;               ///< It assembled under an earlier scheduler.
    bool disbanding = false;           ///< A member has left of its own accord.
    Time roll_call_ends = never;
    std::vector<Departure> departures;  ///< This and the next are news that is yet to be told.
    Regrouping regrouping;
    Time next_news = Time::min();
    bool regroup_due = false;         ///< Something has happened that may complete a regroup.
    std::optional<Duration> hearing;  ///< When, on `awake_`, workers at odds were asked to speak.

    [[nodiscard]] bool has_news() const {
      return !departures.empty() || !regrouping.causes.empty();
    }
  };
  struct Failure {
    std::string team;
    Status status;
  };

  // Admission, in admission.cc.
  void greet(const Connection& from, const Hello& hello);
  void challenge(const Connection& to);
  void join(const Connection& from, const Join& join, Time now);
  bool supersede(const Join& join);
  [[nodiscard]] std::string shortage(Size size, std::int32_t teams) const;
  std::string make_room(const Join& join);
  void slot(const Connection& from, const Join& join);
  void open_session(const Connection& from, const Join& join);
  void evict_misfits(Team& team);
  [[nodiscard]] Time earliest_assembly(const Team& team) const;
  void hear_contenders(const std::string& name, TeamState& state);
  void call_roll(TeamState& state, Time now);
  void decide(const std::string& name, TeamState& state);
  void refuse(const Connection& to, const Member& member, const std::string& reason,
              Code code = Code::mismatch);
  void give_up(const Connection& connection);
  Status abandon_assembly(const std::string& cause);

  // Members that come back, in resumption.cc.
  void resume(const Connection& from, const Resume& resume, Time now);
  [[nodiscard]] std::string make_way(const Resume& resume);
  void dismiss_leftovers(const std::string& name);
  [[nodiscard]] bool take_rank(TeamState& state, const Member& member);
  void refuse_member(const Connection& to, const Member& member);
  void end_recovery(const std::string& name, TeamState& state);

  // Mending.
  void await_workers(const Team& team);
  void admit(TeamState& state, const Connection& from, const Join& join);
  void on_regroup(const Connection& from, const Regroup& request);
  bool all_heard(TeamState& state);
  void regroup(const std::string& name, TeamState& state);

  // Liveness, in scheduler_protocol.cc.
  void advance(Time now);
  void send(Connection to, Message message);
  void unseat(const Connection& connection);
  void depart(const Connection& connection, std::string_view how_lost, NodeId culprit = {});
  void beat(Time now);
  void tell_news(TeamState& state, Time now);
  [[nodiscard]] bool assembling() const;
  [[nodiscard]] bool outlasts_scheduler(const TeamState& state) const;

  Settings settings_;
  Log log_;
  Digest secret_;
  std::int64_t capacity_;
  std::int64_t most_nodes_;
  std::int32_t team_count_;
  std::string job_name_;  ///< The scheduler's own, or the fullest that a node has given.
  Duration heartbeat_interval_;
  /// Its address was given, so a job may be running already that had another scheduler there.
  bool may_be_successor_;
  Time members_due_;  ///< By when that job's members will have dialled.
  Time join_deadline_;
  Time next_heartbeat_;
  Time last_run_;
  Duration awake_{};  ///< Stands still while the scheduler is stopped or starved.
  std::map<std::string, TeamState> teams_;
  std::map<Connection, Session> sessions_;
  std::unordered_map<std::uint64_t, Connection> incarnations_;
  std::vector<Delivery> deliveries_;
  Status abandoned_;               ///< Why no more teams can assemble.
  std::vector<Failure> failures_;  ///< Oldest first, without the losses that were made good.
  Time rejoin_deadline_ = Time::min();
  std::optional<Status> outcome_;
  bool closing_ = false;
};

}  // namespace pushmesh::control

// What nodes and their scheduler say to each other.
//
//   node        Hello           Join                    Heartbeat              Leave
//   scheduler         Challenge      Roster | Refusal  Heartbeat  Departures        Farewell
//
// A newcomer gets its Roster at once, and the others an Arrival. Regroup gets an EpochMembers or a
// Refusal, and until then the others hear of it by Regrouping. A member that has lost its
// connection, or whose scheduler was started again, answers a Challenge with Resume, and gets
// Resumed or a Refusal. No message shows the token: a ControlSocket carries none between ends whose
// tokens differ.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/settings.h"
#include "base/status.h"
#include "cluster/roster.h"
#include "monitor/report.h"
#include "wire/secrets.h"

namespace pushmesh::control {

inline constexpr std::size_t max_node_message = std::size_t{64} << 10;
inline constexpr std::size_t max_scheduler_message = std::size_t{256} << 20;

/// Hello and Refusal keep their form in every version, so that any two can tell that they differ.
struct Hello {
  std::uint32_t version = 0;
};

struct Refusal {
  Code code = Code::mismatch;
  std::string reason;
};

/// Join repeats the nonce. ZeroMQ reconnects by itself, and could otherwise deliver a Join on a
/// connection that its node has given up, or to a scheduler that never saw its version.
struct Challenge {
  Digest nonce{};
  std::uint64_t scheduler_id = 0;  ///< The same by whichever address the scheduler is reached.
};

/// The size of a team, as far as someone states it.
struct Size {
  std::optional<std::int32_t> workers;
  std::optional<std::int32_t> servers;

  [[nodiscard]] std::optional<std::int32_t> of(Role role) const {
    return role == Role::worker ? workers : servers;
  }
  [[nodiscard]] std::int64_t nodes() const { return workers.value_or(0) + servers.value_or(0); }
};

struct Elasticity {
  bool elastic = false;
  std::int32_t max_workers = 0;
  std::int32_t max_servers = 0;

  static Elasticity of(const Settings& settings) {
    return settings.takes_newcomers() ? Elasticity{true, settings.max_workers.value_or(0),
                                                   settings.max_servers.value_or(0)}
                                      : Elasticity{};
  }
  [[nodiscard]] std::int32_t most(Role role) const {
    return role == Role::worker ? max_workers : max_servers;
  }
};

struct Join {
  Digest nonce{};
  Member member;
  std::string team;
  std::int32_t teams = 1;
  Size size;
  std::uint32_t attempt = 0;  ///< Counts the connections that the node has begun.
  bool last_call = false;     ///< The node's time is up: it wants its roster now, or the reason.
  Elasticity elasticity;
  std::string job_name;  ///< Empty if the node does not know it.
};

/// The scheduler sends these, and nodes echo them.
struct Heartbeat {};

struct Departure {
  NodeId id;
  std::string loss;  ///< How the member was lost, or empty if it left.
  NodeId culprit;    ///< As in its Leave.
};

struct Departures {
  std::vector<Departure> members;
};

struct Arrival {
  Member member;
};

/// The failure that made a worker regroup.
struct Loss {
  static constexpr std::size_t max_text = 1024;

  std::string text;  ///< Empty if there was none.
  NodeId culprit;
  NodeId witness;

  /// Empty unless `status` is a peer_lost, whose message is clipped to fit.
  static Loss of(const Status& status);

  friend bool operator==(const Loss&, const Loss&) = default;
};

/// A worker has left its epoch, and waits for the next.
struct Regroup {
  static constexpr std::size_t max_lost = 1024;

  std::uint32_t epoch = 0;  ///< 0 from a newcomer.
  std::int32_t min_workers = 0;
  std::vector<std::uint64_t> lost;  ///< The incarnations of workers to which it has no link.
  Loss loss;
};

/// Workers that have left `epoch` since the last such message. Each loss is in it once.
struct Regrouping {
  struct Cause {
    Loss loss;
    std::vector<std::int32_t> ranks;
  };

  std::uint32_t epoch = 0;
  std::vector<Cause> causes;
};

struct Leave {
  NodeId culprit;  ///< The node whose loss made it leave, if there is one.
};

/// The scheduler's last message on a connection. The node hangs up.
struct Farewell {
  bool final = true;  ///< Otherwise the job goes on, and a scheduler may be started for it again.
};

/// An epoch, in the form in which members keep it for a scheduler.
struct EpochRecord {
  std::uint32_t epoch = 0;  ///< 0 for none.
  std::int32_t senior = 0;
  std::uint32_t arrivals = 0;  ///< A worker with a greater Member::arrival is not in it.
  std::vector<bool> ranks;

  static EpochRecord of(const EpochMembers& members, std::int32_t workers, std::uint32_t arrivals);
  [[nodiscard]] EpochMembers members() const;
  [[nodiscard]] bool includes(const Member& member) const {
    return member.id.role == Role::worker && member.id.rank < std::ssize(ranks) &&
           ranks[member.id.rank] && member.arrival <= arrivals;
  }
};

/// All that a member knows of its team.
struct Resume {
  Join join;                   ///< With the member as the roster has it.
  Roster roster;               ///< Without its members.
  std::uint32_t arrivals = 0;  ///< The last Member::arrival that it has heard of.
  std::vector<bool> present;   ///< By index in the roster, as its scheduler last said.
  std::vector<bool> lost;      ///< By index, those that it has itself seen go.
  EpochRecord epoch;           ///< The last that it was put in.
  std::uint32_t first_epoch = UINT32_MAX;
};

/// The team as it is now, from which the member works out what it has missed.
struct Resumed {
  Roster roster;
  EpochRecord epoch;
  std::uint32_t arrivals = 0;  ///< The last Member::arrival, whose member may be gone.
};

// An observer is no member. After Hello and Challenge it sends Inquiry, as often as it likes; the
// scheduler puts a Question to each node, and sends the Answers on as Findings.

struct Inquiry {
  monitor::Query query;
};

/// The monitor::Query::reader of the scheduler's own timeline.
inline constexpr std::uint64_t timeline_reader = 1;

struct Question {
  std::uint64_t round = 0;  ///< 0 for that timeline.
  std::uint64_t asked = 0;  ///< On the scheduler's clock.
  monitor::Query query;
};

/// A part of a monitor::Report. A node that is on the timeline sends one unasked before Leave.
struct Answer {
  std::uint64_t round = 0;
  std::uint64_t asked = 0;
  std::uint64_t received = 0;  ///< When the question was, on the node's clock.
  std::uint64_t sent = 0;      ///< When the first part was.
  std::uint32_t index = 0;
  bool last = false;
  monitor::Blob part;
};

struct Findings {
  monitor::Blob survey;
};

/// In place of the Roster, for a node that has waited for others in vain.
struct Unassembled {
  std::string reason;
  NodeId missing;  ///< The first of those who are, if any is known.

  static Unassembled of(const Status& why) { return {why.message(), why.peer()}; }
};

/// A message's index is its code on the wire, so new ones go at the end.
using Message = std::variant<Hello, Refusal, Challenge, Join, Roster, Heartbeat, Departures, Leave,
                             Farewell, Arrival, Regroup, EpochMembers, Inquiry, Question, Answer,
                             Findings, Regrouping, Resume, Resumed, Unassembled>;

std::string encode(const Message& message);

/// Returns nothing unless `bytes` are a well-formed message whose numbers are in range.
std::optional<Message> decode(std::string_view bytes);

}  // namespace pushmesh::control

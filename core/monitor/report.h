// What a node says of itself when it is asked, and what the scheduler makes of all the answers.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/clock.h"
#include "base/node_id.h"
#include "base/status.h"

namespace pushmesh::monitor {

using Nanoseconds = std::uint64_t;
using Blob = std::vector<std::uint8_t>;

/// The eight timestamps of an exchange, by pushmesh_trace_point.
using Stamps = std::array<Nanoseconds, 8>;

inline Nanoseconds nanoseconds(Time time) {
  return static_cast<Nanoseconds>(time.time_since_epoch().count());
}

/// `later - earlier`, or 0.
inline std::uint64_t excess(std::uint64_t later, std::uint64_t earlier) {
  return later > earlier ? later - earlier : 0;
}

// With these, a report is at most max_report bytes however large the job.
inline constexpr std::size_t max_peers = 1024;
inline constexpr std::size_t max_waits = 8;
inline constexpr std::size_t max_spans = 16384;
inline constexpr std::size_t max_label = 128;
inline constexpr std::size_t max_sentence = 512;
inline constexpr std::size_t max_report = std::size_t{4} << 20;

struct Query {
  std::uint32_t watch_ms = 0;  ///< How long the node is to time its work from now on.
  /// Not 0 to have it record spans for that long, and give those that this reader has not had.
  std::uint64_t reader = 0;
  std::uint32_t most_spans = max_spans;
};

/// The operations of one kind that have ended.
struct Tally {
  std::string verb;
  std::uint64_t ended = 0;
  std::uint64_t failed = 0;
};

struct Traffic {
  enum class State : std::uint8_t { up, closed, lost };

  NodeId peer;
  std::string transport;
  State state = State::up;
  std::string fate;  ///< How the peer was lost.
  std::uint64_t sent = 0;
  std::uint64_t received = 0;
};

inline constexpr std::array<std::string_view, 3> link_states{"up", "closed", "lost"};

/// The parts of an exchange, and `compute`: a worker's time before it makes a call.
enum class Stage : std::uint8_t { send, network, queue, process, reply, compute };
inline constexpr std::size_t exchange_stages = 5;
inline constexpr std::array<std::string_view, 6> stage_names{"send",    "network", "queue",
                                                             "process", "reply",   "compute"};

/// Sums of what a node has measured of one peer, or of itself.
struct Timing {
  NodeId peer;
  std::uint64_t exchanges = 0;
  std::array<Nanoseconds, exchange_stages> stages{};
  std::uint64_t meetings = 0;  ///< The collectives, barriers and batches that it came to.
  Nanoseconds late = 0;        ///< How long after the first it came.
};

/// A pending operation, or a request that a server holds.
struct Wait {
  std::string verb;
  std::string name;
  Nanoseconds age = 0;
  std::string reason;            ///< Completes "it waits for".
  std::vector<NodeId> nodes;     ///< Those that it waits for, as far as this node knows.
  Stage stage = Stage::compute;  ///< Where a request is held up at this node.
};

/// An operation from stamps[0] to stamps[7], or one exchange with `server`.
struct Span {
  std::string verb;
  std::string name;
  Code code = Code::ok;
  std::int32_t server = -1;
  Stamps stamps{};
};

struct Report {
  std::vector<Tally> tallies;
  std::vector<Traffic> links;
  std::vector<Timing> timings;
  std::uint64_t pending = 0;
  std::vector<Wait> waits;  ///< Oldest first.
  std::uint64_t spans_dropped = 0;
  std::vector<Span> spans;
};

/// A node's clock minus the scheduler's lies between these, in nanoseconds.
struct Offset {
  std::int64_t least = 0;
  std::int64_t most = 0;
};

/// One node, as the scheduler has it.
struct NodeInfo {
  std::string team;
  NodeId id;  ///< The rank is -1 until it has one.
  std::uint64_t incarnation = 0;
  std::string host;
  std::int64_t pid = 0;
  std::optional<Offset> offset;
  Blob report;  ///< Empty if it has not answered.
};

struct TeamFacts {
  std::string name;
  bool assembled = false;
  std::int32_t workers = 0;
  std::int32_t servers = 0;
  std::string missing;  ///< Who has yet to come, or to come back to a restarted scheduler.
};

struct Survey {
  std::string metrics;  ///< Where they are served, if they are.
  Nanoseconds time = 0;
  std::vector<TeamFacts> teams;
  std::vector<NodeInfo> nodes;
};

Blob encode(const Report& report);
Blob encode(const Survey& survey);

/// These return nothing unless `bytes` are well formed.
std::optional<Report> decode_report(const Blob& bytes);
std::optional<Survey> decode_survey(const Blob& bytes);

/// `verb "name"`.
std::string title(std::string_view verb, std::string_view name);

/// "ok", "timeout", "peer_lost".
std::string_view code_name(Code code);

}  // namespace pushmesh::monitor

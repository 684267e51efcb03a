#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/descriptor.h"
#include "monitor/report.h"

namespace pushmesh::monitor {

/// Estimates how far nodes' clocks are from the scheduler's.
///
/// Each question and its answer bound a node's offset from both sides, as in NTP. Nodes whose
/// bounds overlap are taken to read one clock, as those of one host do, so that their times stay
/// exactly comparable. If that is wrong, it is wrong by no more than the bounds are wide.
class Clocks {
 public:
  using Clock = std::size_t;

  /// The clock of a node that had `before`, and whose offset was within `sample` at `now`.
  Clock identify(std::optional<Clock> before, Offset sample, Nanoseconds now);

  /// What to take from its readings to get the scheduler's.
  [[nodiscard]] std::int64_t offset(Clock clock) const;

 private:
  struct Estimate {
    Offset bounds;
    Nanoseconds time = 0;
  };

  bool refine(Clock clock, Offset sample, Nanoseconds now);

  std::vector<Estimate> estimates_{Estimate{}};  ///< The first is the scheduler's own.
};

/// How often a timeline's spans are fetched from the nodes.
inline constexpr Duration timeline_interval = std::chrono::milliseconds(200);

/// Writes nodes' spans to a file in the Trace Event Format, which Perfetto opens. The file is whole
/// JSON after every call, and nothing of a span stays in memory.
class Timeline {
 public:
  /// Creates or empties the file. This and add() throw if it cannot be written.
  explicit Timeline(std::string path);

  /// `now` is on the scheduler's clock, as all times in the file are.
  void add(const NodeInfo& node, Nanoseconds now);

 private:
  /// Slices on one track must nest, so those that overlap go to different rows.
  struct Row {
    std::uint64_t id = 0;
    std::int64_t busy_until = 0;
  };
  struct Process {
    std::uint64_t id = 0;
    std::uint64_t incarnation = 0;
    std::optional<Clocks::Clock> clock;
    std::map<NodeId, std::vector<Row>> rows;  ///< By peer; no peer for its operations.
  };
  struct Track {
    std::uint64_t process;
    std::uint64_t row;
  };

  Process& process(const std::string& team, NodeId id);
  Track track(Process& process, NodeId peer, std::int64_t begin, std::int64_t end);
  void add_operation(Process& node, const Span& span);
  void add_exchange(const NodeInfo& node_info, Process& worker, const Span& span);
  void open_slice(Track track, std::string_view name, std::int64_t begin, std::int64_t end);
  void flush();

  std::string path_;
  Descriptor file_;
  std::uint64_t size_ = 0;  ///< Without the closing brackets.
  std::string text_;
  Clocks clocks_;
  std::map<std::pair<std::string, NodeId>, Process> processes_;
  std::uint64_t ids_ = 0;
  std::uint64_t flows_ = 0;
};

}  // namespace pushmesh::monitor

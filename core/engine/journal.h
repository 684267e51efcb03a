#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "base/clock.h"
#include "base/immovable.h"
#include "base/settings.h"
#include "base/status.h"
#include "monitor/report.h"

namespace pushmesh {

/// What a node remembers of its work. It always counts operations and keeps the last few, which
/// reads no clock and allocates nothing. It times them only while it is traced or watched, and
/// records each only while somebody reads a timeline.
class Journal : Immovable {
 public:
  explicit Journal(const Settings& settings);

  [[nodiscard]] bool timing() const { return timing_; }
  [[nodiscard]] bool watched() const { return watched_until_ != Time::min(); }
  [[nodiscard]] bool recording() const { return !readers_.empty(); }

  /// An operation has ended. `verb` is a literal.
  void note_end(const char* verb, std::string_view name, Code code, Time now) noexcept {
    Run& run = *latest_;
    if (run.verb != verb || run.code != code || !run.name.empty() || !name.empty()) {
      begin_run(verb, name, code);
    }
    ++latest_->count;
    latest_->ended = now;
  }

  /// The same, for one that ends while recording().
  void record(const char* verb, std::string_view name, Code code, Time began, Time ended) noexcept;
  void note_exchange(NodeId server, const monitor::Stamps& stamps) noexcept;
  /// `node` has come at `now` to where others have been waiting `since`.
  void note_arrival(NodeId node, Time since, Time now) noexcept;

  /// Logs the last operations, unless a failure with this code has lately done so.
  void log_last(NodeId self, Code code, Time now) noexcept;

  /// Obeys `query`, and fills the tallies, timings and spans of `report`.
  void answer(const monitor::Query& query, Time now, monitor::Report& report);

  /// Stops timing and recording for those who have stopped asking.
  void tick(Time now);

 private:
  /// Operations in a row that are alike. Only those without a name can be.
  struct Run {
    const char* verb = nullptr;
    std::string name;
    Code code = Code::ok;
    std::uint64_t count = 0;
    Time ended;
  };
  struct Count {
    const char* verb;
    std::uint64_t ended = 0;
    std::uint64_t failed = 0;
  };
  struct Reader {
    std::uint64_t next = 0;
    Time until;
  };

  void begin_run(const char* verb, std::string_view name, Code code) noexcept;
  static void add_to(std::vector<Count>& counts, const Run& run) noexcept;
  monitor::Timing* timing_of(NodeId peer) noexcept;
  monitor::Span& next_span() noexcept;
  void read_spans(const monitor::Query& query, Time until, monitor::Report& report);

  std::array<Run, 16> runs_;  ///< A ring.
  Run* latest_ = runs_.data();
  bool timing_;
  Time watched_until_ = Time::min();
  std::map<std::uint64_t, Reader> readers_;

  bool traced_;
  Log log_;
  std::vector<Count> counts_;  ///< Of all runs but the latest.
  std::array<Time, static_cast<std::size_t>(Code::internal) + 1> next_log_;
  Time timing_since_ = Time::min();
  std::map<NodeId, monitor::Timing> timings_;
  std::vector<monitor::Span> spans_;  ///< A ring, once it has filled.
  std::uint64_t spans_written_ = 0;
};

struct SumTimes {
  Duration straggler{};  ///< Some sum had a part from one worker, and lacked another's.
  Duration summation{};
};

/// Where a server's time goes while it adds for the workers. Waits that overlap count once.
class SumClock {
 public:
  /// Notes whether one sum is waiting for stragglers. `waits` is that sum's record of it.
  void set_waiting(bool& waits, bool now) {
    if (waits == now) {
      return;
    }
    waits = now;
    if (now && waiting_++ == 0) {
      since_ = Clock::now();
    } else if (!now && --waiting_ == 0) {
      times_.straggler += Clock::now() - since_;
    }
  }

  void add_summation(Duration spent) { times_.summation += spent; }

  [[nodiscard]] SumTimes read() const {
    return {times_.straggler + (waiting_ == 0 ? Duration{} : Clock::now() - since_),
            times_.summation};
  }

 private:
  SumTimes times_;
  Time since_;
  int waiting_ = 0;
};

}  // namespace pushmesh

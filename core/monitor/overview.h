#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "monitor/report.h"

namespace pushmesh::monitor {

struct NodeView {
  enum class State : std::uint8_t { answering, silent, absent };

  NodeId id;
  State state = State::absent;
  std::string host;
  std::int64_t pid = 0;
  std::string fate;  ///< What its peers say of an absent node, if it was lost.
  Report report;
  /// What the counters of `report` have gained while it was watched, entry for entry.
  Report gain;
};

inline constexpr std::array<std::string_view, 3> node_states{"answering", "not answering",
                                                             "absent"};

/// The exchanges of some workers with some servers.
struct Exchanges {
  void add(const Timing& timing);
  /// These are in seconds.
  [[nodiscard]] double mean(Stage stage) const;
  [[nodiscard]] double mean() const;

  NodeId node;
  std::uint64_t count = 0;
  double peers = 0;
  std::array<double, exchange_stages> sums{};
};

struct Straggler {
  NodeId id;
  std::string stage;
  double seconds = 0;  ///< How far behind it is each time, or how long it has been waited for.
  std::string evidence;
};

struct TeamView {
  TeamFacts facts;
  std::vector<NodeView> nodes;     ///< Workers by rank, then servers; the absent come last.
  std::vector<Exchanges> servers;  ///< Those that answered any.
  std::vector<Straggler> stragglers;
};

/// A job over a stretch of time.
struct Overview {
  [[nodiscard]] double rate(std::uint64_t gain) const {
    return seconds > 0 ? static_cast<double>(gain) / seconds : 0;
  }

  double seconds = 0;
  std::string metrics;
  std::vector<TeamView> teams;
};

/// `first` may be `last`, for no rates.
Overview compare(const Survey& first, const Survey& last);

/// Those that hold up the rest of `team`, which was watched for `seconds`.
std::vector<Straggler> find_stragglers(const TeamView& team, double seconds);

/// The sum of one field over a list.
template <typename Item>
std::uint64_t total(const std::vector<Item>& items, std::uint64_t Item::* field) {
  std::uint64_t sum = 0;
  for (const Item& item : items) {
    sum += item.*field;
  }
  return sum;
}

inline double seconds_of(Nanoseconds time) { return static_cast<double>(time) / 1e9; }

/// "250 us", "3.1 s".
std::string duration_text(double seconds);

// An overview for people, for programs and for Prometheus. Each is valid UTF-8 whatever the names.

std::string as_table(const Overview& overview);
std::string as_json(const Overview& overview);

/// In version 0.0.4 of the text exposition format.
std::string as_metrics(const Overview& overview);

/// `text` in quotes.
std::string json_string(std::string_view text);

}  // namespace pushmesh::monitor

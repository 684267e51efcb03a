#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "cluster/scheduler_protocol.h"
#include "monitor/report.h"

namespace pushmesh::control {

/// The scheduler's part in monitoring, without I/O: it asks each node once for each survey, and
/// gathers the answers. While nobody is watching, it sends nothing and has no timer.
///
/// Its driver treats it as it does `protocol`, and gives it each message first.
class StatusPoller {
 public:
  using Reply = std::function<void(const monitor::Survey&)>;
  /// Takes what a node has recorded for the timeline, and returns whether it wants more.
  using Recorder = std::function<bool(const monitor::NodeInfo&, Time now)>;

  /// `metrics` is the address at which those are served. `recorder` may be empty.
  StatusPoller(const SchedulerProtocol& protocol, std::string metrics, Recorder recorder)
      : protocol_(protocol), metrics_(std::move(metrics)), recorder_(std::move(recorder)) {}

  void receive(const Connection& from, const Message& message, Time now);

  /// `reply` is called within a second, whichever nodes have answered by then.
  void survey(monitor::Query query, Time now, Reply reply);

  /// Has `nodes` hand over what they have recorded, and record on, if there is a timeline.
  void fetch_spans(std::vector<Connection> nodes, Time now);
  /// The same for all members, and for the last time. Then wait a bounded time for drained().
  void drain(Time now);
  [[nodiscard]] bool drained() const { return fetching_.empty(); }

  void tick(Time now);
  [[nodiscard]] Time next_tick() const;
  std::vector<Delivery> take_deliveries() { return std::exchange(deliveries_, {}); }

 private:
  struct Round {
    monitor::Survey survey;
    std::map<Connection, std::size_t> awaited;  ///< With their places in the survey.
    std::size_t expected = 0;                   ///< Those of them that are not silent.
    std::size_t bytes = 0;
    Time began;
    Reply reply;

    [[nodiscard]] Time deadline() const;
  };
  struct Draft {
    Answer head;
    Time arrived;
    std::uint32_t parts = 0;
  };

  void on_inquiry(const Connection& from, const Inquiry& inquiry, Time now);
  void on_part(const Connection& from, const Answer& part, Time now);
  void on_answer(const Connection& from, Draft draft, Time now);
  void count_expected(Round& round) const;
  void forget_the_departed();
  [[nodiscard]] std::vector<Connection> members() const;

  const SchedulerProtocol& protocol_;
  std::string metrics_;
  Recorder recorder_;
  std::map<std::uint64_t, Round> rounds_;
  std::uint64_t rounds_begun_ = 0;
  std::map<Connection, Draft> drafts_;  ///< Answers of which more parts are to come.
  std::set<Connection> silent_;         ///< They missed a survey, and have not answered since.
  std::map<Connection, monitor::Nanoseconds> fetching_;  ///< When their spans were asked for.
  Time next_fetch_ = never;
  std::vector<Delivery> deliveries_;
};

/// A node's answer to `question`, which it read at `received`, in messages that are small enough.
std::vector<Answer> answer(const Question& question, Time received, const monitor::Report& report);

}  // namespace pushmesh::control

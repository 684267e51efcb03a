#include "cluster/status_poller.h"

#include <gmock/gmock.h>

namespace pushmesh::control {
namespace {

using namespace std::chrono_literals;

/// A scheduler with an assembled team, whose connections are named by rank.
class Watched {
 public:
  explicit Watched(int workers) : protocol_({.log_level = LogLevel::off}, {}, workers, now) {
    for (int rank = 0; rank < workers; ++rank) {
      const Digest nonce = challenge(std::to_string(rank));
      const Member member{{Role::worker, rank}, static_cast<std::uint64_t>(rank) + 1};
      protocol_.receive(std::to_string(rank), Join{nonce, member, "", 1, {workers, 0}}, now);
    }
    protocol_.tick(now);
    protocol_.tick(now += 10ms);
    protocol_.take_deliveries();
  }

  Digest challenge(const Connection& from) {
    protocol_.receive(from, Hello{protocol_version}, now);
    return std::get<Challenge>(protocol_.take_deliveries().back().message).nonce;
  }

  /// What the scheduler sends in return.
  std::vector<Delivery> inquire() {
    status_poller.receive("observer", Inquiry{}, now);
    return after(0s);
  }

  std::vector<Delivery> after(Duration time) {
    status_poller.tick(now += time);
    return status_poller.take_deliveries();
  }

  Time now = Time(1h);

 private:
  SchedulerProtocol protocol_;

 public:
  StatusPoller status_poller{protocol_, "", {}};
};

monitor::Survey findings_in(const std::vector<Delivery>& deliveries) {
  return monitor::decode_survey(std::get<Findings>(deliveries.at(0).message).survey).value();
}

TEST(StatusPoller, AskEachOf1024NodesOnceAndNothingWhileUnwatched) {
  Watched job(1024);
  EXPECT_EQ(job.status_poller.next_tick(), never);
  const std::vector<Delivery> asked = job.inquire();
  ASSERT_EQ(asked.size(), 1U);
  ASSERT_EQ(asked[0].to.size(), 1024U);
  const auto parts = answer(std::get<Question>(asked[0].message), job.now, {.pending = 7});
  ASSERT_EQ(parts.size(), 1U);
  for (const Connection& node : asked[0].to) {
    EXPECT_TRUE(job.after(0s).empty());
    job.status_poller.receive(node, parts[0], job.now);
  }
  const monitor::Survey survey = findings_in(job.after(0s));
  ASSERT_EQ(survey.nodes.size(), 1024U);
  EXPECT_EQ(monitor::decode_report(survey.nodes.back().report).value().pending, 7U);
  EXPECT_EQ(job.status_poller.next_tick(), never);
}

TEST(StatusPoller, WaitForASilentNodeOnceAndPutLongAnswersTogether) {
  Watched job(2);
  const monitor::Report large{.spans = std::vector<monitor::Span>(12000, {"allreduce", "layer"})};
  for (const Duration patience : {Duration(1s), Duration(100ms)}) {
    const auto parts = answer(std::get<Question>(job.inquire()[0].message), job.now, large);
    EXPECT_GT(parts.size(), 2U);
    for (const Answer& part : parts) {
      EXPECT_LE(encode(part).size(), max_node_message);
      job.status_poller.receive("0", part, job.now);
      job.status_poller.receive("a stranger", part, job.now);
    }
    EXPECT_TRUE(job.after(patience - 1ms).empty());
    const monitor::Survey survey = findings_in(job.after(1ms));
    EXPECT_EQ(survey.nodes.at(0).report, monitor::encode(large));
    EXPECT_TRUE(survey.nodes.at(1).report.empty());
  }
}

}  // namespace
}  // namespace pushmesh::control

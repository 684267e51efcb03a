#include "cluster/inquiries.h"

#include <gmock/gmock.h>

#include <random>

#include "base/text.h"
#include "monitor/clocks.h"
#include "monitor/formats.h"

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
    inquiries.receive("observer", Inquiry{}, now);
    return after(0s);
  }

  std::vector<Delivery> after(Duration time) {
    inquiries.tick(now += time);
    return inquiries.take_deliveries();
  }

  Time now = Time(1h);

 private:
  SchedulerProtocol protocol_;

 public:
  Inquiries inquiries{protocol_, "", {}};
};

monitor::Survey findings_in(const std::vector<Delivery>& deliveries) {
  return monitor::decode_survey(std::get<Findings>(deliveries.at(0).message).survey).value();
}

TEST(Inquiries, AskEachOf1024NodesOnceAndNothingWhileUnwatched) {
  Watched job(1024);
  EXPECT_EQ(job.inquiries.next_tick(), never);
  const std::vector<Delivery> asked = job.inquire();
  ASSERT_EQ(asked.size(), 1U);
  ASSERT_EQ(asked[0].to.size(), 1024U);
  const auto parts = answer(std::get<Question>(asked[0].message), job.now, {.pending = 7});
  ASSERT_EQ(parts.size(), 1U);
  for (const Connection& node : asked[0].to) {
    EXPECT_TRUE(job.after(0s).empty());
    job.inquiries.receive(node, parts[0], job.now);
  }
  const monitor::Survey survey = findings_in(job.after(0s));
  ASSERT_EQ(survey.nodes.size(), 1024U);
  EXPECT_EQ(monitor::decode_report(survey.nodes.back().report).value().pending, 7U);
  EXPECT_EQ(job.inquiries.next_tick(), never);
}

TEST(Inquiries, WaitForASilentNodeOnceAndPutLongAnswersTogether) {
  Watched job(2);
  const monitor::Report large{.spans = std::vector<monitor::Span>(3000, {"allreduce", "layer"})};
  for (const Duration patience : {Duration(1s), Duration(100ms)}) {
    const auto parts = answer(std::get<Question>(job.inquire()[0].message), job.now, large);
    EXPECT_GT(parts.size(), 2U);
    for (const Answer& part : parts) {
      EXPECT_LE(encode(part).size(), max_node_message);
      job.inquiries.receive("0", part, job.now);
      job.inquiries.receive("a stranger", part, job.now);
    }
    EXPECT_TRUE(job.after(patience - 1ms).empty());
    const monitor::Survey survey = findings_in(job.after(1ms));
    EXPECT_EQ(survey.nodes.at(0).report, monitor::encode(large));
    EXPECT_TRUE(survey.nodes.at(1).report.empty());
  }
}

TEST(Reports, ThatAreCutShortAreRefusedAndDamagedOnesStillPrint) {
  const NodeId peer{Role::server, 0};
  const monitor::Blob whole = monitor::encode(monitor::Report{{{"send", 2, 1}},
                                                              {{peer, "shm"}},
                                                              {{peer, 1, {}, 1, 5}},
                                                              1,
                                                              {{"recv", "x", 9, "y", {peer}}}});
  std::mt19937 random(1);
  for (std::size_t place = 0; place < whole.size(); ++place) {
    monitor::Blob bytes = whole;
    bytes.resize(place);
    EXPECT_FALSE(monitor::decode_report(bytes));
    bytes = whole;
    bytes[place] = static_cast<std::uint8_t>(random());
    const monitor::Survey survey{.teams = {{"", true, 1, 1}},
                                 .nodes = {{.id = {Role::worker, 0}, .report = bytes}}};
    const monitor::Overview overview = monitor::compare(survey, survey);
    EXPECT_THAT(monitor::as_table(overview), testing::HasSubstr("worker 0"));
    EXPECT_THAT(monitor::as_json(overview), testing::HasSubstr("absent"));
    EXPECT_THAT(monitor::as_metrics(overview), testing::HasSubstr("pushmesh_node_up"));
  }
}

TEST(Clocks, FollowADriftingHostAndKeepItsNodesTogether) {
  std::mt19937 random(1);
  const auto delay = [&] { return static_cast<std::int64_t>(20'000 + (random() % 2'000'000)); };
  monitor::Clocks clocks;
  std::array<std::optional<monitor::Clocks::Clock>, 3> nodes;
  std::int64_t truth = 5'000'000'000;
  for (monitor::Nanoseconds now = 0; now < 60'000'000'000; now += 200'000'000) {
    truth += 10'000;
    nodes[0] = clocks.identify(nodes[0], {-delay(), delay()}, now);
    nodes[1] = clocks.identify(nodes[1], {truth - delay(), truth + delay()}, now);
    nodes[2] = clocks.identify(nodes[2], {truth - delay(), truth + delay()}, now);
    ASSERT_EQ(clocks.offset(*nodes[0]), 0);
    ASSERT_EQ(nodes[1], nodes[2]);
    // One sample alone can be a millisecond off.
    ASSERT_LT(std::abs(clocks.offset(*nodes[1]) - truth),
              now < 5'000'000'000 ? 1'000'000 : 300'000);
  }
}

TEST(Names, StayText) {
  // A quote, an escape, a C1 control, an overlong slash, a surrogate, and half a character.
  const std::string name = "\"\\\n\x1b\xc2\x9b\xc0\xaf\xed\xa0\x80 \xe6\xbc\xa2 \xe6\xbc";
  EXPECT_EQ(printable(name), R"("\\x0a\x1b\xc2\x9b\xc0\xaf\xed\xa0\x80 漢 \xe6\xbc)");
  EXPECT_EQ(monitor::json_string(name),
            R"("\"\\\n\u001b\u009b\\xc0\\xaf\\xed\\xa0\\x80 \u6f22 \\xe6\\xbc")");
  EXPECT_EQ(clip("a漢", 3), "a");
}

}  // namespace
}  // namespace pushmesh::control

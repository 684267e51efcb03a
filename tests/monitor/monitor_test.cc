#include <gmock/gmock.h>

#include <random>

#include "base/text.h"
#include "monitor/overview.h"
#include "monitor/timeline.h"

namespace pushmesh::monitor {
namespace {

TEST(Reports, ThatAreCutShortAreRefusedAndDamagedOnesStillPrint) {
  const NodeId peer{Role::server, 0};
  const Blob whole = encode(Report{{{"send", 2, 1}},
                                   {{peer, "shm"}},
                                   {{peer, 1, {}, 1, 5}},
                                   1,
                                   {{"recv", "x", 9, "y", {peer}}}});
  std::mt19937 random(1);
  for (std::size_t place = 0; place < whole.size(); ++place) {
    Blob bytes = whole;
    bytes.resize(place);
    EXPECT_FALSE(decode_report(bytes));
    bytes = whole;
    bytes[place] = static_cast<std::uint8_t>(random());
    const Survey survey{.teams = {{"", true, 1, 1}},
                        .nodes = {{.id = {Role::worker, 0}, .report = bytes}}};
    const Overview overview = compare(survey, survey);
    EXPECT_THAT(as_table(overview), testing::HasSubstr("worker 0"));
    EXPECT_THAT(as_json(overview), testing::HasSubstr("absent"));
    EXPECT_THAT(as_metrics(overview), testing::HasSubstr("pushmesh_node_up"));
  }
}

TEST(Overviews, HoldNoMemoryForSpans) {
  const Blob report = encode(Report{.pending = 3, .spans = std::vector<Span>(1000)});
  const Survey survey{.teams = {{"", true, 1, 0}},
                      .nodes = {{.id = {Role::worker, 0}, .report = report}}};
  const Overview overview = compare(survey, survey);
  const Report& kept = overview.teams.at(0).nodes.at(0).report;
  EXPECT_EQ(kept.pending, 3);
  EXPECT_EQ(kept.spans.capacity(), 0);
}

TEST(Clocks, FollowADriftingHostAndKeepItsNodesTogether) {
  std::mt19937 random(1);
  const auto delay = [&] { return static_cast<std::int64_t>(20'000 + (random() % 2'000'000)); };
  Clocks clocks;
  std::array<std::optional<Clocks::Clock>, 3> nodes;
  std::int64_t truth = 5'000'000'000;
  for (Nanoseconds now = 0; now < 60'000'000'000; now += 200'000'000) {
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
  EXPECT_EQ(json_string(name),
            R"("\"\\\n\u001b\u009b\\xc0\\xaf\\xed\\xa0\\x80 \u6f22 \\xe6\\xbc")");
  EXPECT_EQ(clip("a漢", 3), "a");
}

}  // namespace
}  // namespace pushmesh::monitor

// The small pieces of base: parsers, ids and the log.
#include <gmock/gmock.h>

#include <map>
#include <random>

#include "base/failure.h"
#include "base/id_table.h"
#include "base/log.h"
#include "base/node_id.h"
#include "base/parse.h"
#include "base/text.h"

namespace pushmesh {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

TEST(Text, ReadsSizesAsPeopleTypeThem) {
  const std::map<std::string, std::uint64_t> sizes{{"0", 0},
                                                   {" 4096 ", 4096},
                                                   {"8 B", 8},
                                                   {"64k", 65536},
                                                   {"64kB", 64000},
                                                   {"25MiB", 25 << 20},
                                                   {"25m", 25 << 20},
                                                   {"1.5 GB", 1500000000},
                                                   {"1.1k", 1126},
                                                   {"1e6", 1000000},
                                                   {"2T", std::uint64_t{2} << 40},
                                                   {"18446744073709551615", UINT64_MAX}};
  for (const auto& [text, bytes] : sizes) {
    EXPECT_EQ(parse_size(text), bytes) << text;
  }
}

TEST(Text, QuotesBadSizes) {
  for (const std::string text : {"", "-1", "1.5", "k", "nan", "inf", "5 apples", "1 k ki", "0x10",
                                 "18446744073709551616", "99999999T"}) {
    EXPECT_THAT(failure_of([&] { parse_size(text); }), HasSubstr('"' + text + '"'));
  }
}

TEST(Text, ReadsDurations) {
  const std::map<std::string, Duration> durations{
      {"30", 30s},      {"30S", 30s},      {"0.5s", 500ms},   {"200us", 200us},
      {" 5 min", 5min}, {"+2h", 2h},       {"0", 0s},         {"1e-3", 1ms},
      {"Inf", forever}, {"NONE", forever}, {"1e300", forever}};
  for (const auto& [text, duration] : durations) {
    EXPECT_EQ(parse_duration(text), duration) << text;
  }
  for (const std::string text : {"", "nan", "-1", "-inf", "3 weeks", "s", "1,5"}) {
    EXPECT_THAT(failure_of([&] { parse_duration(text); }), HasSubstr('"' + text + '"'));
  }
}

TEST(Text, ReadsSwitches) {
  for (const char* text : {"1", "True", " YES ", "on"}) {
    EXPECT_TRUE(parse_bool(text)) << text;
  }
  for (const char* text : {"0", "False", "no", "OFF"}) {
    EXPECT_FALSE(parse_bool(text)) << text;
  }
  EXPECT_THAT(failure_of([] { parse_bool("2"); }), HasSubstr("\"2\""));
}

TEST(Text, KeepsIntegersInRange) {
  EXPECT_EQ(parse_integer(" +7 ", 0, 7), 7);
  EXPECT_EQ(parse_integer("-3", -3, 0), -3);
  for (const char* text : {"8", "-1", "1.0", "", "1x", "+-0", "99999999999999999999"}) {
    EXPECT_THAT(failure_of([&] { parse_integer(text, 0, 7); }), HasSubstr("from 0 to 7")) << text;
  }
}

TEST(Text, SplitsListsAndKeepsEmptyItems) {
  EXPECT_THAT(split("", ','), testing::ElementsAre(""));
  EXPECT_THAT(split("a,, b,", ','), testing::ElementsAre("a", "", " b", ""));
}

TEST(Text, CountsSlips) {
  EXPECT_EQ(edit_distance("rank", "rank"), 0);
  EXPECT_EQ(edit_distance("rnak", "rank"), 1);
  EXPECT_EQ(edit_distance("kitten", "sitting"), 3);
  EXPECT_EQ(edit_distance("", "team"), 4);
}

TEST(NodeId, ListsRanksAsRanges) {
  const std::vector<NodeId> ids{{Role::server, 1},
                                {Role::worker, 5},
                                {Role::worker, 0},
                                {Role::worker, 2},
                                {Role::worker, 1}};
  EXPECT_EQ(to_string(ids), "workers 0-2, 5 and server 1");
  EXPECT_EQ(to_string(ids[0]), "server 1");
  EXPECT_EQ(to_string(NodeId{Role::worker}), "a worker");
  EXPECT_EQ(to_string(NodeId{Role::scheduler, 0}), "the scheduler");
}

TEST(IdTable, AgreesWithAMapAndNeverReusesAnId) {
  std::mt19937 random(1);
  IdTable<int> table;
  std::map<std::uint32_t, int> model;
  std::uint32_t newest = 0;
  for (int step = 0; step < 20000; ++step) {
    const auto id = static_cast<std::uint32_t>(random() % (newest + 2));
    ASSERT_EQ(table.find(id) != nullptr ? *table.find(id) : -1,
              model.contains(id) ? model[id] : -1);
    if (random() % 4 == 0) {
      const std::uint32_t fresh = table.insert(step);
      ASSERT_GT(fresh, std::exchange(newest, fresh));
      model[fresh] = step;
    } else {
      table.erase(id);
      model.erase(id);
    }
    ASSERT_EQ(table.size(), model.size());
  }
  EXPECT_EQ(table.values().size(), model.size());
}

TEST(Log, FiltersByLevelAndKeepsTextOnOneLine) {
  const Log log(LogLevel::warning);
  testing::internal::CaptureStderr();
  log(LogLevel::info, "hidden");
  log(LogLevel::warning, "team {}", "a\n\x1b[2J");
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "pushmesh: warning: team a\\x0a\\x1b[2J\n");
}

}  // namespace
}  // namespace pushmesh

#include "cluster/messages.h"

#include <gtest/gtest.h>

#include <random>

namespace pushmesh::control {
namespace {

using namespace std::string_literals;

Member member() {
  return {{Role::worker, 0}, UINT64_MAX, "h\xff\0st"s, 7, {{"tcp", "[::1]:5"}, {"shm", "\0\x80"s}}};
}

std::vector<Message> samples() {
  return {Hello{3},
          Refusal{Code::peer_lost, "why"},
          Challenge{{1, 255}, 7},
          Join{{1}, member(), "team", 2, {4, std::nullopt}, 3, true},
          Roster{UINT64_MAX, 1, 1, 0, {member()}},
          Heartbeat{},
          Departures{{{{Role::server, 2}, "lost"}}},
          Leave{},
          Farewell{},
          Arrival{member()},
          Regroup{2, 3, {UINT64_MAX}},
          EpochMembers{2, {0, 2}, 2},
          Inquiry{{3, 4, 5}},
          Question{1, UINT64_MAX, {}},
          Answer{1, 2, 3, 4, 5, true, {0, 255}},
          Findings{{128}}};
}

TEST(Messages, SurviveARoundTrip) {
  ASSERT_EQ(samples().size(), std::variant_size_v<Message>);
  for (const Message& message : samples()) {
    EXPECT_EQ(encode(decode(encode(message)).value()), encode(message));
  }
  const Join join = std::get<Join>(decode(encode(samples()[3])).value());
  EXPECT_EQ(join.member.addresses, member().addresses);
  EXPECT_EQ(join.member.host, member().host);
  EXPECT_EQ(join.size.workers, 4);
  EXPECT_FALSE(join.size.servers);
}

TEST(Messages, HelloAndRefusalNeverChange) {
  EXPECT_EQ(encode(Hello{7}), "\x82\x00\x81\x07"s);
  EXPECT_EQ(encode(Refusal{Code::mismatch, "x"}),
            "\x82\x01\x82"s + static_cast<char>(Code::mismatch) + "ax");
  EXPECT_TRUE(decode("\x82\x00\x82\x07\x01"s)) << "a later release may add a field";
}

TEST(Messages, NumbersOutOfRangeAreJunk) {
  EXPECT_FALSE(decode("\x82\x00\x81\x1b\x00\x00\x00\x01\x00\x00\x00\x01"s));
  EXPECT_FALSE(decode(encode(Join{.member = {{Role::scheduler, 0}}})));
  EXPECT_FALSE(decode(encode(Join{.member = {{Role::worker, -2}}})));
  EXPECT_FALSE(decode(encode(Join{.member = member(), .size = {INT32_MAX}})));
  EXPECT_FALSE(decode(encode(Roster{1, 1, 2, 0, {member(), member()}})));
  EXPECT_FALSE(decode(encode(Roster{1, 1, 2, 0, {member()}})));
  EXPECT_FALSE(decode(encode(Refusal{Code::ok})));
  EXPECT_FALSE(decode(encode(EpochMembers{2, {}, 0})));
  EXPECT_FALSE(decode(encode(EpochMembers{2, {1, 0}, 0})));
}

TEST(Messages, EndlessNestingAndLengthsAreJunk) {
  for (const char opener : "\x81\x9f\xa1\xbf\x7f\x5f\xc6"s) {
    EXPECT_FALSE(decode(std::string(1 << 20, opener) + '\0'));
  }
  EXPECT_FALSE(decode("\x9b\x7f\xff\xff\xff\xff\xff\xff\xff"));
}

TEST(Messages, DamageIsJunkOrAnotherMessage) {
  std::mt19937 random(1);
  for (const Message& message : samples()) {
    const std::string bytes = encode(message);
    for (std::size_t size = 0; size < bytes.size(); ++size) {
      EXPECT_FALSE(decode(bytes.substr(0, size)));
    }
    for (int trial = 0; trial < 1000; ++trial) {
      std::string damaged = bytes;
      damaged[random() % bytes.size()] = static_cast<char>(random());
      if (const auto other = decode(damaged)) {
        EXPECT_TRUE(decode(encode(*other)));
      }
    }
  }
}

}  // namespace
}  // namespace pushmesh::control

#include "cluster/messages.h"

#include <gtest/gtest.h>

#include <random>

namespace pushmesh::control {
namespace {

using namespace std::string_literals;

Member member() {
  return {.id = {Role::worker, 0},
          .incarnation = UINT64_MAX,
          .host = "h\xff\0st"s,
          .pid = INT64_MIN,
          .addresses = {{"tcp", "[::1]:5"}, {"shm", "\0\x80"s}},
          .placement = {.host = UINT64_MAX, .card = 256, .cards = 8, .megabits = 400000}};
}

Resume resume(std::size_t ranks = 8) {
  const auto workers = static_cast<std::int32_t>(ranks / 2);
  return {.join = {.member = member()},
          .roster = {.job = 7, .epoch = 1, .workers = workers, .servers = workers},
          .present = std::vector(ranks, true),
          .lost = std::vector(ranks, false),
          .epoch = EpochRecord::of({3, {1, workers - 1}, 1}, workers, 9)};
}

std::vector<Message> samples() {
  return {Hello{3},
          Refusal{Code::peer_lost, "why"},
          Challenge{{1, 255}, 7},
          Join{{1}, member(), "team", 2, {4, std::nullopt}, 3, true},
          Roster{UINT64_MAX, 1, 1, 0, {member()}},
          Heartbeat{},
          Departures{{{{Role::server, 2}, "lost"}}},
          Leave{{Role::worker, 1}},
          Farewell{},
          Arrival{member()},
          Regroup{2, 3, {UINT64_MAX}, {"lost", {Role::worker, 1}}},
          EpochMembers{2, {0, 2}, 2},
          Inquiry{{3, 4, 5}},
          Question{1, UINT64_MAX, {}},
          Answer{1, 2, 3, 4, 5, true, {0, 255}},
          Findings{{128}},
          Regrouping{2, {{{"lost", {Role::server, 0}}, {0, 2}}, {{}, {1}}}},
          resume(),
          Resumed{{7, 2, 1, 0, {member()}}, {2, 0, 0, {true}}},
          Unassembled{"why", {Role::worker, 2}}};
}

TEST(Messages, SurviveARoundTrip) {
  ASSERT_EQ(samples().size(), std::variant_size_v<Message>);
  for (const Message& message : samples()) {
    EXPECT_EQ(encode(decode(encode(message)).value()), encode(message));
  }
  const Join join = std::get<Join>(decode(encode(samples()[3])).value());
  EXPECT_EQ(join.member.addresses, member().addresses);
  EXPECT_EQ(join.member.host, member().host);
  EXPECT_EQ(join.member.pid, INT64_MIN);
  const Placement& placement = join.member.placement;
  EXPECT_EQ(std::tie(placement.host, placement.card, placement.cards, placement.megabits),
            std::tuple(UINT64_MAX, 256U, 8, 400000));
  EXPECT_EQ(join.size.workers, 4);
  EXPECT_FALSE(join.size.servers);
}

TEST(Messages, AMemberOfTheLargestJobCanResume) {
  const std::string bytes = encode(resume(std::size_t{2} * max_nodes));
  EXPECT_LE(bytes.size(), max_node_message);
  EXPECT_EQ(std::get<Resume>(decode(bytes).value()).epoch.members().ranks,
            (std::vector{1, max_nodes - 1}));
  Resume uneven = resume();
  uneven.lost.pop_back();
  EXPECT_FALSE(decode(encode(uneven)));
}

TEST(Messages, HelloAndRefusalNeverChange) {
  EXPECT_EQ(encode(Hello{7}), "\x82\x00\x81\x07"s);
  EXPECT_EQ(encode(Refusal{Code::mismatch, "x"}),
            "\x82\x01\x82"s + static_cast<char>(Code::mismatch) + "ax");
  EXPECT_TRUE(decode("\x82\x00\x82\x07\x01"s)) << "a later release may add a field";
  EXPECT_EQ(encode(Hello{70000}), "\x82\x00\x81\x1a\x00\x01\x11\x70"s);
  EXPECT_TRUE(decode("\x82\x00\x83\x07\xa1\x61k\x82\xf6\x41z\x20"s)) << "of any type";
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
  EXPECT_FALSE(decode("\x82\x00\x81\x20"s)) << "a version of -1";
  EXPECT_FALSE(decode(encode(Regroup{.loss = {std::string(Loss::max_text + 1, 'x')}})));
  EXPECT_FALSE(decode(encode(Regroup{.loss = {"lost", {Role::worker, -2}}})));
  for (const Placement& placement :
       {Placement{.cards = 0}, {.megabits = -1}, {.local_rank = -1}, {.card_choices = 0}}) {
    const Member odd{.id = {Role::worker, 0}, .placement = placement};
    EXPECT_FALSE(decode(encode(Join{.member = odd})));
    EXPECT_FALSE(decode(encode(Arrival{odd})));
    EXPECT_FALSE(decode(encode(Roster{1, 1, 1, 0, {odd}})));
  }
  const Member second{.id = {Role::worker, 0}, .placement = {.local_rank = 1}};
  EXPECT_FALSE(decode(encode(Roster{1, 1, 1, 0, {second}})));
}

TEST(Messages, EndlessNestingAndLengthsAreJunk) {
  for (const char opener : "\x81\x9f\xa1\xbf\x7f\x5f\xc6"s) {
    EXPECT_FALSE(decode(std::string(1 << 20, opener) + '\0'));
    EXPECT_FALSE(decode("\x82\x00\x82\x07"s + std::string(1 << 20, opener)));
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

// What every link promises about frames, sleeping and closing.
#include <random>

#include "transport/conformance.h"

namespace pushmesh {
namespace {

class Frames : public Connected, public testing::WithParamInterface<LinkKind> {
 protected:
  Frames() : Connected(GetParam().connect()) {}

  /// Sends, with nobody receiving, until the link refuses.
  std::vector<std::string> fill_link() {
    std::vector<std::string> sent;
    repeat_until([&] {
      sent.push_back(random_bytes(max_frame, sent.size()));
      return !sender.try_send(sent.back());
    });
    sent.pop_back();
    return sent;
  }

  std::size_t max_frame = sender.link->capabilities().max_frame;
};

INSTANTIATE_TEST_SUITE_P(Links, Frames, testing::ValuesIn(link_kinds()),
                         [](const auto& entry) { return entry.param.name; });

TEST_P(Frames, StartIdle) {
  EXPECT_TRUE(GetParam().name.starts_with(sender.link->capabilities().transport));
  EXPECT_GE(max_frame, 4096);
  EXPECT_FALSE(receiver.progress());
  EXPECT_TRUE(receiver.link->arm());
  EXPECT_FALSE(becomes_ready(receiver.link->interest(), {}));
  receiver.link->disarm(false);
}

TEST_P(Frames, OfAnySizeArriveInOrderBothWays) {
  std::mt19937_64 random(1);
  std::vector<std::string> frames;
  for (std::size_t size = 1; size <= 200; ++size) {
    frames.push_back(random_bytes(size, random()));
    frames.push_back(random_bytes(1 + random() % max_frame, random()));
    frames.push_back(random_bytes(max_frame - size % 9, random()));
  }
  std::size_t there = 0;
  std::size_t back = 0;
  run_until([&] {
    while (there < frames.size() && sender.try_send(frames[there])) {
      ++there;
    }
    if (back < frames.size() && receiver.try_send(frames[back])) {
      ++back;
    }
    return sender.frames.size() >= frames.size() && receiver.frames.size() >= frames.size();
  });
  EXPECT_TRUE(receiver.frames == frames);
  EXPECT_TRUE(sender.frames == frames);
}

TEST_P(Frames, MayUseLessThanTheirRoom) {
  const std::size_t count = 5000;
  for (std::size_t sent = 0; sent < count; ++sent) {
    std::byte* room = nullptr;
    run_until([&] { return (room = sender.link->begin_frame(max_frame)) != nullptr; });
    *room = std::byte{'x'};
    sender.link->end_frame(1);
  }
  run_until([&] { return receiver.frames.size() >= count; });
  EXPECT_TRUE(receiver.frames == std::vector<std::string>(count, "x"));
}

TEST_P(Frames, CanBeAnsweredFromTheHandler) {
  receiver.after_frame = [&] { EXPECT_TRUE(receiver.try_send(receiver.frames.back() + "!")); };
  ASSERT_TRUE(sender.try_send("ping"));
  run_until([&] { return !sender.frames.empty(); });
  EXPECT_EQ(sender.frames[0], "ping!");
}

TEST_P(Frames, PassOnWhatTheHandlerThrows) {
  receiver.after_frame = [] { fail(Code::mismatch, "unwelcome"); };
  ASSERT_TRUE(sender.try_send("ping"));
  EXPECT_STREQ(progress_until_lost(receiver, step).message(), "unwelcome");
}

TEST_P(Frames, AreRefusedRatherThanLostWhenNobodyReceives) {
  const std::vector<std::string> sent = fill_link();
  sender.link->maintain();
  sender.link->maintain();
  run_until([&] { return receiver.frames.size() >= sent.size(); });
  EXPECT_TRUE(receiver.frames == sent);
  EXPECT_TRUE(sender.try_send("room again"));
}

TEST_P(Frames, WakeASleeperEachTime) {
  for (std::size_t round = 1; round <= 3; ++round) {
    ASSERT_TRUE(receiver.link->arm());
    ASSERT_FALSE(becomes_ready(receiver.link->interest(), {}));
    ASSERT_TRUE(sender.try_send("wake up"));
    settle();
    receiver.link->maintain();
    ASSERT_TRUE(becomes_ready(receiver.link->interest()));
    receiver.link->disarm(true);
    EXPECT_TRUE(receiver.progress());
    EXPECT_EQ(receiver.frames.size(), round);
  }
}

TEST_P(Frames, ThatCameEarlierPreventSleep) {
  ASSERT_TRUE(sender.try_send("early"));
  settle();
  receiver.sleep();
  receiver.progress();
  EXPECT_EQ(receiver.frames.size(), 1);
}

TEST_P(Frames, WakeASenderThatWaitsForRoom) {
  fill_link();
  const bool asleep = sender.link->arm();
  repeat_until([&] {
    step();
    receiver.progress();
    return !asleep || becomes_ready(sender.link->interest(), {});
  });
  sender.link->disarm(asleep);
  EXPECT_TRUE(sender.progress());
}

TEST_P(Frames, AreDeliveredBeforeThePeerIsReportedLost) {
  // Input that the sender never reads makes some transports discard its output.
  ASSERT_TRUE(receiver.try_send("unread"));
  const std::vector<std::string> last_words{"one", "two", "three"};
  for (const std::string& frame : last_words) {
    ASSERT_TRUE(sender.try_send(frame));
  }
  EXPECT_TRUE(sender.link->close());
  EXPECT_TRUE(sender.link->close());
  for (int count = 0; count < 100; ++count) {
    receiver.try_send("useless, but harmless");
  }
  EXPECT_EQ(progress_until_lost(receiver, step).code(), Code::peer_lost);
  EXPECT_EQ(receiver.frames, last_words);
  EXPECT_TRUE(receiver.link->close());
}

TEST_P(Frames, StopWithAWakeUpWhenThePeerIsDestroyed) {
  ASSERT_TRUE(receiver.link->arm());
  sender.link.reset();
  settle();
  ASSERT_TRUE(becomes_ready(receiver.link->interest()));
  receiver.link->disarm(true);
  // A link of several connections may wake once for each.
  const Status status = failure_of([&] {
    repeat_until([&] {
      if (!receiver.progress()) {
        receiver.sleep();
      }
      return false;
    });
  });
  EXPECT_EQ(status.code(), Code::peer_lost);
}

}  // namespace
}  // namespace pushmesh

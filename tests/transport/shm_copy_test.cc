#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <random>
#include <vector>

#include "transport/shm/copy.h"

namespace pushmesh::shm {
namespace {

/// The microseconds that each way takes for a piece of 64 KiB, as seen on Zen 4.
struct Placement {
  int cached;
  int streaming;
};
constexpr Placement one_core_pair{.cached = 3, .streaming = 3};
constexpr Placement one_cache{.cached = 7, .streaming = 3};
constexpr Placement two_chiplets{.cached = 30, .streaming = 3};
constexpr Placement slow_source{.cached = 30, .streaming = 30};

/// Makes `copies` imaginary copies, and returns how many of them streamed.
int streamed(StoreChoice& choice, Placement placement, int copies) {
  int count = 0;
  for (int copy = 0; copy < copies; ++copy) {
    if (!choice.skip()) {
      const Stores way = choice.next();
      const bool streams = way == Stores::streaming;
      count += streams ? 1 : 0;
      choice.record(way, 64 << 10,
                    std::chrono::microseconds(streams ? placement.streaming : placement.cached));
    }
  }
  return count;
}

TEST(StoreChoice, NeverStreamsWhileCachedStoresAreQuick) {
  StoreChoice choice;
  EXPECT_EQ(streamed(choice, one_core_pair, 10000), 0);
}

TEST(StoreChoice, OnlyTriesStreamingWhereItGainsLittle) {
  for (const Placement placement : {one_cache, slow_source}) {
    StoreChoice choice;
    EXPECT_LT(streamed(choice, placement, 10000), 100) << placement.cached;
  }
}

TEST(StoreChoice, FollowsAPeerThatMovesAwayAndBack) {
  StoreChoice choice;
  streamed(choice, one_core_pair, 1000);
  EXPECT_GT(streamed(choice, two_chiplets, 1000), 980);
  streamed(choice, one_core_pair, 300);
  EXPECT_EQ(streamed(choice, one_core_pair, 1000), 0);
}

TEST(StoreChoice, TriesStreamingAgainAfterItWasSlow) {
  StoreChoice choice;
  streamed(choice, slow_source, 1000);
  streamed(choice, two_chiplets, 300);
  EXPECT_GT(streamed(choice, two_chiplets, 1000), 990);
}

TEST(StoreChoice, IgnoresOneInterruptedCopy) {
  StoreChoice choice;
  streamed(choice, one_core_pair, 100);
  choice.record(Stores::cached, 64 << 10, std::chrono::milliseconds(4));
  EXPECT_EQ(streamed(choice, one_core_pair, 1000), 0);
}

TEST(PeerCopier, CopiesExactlyTheBytesAskedFor) {
  constexpr std::size_t room = std::size_t{300} << 10;
  std::mt19937 random(1);
  std::vector<std::byte> source(room);
  std::ranges::generate(source, [&] { return static_cast<std::byte>(random() | 1U); });
  PeerCopier copier;
  for (int round = 0; round < 100; ++round) {
    const std::size_t from = random() % 128;
    const std::size_t to = random() % 128;
    const std::size_t size = random() % (room - 128);
    std::vector<std::byte> target(room);
    std::vector<std::byte> expected(room);
    std::copy_n(&source[from], size, &expected[to]);
    // A region of 1 GiB is always written with streaming stores.
    copier.copy(&target[to], &source[from], size, round % 4 == 0 ? 1U << 30 : room);
    ASSERT_TRUE(target == expected) << size << " bytes from " << from << " to " << to;
  }
}

}  // namespace
}  // namespace pushmesh::shm

// What is particular to shared memory, with the link's memory and socket in the test's hands.
#include <gmock/gmock.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <fstream>
#include <random>

#include "transport/conformance.h"
#include "transport/shm/copy.h"
#include "transport/shm/ring.h"
#include "transport/shm/shm_transport.h"

namespace pushmesh::shm {
namespace {

using testing::HasSubstr;

class Shm : public Connected {
 protected:
  explicit Shm(const std::shared_ptr<Segment>& memory = Segment::create(sizeof(ShmLayout)))
      : Connected(link_over(memory)),
        direction(reinterpret_cast<ShmLayout*>(memory->data())->directions[0]) {}

  static LinkPair link_over(const std::shared_ptr<Segment>& memory) {
    std::array<int, 2> ends{-1, -1};
    socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends.data());
    return {make_link(Descriptor(ends[0], "socketpair"), memory, Side::dialer),
            make_link(Descriptor(ends[1], "socketpair"), memory, Side::acceptor)};
  }

  /// What the receiver says to a record in place of the first.
  std::string complaint_about(Kind kind, std::uint16_t size, const WriteRecord& transfer = {}) {
    const Header header{stamp_at(0), size, kind};
    std::memcpy(direction.ring.data(), &header, sizeof header);
    std::memcpy(&direction.ring[sizeof header], &transfer, sizeof transfer);
    return failure_of([&] { receiver.progress(); }).message();
  }

  Direction& direction;  ///< From `sender` to `receiver`.
};

int mapped_segments() {
  std::ifstream maps("/proc/self/maps");
  int count = 0;
  for (std::string line; std::getline(maps, line);) {
    count += line.find("memfd:pushmesh") == std::string::npos ? 0 : 1;
  }
  return count;
}

TEST_F(Shm, AnIdleStageGivesItsPagesBackOnceItHasBeenRead) {
  const auto page = static_cast<std::uintptr_t>(sysconf(_SC_PAGESIZE));
  const auto resident_after_a_pause = [&] {
    for (int tick = 0; tick < 30; ++tick) {
      sender.link->maintain();
    }
    std::vector<unsigned char> pages(stage_size / page);
    const auto start = reinterpret_cast<std::uintptr_t>(direction.stage.data()) / page * page;
    EXPECT_EQ(mincore(reinterpret_cast<void*>(start), stage_size, pages.data()), 0);
    return std::ranges::count_if(pages, [](unsigned char state) { return (state & 1) != 0; });
  };
  for (std::uint64_t round = 0; round < 2; ++round) {
    Patch source(stage_size, Backing::ordinary);
    const Patch destination(stage_size, Backing::ordinary);
    const Region region = receiver.expose(destination.buffer);
    std::uint64_t done = 0;
    ASSERT_TRUE(sender.try_write(source.fill(round).buffer, region, done));
    EXPECT_EQ(resident_after_a_pause(), stage_size / page);
    run_until([&] { return receiver.landed[region.id] == stage_size; });
    EXPECT_TRUE(destination.equals(source));
    EXPECT_LE(resident_after_a_pause(), 1);
  }
}

TEST_F(Shm, RejectsRecordsOfImpossibleKindsAndSizes) {
  EXPECT_THAT(complaint_about(Kind::frame, 0), HasSubstr("impossible size"));
  EXPECT_THAT(complaint_about(Kind::frame, max_frame + 1), HasSubstr("impossible size"));
  EXPECT_THAT(complaint_about(Kind::staged, 4), HasSubstr("ends too early"));
  EXPECT_THAT(complaint_about(Kind{99}, sizeof(WriteRecord), {.size = 1}),
              HasSubstr("unknown kind"));
  EXPECT_THAT(complaint_about(Kind::staged, sizeof(WriteRecord), {.size = max_write + 1}),
              HasSubstr("impossible size"));
}

TEST_F(Shm, RejectsTransfersThatReachOutsideTheirMemory) {
  const Patch destination(mib, Backing::ordinary);
  const RegionId id = receiver.expose(destination.buffer).id;
  const Patch source(kib, Backing::shareable);
  const std::uint64_t segment = sender.expose(source.buffer).address[0];
  const auto complaint = [&](Kind kind, const WriteRecord& transfer) {
    return complaint_about(kind, sizeof transfer, transfer);
  };
  EXPECT_THAT(complaint(Kind::staged, {.region = id, .size = 2, .source = stage_size - 1}),
              HasSubstr("end of its stage"));
  EXPECT_THAT(complaint(Kind::staged, {.region = id, .size = 2, .offset = UINT64_MAX}),
              HasSubstr("does not fit"));
  EXPECT_THAT(complaint(Kind::lent, {.region = id, .size = mib, .segment = segment}),
              HasSubstr("outside its shared memory"));
  EXPECT_THAT(complaint(Kind::shared, {0, id, 2, 0, 0, segment, UINT64_MAX}),
              HasSubstr("outside its shared memory"));
  EXPECT_THAT(complaint(Kind::lent, {.region = id, .size = 2, .segment = UINT64_MAX}),
              HasSubstr("never sent"));
  EXPECT_TRUE(destination.untouched());
}

TEST_F(Shm, RejectsARecordThatRunsPastTheRing) {
  RingWriter writer(direction);
  while (writer.head() < ring_size - line_size) {
    writer.publish(Kind::frame, 1);
  }
  writer.publish(Kind::frame, 1000);
  EXPECT_THAT(progress_until_lost(receiver).message(), HasSubstr("past the end of its ring"));
}

TEST_F(Shm, RejectsAReaderThatClaimsTooMuch) {
  direction.ring_consumed = 2 * ring_size;
  EXPECT_THAT(failure_of([&] { repeat_until([&] { return !sender.try_send("x"); }); }).message(),
              HasSubstr("out of range"));
}

TEST_F(Shm, RejectsJunkOnItsSocket) {
  ASSERT_EQ(send(sender.link->interest().fd, "junk", 4, 0), 4);
  EXPECT_THAT(progress_until_lost(receiver).message(), HasSubstr("unknown note"));
}

TEST_F(Shm, DoesNotTakeAnOldPayloadForAHeader) {
  std::string trap(2 * line_size, '\0');
  const Header forged{stamp_at(ring_size + line_size), 1, Kind::frame};
  std::memcpy(&trap[line_size - sizeof forged], &forged, sizeof forged);
  ASSERT_TRUE(sender.try_send(trap));
  std::size_t sent = 1;
  for (std::size_t at = record_size(trap.size()); at <= ring_size; at += line_size) {
    ASSERT_TRUE(sender.try_send("x"));
    receiver.progress();
    ASSERT_EQ(receiver.frames.size(), ++sent);
  }
}

TEST_F(Shm, RingsTheDoorbellOnlyForASleeperAndOnlyOnce) {
  const int socket = receiver.link->interest().fd;
  std::array<char, 16> note{};
  ASSERT_TRUE(sender.try_send("awake"));
  receiver.progress();
  EXPECT_EQ(recv(socket, note.data(), note.size(), 0), -1);
  ASSERT_TRUE(receiver.link->arm());
  ASSERT_TRUE(sender.try_send("asleep") && sender.try_send("still asleep"));
  EXPECT_EQ(recv(socket, note.data(), note.size(), 0), 1);
  EXPECT_EQ(recv(socket, note.data(), note.size(), 0), -1);
}

TEST_F(Shm, WritesToMappableMemoryWithoutTheReceiver) {
  for (const Backing memory : {Backing::ordinary, Backing::shareable}) {
    Patch source(1'835'008, memory);
    const Patch destination(source.buffer.size, Backing::shareable);
    const Region region = receiver.expose(destination.buffer);
    const std::uint64_t before = sender.link->released();
    EXPECT_NE(region.direct, 0);
    EXPECT_EQ(sender.link->write(source.fill(1).buffer, region, 0), region.size);
    EXPECT_EQ(sender.link->released(), before + region.size);
    EXPECT_TRUE(destination.equals(source));
  }
}

TEST_F(Shm, LendsAMappableSourceAndWakesItsOwnerAfterwards) {
  const Patch source(64 * kib, Backing::shareable);
  const Patch destination(64 * kib, Backing::ordinary);
  ASSERT_EQ(sender.link->write(source.buffer, receiver.expose(destination.buffer), 0), 64 * kib);
  EXPECT_EQ(sender.link->released(), 0);
  ASSERT_TRUE(sender.link->arm());
  receiver.progress();
  EXPECT_TRUE(becomes_ready(sender.link->interest()));
  sender.link->disarm(true);
  EXPECT_TRUE(sender.progress());
  EXPECT_EQ(sender.link->released(), 64 * kib);
}

TEST_F(Shm, KeepsRoomForFramesWhileTheStageIsFull) {
  const Patch block(4 * mib, Backing::ordinary);
  std::uint64_t done = 0;
  EXPECT_FALSE(sender.try_write(block.buffer, receiver.expose(block.buffer), done));
  EXPECT_EQ(done, stage_size);
  EXPECT_TRUE(sender.try_send(std::string(max_frame, 'x')));
}

TEST_F(Shm, UnmapsSegmentsThatHaveDied) {
  const int before = mapped_segments();
  {
    const Patch source(mib, Backing::shareable);
    const Patch destination(mib, Backing::shareable);
    transfer(source, receiver.expose(destination.buffer));
    receiver.link->maintain();
  }
  EXPECT_EQ(mapped_segments(), before + 2);
  sender.link->maintain();
  receiver.link->maintain();
  sender.link->maintain();
  EXPECT_EQ(mapped_segments(), before);
}

TEST_F(Shm, FallsBackWhenItsSocketHasNoRoomForASegment) {
  Patch source(kib, Backing::ordinary);
  std::vector<Patch> destinations;
  const int least = 1;
  setsockopt(receiver.link->interest().fd, SOL_SOCKET, SO_SNDBUF, &least, sizeof least);
  Region region;
  repeat_until([&] {
    region = receiver.expose(destinations.emplace_back(kib, Backing::shareable).buffer);
    return region.direct == 0;
  });
  transfer(source.fill(1), region);
  EXPECT_TRUE(destinations.back().equals(source));
}

TEST_F(Shm, FallsBackWhenItCannotMapADestination) {
  Patch source(mib, Backing::ordinary);
  const Patch destination(mib, Backing::shareable);
  const Region region = receiver.expose(destination.buffer);
  without_descriptors([&] { sender.link->maintain(); });
  transfer(source.fill(1), region);
  EXPECT_TRUE(destination.equals(source));
}

TEST_F(Shm, SaysWhyItCannotMapASource) {
  const Patch source(mib, Backing::shareable);
  const Patch destination(mib, Backing::ordinary);
  sender.link->write(source.buffer, receiver.expose(destination.buffer), 0);
  without_descriptors([&] { receiver.link->maintain(); });
  EXPECT_THAT(progress_until_lost(receiver).message(), HasSubstr("ulimit -n"));
}

TEST(Claims, DivideACopyExactlyInAnyInterleaving) {
  std::mt19937_64 random(3);
  for (int round = 0; round < 500; ++round) {
    const std::size_t size = 1 + random() % max_write;
    std::uint64_t taken = 0;
    std::array sides{Claims(std::atomic_ref(taken), size), Claims(std::atomic_ref(taken), size)};
    while (sides[random() % 2].next() != 0) {
    }
    EXPECT_EQ(sides[0].next() + sides[1].next(), 0);
    EXPECT_EQ(sides[0].mine() + sides[1].mine(), size);
  }
}

TEST(Claims, StayInBoundsIfTheCounterIsCorrupted) {
  std::uint64_t taken = 0;
  Claims claims{std::atomic_ref(taken), mib + 1};
  while (claims.next() != 0) {
    taken = 0;
  }
  EXPECT_EQ(claims.mine(), mib + 1);
}

}  // namespace
}  // namespace pushmesh::shm

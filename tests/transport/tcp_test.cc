// What is particular to TCP, with the stream's bytes in the test's hands.
#include <gmock/gmock.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>

#include "transport/conformance.h"
#include "transport/tcp/stream.h"

namespace pushmesh::tcp {
namespace {

using testing::HasSubstr;

class Tcp : public Connected {
 protected:
  Tcp() : Connected(connect_over("tcp")) {}

  /// Has the receiver read exactly these bytes.
  void feed(const std::string& bytes) {
    ASSERT_EQ(send(sender.link->interest().fd, bytes.data(), bytes.size(), 0), bytes.size());
    ASSERT_TRUE(becomes_ready(receiver.link->interest()));
    receiver.progress();
  }

  std::string complaint_about(const std::string& bytes) {
    return failure_of([&] { feed(bytes); }).message();
  }
};

TEST_F(Tcp, ReassemblesAStreamHoweverItIsCut) {
  const Patch destination(10, Backing::ordinary);
  for (std::size_t cut = 1; cut <= 40; ++cut) {
    const RegionId id = receiver.expose(destination.buffer).id;
    const std::string payload = random_bytes(7, cut);
    const std::string stream = bytes_of(Word{3}) + "one" +
                               bytes_of(PieceHeader{piece_bit | 7, id, 3}) + payload +
                               bytes_of(Word{3}) + "two";
    for (std::size_t at = 0; at < stream.size(); at += cut) {
      feed(stream.substr(at, cut));
    }
    EXPECT_THAT(std::exchange(receiver.frames, {}), testing::ElementsAre("one", "two"));
    EXPECT_EQ(receiver.landed[id], 7);
    EXPECT_EQ(std::memcmp(destination.buffer.data + 3, payload.data(), 7), 0);
  }
}

TEST_F(Tcp, StopsFillingARegionThatIsRevokedInMidPiece) {
  const Patch destination(4, Backing::ordinary);
  const Region region = receiver.expose(destination.buffer);
  feed(bytes_of(PieceHeader{piece_bit | 4, region.id, 0}) + "ab");
  receiver.revoke(region);
  feed("cd" + bytes_of(Word{4}) + "next");
  EXPECT_STREQ(reinterpret_cast<const char*>(destination.buffer.data), "ab");
  EXPECT_EQ(receiver.landed[region.id], 4);
  EXPECT_THAT(receiver.frames, testing::ElementsAre("next"));
}

TEST_F(Tcp, IsNotPacedWithinAHost) {
  for (const int socket : {sender.link->interest().fd, receiver.link->interest().fd}) {
    std::array<char, 16> algorithm{};
    socklen_t size = algorithm.size();
    ASSERT_EQ(getsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, algorithm.data(), &size), 0);
    EXPECT_STREQ(algorithm.data(), "reno");
  }
}

TEST_F(Tcp, RejectsJunk) {
  EXPECT_THAT(complaint_about("GET / HTTP/1.1\r\n"), HasSubstr("impossible size"));
}

TEST_F(Tcp, RejectsAnEmptyFrame) {
  EXPECT_THAT(complaint_about(bytes_of(Word{0})), HasSubstr("impossible size"));
}

TEST_F(Tcp, RejectsAPieceOutsideItsRegion) {
  const Patch destination(4, Backing::ordinary);
  const RegionId id = receiver.expose(destination.buffer).id;
  EXPECT_THAT(complaint_about(bytes_of(PieceHeader{piece_bit | 4, id, 1}) + "a"),
              HasSubstr("does not fit"));
  EXPECT_TRUE(destination.untouched());
}

TEST_F(Tcp, DeliversFramesThatPrecedeAReset) {
  ASSERT_TRUE(sender.try_send("last words"));
  const linger abrupt{.l_onoff = 1, .l_linger = 0};
  setsockopt(sender.link->interest().fd, SOL_SOCKET, SO_LINGER, &abrupt, sizeof abrupt);
  sender.link->close();
  ASSERT_TRUE(becomes_ready({receiver.link->interest().fd, 0, 0}));
  EXPECT_TRUE(receiver.try_send("too late"));
  EXPECT_EQ(progress_until_lost(receiver).code(), Code::peer_lost);
  EXPECT_THAT(receiver.frames, testing::ElementsAre("last words"));
}

TEST(ByteQueue, GivesBackPagesOnceIdle) {
  ByteQueue queue(mib);
  std::byte* start = queue.reserve(mib);
  const auto resident = [&] {
    std::vector<unsigned char> pages(mib / static_cast<std::size_t>(getpagesize()));
    EXPECT_EQ(mincore(start, mib, pages.data()), 0);
    return std::ranges::count_if(pages, [](unsigned char page) { return (page & 1) != 0; });
  };
  EXPECT_EQ(resident(), 0);
  std::memset(start, 1, mib);
  queue.push(mib);
  queue.pop(mib);
  queue.trim();
  EXPECT_GT(resident(), 0);
  queue.trim();
  EXPECT_EQ(resident(), 0);
}

}  // namespace
}  // namespace pushmesh::tcp

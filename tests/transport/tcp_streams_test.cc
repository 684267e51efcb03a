// TCP links of several streams, with the other end of each connection in the test's hands.
#include <gmock/gmock.h>
#include <linux/filter.h>
#include <sys/socket.h>

#include "transport/conformance.h"
#include "transport/tcp/links.h"
#include "transport/tcp/setup.h"
#include "transport/tcp/stream.h"
#include "transport/tcp/tcp_transport.h"

namespace pushmesh::tcp {
namespace {

using testing::HasSubstr;

std::pair<Descriptor, Descriptor> connected_sockets() {
  const Listener listener = listen_at("127.0.0.1");
  Descriptor near = connect_to(listener.address);
  EXPECT_TRUE(becomes_ready({listener.socket.get(), POLLIN, 0}));
  return {std::move(near),
          Descriptor(accept4(listener.socket.get(), nullptr, nullptr, SOCK_NONBLOCK), "accept")};
}

void put(const Descriptor& socket, const std::string& bytes) {
  ASSERT_TRUE(becomes_ready({socket.get(), POLLOUT, 0}));
  ASSERT_EQ(send(socket.get(), bytes.data(), bytes.size(), 0), bytes.size());
}

std::uint64_t drain(const Descriptor& socket) {
  std::string room(mib, '\0');
  return static_cast<std::uint64_t>(std::max<ssize_t>(recv(socket.get(), room.data(), mib, 0), 0));
}

class Streams : public testing::Test {
 protected:
  std::unique_ptr<Link> connect() {
    std::vector<Descriptor> ours;
    for (Descriptor& socket : theirs) {
      std::tie(socket, ours.emplace_back()) = connected_sockets();
    }
    Descriptor first = std::move(ours.front());
    ours.erase(ours.begin());
    return make_striped_link(std::move(first), std::move(ours), std::make_shared<IoThreads>(2),
                             std::chrono::milliseconds(100));
  }

  void await_landing(std::uint64_t size) {
    repeat_until([&] {
      end.progress();
      return end.landed[region.id] == size;
    });
  }

  [[nodiscard]] std::string piece(Word size, std::uint64_t offset = 0) const {
    return bytes_of(PieceHeader{piece_bit | size, region.id, offset});
  }

  std::array<Descriptor, 3> theirs;  ///< The first connection, and two stripes.
  const Patch destination{4, Backing::ordinary};
  End end{connect()};
  Region region = end.expose(destination.buffer);
};

TEST_F(Streams, ShareALargeWriteAndLeaveSmallOnesToTheFirst) {
  const Patch large(2 * mib, Backing::ordinary);
  const Patch small(kib, Backing::ordinary);
  std::array<std::uint64_t, 2> done{};
  std::array<std::uint64_t, 3> seen{};
  repeat_until([&] {
    if (end.try_write(large.buffer, {.id = 1}, done[0])) {
      end.try_write(small.buffer, {.id = 2}, done[1]);
    }
    end.progress();
    for (std::size_t index = 0; index < seen.size(); ++index) {
      seen[index] += drain(theirs[index]);
    }
    return seen[0] >= kib && seen[1] + seen[2] >= 2 * mib && end.all_released();
  });
  EXPECT_EQ(seen[0], sizeof(PieceHeader) + kib);
  EXPECT_GT(std::min(seen[1], seen[2]), 0);
}

TEST_F(Streams, StopFillingARegionThatIsRevokedInMidPiece) {
  put(theirs[1], piece(4) + "ab");
  await_landing(2);
  end.revoke(region);
  put(theirs[1], "cd");
  await_landing(4);
  EXPECT_STREQ(reinterpret_cast<const char*>(destination.buffer.data), "ab");
}

TEST_F(Streams, DeliverWhatIsStillOnItsWayWhenTheFirstEnds) {
  theirs[0].reset();
  repeat_until([&] { return end.progress(); });
  put(theirs[2], piece(4) + "late");
  theirs = {};
  EXPECT_THAT(progress_until_lost(end).message(), HasSubstr("its connection closed"));
  EXPECT_EQ(end.landed[region.id], 4);
}

TEST_F(Streams, AllEndWhenOneIsCutAlone) {
  theirs[1].reset();
  repeat_until([&] { return end.progress(); });
  for (const std::size_t other : {0, 2}) {
    EXPECT_TRUE(becomes_ready({theirs[other].get(), POLLRDHUP, 0}));
  }
  theirs = {};
  EXPECT_EQ(progress_until_lost(end).code(), Code::peer_lost);
}

TEST_F(Streams, LoseThePeerWhenOneFallsSilent) {
  sock_filter drop_all{.code = BPF_RET | BPF_K};
  const sock_fprog filter{1, &drop_all};
  ASSERT_EQ(setsockopt(theirs[1].get(), SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof filter), 0);
  const Patch source(mib, Backing::ordinary);
  std::uint64_t done = 0;
  ASSERT_TRUE(end.try_write(source.buffer, {.id = 1}, done));
  const auto read_the_other = [&] { return drain(theirs[2]) != 0; };
  EXPECT_THAT(progress_until_lost(end, read_the_other).message(), HasSubstr("has been cut off"));
  end.link->close();
}

TEST_F(Streams, RejectAPieceOutsideItsRegion) {
  put(theirs[1], piece(4, 1) + "a");
  EXPECT_THAT(progress_until_lost(end).message(), HasSubstr("does not fit"));
  EXPECT_TRUE(destination.untouched());
}

/// Both sides of a set-up, on a connection that has passed the handshake.
class StreamSetup : public testing::Test {
 protected:
  void begin(int dialled, int accepted) {
    wishes = {striping_of(dialled), striping_of(accepted)};
    setups = {make_setup(wishes[0], Side::dialer), make_setup(wishes[1], Side::acceptor)};
    std::tie(sockets[0], sockets[1]) = connected_sockets();
    EXPECT_EQ(setups[1]->advance(sockets[1]), nullptr);
    EXPECT_TRUE(becomes_ready({sockets[0].get(), POLLIN, 0}));
    EXPECT_EQ(recv(sockets[0].get(), &offer, sizeof offer, MSG_PEEK), sizeof offer);
  }

  /// Returns the size of the first piece of a large write, which tells a striped link from a plain.
  std::uint64_t finish() {
    std::array<std::unique_ptr<Link>, 2> links;
    repeat_until([&] {
      for (std::size_t side = 0; side < links.size(); ++side) {
        links[side] = links[side] ? std::move(links[side]) : setups[side]->advance(sockets[side]);
      }
      return links[0] && links[1];
    });
    const Patch source = std::move(Patch(2 * mib, Backing::ordinary).fill(1));
    const Patch destination(2 * mib, Backing::ordinary);
    End sender(std::move(links[0]));
    End receiver(std::move(links[1]));
    const Region region = receiver.expose(destination.buffer);
    const std::uint64_t first = sender.link->write(source.buffer, region, 0);
    std::uint64_t done = first;
    repeat_until([&] {
      sender.try_write(source.buffer, region, done);
      sender.progress();
      receiver.progress();
      return receiver.landed[region.id] == region.size;
    });
    EXPECT_TRUE(destination.equals(source));
    return first;
  }

  static Striping striping_of(int streams) {
    return {streams, streams > 1 ? std::make_shared<IoThreads>(1) : nullptr, patience};
  }

  std::array<Striping, 2> wishes;
  std::array<std::unique_ptr<LinkSetup>, 2> setups;
  std::array<Descriptor, 2> sockets;
  StreamNote offer;
};

TEST_F(StreamSetup, SettlesOnTheSmallerWish) {
  for (const auto& [dialled, accepted] : {std::pair{1, 4}, {4, 1}, {2, 16}, {16, 2}}) {
    begin(dialled, accepted);
    EXPECT_EQ(finish() == max_piece, std::min(dialled, accepted) == 1);
  }
}

TEST_F(StreamSetup, PassesOverCallersThatLackTheSecret) {
  begin(2, 2);
  const Descriptor silent = connect_to(offer.address.data());
  const Descriptor wrong = connect_to(offer.address.data());
  put(wrong, bytes_of(Digest{}));
  EXPECT_LT(finish(), max_piece);
  EXPECT_TRUE(becomes_ready({wrong.get(), POLLRDHUP, 0}));
}

TEST_F(StreamSetup, RefusesMoreThanWasOffered) {
  begin(2, 2);
  put(sockets[0], bytes_of(StreamNote{.streams = 3}));
  ASSERT_TRUE(becomes_ready({sockets[1].get(), POLLIN, 0}));
  EXPECT_THAT(failure_of([&] { setups[1]->advance(sockets[1]); }).message(),
              HasSubstr("more streams than were offered"));
}

TEST(StreamCount, FollowsTheInterfaceAndLeavesHalfTheCores) {
  EXPECT_EQ(streams_for(-1, 64), 1);
  EXPECT_EQ(streams_for(25'000, 64), 1);
  EXPECT_EQ(streams_for(100'000, 64), 4);
  EXPECT_EQ(streams_for(400'000, 64), 8);
  EXPECT_EQ(streams_for(100'000, 6), 3);
  EXPECT_EQ(streams_for(100'000, 1), 1);
}

}  // namespace
}  // namespace pushmesh::tcp

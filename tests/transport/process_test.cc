// Peers that are real processes, and that die or freeze.
#include <gmock/gmock.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <future>

#include "transport/harness.h"
#include "transport/tested_transports.h"

namespace pushmesh {
namespace {

/// A child process that runs `body` on its end of a link and then waits to be killed.
class Peer : Immovable {
 public:
  Peer(const std::string& transport, const std::function<void(End&)>& body) {
    const Settings settings{.transport = transport};
    std::promise<std::unique_ptr<Link>> accepted;
    Connector connector(settings, "127.0.0.1");
    pid_ = fork();
    if (pid_ == 0) {
      live(settings, connector.addresses(), body);
    }
    connector.accept(server, [&](const Identity&, std::unique_ptr<Link> link) {
      accepted.set_value(std::move(link));
    });
    auto link = accepted.get_future();
    if (pid_ < 0 || link.wait_for(patience) != std::future_status::ready) {
      throw std::runtime_error("the child did not connect");
    }
    end.link = link.get();
  }

  ~Peer() { kill(); }

  void kill() {
    if (pid_ > 0) {
      ::kill(pid_, SIGKILL);
      waitpid(std::exchange(pid_, 0), nullptr, 0);
    }
  }

  void signal(int number) const { ::kill(pid_, number); }

  [[nodiscard]] bool stops() const {
    int status = 0;
    return waitpid(pid_, &status, WUNTRACED) == pid_ && WIFSTOPPED(status);
  }

  /// Sends the child a region, which it takes with await_region().
  Region offer(const Patch& block) {
    const Region region = end.expose(block.buffer);
    EXPECT_TRUE(end.try_send({reinterpret_cast<const char*>(&region), sizeof region}));
    return region;
  }

  End end{nullptr};

 private:
  [[noreturn]] static void live(const Settings& settings, const Addresses& addresses,
                                const std::function<void(End&)>& body) noexcept {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    End own(Dialer(settings).dial(worker, server, addresses, patience));
    body(own);
    while (true) {
      pause();
    }
  }

  pid_t pid_ = 0;
};

Region await_region(End& end) {
  repeat_until([&] { return end.progress() && !end.frames.empty(); });
  return Reader(as_bytes(end.frames[0])).fixed<Region>();
}

class RealPeer : public testing::TestWithParam<const char*> {};

INSTANTIATE_TEST_SUITE_P(Transports, RealPeer, testing::ValuesIn(tested_transports()),
                         [](const auto& entry) { return entry.param; });

TEST_P(RealPeer, IsLostAfterItsLastFrameWhenKilled) {
  Peer peer(GetParam(), [](End& end) {
    end.try_send("last words");
    raise(SIGSTOP);
  });
  ASSERT_TRUE(peer.stops());
  ASSERT_TRUE(peer.end.try_send("never read"));
  peer.kill();
  peer.end.try_send("useless");
  EXPECT_EQ(progress_until_lost(peer.end).code(), Code::peer_lost);
  EXPECT_THAT(peer.end.frames, testing::ElementsAre("last words"));
}

TEST_P(RealPeer, WakesASleeperWhenKilled) {
  Peer peer(GetParam(), [](End&) { raise(SIGSTOP); });
  ASSERT_TRUE(peer.stops());
  ASSERT_TRUE(peer.end.link->arm());
  peer.kill();
  ASSERT_TRUE(becomes_ready(peer.end.link->interest()));
  peer.end.link->disarm(true);
  EXPECT_EQ(failure_of([&] { peer.end.progress(); }).code(), Code::peer_lost);
}

TEST_P(RealPeer, IsLostWhenKilledInTheMiddleOfTransfersBothWays) {
  constexpr std::uint64_t size = 20 * mib;
  Peer peer(GetParam(), [](End& end) {
    const Patch destination(size, Backing::ordinary);
    const Region own = end.expose(destination.buffer);
    end.try_send({reinterpret_cast<const char*>(&own), sizeof own});
    const Region region = await_region(end);
    Patch source(size, Backing::ordinary);
    std::uint64_t done = 0;
    end.try_write(source.fill(1).buffer.slice(0, size / 2), region, done);
    end.link->flush();
    repeat_until([&] { return end.progress() && end.landed[own.id] != 0; });
    raise(SIGKILL);
  });
  const Region target = await_region(peer.end);
  const Patch destination(size, Backing::ordinary);
  const Region region = peer.offer(destination);
  repeat_until([&] { return peer.end.progress() && peer.end.landed[region.id] != 0; });
  const Patch source(size, Backing::ordinary);
  std::uint64_t done = 0;
  const Status status = progress_until_lost(
      peer.end, [&] { return peer.end.try_write(source.buffer, target, done); });
  EXPECT_EQ(status.code(), Code::peer_lost);
  EXPECT_THAT(status.message(), testing::ContainsRegex("its (connection|process)"));
  EXPECT_TRUE(peer.end.link->close());
  EXPECT_LT(peer.end.landed[region.id], size);
  EXPECT_EQ(std::memcmp(destination.buffer.data, random_bytes(size, 1).data(), 1024), 0);
}

TEST_P(RealPeer, BlocksNoCallWhileFrozenAndCatchesUpAfterwards) {
  Peer peer(GetParam(), [](End& end) {
    raise(SIGSTOP);
    repeat_until([&] { return end.progress() && !end.frames.empty() && end.frames.back() == "?"; });
    end.try_send(std::to_string(end.frames.size()));
  });
  ASSERT_TRUE(peer.stops());
  std::size_t sent = 0;
  while (peer.end.try_send(std::string(4096, 'x'))) {
    ++sent;
  }
  peer.end.link->maintain();
  peer.end.progress();
  peer.signal(SIGCONT);
  repeat_until([&] { return !peer.end.progress() && peer.end.try_send("?"); });
  repeat_until([&] { return peer.end.progress() && !peer.end.frames.empty(); });
  EXPECT_EQ(peer.end.frames[0], std::to_string(sent + 1));
}

TEST_P(RealPeer, WritesNothingIfItThawsAfterClose) {
  Peer peer(GetParam(), [](End& end) {
    const Region region = await_region(end);
    raise(SIGSTOP);
    end.link->write(Patch(mib, Backing::ordinary).fill(1).buffer, region, 0);
    raise(SIGSTOP);
  });
  const Patch destination(mib, Backing::shareable);
  peer.offer(destination);
  ASSERT_TRUE(peer.stops());
  EXPECT_TRUE(peer.end.link->close());
  peer.signal(SIGCONT);
  ASSERT_TRUE(peer.stops());
  EXPECT_TRUE(destination.untouched());
}

/// Stops the process in the middle of a direct write, by having it fault on its source.
void freeze_in_mid_write(End& end) {
  const Region region = await_region(end);
  auto* source = static_cast<std::byte*>(
      mmap(nullptr, region.size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  mprotect(source + region.size / 2, region.size / 2, PROT_NONE);
  std::signal(SIGSEGV, [](int) { raise(SIGSTOP); });
  end.link->write({source, region.size}, region, 0);
}

TEST(MidWrite, CloseReportsAPeerThatIsFrozenButNotOneThatIsDead) {
  for (const bool dead : {false, true}) {
    Peer peer("shm", freeze_in_mid_write);
    const Patch destination(mib, Backing::shareable);
    peer.offer(destination);
    ASSERT_TRUE(peer.stops());
    EXPECT_FALSE(peer.end.link->try_close());
    if (dead) {
      peer.kill();
    }
    EXPECT_EQ(peer.end.link->close(), dead);
    EXPECT_EQ(peer.end.link->close(), dead);
  }
}

}  // namespace
}  // namespace pushmesh

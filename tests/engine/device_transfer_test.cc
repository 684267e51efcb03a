// The paths between devices: IPC, cards, staging buffers and loans, and who may free what.
#include <random>

#include "engine/one_transfer.h"
#include "support/seeds.h"

namespace pushmesh {
namespace {

using namespace std::chrono_literals;

/// A worker and a server, whose link is simulated.
class DevicePair {
 public:
  enum class Joined : std::uint8_t { by_host, by_cards, by_both, by_neither };

  explicit DevicePair(Joined joined, const Settings& settings = {}, std::uint64_t seed = 1)
      : network_(seed),
        team({.hosts = {0, joined == Joined::by_host || joined == Joined::by_both ? 0 : 1},
              .servers = 1},
             Team::anywhere(connector_of(network_)), settings),
        from(team.worker().device()),
        to(team.server().device()) {
    if (joined == Joined::by_cards || joined == Joined::by_both) {
      network_.reach_devices(OpaqueMemory::peek);
    }
    team.worker().context.peer({Role::server, 0}).connect();
    team.settle();
  }

  /// The paths of a transfer, as its sender has them. They include the receiver's.
  std::uint32_t carry(std::uint64_t size, Place source = Place::opaque) {
    OneTransfer one(team, size, source, Place::opaque);
    one.start(team);
    finish(one);
    EXPECT_TRUE(one.target.contents() == pattern(size, 1));
    EXPECT_EQ(one.send.paths() & one.recv.paths(), one.recv.paths());
    EXPECT_NE(one.recv.paths(), 0);
    return one.send.paths();
  }

  void finish(const OneTransfer& one) {
    team.run_until([&] { return !one.recv.pending() && !one.send.pending(); });
  }

 private:
  SimulatedNetwork network_;

 public:
  Team team;
  OpaqueMemory& from;
  OpaqueMemory& to;
};

using Joined = DevicePair::Joined;

TEST(DeviceTransfer, TheApplicationsMemoryIsPreparedForCardsOnlyInAJobOfSeveralHosts) {
  const DevicePair near(Joined::by_both);
  EXPECT_FALSE(near.from.heard_of_other_host || near.to.heard_of_other_host);
  const DevicePair far(Joined::by_cards);
  EXPECT_TRUE(far.from.heard_of_other_host && far.to.heard_of_other_host);
}

TEST(DeviceTransfer, TheApplicationsMemoryTakesIpcThroughABounceBufferAndAllocMemoryWithoutOne) {
  DevicePair pair(Joined::by_host);
  EXPECT_EQ(pair.carry(21'000'000), PUSHMESH_PATH_IPC);
  EXPECT_GT(pair.to.copies, 0);
  EXPECT_EQ(pair.to.pinned_heap().reserved() + pair.from.pinned_heap().reserved(), 0);
  pair.to.knows_alloc = true;
  pair.to.copies = 0;
  EXPECT_EQ(pair.carry(100'000), PUSHMESH_PATH_IPC);
  EXPECT_EQ(pair.to.copies, 0);
  EXPECT_EQ(pair.carry(100'000, Place::ordinary), PUSHMESH_PATH_STAGED);
}

TEST(DeviceTransfer, MemoryThatACardCannotRegisterTakesGpuDirectThroughStagingBuffers) {
  DevicePair pair(Joined::by_cards);
  for (const int registered : {0, 1, 2, 3}) {
    pair.from.knows_alloc = registered % 2 == 1;
    pair.to.knows_alloc = registered >= 2;
    pair.from.copies = pair.to.copies = 0;
    EXPECT_EQ(pair.carry(300'000), PUSHMESH_PATH_GPUDIRECT);
    EXPECT_EQ(pair.from.copies, pair.from.knows_alloc ? 0 : 1);
    EXPECT_EQ(pair.to.copies, pair.to.knows_alloc ? 0 : 1);
  }
  EXPECT_EQ(pair.to.pinned_heap().reserved() + pair.from.pinned_heap().reserved(), 0);
}

TEST(DeviceTransfer, WithinAHostIpcComesBeforeTheCardUnlessItIsTurnedOff) {
  EXPECT_EQ(DevicePair(Joined::by_both).carry(100'000), PUSHMESH_PATH_IPC);
  EXPECT_EQ(DevicePair(Joined::by_both, {.gpu_ipc = false}).carry(100'000),
            PUSHMESH_PATH_GPUDIRECT);
  DevicePair pair(Joined::by_both, {.gpudirect = GpuDirect::off, .gpu_ipc = false});
  EXPECT_EQ(pair.carry(100'000), PUSHMESH_PATH_STAGED);
  EXPECT_EQ(pair.to.staging_heap().reserved(), 0);
}

TEST(DeviceTransfer, APrepostedBounceBufferSavesTheTripForAGrant) {
  DevicePair pair(Joined::by_host);
  pair.carry(100'000);
  pair.team.settle();
  OneTransfer one(pair.team, 110'000, Place::opaque, Place::opaque);
  one.start(pair.team);
  pair.team.server().frozen = true;
  pair.team.run_until([&] { return !one.send.pending(); });
  pair.team.server().frozen = false;
  pair.finish(one);
  EXPECT_TRUE(one.target.contents() == pattern(110'000, 1));
  EXPECT_EQ(one.recv.paths(), PUSHMESH_PATH_IPC);
}

TEST(DeviceTransfer, ADriverThatIsBlockedCostsSpeedOnlyUntilItGoesOn) {
  for (const Joined joined : {Joined::by_host, Joined::by_cards}) {
    for (const bool at_sender : {true, false}) {
      DevicePair pair(joined);
      OpaqueMemory& device = at_sender ? pair.from : pair.to;
      device.blocked = true;
      EXPECT_NE(pair.carry(600'000) & PUSHMESH_PATH_STAGED, 0);
      device.blocked = false;
      pair.team.settle();
      for (int round = 0; round < 10; ++round) {
        pair.carry(600'000);
      }
      EXPECT_EQ(pair.carry(600'000) & PUSHMESH_PATH_STAGED, 0);
    }
  }
}

TEST(DeviceTransfer, ARefusalOfIpcIsLoggedOnceWithItsCureAndNotTriedAgain) {
  DevicePair pair(Joined::by_host);
  pair.from.refuses = true;
  testing::internal::CaptureStderr();
  for (const bool alloc : {false, true, false}) {
    pair.to.knows_alloc = alloc;
    EXPECT_EQ(pair.carry(100'000), PUSHMESH_PATH_STAGED);
    pair.team.pass(2s);
  }
  const std::string log = testing::internal::GetCapturedStderr();
  EXPECT_THAT(log, testing::ContainsRegex("server 0.*device refuses.*--gpu-bind=none"));
  EXPECT_EQ(std::ranges::count(log, '\n'), 1);
  EXPECT_EQ(pair.from.openings, 1);
}

TEST(DeviceTransfer, ADeviceWithNoRoomForStagingSaysSoAndUsesTheHost) {
  DevicePair pair(Joined::by_host);
  const Sample resident(pair.team.server().memory(), Place::opaque, Contents(1));
  pair.to.full = true;
  testing::internal::CaptureStderr();
  EXPECT_EQ(pair.carry(100'000), PUSHMESH_PATH_STAGED);
  EXPECT_THAT(testing::internal::GetCapturedStderr(), testing::HasSubstr("is full. Leave"));
  pair.to.full = false;
  pair.team.pass(11s);
  EXPECT_EQ(pair.carry(100'000), PUSHMESH_PATH_IPC);
}

TEST(DeviceTransfer, IdleMemoryIsFreedButOnlyOnceThePeerHasClosedIt) {
  DevicePair pair(Joined::by_host);
  pair.carry(100'000);
  pair.from.blocked = true;
  pair.team.pass(60s);
  EXPECT_EQ(pair.to.staging_heap().reserved(), 0);
  EXPECT_EQ(pair.to.driver().segments, 1);
  pair.from.blocked = false;
  pair.team.settle();
  EXPECT_EQ(pair.to.driver().segments, 0);
  EXPECT_EQ(pair.to.driver().freed_while_open, 0);
  EXPECT_EQ(pair.carry(100'000), PUSHMESH_PATH_IPC);
}

TEST(DeviceTransfer, MemoryIsFreedWhenEitherEndClosesOrThePeerDies) {
  for (const int way : {0, 1, 2}) {
    DevicePair pair(Joined::by_host, {.log_level = LogLevel::off});
    pair.carry(100'000);
    if (way == 2) {
      Team::kill(pair.team.worker());
    } else {
      pair.team.close(way == 0 ? pair.team.server() : pair.team.worker());
    }
    pair.team.pass(way == 0 ? 0s : 1s);
    pair.team.server().memory().trim(0);
    EXPECT_EQ(pair.to.driver().segments, 0) << way;
    EXPECT_EQ(pair.to.driver().freed_while_open, 0) << way;
  }
}

TEST(DeviceTransfer, MemoryThatALivePeerHasNotClosedIsNeverFreed) {
  for (const int way : {0, 1, 2}) {
    DevicePair pair(Joined::by_host, {.log_level = LogLevel::off});
    pair.carry(100'000);
    pair.from.blocked = true;
    if (way == 2) {
      pair.team.worker().frozen = true;
    } else {
      Context& closing = (way == 0 ? pair.team.server() : pair.team.worker()).context;
      closing.begin_close();
      closing.stop_sharing();
      pair.team.settle();
      EXPECT_FALSE(closing.unshared());
      closing.say_goodbye();
    }
    pair.team.pass(90s);
    EXPECT_TRUE(pair.team.server().context.unlinked());
    EXPECT_EQ(pair.to.driver().segments, 1) << way;
  }
}

TEST(DeviceTransfer, ALoanThatAKernelReadsOutlastsItsCancellationAndItsLink) {
  DevicePair pair(Joined::by_host, {.log_level = LogLevel::off});
  OneTransfer one(pair.team, 100'000, Place::opaque, Place::opaque);
  one.start(pair.team, true);
  pair.team.run_until([&] { return one.recv.borrowed(); });
  const std::byte* seen = OpaqueMemory::peek(one.receiver.view_loan(one.recv));
  EXPECT_TRUE(Contents(seen, seen + 100'000) == pattern(100'000, 1));
  one.receiver.hold_loan(one.recv);
  one.receiver.cancel(one.recv);
  one.sender.cancel(one.send);
  pair.team.server().context.peer({Role::worker, 0}).disconnect("enough");
  pair.team.pass(1s);
  EXPECT_TRUE(one.send.pending());
  EXPECT_EQ(one.receiver.view_loan(one.recv), nullptr);
  one.receiver.return_loan(one.recv);
  pair.finish(one);
  EXPECT_EQ(pair.from.staging_heap().used(), 0);
}

TEST(DeviceTransfer, WhatAFrozenPeerHasBorrowedIsNeverReused) {
  DevicePair pair(Joined::by_host, {.log_level = LogLevel::off});
  OneTransfer one(pair.team, 100'000, Place::opaque, Place::opaque);
  one.start(pair.team, true);
  pair.team.run_until([&] { return one.recv.borrowed(); });
  const std::byte* lent = one.receiver.view_loan(one.recv);
  pair.team.server().frozen = true;
  pair.team.pass(35s);
  EXPECT_FALSE(one.send.pending());
  EXPECT_NE(pair.from.staging_heap().allocate(100'000).buffer().data, lent);
  pair.team.pass(60s);
  const std::byte* seen = OpaqueMemory::peek(lent);
  EXPECT_TRUE(Contents(seen, seen + 100'000) == pattern(100'000, 1));
}

/// Returns whether all its bytes arrived.
bool transfer_at_random(DevicePair& pair, std::mt19937_64& random) {
  const auto place = [&] { return random() % 5 == 0 ? Place::ordinary : Place::opaque; };
  const std::uint64_t size = 1 + random() % (random() % 40 == 0 ? 9'000'000 : 300'000);
  const Place source = place();
  OneTransfer one(pair.team, size, source, place());
  one.start(pair.team, random() % 3 == 0);
  const bool cancelled = random() % 2 == 0;
  for (std::uint64_t steps = random() % 100; steps > 0; --steps) {
    pair.team.step();
  }
  if (cancelled) {
    one.receiver.cancel(one.recv);
    one.sender.cancel(one.send);
  }
  pair.team.run_until([&] { return !one.recv.pending(); });
  const Contents at_the_end = one.target.contents();
  Contents arrived = at_the_end;
  if (one.recv.borrowed()) {
    const std::byte* lent = one.receiver.view_loan(one.recv);
    lent = source == Place::opaque ? OpaqueMemory::peek(lent) : lent;
    arrived.assign(lent, lent + size);
    one.receiver.return_loan(one.recv);
  }
  pair.finish(one);
  pair.team.settle();
  EXPECT_TRUE(one.target.contents() == at_the_end);
  EXPECT_TRUE(cancelled || (one.recv.complete() && arrived == pattern(size, 1)));
  return one.recv.complete();
}

TEST(DeviceTransfer, EveryPathIsRightAndQuietWhateverTheDriversDo) {
  int cut_short = 0;
  for (std::uint64_t seed = 0; seed < seed_count(60) && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random(seed);
    DevicePair pair(static_cast<Joined>(seed % 4), {.log_level = LogLevel::off}, seed);
    for (int round = 0; round < 5; ++round) {
      for (OpaqueMemory* device : {&pair.from, &pair.to}) {
        device->vary(random());
        device->blocked = random() % 5 == 0;
      }
      cut_short += transfer_at_random(pair, random) ? 0 : 1;
    }
    pair.from.blocked = pair.to.blocked = false;
    pair.team.pass(45s);
    EXPECT_THAT(pair.team.worker().context.peer({Role::server, 0}).close_status(), IsOk());
    for (const OpaqueMemory* device : {&pair.from, &pair.to}) {
      EXPECT_EQ(device->driver().segments + device->driver().freed_while_open, 0);
    }
  }
  EXPECT_GT(cut_short, static_cast<int>(seed_count(60) / 3));
}

}  // namespace
}  // namespace pushmesh

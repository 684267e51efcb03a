#include "base/network.h"

#include <gmock/gmock.h>

#include <future>

#include "base/failure.h"
#include "base/fake_hosts.h"
#include "base/interfaces.h"

namespace pushmesh {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

std::string advertised(const std::string& scheduler, const std::string& interface = "",
                       Duration limit = 60s) {
  return advertised_address({.scheduler = scheduler, .interface = interface}, deadline_in(limit),
                            Signal());
}

TEST(Endpoint, SurvivesARoundTrip) {
  for (const char* text : {"node-1.example:7100", "10.0.0.1:0", "[::1]:65535"}) {
    EXPECT_EQ(to_string(parse_endpoint(text)), text);
  }
  EXPECT_EQ(parse_endpoint(" [::1]:80 ").host, "::1");
}

TEST(Endpoint, QuotesWhatItCannotRead) {
  for (const std::string text : {"", "host", ":80", "host:", "host:65536", "host:http", "::1:80",
                                 "[::1]", "[host]:80", "tcp://host:80", "a b:80"}) {
    EXPECT_THAT(failure_of([&] { parse_endpoint(text); }), HasSubstr('"' + text + '"'));
  }
}

TEST(AdvertisedAddress, StaysOnLoopbackWhenAsked) {
  for (const char* scheduler : {"", "localhost:1", "LocalHost:1", "127.0.0.1:1"}) {
    EXPECT_EQ(advertised(scheduler), "127.0.0.1") << scheduler;
  }
}

TEST(AdvertisedAddress, IsTheOneThatReachesTheScheduler) {
  int tried = 0;
  for (const Interface& interface : list_interfaces()) {
    if (!interface.addresses.empty() && !interface.addresses[0].starts_with("fe80")) {
      EXPECT_EQ(advertised(to_string(Endpoint{interface.addresses[0], 1})), interface.addresses[0]);
      ++tried;
    }
  }
  EXPECT_GT(tried, 0);
}

TEST(AdvertisedAddress, IsNotLoopbackForAHostNameThatResolvesThere) {
  bool networked = false;
  for (const Interface& interface : list_interfaces()) {
    for (const std::string& address : interface.addresses) {
      networked |= !is_loopback(address) && !address.starts_with("fe80");
    }
  }
  fake_hosts::add("debian", "127.0.1.1");
  EXPECT_EQ(is_loopback(advertised("debian:1")), !networked);
}

TEST(AdvertisedAddress, FollowsTheInterfaceOption) {
  EXPECT_EQ(advertised("unknown:1", "lo"), "127.0.0.1");
  EXPECT_EQ(advertised("unknown:1", "127.0.0.1"), "127.0.0.1");
  EXPECT_THAT(failure_of([] { advertised("", "ib9"); }),
              testing::AllOf(HasSubstr("\"ib9\""), HasSubstr("lo (127.0.0.1)")));
}

TEST(LocateScheduler, WaitsForANameToAppear) {
  auto address = std::async(
      std::launch::async, [] { return locate_scheduler({"late", 1}, deadline_in(60s), Signal()); });
  fake_hosts::await_miss("late");
  fake_hosts::add("late", "::1");
  EXPECT_EQ(address.get(), "::1");
}

TEST(LocateScheduler, NamesWhatNeverResolved) {
  EXPECT_THAT(failure_of([] { advertised("absent:1", "", 50ms); }, Code::peer_lost),
              HasSubstr("absent:1: its name does not resolve"));
}

TEST(LocateScheduler, CanBeStopped) {
  const Signal stop;
  auto message = std::async(std::launch::async, [&] {
    return failure_of([&] { locate_scheduler({"stopped", 1}, never, stop); }, Code::closed);
  });
  fake_hosts::await_miss("stopped");
  stop.raise();
  EXPECT_THAT(message.get(), HasSubstr("closed"));
}

}  // namespace
}  // namespace pushmesh

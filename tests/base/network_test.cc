#include "base/network.h"

#include <gmock/gmock.h>

#include <future>

#include "base/failure.h"
#include "base/fake_hosts.h"

namespace pushmesh {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

using Hosts = std::vector<std::string>;

Hosts advertised(const std::string& scheduler, const std::string& source,
                 const std::string& interface = "") {
  return advertised_addresses({.scheduler = scheduler, .interface = interface}, source);
}

TEST(HostPort, SurvivesARoundTrip) {
  for (const char* text : {"node-1.example:7100", "10.0.0.1:0", "[::1]:65535"}) {
    EXPECT_EQ(to_string(parse_endpoint(text)), text);
  }
  EXPECT_EQ(parse_endpoint(" [::1]:80 ").host, "::1");
}

TEST(HostPort, QuotesWhatItCannotRead) {
  for (const std::string text : {"", "host", ":80", "host:", "host:65536", "host:http", "::1:80",
                                 "[::1]", "[host]:80", "tcp://host:80", "a b:80"}) {
    EXPECT_THAT(failure_of([&] { parse_endpoint(text); }), HasSubstr('"' + text + '"'));
  }
}

TEST(AdvertisedAddress, StaysOnLoopbackWhenAsked) {
  for (const char* scheduler : {"localhost:1", "LocalHost:1", "127.0.0.1:1"}) {
    EXPECT_EQ(advertised(scheduler, "127.0.0.1"), Hosts{"127.0.0.1"}) << scheduler;
  }
}

TEST(AdvertisedAddress, TheOneThatReachesTheSchedulerComesFirstAndOnce) {
  for (const std::string& source : outward_addresses()) {
    const Hosts hosts = advertised("head:1", source);
    EXPECT_EQ(hosts.front(), source);
    EXPECT_THAT(hosts, testing::UnorderedElementsAreArray(outward_addresses()));
  }
}

TEST(AdvertisedAddress, IsNotLoopbackForAHostNameThatResolvesThere) {
  bool networked = false;
  for (const Interface& interface : list_interfaces()) {
    for (const std::string& address : interface.addresses) {
      networked |= !is_loopback(address) && !address.starts_with("fe80");
    }
  }
  for (const std::string& host : advertised("debian:1", "127.0.0.1")) {
    EXPECT_EQ(is_loopback(host), !networked);
  }
}

TEST(AdvertisedAddress, FollowsTheInterfaceOption) {
  EXPECT_EQ(advertised("head:1", "192.0.2.1", "lo"), Hosts{"127.0.0.1"});
  EXPECT_EQ(advertised("head:1", "192.0.2.1", "127.0.0.1"), Hosts{"127.0.0.1"});
  EXPECT_THAT(failure_of([] { advertised("head:1", "192.0.2.1", "ib9"); }),
              testing::AllOf(HasSubstr("\"ib9\""), HasSubstr("lo (127.0.0.1)")));
}

TEST(Connecting, ASocketThatReachesItselfCountsAsRefused) {
  const Descriptor own(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket");
  const SocketAddress any = *socket_address({"127.0.0.1", 0});
  ASSERT_EQ(bind(own.get(), any.get(), any.size), 0);
  const SocketAddress itself = *socket_address({"127.0.0.1", local_port(own.get())});
  ASSERT_EQ(connect(own.get(), itself.get(), itself.size), 0);
  EXPECT_EQ(connect_error(own.get()), ECONNREFUSED);
}

TEST(LocateScheduler, WaitsForANameToAppear) {
  auto address = std::async(std::launch::async, [] {
    return resolve_scheduler({"late", 1}, deadline_in(60s), Signal());
  });
  fake_hosts::await_miss("late");
  fake_hosts::add("late", "::1");
  EXPECT_EQ(address.get(), Hosts{"::1"});
}

TEST(LocateScheduler, NamesWhatNeverResolved) {
  EXPECT_THAT(failure_of([] { resolve_scheduler({"absent", 1}, deadline_in(50ms), Signal()); },
                         Code::peer_lost),
              HasSubstr("absent:1: its name does not resolve"));
}

TEST(LocateScheduler, CanBeStopped) {
  const Signal stop;
  auto message = std::async(std::launch::async, [&] {
    return failure_of([&] { resolve_scheduler({"stopped", 1}, never, stop); }, Code::closed);
  });
  fake_hosts::await_miss("stopped");
  stop.raise();
  EXPECT_THAT(message.get(), HasSubstr("closed"));
}

}  // namespace
}  // namespace pushmesh

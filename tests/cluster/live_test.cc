// The control plane on real sockets, threads and processes.
#include "cluster/live.h"

#include <arpa/inet.h>
#include <gmock/gmock.h>
#include <malloc.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <csignal>
#include <list>
#include <random>

#include "base/failure.h"
#include "base/fake_hosts.h"
#include "base/network.h"
#include "cluster/expectations.h"
#include "cluster/listener.h"
#include "cluster/observer.h"
#include "cluster/scheduler.h"

namespace pushmesh {
namespace {

using namespace std::chrono_literals;
using namespace std::string_literals;
using testing::HasSubstr;

constexpr const char* any_port = "127.0.0.1:0";

std::optional<Status> outcome(Scheduler& scheduler) {
  return scheduler.wait(deadline_in(patience));
}

std::string port_of(const std::string& address) { return address.substr(address.rfind(':')); }

std::string vacant_address() { return Scheduler({.scheduler = any_port}).address(); }

/// A plain connection to a port on loopback, or nothing if it is refused.
Descriptor connect_to(const std::string& address, const char* host = "127.0.0.1") {
  Descriptor socket(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket");
  const sockaddr_in target{AF_INET, htons(parse_endpoint(address).port), {inet_addr(host)}};
  if (connect(socket.get(), reinterpret_cast<const sockaddr*>(&target), sizeof target) != 0) {
    socket.reset();
  }
  return socket;
}

TEST(Live, AJobAssemblesWithItsSchedulerLastAndEnds) {
  const Settings settings{.scheduler = vacant_address(), .workers = 16, .token = "secret"};
  std::list<LiveWorker> workers;
  for (int index = 0; index < 16; ++index) {
    workers.emplace_back(settings);
  }
  Scheduler scheduler({.scheduler = settings.scheduler, .token = "secret"});
  for (LiveWorker& worker : workers) {
    EXPECT_EQ(worker.roster().members.at(15).addresses.at("tcp"), "there");
  }
  EXPECT_TRUE(says(LiveWorker(settings).verdict(), Code::mismatch, "is full"));
  EXPECT_FALSE(scheduler.wait(Clock::now()));
  workers.clear();
  EXPECT_TRUE(says(outcome(scheduler), Code::ok));
}

TEST(Live, NodesAndObserversNeedTheJobsToken) {
  for (const auto& [ours, theirs, reason] : {std::tuple("secret", "Secret", "its token differs"),
                                             std::tuple("secret", "", "it has no token"),
                                             std::tuple("", "secret", "the scheduler has none")}) {
    const Scheduler scheduler(
        {.scheduler = any_port, .workers = 1, .token = ours, .log_level = LogLevel::off});
    const Settings stranger{.scheduler = scheduler.address(), .token = theirs};
    EXPECT_TRUE(says(LiveWorker(stranger).verdict(), Code::mismatch, reason));
    EXPECT_THAT(failure_of([&] { observe_job(stranger, {}, ""); }, Code::mismatch),
                HasSubstr(reason));
    EXPECT_TRUE(
        says(LiveWorker({.scheduler = scheduler.address(), .token = ours}).verdict(), Code::ok));
  }
}

TEST(Live, TheSchedulersNameMayResolveLateAndToLoopback) {
  const Settings settings{.scheduler = "debian" + port_of(vacant_address()), .workers = 1};
  LiveWorker worker(settings);
  fake_hosts::await_miss("debian");
  const Scheduler scheduler(settings);
  fake_hosts::add("debian", "127.0.1.1");
  EXPECT_TRUE(says(worker.verdict(), Code::ok));
  EXPECT_TRUE(connect_to(settings.scheduler, "127.0.0.2"))
      << "it must listen on other addresses too";
}

TEST(Live, OnlyLoopbackStaysOnOneAddress) {
  for (const std::string host : {"localhost", "127.0.0.1", "0.0.0.0", "192.0.2.1"}) {
    const Scheduler scheduler({.scheduler = host + ":0"});
    EXPECT_TRUE(connect_to(scheduler.address())) << host;
    EXPECT_EQ(static_cast<bool>(connect_to(scheduler.address(), "127.0.0.2")), !is_loopback(host))
        << host;
  }
}

TEST(Live, IPv6WorksWhereTheMachineHasIt) {
  const Settings settings{.scheduler = "[::1]:0", .workers = 1};
  if (std::ranges::any_of(list_interfaces(), [](const Interface& interface) {
        return std::ranges::count(interface.addresses, "::1") > 0;
      })) {
    const Scheduler scheduler(settings);
    EXPECT_TRUE(says(LiveWorker({.scheduler = scheduler.address()}).verdict(), Code::ok));
  } else {
    EXPECT_THAT(failure_of([&] { const Scheduler scheduler(settings); }, Code::unavailable),
                HasSubstr("[::1]:0"));
  }
}

// Sanitizers have allocators of their own, which mallinfo2 does not count.
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
TEST(Live, ReplacementsLeaveNothingInTheScheduler) {
  const Scheduler scheduler({.scheduler = any_port,
                             .workers = 2,
                             .elastic = true,
                             .token = "secret",
                             .log_level = LogLevel::off});
  const Settings settings{.scheduler = scheduler.address(), .elastic = true, .token = "secret"};
  const SchedulerClient elder(settings, {{Role::worker, 0}, 1},
                              {.assembled = [](const Roster&, NodeId) {},
                               .failed = [](const Status& why) { ADD_FAILURE() << why.message(); },
                               .departed = [](NodeId, const Status&) {},
                               .arrived = [](const Member&) {}});
  const auto heap_after = [&](int replacements) {
    for (int count = 0; count < replacements; ++count) {
      EXPECT_TRUE(says(LiveWorker(settings).verdict(), Code::ok));
    }
    return static_cast<std::int64_t>(mallinfo2().uordblks);
  };
  const std::int64_t before = heap_after(50);
  // The slack is for connections that ZeroMQ has yet to free.
  const std::int64_t growth = heap_after(1000) - before;
  RecordProperty("bytes", std::to_string(growth));
  EXPECT_LT(growth, 200'000);
}
#endif

TEST(Live, AnotherJobsNodesAreRefusedByName) {
  for (const char* told : {"ours/1", ""}) {
    const Scheduler scheduler({.scheduler = any_port,
                               .job_name = told,
                               .workers = 1,
                               .teams = 2,
                               .log_level = LogLevel::off});
    const auto verdict = [&](const char* job_name, const char* team) {
      return LiveWorker({.scheduler = scheduler.address(), .job_name = job_name, .team = team})
          .verdict();
    };
    EXPECT_TRUE(says(verdict("ours/1", "a"), Code::ok));
    EXPECT_TRUE(says(verdict("theirs", "b"), Code::mismatch, "belongs to the job \"theirs\""));
    EXPECT_TRUE(says(verdict("ours/2", "b"), Code::mismatch, "scheduler of \"ours/1\""));
    EXPECT_TRUE(says(verdict("ours", "b"), Code::ok));
  }
}

TEST(Live, ATakenPortIsNamed) {
  const Scheduler first({.scheduler = any_port});
  EXPECT_THAT(failure_of([&] { const Scheduler second({.scheduler = first.address()}); },
                         Code::unavailable),
              testing::AllOf(HasSubstr(first.address()), HasSubstr("already in use")));
}

TEST(Live, TimeOutsSayWhoIsMissing) {
  const std::string address = vacant_address();
  EXPECT_TRUE(says(LiveWorker({.scheduler = address, .join_timeout = 100ms}).verdict(),
                   Code::peer_lost, "never answered at " + address));
  Scheduler scheduler({.scheduler = address, .workers = 2, .servers = 1, .join_timeout = 100ms});
  EXPECT_TRUE(says(outcome(scheduler), Code::peer_lost, "workers 0-1 and server 0 are missing"));
  EXPECT_TRUE(says(LiveWorker({.scheduler = address}).verdict(), Code::peer_lost, "are missing"));
}

TEST(Live, ClosingInterruptsEveryWait) {
  const LiveWorker unresolved({.scheduler = "nowhere:1", .join_timeout = forever});
  const LiveWorker unanswered({.scheduler = vacant_address(), .join_timeout = forever});
  Scheduler scheduler({.scheduler = any_port});
  std::thread closer([&] { scheduler.close(); });
  EXPECT_TRUE(says(scheduler.wait(never), Code::closed));
  scheduler.close();
  closer.join();
}

TEST(Live, RostersOutliveAHostThatClosesAtOnce) {
  for (int round = 0; round < 10; ++round) {
    Scheduler scheduler({.scheduler = any_port, .host_scheduler = true, .workers = 8});
    std::list<LiveWorker> workers;
    for (int rank = 0; rank < 8; ++rank) {
      workers.emplace_back(Settings{.scheduler = scheduler.address(), .rank = rank});
    }
    ASSERT_TRUE(says(workers.front().verdict(), Code::ok));
    workers.pop_front();
    scheduler.close();
    for (LiveWorker& worker : workers) {
      ASSERT_TRUE(says(worker.verdict(), Code::ok));
      ASSERT_TRUE(says(worker.departure_of(0), Code::ok));
    }
  }
}

TEST(Live, JunkOnThePortIsDropped) {
  Scheduler scheduler({.scheduler = any_port, .workers = 2});
  LiveWorker first({.scheduler = scheduler.address()});
  // ZMTP 2.0 as a DEALER, after which frames get as far as our own parser.
  const std::string greeting = "\xff\0\0\0\0\0\0\0\x01\x7f\x01\x05\0\0"s;
  std::vector<std::string> junk{"",
                                "GET / HTTP/1.1\r\n\r\n",
                                greeting.substr(0, 5),
                                greeting + "\0\0\0\x03zzz"s,
                                greeting + "\x01\x01x\x01\x01y\0\x01z"s,
                                greeting + "\x02\x7f\xff\xff\xff\xff\xff\xff\xff",
                                greeting + "\x02\0\0\0\0\0\0\x30\0"s + std::string(0x3000, '\x81')};
  std::mt19937 random(1);
  for (int index = 0; index < 40; ++index) {
    std::string bytes(random() % 2000, '\0');
    std::ranges::generate(bytes, [&] { return static_cast<char>(random()); });
    junk.push_back(index % 2 == 0 ? bytes : greeting + bytes);
  }
  std::vector<Descriptor> lingering;
  for (const std::string& bytes : junk) {
    send(connect_to(scheduler.address()).get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    const Descriptor& socket = lingering.emplace_back(connect_to(scheduler.address()));
    ASSERT_EQ(send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL), std::ssize(bytes));
  }
  EXPECT_TRUE(says(LiveWorker({.scheduler = scheduler.address()}).verdict(), Code::ok));
  EXPECT_TRUE(says(first.verdict(), Code::ok));
  first.leave();
  EXPECT_TRUE(says(outcome(scheduler), Code::ok));
}

TEST(Live, TooFewDescriptorsAreAnError) {
  // The sanitizers need descriptors for their first look at a type, so let them have it now.
  const control::Listener silent = control::listen_at(parse_endpoint(any_port));
  Settings settings{.scheduler = to_string(silent.endpoint), .join_timeout = 100ms};
  ASSERT_TRUE(LiveWorker(settings).verdict());
  settings.join_timeout = patience;
  rlimit original{};
  ASSERT_EQ(getrlimit(RLIMIT_NOFILE, &original), 0);
  const auto lowest_free = static_cast<rlim_t>(Signal().fd());
  for (rlim_t spare = 4; spare < 16; ++spare) {
    const rlimit tight{lowest_free + spare, original.rlim_max};
    ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &tight), 0);
    const std::string scheduler =
        failure_of([&] { const Scheduler starved({.scheduler = any_port}); }, Code::unavailable);
    const auto worker = LiveWorker(settings).verdict();
    ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &original), 0);
    EXPECT_THAT(scheduler, HasSubstr("ulimit -n"));
    EXPECT_TRUE(says(worker, Code::unavailable, "ulimit -n"));
  }
}

/// A scheduler, worker 0 in this process and worker 1 in another.
struct Pair {
  explicit Pair(Duration peer_timeout)
      : scheduler({.scheduler = any_port, .workers = 2, .peer_timeout = peer_timeout}),
        witness({.scheduler = scheduler.address(), .rank = 0}),
        victim({"worker", "scheduler=" + scheduler.address(), "rank=1"}) {
    EXPECT_EQ(victim.read_line(), "assembled");
  }

  void expect_loss(const std::string& text) {
    EXPECT_TRUE(says(witness.departure_of(1), Code::peer_lost, text));
    witness.leave();
    EXPECT_TRUE(says(outcome(scheduler), Code::peer_lost, "worker 1 (host, pid"));
  }

  Scheduler scheduler;
  LiveWorker witness;
  NodeProcess victim;
};

TEST(Faults, AKillIsNoticedWithoutATimeOut) {
  Pair job(forever);
  job.victim.signal(SIGKILL);
  job.expect_loss("went without closing");
}

TEST(Faults, AForkedChildDoesNotHideItsParentsDeath) {
  Pair job(forever);
  job.victim.ask_to_fork();
  ASSERT_EQ(job.victim.read_line(), "forked");
  job.victim.signal(SIGKILL);
  job.expect_loss("went without closing");
}

TEST(Faults, AFreezeIsNoticed) {
  Pair job(3s);
  job.victim.signal(SIGSTOP);
  job.expect_loss("frozen");
}

TEST(Faults, MembersLeaveWithoutTheirScheduler) {
  for (const int signal : {SIGKILL, SIGSTOP}) {
    NodeProcess scheduler({"scheduler", "scheduler=127.0.0.1:0", "workers=1"});
    LiveWorker worker({.scheduler = scheduler.read_line()});
    ASSERT_TRUE(says(worker.verdict(), Code::ok));
    scheduler.signal(signal);
    worker.leave();
    EXPECT_TRUE(says(worker.verdict(), Code::ok));
  }
}

TEST(Faults, ASchedulerCanBeReplacedThoughItsChildLives) {
  NodeProcess first({"scheduler", "scheduler=127.0.0.1:0", "workers=2"});
  const Settings settings{.scheduler = first.read_line(), .workers = 2};
  LiveWorker early(settings);
  first.ask_to_fork();
  ASSERT_EQ(first.read_line(), "forked");
  first.signal(SIGKILL);
  const Scheduler second(settings);
  EXPECT_TRUE(says(LiveWorker(settings).verdict(), Code::ok));
  EXPECT_TRUE(says(early.verdict(), Code::ok));
}

}  // namespace
}  // namespace pushmesh

#include "transport/connector.h"

#include <gmock/gmock.h>
#include <malloc.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <future>
#include <mutex>
#include <thread>

#include "transport/acceptor.h"
#include "transport/harness.h"

namespace pushmesh {
namespace {

using testing::AllOf;
using testing::HasSubstr;

constexpr const char* loopback = "127.0.0.1";

Settings with(const std::string& transport, const std::string& token = "secret") {
  return {.transport = transport, .token = token, .log_level = LogLevel::off};
}

/// A server that keeps the links that it accepts.
class Listener {
 public:
  explicit Listener(const Settings& settings) : connector_(settings, loopback) {}

  Addresses start() {
    connector_.accept(server, [this](const Identity& peer, std::unique_ptr<Link> link) {
      const std::scoped_lock lock(mutex_);
      peers_.push_back(peer);
      links_.push_back(std::move(link));
    });
    return addresses();
  }

  [[nodiscard]] Addresses addresses() const { return connector_.addresses(); }

  std::vector<Identity> peers() {
    const std::scoped_lock lock(mutex_);
    return peers_;
  }

 private:
  std::mutex mutex_;
  std::vector<Identity> peers_;
  std::vector<std::unique_ptr<Link>> links_;
  Connector connector_;
};

/// The name of the transport that was chosen.
std::string dial(const Settings& settings, const Addresses& addresses,
                 const Identity& peer = server, Duration timeout = patience) {
  return Dialer(settings).dial(worker, peer, addresses, timeout)->capabilities().transport;
}

void expect_failure(Code code, const testing::Matcher<std::string>& message,
                    const std::function<void()>& action) {
  const Status status = failure_of(action);
  EXPECT_EQ(status.code(), code) << status.message();
  EXPECT_THAT(status.message(), message);
}

/// The addresses of a node whose abstract socket cannot be seen from here.
Addresses on_another_host(Addresses addresses) {
  addresses["shm"] = Connector(with("shm"), loopback).addresses().at("shm");
  return addresses;
}

TEST(Connector, ChoosesTheBestTransportThatReachesThePeer) {
  Listener listener(with("auto"));
  const Addresses addresses = listener.start();
  EXPECT_EQ(dial(with("auto"), addresses), "shm");
  EXPECT_EQ(dial(with("tcp"), addresses), "tcp");
  EXPECT_EQ(dial(with("auto"), on_another_host(addresses)), "tcp");
  EXPECT_EQ(dial(with("auto"), {{"tcp", addresses.at("tcp")}}), "tcp");
}

TEST(Connector, FallsBackWithOneWarningWhenSetupFails) {
  Listener listener(with("auto"));
  const Addresses addresses = listener.start();
  Settings settings = with("auto");
  settings.log_level = LogLevel::warning;
  Dialer dialer(settings);

  // The limit on a file's size applies to a link's memfd too.
  rlimit previous{};
  getrlimit(RLIMIT_FSIZE, &previous);
  const rlimit small{64 * kib, previous.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  testing::internal::CaptureStderr();
  setrlimit(RLIMIT_FSIZE, &small);
  const auto first = dialer.dial(worker, server, addresses, patience);
  const auto second = dialer.dial(worker, server, addresses, patience);
  setrlimit(RLIMIT_FSIZE, &previous);
  const std::string log = testing::internal::GetCapturedStderr();
  std::signal(SIGXFSZ, handler);

  EXPECT_STREQ(first->capabilities().transport, "tcp");
  EXPECT_STREQ(second->capabilities().transport, "tcp");
  EXPECT_THAT(log, HasSubstr("cannot use shm with server 0"));
  EXPECT_EQ(std::ranges::count(log, '\n'), 1);
}

TEST(Connector, ExplainsAForcedTransportThatCannotWork) {
  Listener listener(with("tcp"));
  const Addresses addresses = listener.start();
  expect_failure(Code::unavailable, AllOf(HasSubstr("server 0"), HasSubstr("does not offer")),
                 [&] { dial(with("shm"), addresses); });
  expect_failure(Code::unavailable,
                 AllOf(HasSubstr("another host"), HasSubstr("PUSHMESH_TRANSPORT=shm")),
                 [&] { dial(with("shm"), on_another_host(addresses)); });
}

TEST(Connector, GivesEachTransportsReasonWhenThePeerHasGone) {
  const Addresses addresses = Listener(with("auto")).addresses();
  expect_failure(Code::unavailable,
                 AllOf(HasSubstr("shm: "), HasSubstr("tcp: "), HasSubstr(addresses.at("tcp"))),
                 [&] { dial(with("auto"), addresses); });
}

TEST(Connector, GoesOnToAPeersOtherAddresses) {
  Listener listener(with("tcp"));
  const std::string right = listener.start().at("tcp");
  const std::string closed = Listener(with("tcp")).addresses().at("tcp");
  const Listener silent(with("tcp"));
  Connector stranger(with("tcp"), loopback);
  stranger.accept({.job = server.job + 1, .node = server.node}, [](const auto&, auto) {});
  for (const std::string& wrong :
       {closed, stranger.addresses().at("tcp"), silent.addresses().at("tcp")}) {
    EXPECT_EQ(dial(with("tcp"), {{"tcp", fmt::format("{},{},{}", wrong, closed, right)}}), "tcp");
  }
  expect_failure(Code::unavailable, AllOf(HasSubstr(closed), HasSubstr("another job")), [&] {
    dial(with("tcp"), {{"tcp", closed + "," + stranger.addresses().at("tcp")}});
  });
}

// Sanitizers have allocators of their own, which mallinfo2 does not count.
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
TEST(Connector, KeepsNothingOfTheLinksThatItMade) {
  Connector acceptor(with("auto"), loopback);
  acceptor.accept(server, [](const auto&, auto) {});
  Dialer dialer(with("auto"));
  const auto heap_after = [&](int links) {
    for (int count = 0; count < links; ++count) {
      const Identity newcomer{worker.job, worker.node, static_cast<std::uint64_t>(count)};
      const Addresses addresses = acceptor.addresses();
      dialer.dial(newcomer, server, count % 2 == 0 ? addresses : Addresses{*addresses.find("tcp")},
                  patience);
    }
    return static_cast<std::int64_t>(mallinfo2().uordblks);
  };
  const std::int64_t before = heap_after(50);
  const std::int64_t growth = heap_after(2000) - before;
  RecordProperty("bytes", std::to_string(growth));
  // The slack is for a link that the other thread still holds.
  EXPECT_LT(growth, 100'000);
}
#endif

TEST(Connector, NamesBadAddresses) {
  expect_failure(Code::invalid_argument, HasSubstr("\"gpu-7\" is not a numeric"),
                 [] { const Connector connector(with("auto"), "gpu-7"); });
  expect_failure(Code::invalid_argument, HasSubstr("not the name of an abstract socket"),
                 [] { dial(with("shm"), {{"shm", "@" + std::string(200, 'x')}}); });
}

TEST(Connector, ReportsTransportsBestFirst) {
  const std::vector<TransportReport> reports = report_transports();
  EXPECT_EQ(reports.front().name, "shm");
  EXPECT_EQ(reports.back().name, "tcp");
  EXPECT_TRUE(reports.front().available && reports.back().available);
}

TEST(Connector, KnowsItsHostAndItsCard) {
  const Connector both(with("auto"), loopback);
  EXPECT_NE(both.host(), 0);
  EXPECT_EQ(both.host(), Connector(with("shm"), loopback).host());
  EXPECT_EQ(Connector(with("tcp"), loopback).host(), 0);
  EXPECT_EQ(both.cards().count, 1);
  EXPECT_EQ(Connector(with("shm"), loopback).cards().count, 0);
}

/// A node that dials as an engine would: never once it has a link.
class Caller {
 public:
  Caller(const Settings& settings, const Identity& self)
      : self_(self), connector_(settings, loopback) {
    connector_.accept(
        self,
        [this](const Identity&, std::unique_ptr<Link> link) {
          const std::scoped_lock lock(mutex_);
          links_.push_back(std::move(link));
        },
        [this](const Identity&) { return ++asked > deferrals && links() == 0; });
  }

  [[nodiscard]] Connector::Target target() const { return {self_, connector_.addresses()}; }
  void dial(const Connector::Target& target) {
    const std::scoped_lock lock(mutex_);
    if (links_.empty()) {
      connector_.start_dial(target, [](const Status& why) { ADD_FAILURE() << why.message(); });
    }
  }
  std::size_t links() {
    const std::scoped_lock lock(mutex_);
    return links_.size();
  }
  Link& finish() {
    repeat_until([&] { return links() != 0; });
    connector_.stop(deadline_in(patience));
    EXPECT_EQ(links(), 1);
    return *links_.front();
  }

  std::atomic<int> asked = 0;
  std::atomic<int> deferrals = 0;

 private:
  Identity self_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Link>> links_;
  Connector connector_;
};

TEST(Connector, MakesOneLinkWhenBothEndsDial) {
  for (int round = 0; round < 200 && !HasFailure(); ++round) {
    Settings settings = with(round % 3 == 0 ? "shm" : "tcp");
    settings.tcp_streams = round % 3 == 1 ? 1 : 2;
    Caller first(settings, worker);
    Caller second(settings, server);
    const std::array targets{second.target(), first.target()};
    for (const int turn : {round % 2, 1 - round % 2}) {
      (turn == 0 ? first : second).dial(targets[turn]);
      std::this_thread::sleep_for(std::chrono::microseconds(round % 5 * round));
    }
    // With one link at each end, an end whose other half was dropped would have been hung up on.
    for (const Link* link : {&first.finish(), &second.finish()}) {
      EXPECT_FALSE(round % 3 != 2 && becomes_ready({link->interest().fd, POLLRDHUP, 0}, {}));
    }
  }
}

TEST(Connector, DialsPastASilentPeerAndAgainAfterADeferral) {
  const Listener silent(with("auto"));
  Caller dialer(with("auto"), worker);
  Caller acceptor(with("auto"), server);
  acceptor.deferrals = 3;
  dialer.dial({{server.job, {Role::server, 1}}, silent.addresses()});
  Connector::Target target = acceptor.target();
  target.remote = true;
  dialer.dial(target);
  EXPECT_STREQ(dialer.finish().capabilities().transport, "tcp");
  EXPECT_EQ(acceptor.asked, 4);
}

class Handshakes : public testing::TestWithParam<std::string> {
 protected:
  /// A bare connection to a listener of this test.
  [[nodiscard]] Descriptor intrude(const Addresses& to) const {
    Descriptor socket = transport->connect(to.at(GetParam()));
    EXPECT_TRUE(becomes_ready({socket.get(), POLLOUT, 0}));
    return socket;
  }

  static void put(const Descriptor& socket, const void* data, std::size_t size) {
    EXPECT_EQ(send(socket.get(), data, size, MSG_NOSIGNAL), size);
  }

  static Greeting get(const Descriptor& socket) {
    Greeting greeting;
    EXPECT_TRUE(becomes_ready({socket.get(), POLLIN, 0}));
    EXPECT_EQ(recv(socket.get(), &greeting, sizeof greeting, 0), sizeof greeting);
    return greeting;
  }

  static bool dropped(const Descriptor& socket) {
    return becomes_ready({socket.get(), POLLRDHUP, 0});
  }

  /// Dials a listener that the test plays by hand.
  Status dial_impostor(const std::function<void(const Descriptor&)>& play) {
    auto dialling = std::async(std::launch::async, [&] {
      return failure_of([&] { dial(settings, {{GetParam(), transport->address()}}); });
    });
    play(answer());
    return dialling.get();
  }

  [[nodiscard]] Descriptor answer() const {
    EXPECT_TRUE(becomes_ready({transport->listener(), POLLIN, 0}));
    return {accept4(transport->listener(), nullptr, nullptr, SOCK_CLOEXEC), "accept"};
  }

  static Greeting hello() {
    return {.step = Greeting::Step::hello,
            .from = {worker.job, worker.incarnation, PUSHMESH_ROLE_WORKER, 3},
            .to = {server.job, server.incarnation, PUSHMESH_ROLE_SERVER, 0}};
  }

  Settings settings = with(GetParam());
  Listener listener{settings};
  std::unique_ptr<Transport> transport =
      std::ranges::find(transport_kinds(), GetParam(), &TransportKind::name)
          ->open(settings, {loopback});
};

INSTANTIATE_TEST_SUITE_P(Transports, Handshakes, testing::Values("shm", "tcp"),
                         [](const auto& entry) { return entry.param; });

TEST_P(Handshakes, TellTheAcceptorWhoDialledEvenBeforeItAccepted) {
  auto dialling =
      std::async(std::launch::async, [&] { return dial(settings, listener.addresses()); });
  listener.start();
  EXPECT_EQ(dialling.get(), GetParam());
  repeat_until([&] { return !listener.peers().empty(); });
  const Identity peer = listener.peers()[0];
  EXPECT_EQ(std::tie(peer.job, peer.node, peer.incarnation),
            std::tie(worker.job, worker.node, worker.incarnation));
}

TEST_P(Handshakes, RefuseAnotherTokenJobOrNode) {
  const Addresses addresses = listener.start();
  for (const char* token : {"guess", ""}) {
    expect_failure(Code::mismatch, HasSubstr("PUSHMESH_TOKEN"),
                   [&] { dial(with(GetParam(), token), addresses); });
  }
  expect_failure(Code::mismatch, HasSubstr("another job"),
                 [&] { dial(settings, addresses, {8, server.node, server.incarnation}); });
  expect_failure(Code::mismatch, AllOf(HasSubstr("incarnation c"), HasSubstr("incarnation 5")),
                 [&] { dial(settings, addresses, {server.job, server.node, 5}); });
  EXPECT_TRUE(listener.peers().empty());
}

TEST_P(Handshakes, NameBothVersions) {
  const Greeting newer{.version = protocol_version + 1};
  const Descriptor socket = intrude(listener.start());
  put(socket, &newer, offsetof(Greeting, step));
  const Greeting refusal = get(socket);
  EXPECT_EQ(refusal.step, Greeting::Step::wrong_version);
  EXPECT_EQ(refusal.version, protocol_version);

  const Status status = dial_impostor([&](const Descriptor& dialer) {
    get(dialer);
    put(dialer, &newer, sizeof newer);
  });
  EXPECT_EQ(status.code(), Code::mismatch);
  EXPECT_THAT(status.message(), HasSubstr(fmt::format("version {} and this node version {}",
                                                      newer.version, protocol_version)));
}

TEST_P(Handshakes, RefuseAListenerThatOnlyEchoesTheProof) {
  const Status status = dial_impostor([&](const Descriptor& dialer) {
    for (const auto step : {Greeting::Step::challenge, Greeting::Step::welcome}) {
      Greeting echo = get(dialer);
      echo.step = step;
      put(dialer, &echo, sizeof echo);
    }
  });
  EXPECT_THAT(status.message(), HasSubstr("another token"));
}

TEST_P(Handshakes, StartAgainAfterAHangUp) {
  const Status status = dial_impostor([&](const Descriptor& first) {
    shutdown(first.get(), SHUT_RDWR);
    const Descriptor second = answer();
    get(second);
    put(second, "SSH-2.0-server\r\n", 16);
  });
  EXPECT_THAT(status.message(), HasSubstr("not a Pushmesh node"));
}

TEST_P(Handshakes, EndAtTheDeadlineOrWhenStopped) {
  expect_failure(Code::timeout, HasSubstr("no answer"), [&] {
    dial(settings, listener.addresses(), server, std::chrono::milliseconds(20));
  });
  Connector dialer(settings, loopback);
  dialer.accept(worker, [](const auto&, auto) { ADD_FAILURE() << "nobody has answered"; });
  dialer.start_dial({server, listener.addresses()},
                    [](const Status& why) { ADD_FAILURE() << why.message(); });
  dialer.stop(never);
}

TEST_P(Handshakes, DropJunkAndHalfClosedConnections) {
  const Addresses addresses = listener.start();
  const Descriptor junk = intrude(addresses);
  put(junk, random_bytes(1000, 1).data(), 1000);
  EXPECT_TRUE(dropped(junk));

  const Greeting greeting = hello();
  const Descriptor half = intrude(addresses);
  put(half, &greeting, sizeof greeting / 2);
  shutdown(half.get(), SHUT_WR);
  EXPECT_TRUE(dropped(half));
  EXPECT_TRUE(listener.peers().empty());
  EXPECT_EQ(dial(settings, addresses), GetParam());
}

TEST_P(Handshakes, DropSilentConnectionsAtTheirDeadline) {
  settings.peer_timeout = std::chrono::milliseconds(20);
  Listener impatient(settings);
  EXPECT_TRUE(dropped(intrude(impatient.start())));
}

TEST_P(Handshakes, EvictTheOldestUnauthenticatedConnectionAndServePeersInACrowd) {
  settings.peer_timeout = forever;
  Listener patient(settings);
  const Addresses addresses = patient.start();
  Greeting greeting = hello();
  greeting.features = UINT64_MAX;  // A later release's features are no reason to refuse it.
  const Descriptor slow_peer = intrude(addresses);
  put(slow_peer, &greeting, sizeof greeting);
  EXPECT_EQ(get(slow_peer).step, Greeting::Step::challenge);

  std::vector<Descriptor> crowd(Acceptor::max_pending);
  std::ranges::generate(crowd, [&] { return intrude(addresses); });
  EXPECT_TRUE(dropped(crowd.front()));
  EXPECT_EQ(dial(settings, addresses), GetParam());
  EXPECT_FALSE(becomes_ready({slow_peer.get(), POLLRDHUP, 0}, {}));
}

TEST_P(Handshakes, MakeRoomForAPeerWhenDescriptorsRunOut) {
  const Addresses addresses = listener.start();
  const Descriptor silent = intrude(addresses);
  // The listener takes connections in order, so by the end of this one it holds the silent one.
  const Descriptor junk = intrude(addresses);
  put(junk, "junk", 4);
  ASSERT_TRUE(dropped(junk));

  sockaddr_storage address{};
  socklen_t size = sizeof address;
  auto* name = reinterpret_cast<sockaddr*>(&address);
  ASSERT_EQ(getpeername(silent.get(), name, &size), 0);
  const int type = address.ss_family == AF_UNIX ? SOCK_SEQPACKET : SOCK_STREAM;
  const Descriptor peer(socket(address.ss_family, type | SOCK_CLOEXEC, 0), "socket");
  const Greeting greeting = hello();
  without_descriptors([&] {
    ASSERT_EQ(connect(peer.get(), name, size), 0);
    put(peer, &greeting, sizeof greeting);
    EXPECT_EQ(get(peer).step, Greeting::Step::challenge);
  });
  EXPECT_TRUE(dropped(silent));
}

}  // namespace
}  // namespace pushmesh

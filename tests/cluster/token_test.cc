// What CURVE lets through, for clients that are not Pushmesh's own.
#include <gmock/gmock.h>
#include <sys/socket.h>
#include <zmq.h>

#include "cluster/control_socket.h"
#include "cluster/keys.h"
#include "cluster/live.h"

namespace pushmesh::control {
namespace {

/// A scheduler's channel, and a client that knows its public key.
class Curve : public testing::Test {
 protected:
  ~Curve() override {
    zmq_socket_monitor(client_, nullptr, 0);
    zmq_close(monitor_);
    zmq_close(client_);
    zmq_ctx_term(context_);
  }

  /// Sends Hello, and returns the event that ends the handshake.
  std::uint16_t greet_with(const KeyPair& own) {
    const int linger = 0;
    zmq_setsockopt(client_, ZMQ_LINGER, &linger, sizeof linger);
    zmq_setsockopt(client_, ZMQ_CURVE_SERVERKEY, &keys.scheduler.public_key, sizeof(Digest));
    zmq_setsockopt(client_, ZMQ_CURVE_PUBLICKEY, &own.public_key, sizeof(Digest));
    zmq_setsockopt(client_, ZMQ_CURVE_SECRETKEY, &own.secret_key, sizeof(Digest));
    zmq_socket_monitor(client_, "inproc://events",
                       ZMQ_EVENT_HANDSHAKE_SUCCEEDED | ZMQ_EVENT_HANDSHAKE_FAILED_AUTH);
    zmq_connect(monitor_, "inproc://events");
    zmq_connect(client_, ("tcp://" + to_string(address)).c_str());
    const std::string hello = encode(Hello{});
    zmq_send(client_, hello.data(), hello.size(), ZMQ_DONTWAIT);
    std::uint16_t event = 0;
    serve_until([&] { return zmq_recv(monitor_, &event, sizeof event, ZMQ_DONTWAIT) > 0; });
    return event;
  }

  template <typename Done>
  bool serve_until(const Done& done) {
    for (const Time deadline = deadline_in(patience); Clock::now() < deadline;) {
      scheduler.wait(deadline_in(std::chrono::milliseconds(5)), nullptr);
      if (done()) {
        return true;
      }
    }
    return false;
  }

  const CurveKeys keys = *curve_keys("secret");
  Listener listener = listen_at({"127.0.0.1", 0});
  const HostPort address = listener.endpoint;
  ControlSocket scheduler{std::move(listener), "secret", Log(LogLevel::off)};

 private:
  void* context_ = zmq_ctx_new();
  void* client_ = zmq_socket(context_, ZMQ_DEALER);
  void* monitor_ = zmq_socket(context_, ZMQ_PAIR);
};

TEST_F(Curve, AdmitsTheKeyThatFollowsFromTheToken) {
  EXPECT_EQ(greet_with(keys.node), ZMQ_EVENT_HANDSHAKE_SUCCEEDED);
  EXPECT_TRUE(serve_until([&] { return scheduler.receive().has_value(); }));
}

TEST_F(Curve, RefusesAnyOtherClientKey) {
  EXPECT_EQ(greet_with(curve_keys("Secret")->node), ZMQ_EVENT_HANDSHAKE_FAILED_AUTH);
  EXPECT_FALSE(scheduler.receive());
}

/// Whether a scheduler with `token` takes a message from a client that sends `bytes`, rather than
/// hanging up.
std::optional<bool> hears(std::string_view token, const std::string& bytes) {
  Listener listener = listen_at({"127.0.0.1", 0});
  const SocketAddress target = *socket_address(listener.endpoint);
  ControlSocket scheduler(std::move(listener), token, Log(LogLevel::off));
  const Descriptor client(socket(target.family(), SOCK_STREAM | SOCK_CLOEXEC, 0), "socket");
  EXPECT_EQ(connect(client.get(), target.get(), target.size), 0);
  EXPECT_EQ(send(client.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL), std::ssize(bytes));
  for (const Time deadline = deadline_in(patience); Clock::now() < deadline;) {
    scheduler.wait(deadline, nullptr);
    if (const auto received = scheduler.receive(); received || scheduler.broken()) {
      return received && received->message;
    }
  }
  return std::nullopt;
}

TEST(Zmtp, TheVersionsThatHaveNoSecurityAreRefusedIfThereIsAToken) {
  using namespace std::string_literals;
  const std::string hello = encode(Hello{});
  const auto size = static_cast<char>(hello.size());
  // For 1.0 and 2.0: the greeting, an empty identity, and the head of a frame.
  for (const std::string& opening : {"\x01\0"s + static_cast<char>(size + 1) + '\0',
                                     "\xff\0\0\0\0\0\0\0\x01\x7f\x01\x05\0\0\0"s + size}) {
    EXPECT_EQ(hears("", opening + hello), true);
    EXPECT_EQ(hears("secret", opening + hello), false);
  }
}

TEST_F(Curve, TheRightTokenIsNotBlamedForAFailedHandshake) {
  EXPECT_EQ(probe_token(address, keys, nullptr), "");
  const HostPort vacant = listen_at({"127.0.0.1", 0}).endpoint;
  EXPECT_EQ(probe_token(vacant, keys, nullptr), "");
}

}  // namespace
}  // namespace pushmesh::control

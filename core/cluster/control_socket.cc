#include "cluster/control_socket.h"

#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <unistd.h>
#include <zmq.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <utility>

#include "base/process.h"
#include "base/token_file.h"
#include "cluster/keys.h"

namespace pushmesh::control {
namespace {

/// A channel takes about twelve descriptors besides its connections.
constexpr int headroom = 16;

constexpr const char* monitor_address = "inproc://monitor";
constexpr const char* zap_address = "inproc://zeromq.zap.01";

/// What CURVE adds to a frame, with some to spare.
constexpr std::size_t curve_overhead = 64;

void check(bool succeeded, std::string_view action) {
  if (succeeded) {
    return;
  }
  if (errno >= ZMQ_HAUSNUMERO) {
    fail(Code::unavailable, "{}: {}", action, zmq_strerror(errno));
  }
  fail_system(action, errno);
}

template <typename T>
void set_option(void* socket, int option, T value) {
  check(zmq_setsockopt(socket, option, &value, sizeof value) == 0,
        "cannot configure a ZeroMQ socket");
}

void* new_context() {
  require_descriptors();
  void* const context = zmq_ctx_new();
  check(context != nullptr, "cannot start ZeroMQ");
  return context;
}

int end_context(void* context) {
  while (zmq_ctx_term(context) != 0 && errno == EINTR) {
  }
  return 0;
}

void* new_socket(void* context, int type) {
  void* const socket = zmq_socket(context, type);
  check(socket != nullptr, "cannot create a ZeroMQ socket");
  return socket;
}

/// libzmq may have closed `fd` by now, and the number may belong to another file. So it counts only
/// if one end of it has `port`.
void hide_borrowed_socket(int fd, std::uint16_t port) {
  const ino_t inode = socket_inode(fd);
  if (inode != 0 && (local_port(fd) == port || remote_port(fd) == port) &&
      socket_inode(fd) == inode) {
    hide_while_open(fd, inode);
  }
}

class Frame : Immovable {
 public:
  Frame() { zmq_msg_init(&frame_); }
  explicit Frame(std::string_view bytes) {
    check(zmq_msg_init_size(&frame_, bytes.size()) == 0, "cannot allocate a control message");
    std::memcpy(zmq_msg_data(&frame_), bytes.data(), bytes.size());
  }
  ~Frame() { zmq_msg_close(&frame_); }

  bool receive(void* socket) { return zmq_msg_recv(&frame_, socket, ZMQ_DONTWAIT) >= 0; }
  [[nodiscard]] bool more() const { return zmq_msg_more(&frame_) != 0; }
  [[nodiscard]] int source() const { return zmq_msg_get(&frame_, ZMQ_SRCFD); }
  std::string_view bytes() {
    return {static_cast<const char*>(zmq_msg_data(&frame_)), zmq_msg_size(&frame_)};
  }

  void send_copy(void* socket) {
    Frame copy;
    zmq_msg_copy(&copy.frame_, &frame_);
    zmq_msg_send(&copy.frame_, socket, ZMQ_DONTWAIT);
  }

 private:
  zmq_msg_t frame_{};
};

}  // namespace

ControlSocket::ControlSocket(int type, HostPort scheduler, std::string_view token)
    : router_(type == ZMQ_ROUTER),
      scheduler_(std::move(scheduler)),
      keys_(curve_keys(token)),
      context_(new_context(), end_context),
      socket_(new_socket(context_.get(), type), zmq_close),
      monitor_(new_socket(context_.get(), ZMQ_PAIR), zmq_close),
      zap_(router_ && keys_ ? new_socket(context_.get(), ZMQ_REP) : nullptr, zmq_close) {
  if (keys_ && zmq_has("curve") == 0) {
    fail(Code::unavailable, "a job with a token needs CURVE, and this libzmq was built without it");
  }
  // A node waits for Farewell instead. A scheduler's last refusals have no such receipt.
  set_option(socket_.get(), ZMQ_LINGER, router_ ? 200 : 0);
  const std::size_t largest = router_ ? max_node_message : max_scheduler_message;
  set_option(socket_.get(), ZMQ_MAXMSGSIZE, static_cast<std::int64_t>(largest + curve_overhead));
  // libzmq's own thread blocks on a monitor that is full.
  set_option(monitor_.get(), ZMQ_RCVHWM, 0);
  constexpr int events = ZMQ_EVENT_CONNECTED | ZMQ_EVENT_ACCEPTED | ZMQ_EVENT_DISCONNECTED |
                         ZMQ_EVENT_CONNECT_RETRIED | ZMQ_EVENT_HANDSHAKE_SUCCEEDED |
                         ZMQ_EVENT_HANDSHAKE_FAILED_PROTOCOL;
  check(zmq_socket_monitor(socket_.get(), monitor_address, events) == 0 &&
            zmq_connect(monitor_.get(), monitor_address) == 0,
        "cannot monitor a ZeroMQ socket");
}

ControlSocket::ControlSocket(Listener listener, std::string_view token, const Log& log)
    : ControlSocket(ZMQ_ROUTER, listener.endpoint, token) {
  log_ = log;
  unauthenticated_.emplace(scheduler_.port);
  set_option(socket_.get(), ZMQ_ROUTER_MANDATORY, 1);
  if (keys_) {
    // Before the first connection: CURVE admits any client's key if there is nobody to ask.
    set_option(zap_.get(), ZMQ_LINGER, 0);
    check(zmq_bind(zap_.get(), zap_address) == 0, "cannot set up ZeroMQ's authentication");
    set_option(socket_.get(), ZMQ_CURVE_SERVER, 1);
    set_option(socket_.get(), ZMQ_CURVE_SECRETKEY, keys_->scheduler.secret_key);
  }
  // libzmq closes the descriptor that it is given, and then ignores the address.
  const int fd = fcntl(listener.socket.get(), F_DUPFD_CLOEXEC, 0);
  check(fd >= 0, "cannot duplicate the scheduler's socket");
  if (zmq_setsockopt(socket_.get(), ZMQ_USE_FD, &fd, sizeof fd) != 0 ||
      zmq_bind(socket_.get(), fmt::format("tcp://127.0.0.1:{}", scheduler_.port).c_str()) != 0) {
    const Descriptor unused(fd, "");
    check(false, "cannot hand the scheduler's socket to ZeroMQ");
  }
  hide_borrowed_socket(fd, scheduler_.port);
}

ControlSocket::ControlSocket(const HostPort& scheduler, std::string_view token,
                             std::string token_file, Duration patience)
    : ControlSocket(ZMQ_DEALER, scheduler, token) {
  token_file_ = std::move(token_file);
  if (keys_) {
    set_option(socket_.get(), ZMQ_CURVE_SERVERKEY, keys_->scheduler.public_key);
    set_option(socket_.get(), ZMQ_CURVE_PUBLICKEY, keys_->node.public_key);
    set_option(socket_.get(), ZMQ_CURVE_SECRETKEY, keys_->node.secret_key);
  }
  set_option(socket_.get(), ZMQ_IPV6, is_ipv6(scheduler.host) ? 1 : 0);
  if (patience < std::chrono::days(1)) {
    set_option(socket_.get(), ZMQ_TCP_MAXRT,
               static_cast<int>(patience / std::chrono::milliseconds(1)));
  }
  // libzmq's own redials can connect to themselves, and hold the port of a scheduler that is yet to
  // start. Turning them off would discard what a broken connection has delivered.
  constexpr int day_in_milliseconds = 86'400'000;
  set_option(socket_.get(), ZMQ_RECONNECT_IVL, day_in_milliseconds);
  check(zmq_connect(socket_.get(), ("tcp://" + to_string(scheduler)).c_str()) == 0,
        "cannot dial the scheduler at " + to_string(scheduler));
}

// libzmq's thread would block on an event for a monitor that has been closed.
ControlSocket::~ControlSocket() { zmq_socket_monitor(socket_.get(), nullptr, 0); }

void ControlSocket::wait(Time deadline, const Signal* stop) {
  // Only now, so that those whose first message had come have been recognized.
  if (unauthenticated_) {
    unauthenticated_->trim();
  }
  std::vector<zmq_pollitem_t> items{{socket_.get(), -1, ZMQ_POLLIN, 0},
                                    {monitor_.get(), -1, ZMQ_POLLIN, 0}};
  if (zap_) {
    items.push_back({zap_.get(), -1, ZMQ_POLLIN, 0});
  }
  if (stop != nullptr) {
    items.push_back({nullptr, stop->fd(), ZMQ_POLLIN, 0});
  }
  const int timeout = milliseconds_until(std::max(deadline, Clock::now()));
  check(zmq_poll(items.data(), static_cast<int>(items.size()), timeout) >= 0 || errno == EINTR,
        "cannot wait for control messages");
  read_monitor();
  if (zap_) {
    check_client_keys();
  }
  if (std::exchange(rebuffed_, false)) {
    check_token(stop);
  }
}

/// Answers the requests of ZAP, ZeroMQ's RFC 27.
void ControlSocket::check_client_keys() {
  enum Part : std::uint8_t { version, id, domain, address, identity, mechanism, key, parts };
  for (Frame frame; frame.receive(zap_.get());) {
    std::vector<std::string> request{std::string(frame.bytes())};
    while (frame.more() && frame.receive(zap_.get())) {
      request.emplace_back(frame.bytes());
    }
    request.resize(parts);
    Digest offered{};
    request[key].copy(reinterpret_cast<char*>(offered.data()), offered.size());
    const bool admitted =
        request[mechanism] == "CURVE" && same_digest(offered, keys_->node.public_key);
    // The status is followed by its text, a user's id and metadata, all of them empty.
    const std::array<std::string_view, 5> reply{request[version], request[id],
                                                admitted ? "200" : "400", "", ""};
    for (const std::string_view part : reply) {
      zmq_send(zap_.get(), part.data(), part.size(), ZMQ_SNDMORE | ZMQ_DONTWAIT);
    }
    zmq_send(zap_.get(), "", 0, ZMQ_DONTWAIT);
  }
}

void ControlSocket::check_token(const Signal* stop) {
  if (const std::string problem = probe_token(scheduler_, keys_, stop); !problem.empty()) {
    fail(Code::mismatch, "the scheduler at {} refused this process: {}; {}", to_string(scheduler_),
         problem, token_advice(token_file_));
  }
}

void ControlSocket::read_monitor() {
  // Each event is a frame with 16 bits of kind and 32 of value, and a frame with an address.
  for (Frame event, address; event.receive(monitor_.get()) && address.receive(monitor_.get());) {
    std::uint16_t kind = 0;
    std::int32_t value = -1;
    const std::string_view bytes = event.bytes();
    std::memcpy(&kind, bytes.data(), sizeof kind);
    std::memcpy(&value, bytes.substr(sizeof kind).data(), sizeof value);
    on_event(kind, value);
  }
}

void ControlSocket::on_event(std::uint16_t kind, std::int32_t value) {
  switch (kind) {
    case ZMQ_EVENT_ACCEPTED:
      unauthenticated_->add(value);
      [[fallthrough]];
    case ZMQ_EVENT_CONNECTED:
      hide_borrowed_socket(value, scheduler_.port);
      break;
    case ZMQ_EVENT_HANDSHAKE_SUCCEEDED:
      shaken_ = true;
      break;
    case ZMQ_EVENT_HANDSHAKE_FAILED_PROTOCOL:
      if (value == ZMQ_PROTOCOL_ERROR_ZMTP_MECHANISM_MISMATCH ||
          value == ZMQ_PROTOCOL_ERROR_ZMTP_CRYPTOGRAPHIC) {
        log_(std::exchange(warned_, true) ? LogLevel::debug : LogLevel::warning,
             "the scheduler refused a connection: {}",
             keys_ ? "it does not have the job's token" : "it has a token, but the job has none");
      }
      break;
    case ZMQ_EVENT_CONNECT_RETRIED:
      broken_ = true;
      break;
    case ZMQ_EVENT_DISCONNECTED:
      broken_ = true;
      rebuffed_ = !router_ && !shaken_;
      if (unauthenticated_) {
        unauthenticated_->remove(value);
      }
      break;
    default:
      break;
  }
}

std::optional<ControlSocket::Received> ControlSocket::receive() {
  Frame frame;
  if (!frame.receive(socket_.get())) {
    return std::nullopt;
  }
  Received received;
  if (router_) {
    received.from = frame.bytes();
    frame.receive(socket_.get());
  }
  if (!frame.more()) {
    received.message = decode(frame.bytes());
  }
  if (router_ && received.message) {
    read_monitor();  // It may have yet to tell of this very connection.
    unauthenticated_->remove(frame.source());
  }
  while (frame.more() && frame.receive(socket_.get())) {
  }
  return received;
}

void ControlSocket::send(const Message& message) {
  Frame(encode(message)).send_copy(socket_.get());
}

void ControlSocket::send(const std::vector<std::string>& to, const Message& message,
                         std::vector<std::string>& unreachable) {
  Frame frame(encode(message));
  for (const std::string& connection : to) {
    // EAGAIN drops the message: that peer has left a thousand unread, so it is frozen or a
    // stranger.
    if (zmq_send(socket_.get(), connection.data(), connection.size(), ZMQ_SNDMORE | ZMQ_DONTWAIT) >=
        0) {
      frame.send_copy(socket_.get());
    } else if (errno == EHOSTUNREACH) {
      unreachable.push_back(connection);
    }
  }
}

void require_descriptors() {
  // libzmq aborts if it cannot get the descriptors of its own threads.
  std::array<Descriptor, headroom> trial;
  for (Descriptor& descriptor : trial) {
    descriptor =
        Descriptor(eventfd(0, EFD_CLOEXEC), "too few file descriptors are left for ZeroMQ");
  }
}

std::int64_t connection_capacity() {
  rlimit limit{RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(RLIMIT_NOFILE, &limit);
  return static_cast<std::int64_t>(std::clamp<rlim_t>(limit.rlim_max, headroom, INT32_MAX)) -
         headroom;
}

}  // namespace pushmesh::control

#include <netinet/tcp.h>

#include <cerrno>
#include <climits>
#include <string_view>

#include "base/network.h"
#include "base/status.h"
#include "transport/tcp/links.h"
#include "transport/tcp/stream.h"
#include "transport/tcp/tcp_transport.h"

namespace pushmesh::tcp {
namespace {

/// Nothing overtakes what the kernel has taken, and by default it takes megabytes more than the
/// network can carry yet.
constexpr int max_unsent = 1 << 20;

/// A connection within one host meets no congestion, and BBR's pacing only delays it. Reno does not
/// pace, and any user may choose it. Between hosts the system's choice stands.
void stop_pacing_within_host(int socket) {
  constexpr std::string_view reno = "reno";
  if (local_host(socket) == remote_host(socket)) {
    setsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, reno.data(), reno.size());
  }
}

class TcpLink final : public Link {
 public:
  explicit TcpLink(Descriptor socket)
      : Link({.transport = "tcp", .descriptor_driven = true, .max_frame = max_frame}),
        socket_(std::move(socket)),
        sender_(socket_.get()),
        receiver_(socket_.get()) {
    if (!set_option(socket_.get(), TCP_NODELAY, 1)) {
      fail_system("cannot set TCP_NODELAY", errno);
    }
    set_option(socket_.get(), TCP_NOTSENT_LOWAT, max_unsent);
    stop_pacing_within_host(socket_.get());
  }

  ~TcpLink() override { close(); }

  std::byte* begin_frame(std::size_t size) override { return sender_.begin_frame(size); }
  void end_frame(std::size_t size) override { sender_.end_frame(size); }

  Region expose(RegionId id, const Buffer& buffer) override {
    return {.id = id, .size = buffer.size};
  }

  /// Every byte goes through locate(), so there is nothing to take back.
  void revoke(const Region& /*region*/) noexcept override {}

  std::uint64_t write(const Buffer& source, const Region& target, std::uint64_t offset) override {
    return sender_.write({source.data, source.size}, target.id, offset);
  }

  void flush() override { sender_.start(); }

  [[nodiscard]] std::uint64_t released() const override { return sender_.released(); }

  bool progress(LinkEvents& events) override {
    const bool sent = sender_.backlog() && sender_.flush();
    const bool received = receiver_.receive(events);
    if (!received && sender_.failure() != 0) {
      fail_connection(sender_.failure());
    }
    return sent || received;
  }

  /// The sender refuses things only while it has a backlog, which only progress() clears.
  [[nodiscard]] pollfd interest() const override {
    const bool sending = sender_.backlog() || sender_.failure() != 0;
    return {socket_.get(), static_cast<short>(sending ? POLLIN | POLLOUT : POLLIN), 0};
  }

  bool arm() override { return sender_.failure() == 0; }
  void disarm(bool /*ready*/) override {}

  void maintain() override {
    sender_.trim();
    receiver_.trim();
  }

  bool close() noexcept override {
    if (socket_) {
      if (sender_.backlog()) {
        set_option(socket_.get(), TCP_NOTSENT_LOWAT, INT_MAX);
        sender_.flush();
      }
      // Closing with unread input would reset the connection, and discard what is yet to be sent.
      receiver_.discard();
      socket_.reset();
    }
    return true;
  }

 private:
  Descriptor socket_;
  Sender sender_;
  Receiver receiver_;
};

}  // namespace

std::unique_ptr<Link> make_link(Descriptor socket) {
  return std::make_unique<TcpLink>(std::move(socket));
}

}  // namespace pushmesh::tcp

#include "transport/tcp/tcp_transport.h"

#include <net/if.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <fstream>
#include <optional>

#include "base/network.h"
#include "base/status.h"
#include "base/text.h"
#include "base/threads.h"
#include "transport/tcp/setup.h"

namespace pushmesh::tcp {
namespace {

SocketAddress resolve(const HostPort& endpoint) {
  const std::optional<SocketAddress> address = socket_address(endpoint);
  if (!address) {
    fail(Code::invalid_argument, "\"{}\" is not a numeric IP address", endpoint.host);
  }
  return *address;
}

}  // namespace

Descriptor open_socket(int family) {
  return {socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0),
          "cannot create a TCP socket"};
}

Listener listen_at(const std::string& host) {
  const SocketAddress local = resolve({host, 0});
  Descriptor socket = open_socket(local.family());
  if (const int off = 0; local.family() == AF_INET6) {
    setsockopt(socket.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
  }
  if (bind(socket.get(), local.get(), local.size) != 0 || listen(socket.get(), SOMAXCONN) != 0) {
    const int cause = errno;
    fail_system(fmt::format("cannot listen for peers at {}", host), cause);
  }
  std::string address = to_string(HostPort{host, local_port(socket.get())});
  return {std::move(socket), std::move(address)};
}

Listener listen_at_all(const std::vector<std::string>& hosts) {
  if (hosts.size() == 1) {
    return listen_at(hosts.front());
  }
  Listener listener = listen_at(std::ranges::any_of(hosts, is_ipv6) ? "::" : "0.0.0.0");
  const std::uint16_t port = local_port(listener.socket.get());
  listener.address.clear();
  for (const std::string& host : hosts) {
    append_item(listener.address, to_string(HostPort{host, port}), ",");
  }
  return listener;
}

Descriptor connect_to(const std::string& address) {
  const SocketAddress remote = resolve(parse_endpoint(address));
  Descriptor socket = open_socket(remote.family());
  if (connect(socket.get(), remote.get(), remote.size) != 0 && errno != EINPROGRESS) {
    const int cause = errno;
    fail_system(fmt::format("cannot connect to {}", address), cause);
  }
  return socket;
}

bool set_option(int socket, int name, int value) {
  return setsockopt(socket, IPPROTO_TCP, name, &value, sizeof value) == 0;
}

namespace {

/// The interface that has the address `host`.
Cards card_at(const std::string& host) {
  Cards card{.count = 1};
  for (const Interface& interface : list_interfaces()) {
    if (std::ranges::find(interface.addresses, host) != interface.addresses.end()) {
      card.first = if_nametoindex(interface.name.c_str());
      std::ifstream(fmt::format("/sys/class/net/{}/speed", interface.name)) >> card.megabits;
    }
  }
  card.megabits = std::max(card.megabits, 0);
  return card;
}

class TcpTransport final : public SocketTransport {
 public:
  TcpTransport(const Settings& settings, const std::vector<std::string>& hosts)
      : SocketTransport(hosts),
        card_(card_at(hosts.front())),
        striping_{.streams = settings.tcp_streams ? *settings.tcp_streams
                                                  : streams_for(card_.megabits, usable_cores()),
                  .patience = settings.peer_timeout} {
    if (striping_.streams > 1) {
      striping_.io_threads =
          std::make_shared<IoThreads>(std::min(striping_.streams, usable_cores()));
    }
  }

  [[nodiscard]] Cards cards() const override { return card_; }

  [[nodiscard]] std::unique_ptr<LinkSetup> set_up(Side side) const override {
    return make_setup(striping_, side);
  }

 private:
  Cards card_;
  Striping striping_;
};

}  // namespace

int streams_for(int megabits, int cores) {
  constexpr int one_core = 25'000;
  return std::clamp(std::min((megabits - 1) / one_core + 1, cores / 2), 1, 8);
}

std::unique_ptr<Transport> open_transport(const Settings& settings,
                                          const std::vector<std::string>& hosts) {
  return std::make_unique<TcpTransport>(settings, hosts);
}

std::vector<std::string> report() {
  const Descriptor socket = open_socket(AF_INET);
  std::array<char, 32> algorithm{};
  socklen_t size = algorithm.size() - 1;
  if (getsockopt(socket.get(), IPPROTO_TCP, TCP_CONGESTION, algorithm.data(), &size) != 0) {
    return {};
  }
  return {fmt::format("congestion control: {}", algorithm.data())};
}

}  // namespace pushmesh::tcp

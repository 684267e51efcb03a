#include "transport/tcp/tcp_transport.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <fstream>

#include "base/interfaces.h"
#include "base/status.h"
#include "base/threads.h"
#include "transport/tcp/setup.h"

namespace pushmesh::tcp {
namespace {

/// Of the interface that has the address `host`; 0 or less if its driver does not say.
int megabits_at(const std::string& host) {
  int megabits = 0;
  for (const Interface& interface : list_interfaces()) {
    if (std::ranges::find(interface.addresses, host) != interface.addresses.end()) {
      std::ifstream(fmt::format("/sys/class/net/{}/speed", interface.name)) >> megabits;
    }
  }
  return megabits;
}

class TcpTransport final : public SocketTransport {
 public:
  TcpTransport(const Settings& settings, const std::vector<std::string>& hosts)
      : SocketTransport(hosts),
        striping_{.streams = settings.tcp_streams
                                 ? *settings.tcp_streams
                                 : streams_for(megabits_at(hosts.front()), usable_cores()),
                  .patience = settings.peer_timeout} {
    if (striping_.streams > 1) {
      striping_.io_threads =
          std::make_shared<IoThreads>(std::min(striping_.streams, usable_cores()));
    }
  }

  [[nodiscard]] std::unique_ptr<LinkSetup> set_up(Side side) const override {
    return make_setup(striping_, side);
  }

 private:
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

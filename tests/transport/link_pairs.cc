#include "transport/link_pairs.h"

#include <future>

#include "transport/dialer.h"
#include "transport/simulated_link.h"
#include "transport/tested_transports.h"
#include "transport/watched_link.h"

namespace pushmesh {
namespace {

LinkPair simulated_pair() {
  SimulatedNetwork network(1);
  auto [first, second] = network.connect();
  return {std::move(first), std::move(second), [network]() mutable { return network.step(); }};
}

}  // namespace

LinkPair connect_with(const Settings& first, const Settings& second) {
  const Identity worker{.job = 1, .node = {Role::worker, 0}, .incarnation = 1};
  const Identity server{.job = 1, .node = {Role::server, 0}, .incarnation = 2};

  std::promise<std::unique_ptr<Link>> accepted;
  Connector listener(second, "127.0.0.1");
  listener.accept(server, [&](const Identity&, std::unique_ptr<Link> link) {
    accepted.set_value(std::move(link));
  });
  auto dialled = Dialer(first).dial(worker, server, listener.addresses(), first.peer_timeout);
  return {std::move(dialled), accepted.get_future().get()};
}

LinkPair connect_over(const char* transport) {
  return connect_with({.transport = transport}, {.transport = transport});
}

LinkPair connect_over_streams(int first, int second) {
  return connect_with({.transport = "tcp", .tcp_streams = first},
                      {.transport = "tcp", .tcp_streams = second});
}

LinkPair connect_over_rdma(const char* first_devices, const char* second_devices) {
  // Soft-RoCE loses packets when it is busy, so they are sent again after a second.
  const auto on = [](const char* devices) {
    return Settings{.transport = "rdma", .rdma_devices = devices, .rdma_ack_timeout = 18};
  };
  return watch(connect_with(on(first_devices), on(second_devices)));
}

std::vector<LinkKind> link_kinds() {
  if (on_softroce()) {
    return {
        {"rdma", [] { return connect_over_rdma("rxe0", "rxe1"); }},
        {"rdma_two_rails", [] { return connect_over_rdma("rxe0,rxe1", "rxe1,rxe0"); }},
    };
  }
  return {
      {"shm", [] { return connect_over("shm"); }},
      {"tcp", [] { return connect_over("tcp"); }},
      {"tcp_streams", [] { return connect_over_streams(3, 3); }},
      {"simulated", simulated_pair},
  };
}

}  // namespace pushmesh

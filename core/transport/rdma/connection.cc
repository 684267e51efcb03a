#include "transport/rdma/connection.h"

#include <vector>

#include "base/status.h"

namespace pushmesh::rdma {
namespace {

std::vector<Device*> devices_of(const Hub& hub, std::span<const LinkRail> paths) {
  std::vector<Device*> devices;
  for (const LinkRail& path : paths) {
    devices.push_back(&hub.device(path.port));
  }
  return devices;
}

}  // namespace

Connection::Connection(std::shared_ptr<Hub> node, std::span<const LinkRail> paths)
    : hub(std::move(node)),
      device(hub->device(paths.front().port)),
      registrar(*hub, devices_of(*hub, paths), counters) {
  queue_pairs.emplace_back(*hub, 0, paths.front(), notifier, counters);
  for (std::size_t rail = 0; rail < paths.size(); ++rail) {
    for (std::uint32_t count = 0; count < paths[rail].route.queue_pairs; ++count) {
      queue_pairs.emplace_back(*hub, rail, paths[rail], notifier, counters);
    }
  }
}

void Connection::grow(std::optional<Ring>& ring, Access access) {
  try {
    ring.emplace(device, large_ring, access);
  } catch (const Error& error) {
    hub->note_ring_refusal(error.what());
  }
}

}  // namespace pushmesh::rdma

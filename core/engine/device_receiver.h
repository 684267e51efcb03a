#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>

#include "engine/device_messages.h"
#include "engine/transfer.h"
#include "memory/device_memory.h"

namespace pushmesh {

class Peer;

/// Lets one peer's peer fill device memory that the link cannot reach; see device_messages.h.
class DeviceReceiver : Immovable {
 public:
  explicit DeviceReceiver(Peer& peer) : peer_(peer) {}

  /// An off_link region for `buffer`.
  Region expose(RegionId id, const Buffer& buffer);
  /// Waits for the copies from berths to the region that are under way, if there are any.
  void revoke(RegionId id);

  void on_message(DeviceMessage type, Reader& body);
  /// Returns whether anything moved. Throws if a device has failed.
  bool poll();
  /// Whether it waits for a device, which signals nothing.
  [[nodiscard]] bool watching() const;
  /// Whether no device of ours writes to a region. It starts nothing.
  bool quiet();
  void tick();

  /// Whether a device of the peer's may write to our memory, which breaking the link cannot stop.
  [[nodiscard]] bool open_to_peer() const { return open_to_peer_; }

 private:
  struct Berth final : Task {
    /// poll() looks at every berth.
    void advance() override {}

    Block block;
    RecvRequest recv{*this};
    std::uint64_t expected = 0;  ///< All that has ever been announced for it.
    RegionId region = 0;
    std::uint64_t offset = 0;
    std::uint64_t size = 0;          ///< 0 while it is vacant.
    DeviceMemory* device = nullptr;  ///< Set while it is being emptied.
    DeviceWork work;
  };

  bool share(const Buffer& buffer);
  void open_berths();
  void on_docking(Reader& body);
  bool empty(Berth& berth);

  Peer& peer_;
  DeviceMemory* last_device_ = nullptr;
  std::map<std::uint64_t, std::weak_ptr<Segment>> shared_;
  std::array<Berth, berth_count> berths_;
  bool open_to_peer_ = false;
};

}  // namespace pushmesh

#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "engine/device_messages.h"
#include "engine/transfer.h"
#include "memory/device_memory.h"

namespace pushmesh {

class Peer;

/// Carries one peer's transfers that start or end on a device, a few chunks at a time, each by
/// the best path: a device's own copy into the peer's memory, the link itself, or pinned memory.
/// A chunk that has been started goes all the way, so SendRequest::written() keeps its promise.
class DeviceSender : Immovable {
 public:
  DeviceSender(Peer& peer, Link& link) : peer_(peer), link_(link) {}

  void add(SendRequest& transfer, std::int32_t priority);
  void stop(SendRequest& transfer);

  void on_message(DeviceMessage type, Reader& body);
  /// Returns whether anything moved. Throws if a device has failed.
  bool poll();
  /// Whether it waits for a device, which signals nothing.
  [[nodiscard]] bool watching() const;
  void tick();

  /// Whether no device touches a source or the peer's memory. It starts nothing.
  bool quiet();
  /// Drops all transfers, once it is quiet(). No owner is advanced.
  void halt();

 private:
  struct Chunk final : Task {
    enum class State : std::uint8_t { free, fetching, writing, copying };

    /// poll() looks at every chunk.
    void advance() override {}

    State state = State::free;
    SendRequest* cargo = nullptr;
    DeviceMemory* device = nullptr;  ///< That of the source.
    Region target;                   ///< The destination's own region, or a berth.
    std::uint64_t offset = 0;
    std::uint64_t size = 0;
    Block staging;
    std::shared_ptr<void> mapping;
    DeviceWork work;
    SendRequest write{*this};
  };

  /// The peer's memory, as one of our devices reaches it.
  struct Window {
    std::byte* data = nullptr;
    std::shared_ptr<void> mapping;
  };

  struct Import {
    DeviceHandle handle;
    /// Null after a refusal, until the next tick.
    std::map<DeviceMemory*, std::shared_ptr<std::byte>> mappings;
  };

  struct Pin {
    std::weak_ptr<Segment> segment;
    std::shared_ptr<void> mapping;  ///< Null after a refusal.
  };

  bool start_chunk(Chunk& chunk, SendRequest& cargo);
  std::optional<std::size_t> take_berth();
  Window open(DeviceMemory* device, const Region& target);
  Window pin(DeviceMemory* device, const Region& target);
  void start_write(Chunk& chunk, const Buffer& source);
  bool move_on(Chunk& chunk);

  Peer& peer_;
  Link& link_;
  std::vector<SendRequest*> waiting_;  ///< Highest priority first, then oldest first.
  std::array<Chunk, berth_count> chunks_;
  std::map<std::uint64_t, Import> imports_;
  std::map<std::uint64_t, Pin> pins_;  ///< By the id of the link's mapping.
  bool berths_wanted_ = false;
  std::vector<Region> berths_;
  std::vector<std::size_t> vacant_;
};

}  // namespace pushmesh

// How bytes leave and reach GPUs, below all protocols. Numbers are varints.
//
//   share    receiver > sender  segment, DeviceHandle.
//   unshare  receiver > sender  segment.
//   copied   sender > receiver  region, size: so many bytes were written without the link.
//   chunk    sender > receiver  region, offset, size, an Announcement.
//
// An `off_link` region is device memory that the link cannot reach. Its address is a segment that
// was shared, or 0, and an offset. A sender that has opened the segment copies straight into it.
// Any other announces each chunk as a transfer of its own. The receiver grants it a bounce buffer
// from the pinned memory that all its peers share, and copies it on from there.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <vector>

#include "base/recycling.h"
#include "memory/device_memory.h"
#include "transfer/rendezvous.h"

namespace pushmesh {

/// How many chunks a sender works on at once, and how many bounce buffers it is granted.
inline constexpr std::size_t max_chunks = 8;
/// Long enough to copy that the calls to the driver cost little beside it.
inline constexpr std::uint64_t bounce_size = std::uint64_t{1} << 20;
/// Bounds what a peer can make a sender remember. Further segments are staged.
inline constexpr std::size_t max_shared_segments = 4096;

/// Carries the sends to one peer that start or end on a device, a few chunks at a time, each by
/// the best path: a device's own copy into the peer's memory, the link itself, or pinned memory.
/// A chunk that has been started goes all the way, so it counts as written from its start.
class DeviceSender : Immovable {
 public:
  explicit DeviceSender(Rendezvous& rendezvous) : rendezvous_(rendezvous) {}

  /// The sends that have chunks left to start.
  PriorityQueue<SendRequest, HigherPriority>& queue() { return queue_; }
  /// Whether a chunk of `request` is under way.
  [[nodiscard]] bool holds(const SendRequest& request) const;
  void on_message(TransferMessage type, Reader& body);
  /// Returns whether anything moved. Throws if a device has failed.
  bool poll();
  /// Whether poll() has anything to look at.
  [[nodiscard]] bool busy() const;
  /// Whether it waits for a device, which signals nothing.
  [[nodiscard]] bool watching() const;
  void tick();
  /// Whether no device touches a source or the peer's memory. It starts nothing.
  bool quiet();
  /// Drops all sends, once it is quiet(). No owner is advanced.
  void close() noexcept;

 private:
  struct Chunk final : Task {
    enum class State : std::uint8_t { free, announced, fetching, writing, copying };

    /// poll() looks at every chunk.
    void advance() override {}

    State state = State::free;
    SendRequest* whole = nullptr;
    Buffer source;
    Region target;  ///< The destination's own region, or a bounce buffer.
    std::uint64_t offset = 0;
    Block staging;
    std::shared_ptr<void> mapping;
    DeviceWork work;
    SendRequest write{*this};
  };
  /// The peer's memory, as one of our devices reaches it.
  struct Mapping {
    std::byte* data = nullptr;
    std::shared_ptr<void> owner;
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

  void start_chunk(Chunk& chunk, SendRequest& whole);
  void announce(Chunk& chunk);
  void dispatch(Chunk& chunk, Mapping mapping, bool by_ipc);
  Mapping open(DeviceMemory* device, const Region& target);
  Mapping pin(DeviceMemory* device, const Region& target);
  void start_write(Chunk& chunk, const Buffer& source);
  bool move_on(Chunk& chunk);

  Rendezvous& rendezvous_;
  PriorityQueue<SendRequest, HigherPriority> queue_;
  std::array<Chunk, max_chunks> chunks_;
  std::map<std::uint64_t, Import> imports_;
  std::map<std::uint64_t, Pin> pins_;  ///< By the id of the link's mapping.
};

/// Lets one peer fill device memory that the link cannot reach.
class DeviceReceiver : Immovable {
 public:
  explicit DeviceReceiver(Rendezvous& rendezvous) : rendezvous_(rendezvous) {}

  /// An off_link region for `buffer`.
  Region expose(RegionId id, const Buffer& buffer);
  /// The copies that are under way for `from` are now for `to`.
  void redirect(const RecvRequest& from, RecvRequest& to);
  void on_message(TransferMessage type, Reader& body);
  /// These are as for the sender.
  bool poll();
  [[nodiscard]] bool busy() const { return !chunks_.empty(); }
  [[nodiscard]] bool watching() const;
  void tick();
  bool quiet();
  void close() noexcept;
  /// Whether a device of the peer's may write to our memory.
  [[nodiscard]] bool open_to_peer() const { return open_to_peer_; }

 private:
  struct Chunk final : Task, Immovable {
    /// poll() looks at every chunk.
    void advance() override {}

    RecvRequest bounce{*this};
    RegionId region = 0;
    std::uint64_t offset = 0;
    std::uint64_t size = 0;  ///< 0 once it has ended.
    /// These two are set while it is being copied.
    RecvRequest* whole = nullptr;
    DeviceMemory* device = nullptr;
    DeviceWork work;
  };

  bool share(const Buffer& buffer);
  bool move_on(Chunk& chunk, std::size_t& granted);

  Rendezvous& rendezvous_;
  DeviceMemory* last_device_ = nullptr;  ///< That of the latest chunk.
  std::map<std::uint64_t, std::weak_ptr<Segment>> shared_;
  std::vector<std::unique_ptr<Chunk>> chunks_;  ///< Oldest first.
  ObjectPool<Chunk> spare_chunks_;
  bool open_to_peer_ = false;
};

struct Staging {
  explicit Staging(Rendezvous& rendezvous) : sender(rendezvous), receiver(rendezvous) {}

  DeviceSender sender;
  DeviceReceiver receiver;
};

}  // namespace pushmesh

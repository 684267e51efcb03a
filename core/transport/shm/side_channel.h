#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <unordered_map>

#include "base/clock.h"
#include "base/descriptor.h"
#include "memory/buffer.h"
#include "memory/segment.h"
#include "transport/shm/copy.h"
#include "transport/shm/layout.h"

namespace pushmesh::shm {

// What goes over a link's Unix socket, which keeps message boundaries.

enum class Topic : std::uint8_t {
  nothing,  ///< Not sent: no note is waiting.
  hang_up,  ///< Not sent: the peer has gone.
  doorbell,
  layout,  ///< The dialer passes the link's memory, and the acceptor confirms.
  offer,   ///< Passes a segment.
  forget,  ///< A segment has died.
};

struct SideMessage {
  Topic topic = Topic::nothing;
  std::uint64_t segment = 0;
  Descriptor file;  ///< Empty also if this process had no descriptor to spare.
};

/// Returns false, with errno set, if the socket is full or broken. A note without a segment is one
/// byte.
bool send_note(int socket, Topic topic, std::uint64_t segment = 0, int file = -1);

SideMessage receive_note(int socket);

/// Maps the segment that a note passes. Throws if it cannot.
std::shared_ptr<Segment> map_note(const SideMessage& note);

/// The slow side of a link: the socket that wakes the peer, passes segments and reveals its death.
class SideChannel {
 public:
  SideChannel(Descriptor socket, Flags& own, Flags& peer)
      : own_(own), peer_(peer), socket_(std::move(socket)) {}

  [[nodiscard]] int socket() const { return socket_.get(); }

  /// Call it after publishing. Either the peer sees that when it arms, or this sees it armed.
  void wake_peer(Wake reason) {
    full_fence();
    if ((peer_.armed.load(std::memory_order_relaxed) & reason) != 0) {
      ring_doorbell();
    }
  }

  /// Asks for the doorbell, for any of the Wake reasons given. Look for work afterwards.
  void arm(std::uint32_t reasons) {
    own_.armed.store(reasons, std::memory_order_relaxed);
    full_fence();
  }

  void disarm() { own_.armed.store(0, std::memory_order_relaxed); }

  /// Copies into the peer's memory, unless it has closed the link and so may have reused that.
  void copy_to_peer(std::byte* to, const std::byte* from, std::size_t size,
                    std::uint64_t region_size);

  [[nodiscard]] bool peer_closed() const { return peer_.closed.load() != 0; }
  [[nodiscard]] bool peer_gone() const { return hung_up_ || peer_closed(); }

  /// Whether `buffer` lies in a segment that the peer has been sent, which this may do first.
  bool share(const Buffer& buffer) {
    return buffer.segment != nullptr && buffer.segment->shareable() && offer(*buffer.segment);
  }

  /// Where bytes of one of the peer's segments are; null if that is not mapped. The answer holds
  /// until the socket is next read.
  Buffer view(std::uint64_t segment, std::uint64_t offset, std::uint64_t size);
  std::byte* resolve(std::uint64_t segment, std::uint64_t offset, std::uint64_t size) {
    return view(segment, offset, size).data;
  }

  /// Why resolve() gave null.
  [[nodiscard]] const std::string& mapping_failure() const { return mapping_failure_; }

  void read_notes();

  /// Has the peer unmap the segments that have died here.
  void sweep();

  /// As those of Link.
  bool try_close() noexcept;
  bool close() noexcept;

 private:
  void ring_doorbell();
  bool offer(Segment& segment);
  void map(const SideMessage& note);

  Flags& own_;
  Flags& peer_;
  Descriptor socket_;
  PeerCopier copier_;
  bool hung_up_ = false;
  std::unordered_map<std::uint64_t, std::weak_ptr<Segment>> offered_;
  /// By the peer's id. Null where mapping failed.
  std::unordered_map<std::uint64_t, std::shared_ptr<Segment>> mapped_;
  std::string mapping_failure_ = "it was never sent";
  Time closing_deadline_ = never;
  bool peer_stuck_ = false;
};

/// The offset of `buffer` in its segment.
inline std::uint64_t segment_offset(const Buffer& buffer) {
  return static_cast<std::uint64_t>(buffer.data - buffer.segment->data());
}

}  // namespace pushmesh::shm

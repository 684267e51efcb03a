// The two ends of the one primitive: bytes delivered into memory that the receiver chose.
#pragma once

#include <cstdint>
#include <vector>

#include "base/immovable.h"
#include "engine/activity.h"
#include "memory/buffer.h"
#include "transport/link.h"

namespace pushmesh {

/// Buffers on their way into a peer's regions. Its owner advances when all have been handed to the
/// link, and when the link has stopped reading them.
class SendRequest : Immovable {
 public:
  explicit SendRequest(Task& owner) : owner_(owner) {}

  void clear() {
    pieces_.clear();
    next_ = 0;
    offset_ = 0;
    written_ = 0;
    paths_ = 0;
    needs_device_ = false;
  }

  /// `source` fits `target` from `offset` on. That is 0 for device memory that no link reaches.
  void add(const Buffer& source, const Region& target, std::uint64_t offset = 0) {
    if (source.size != 0) {
      pieces_.push_back({source, target, offset});
      needs_device_ = needs_device_ || source.device != nullptr || target.off_link != 0;
    }
  }

  /// A union of pushmesh_path.
  [[nodiscard]] std::uint32_t paths() const { return paths_; }
  [[nodiscard]] bool needs_device() const { return needs_device_; }
  [[nodiscard]] bool empty() const { return pieces_.empty(); }

  /// Bytes handed to the link. Once sending() is false, exactly so many will land.
  [[nodiscard]] std::uint64_t written() const { return written_; }
  [[nodiscard]] bool sending() const { return state_ == State::sending; }
  [[nodiscard]] bool holds_sources() const { return state_ != State::idle; }

 private:
  friend class DeviceSender;
  friend class Outbox;

  enum class State : std::uint8_t { idle, sending, draining };
  struct Piece {
    Buffer source;
    Region target;
    std::uint64_t offset;
  };

  /// Counts `size` more bytes of the current piece as written. Returns whether they were the last.
  bool step(std::uint64_t size) {
    written_ += size;
    offset_ += size;
    if (offset_ == pieces_[next_].source.size) {
      offset_ = 0;
      ++next_;
    }
    return next_ == pieces_.size();
  }

  Task& owner_;
  std::vector<Piece> pieces_;
  std::size_t next_ = 0;
  std::uint64_t offset_ = 0;
  std::uint64_t written_ = 0;
  std::uint64_t mark_ = 0;  ///< What Link::released() must reach.
  std::int32_t priority_ = 0;
  std::uint32_t paths_ = 0;
  bool needs_device_ = false;
  State state_ = State::idle;
};

/// Buffers that a peer may write to. Its owner advances whenever bytes land.
class RecvRequest : Immovable {
 public:
  explicit RecvRequest(Task& owner) : owner_(owner) {}

  [[nodiscard]] const std::vector<Region>& regions() const { return regions_; }
  [[nodiscard]] std::uint64_t landed() const { return landed_; }
  /// A union of pushmesh_path, until it is revoked.
  [[nodiscard]] std::uint32_t paths() const { return paths_; }

  /// Whether the peer could go on writing after revocation.
  [[nodiscard]] bool direct() const { return direct_; }

 private:
  friend class Peer;

  Task& owner_;
  std::vector<Region> regions_;
  std::uint64_t landed_ = 0;
  std::uint32_t paths_ = 0;
  bool direct_ = false;
};

}  // namespace pushmesh

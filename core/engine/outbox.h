#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <vector>

#include "engine/transfer.h"
#include "transport/link.h"

namespace pushmesh {

/// What waits for one link: frames in order, and after them transfers, chunk by chunk, by priority.
class Outbox {
 public:
  [[nodiscard]] bool has_frames() const { return !frames_.empty(); }
  [[nodiscard]] bool has_transfers() const { return !sending_.empty() || !draining_.empty(); }

  /// The memory that the waiting frames take.
  [[nodiscard]] std::size_t backlog() const { return backlog_; }
  /// All bytes that were ever written to the link.
  [[nodiscard]] std::uint64_t written() const { return written_; }

  void add(std::vector<std::byte> frame);
  void add(SendRequest& transfer, std::int32_t priority);

  /// Writes no more of `transfer`. The link may hold its sources a little longer.
  void stop(SendRequest& transfer);

  /// Each returns whether anything moved.
  bool flush_frames(Link& link);
  bool write_chunks(Link& link);
  bool collect_released(const Link& link);

  /// Forgets everything, for a link that has been closed. No owner is advanced.
  void clear();

 private:
  void end_sending(SendRequest& transfer);

  std::deque<std::vector<std::byte>> frames_;
  std::vector<SendRequest*> sending_;   ///< Highest priority first, then oldest first.
  std::vector<SendRequest*> draining_;  ///< Lowest mark first.
  std::size_t backlog_ = 0;
  std::uint64_t written_ = 0;
  std::uint64_t released_ = 0;
};

}  // namespace pushmesh

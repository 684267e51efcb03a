#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "transport/shm/copy.h"
#include "transport/shm/ring.h"
#include "transport/shm/side_channel.h"

namespace pushmesh::shm {

/// Below this, waiting to hear that the peer has finished with a source costs more than copying it.
inline constexpr std::size_t least_loan = std::size_t{32} << 10;

/// The sending half of a link. For each write it picks the way with the least copying.
class Sender {
 public:
  Sender(Direction& direction, SideChannel& channel)
      : direction_(direction), ring_(direction), channel_(channel) {}

  std::byte* begin_frame(std::size_t size) {
    std::byte* room = ring_.reserve(size);
    if (room == nullptr) [[unlikely]] {
      refuse();
    }
    return room;
  }

  void end_frame(std::size_t size) {
    ring_.publish(Kind::frame, size);
    channel_.wake_peer(on_record);
  }

  std::uint64_t write(const Buffer& source, const Region& target, std::uint64_t offset);

  [[nodiscard]] std::uint64_t released() const {
    return loans_begin_ == loans_end_ ? accepted_ : oldest_loan().accepted_before;
  }

  /// Whether anything depends on the peer's consuming more.
  [[nodiscard]] bool waiting() const { return refused_at_ || loans_begin_ != loans_end_; }

  /// Whether reclaim() would find something.
  bool can_reclaim();

  /// Takes back sources and room that the peer has finished with. Returns whether there were any.
  bool reclaim();

  /// Gives the pages of the stage back once it has been unused for a number of calls.
  void trim();

 private:
  /// A source that the peer reads until it has consumed the ring up to `record_end`.
  struct Loan {
    std::uint64_t record_end;
    std::uint64_t accepted_before;
  };
  static constexpr std::size_t max_loans = 8;

  // The ways to write. Each returns the bytes that it took.
  std::size_t stage(const Buffer& source, WriteRecord transfer);
  std::size_t lend(WriteRecord transfer);
  std::size_t place(const Buffer& source, const WriteRecord& transfer, std::byte* to);
  std::size_t place_together(const Buffer& source, WriteRecord transfer, std::byte* to);

  std::byte* post(Kind kind, const WriteRecord& transfer, bool wake = true);
  void add_loan(std::uint64_t record_end);
  [[nodiscard]] bool can_lend() const { return loans_end_ - loans_begin_ < max_loans; }
  [[nodiscard]] const Loan& oldest_loan() const { return loans_[loans_begin_ % max_loans]; }
  [[nodiscard]] bool loan_returned() const;
  [[nodiscard]] bool room_returned() const;
  void refuse();

  Direction& direction_;
  RingWriter ring_;
  SideChannel& channel_;
  std::optional<std::uint64_t> refused_at_;  ///< The peer's position when something was refused.
  std::uint64_t accepted_ = 0;
  std::uint64_t stage_head_ = 0;
  std::uint64_t stage_consumed_ = 0;
  std::uint64_t head_at_trim_ = 0;
  unsigned trims_left_ = 0;  ///< Until the stage counts as idle; 0 if it holds no pages.
  PeerCopier stage_copier_;
  std::uint64_t loans_begin_ = 0;
  std::uint64_t loans_end_ = 0;
  std::array<Loan, max_loans> loans_{};
};

}  // namespace pushmesh::shm

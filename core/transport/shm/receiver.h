#pragma once

#include <cstddef>

#include "transport/shm/ring.h"
#include "transport/shm/side_channel.h"

namespace pushmesh::shm {

/// The receiving half of a link.
class Receiver {
 public:
  Receiver(Direction& direction, SideChannel& channel)
      : direction_(direction), ring_(direction), channel_(channel) {}

  [[nodiscard]] bool has_record() const { return ring_.peek().payload != nullptr; }

  /// Handles a bounded number of records, and returns whether there were any.
  bool receive(LinkEvents& events) {
    const Record record = ring_.peek();
    if (record.payload == nullptr) {
      return false;
    }
    // The first frame is handed over with no more ado, since somebody may be waiting for just that.
    if (record.kind == Kind::frame) {
      deliver(record, events);
    }
    if (ring_.report_due() || ring_.peek().payload != nullptr) {
      receive_more(events);
    }
    return true;
  }

 private:
  void deliver(const Record& frame, LinkEvents& events) {
    if (frame.size == 0 || frame.size > max_frame) {
      fail_malformed("a frame has an impossible size");
    }
    events.on_frame({frame.payload, frame.size});
    ring_.pop(frame);
  }
  void receive_more(LinkEvents& events);
  std::size_t handle_transfer(const Record& record, LinkEvents& events);

  // Each returns the bytes that it accounts for.
  std::size_t copy_staged(const WriteRecord& transfer, std::byte* to);
  std::size_t copy_lent(const WriteRecord& transfer, std::byte* to);
  std::size_t copy_shared(const WriteRecord& transfer, std::byte* to, std::byte* counter);

  [[nodiscard]] bool loan_still_good() const;
  void report();

  Direction& direction_;
  RingReader ring_;
  SideChannel& channel_;
};

}  // namespace pushmesh::shm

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

  /// Handles a bounded number of records.
  void receive(LinkEvents& events);

 private:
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

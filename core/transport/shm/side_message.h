// What goes over a link's Unix socket, which keeps message boundaries.
#pragma once

#include <cstdint>
#include <memory>

#include "base/descriptor.h"
#include "memory/segment.h"

namespace pushmesh::shm {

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

}  // namespace pushmesh::shm

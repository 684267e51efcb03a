// The messages of Service::rma. A link has one *initiator*, the end that dialled, and one *target*.
// Numbers are varints, and text and notifications are sized.
//
//   hello       initiator > target  its name, host name, process id and Placement::host. It is the
//                                   first message.
//   request     initiator > target  the transfer's id, Flags, priority (signed), the two numbers of
//                                   its Packing, a count of pieces, and for each the change of key
//                                   (signed), the gap from the last one's end (signed) and its
//                                   size. Then the notification, and the bytes of an eager write.
//   grant       receiver > sender   the id, and the Regions for the next batch (pipeline.h).
//   rendezvous  target > initiator  the id of an eager read, which is to be granted after all.
//   abort       either way          the id. No more is to be written.
//   done        target > initiator  the id, a Code (u8), and then why it failed, or else the bytes
//                                   of an eager read.
//
// The target checks all pieces before it touches any, and answers each request with one `done`,
// once its own memory is quiet. If an eager transfer's memory is on its GPU, it goes on as for any
// other. A read's notification follows the read, as a write of nothing.
#pragma once

#include <cstddef>
#include <cstdint>

#include "engine/peer.h"

namespace pushmesh::rma {

enum class Message : std::uint8_t { hello, request, grant, rendezvous, abort, done };

enum Flags : std::uint8_t { writes = 1, eager = 2, notifies = 4 };

using TransferId = std::uint32_t;

/// The most pieces of one transfer, and of all that a link has under way.
inline constexpr std::size_t max_pieces = std::size_t{1} << 22;
/// The most requests that await their `done` on a link. Further ones wait at the initiator.
inline constexpr std::size_t max_requests = 256;
inline constexpr std::size_t max_notification = std::size_t{1} << 20;
/// The most bytes of notifications that those requests hold, so that no link fills a target's
/// inbox.
inline constexpr std::size_t max_held = 2 * max_notification;
inline constexpr std::size_t max_name = 255;
/// Bounds offsets and sizes, so that no sum of two overflows.
inline constexpr std::uint64_t max_extent = std::uint64_t{1} << 60;

/// Sends a message that has only an id.
inline void tell(Peer& peer, Message type, TransferId id) {
  peer.with_link([&](Link&) {
    peer.send(Service::rma, type, max_varint_size, [&](Writer& out) { out.varint(id); });
  });
}

}  // namespace pushmesh::rma

// The exchange protocol. Numbers are varints unless a type is given.
//
//   request  worker > server  id, flags (u8), priority (signed), tag, the offer used or 0, pushes,
//                             pulls, meta (sized);
//                             for each push: key, layout, carried (u8), and its bytes if carried;
//                             for each pull: key, layout, carried (u8), and a Region if not.
//   grant    server > worker  id, and a Region for each push that was not carried.
//   cancel   worker > server  id, push bytes written.
//   reply    server > worker  id, credit, offer, code (u8), pull bytes written; then a message
//                             (sized) and the loss behind it (engine/blame.h) if the code is not
//                             ok, else meta (sized), t2-t5 (u64) if traced, and for each pull its
//                             rows if short replies are allowed, and its bytes if carried.
//   credit   server > worker  credit.
//   decline  worker > server  the id of an offer.
//   recall   server > worker  the id of an offer, which the worker declines unless it has used it.
//
//   An offer is 0, or: id, exclusive (u8), requests seen, places; for each place: key, Region.
//
// Small tensors are carried in the message. A large push stays at the worker until the server has
// chosen where it goes; a large pull needs no such trip, since the request says where. Every
// request gets exactly one reply, which follows the last write and counts the bytes written, so the
// worker knows when its buffers are quiet whichever way the request ended.
//
// Between hosts the trip for a grant is worth saving, so a reply offers places for another request
// like the one that it answers. They stay set aside until the worker uses or declines the offer. An
// exclusive offer holds registered slots, which an earlier request might be waiting for: the worker
// declines it if it pushes any of its keys in another way, or has done so in a request that the
// server had not seen.
#pragma once

#include <cstdint>

#include "wire/codec.h"

namespace pushmesh::exchange {

enum class Message : std::uint8_t { request, grant, cancel, reply, credit, decline, recall };

inline constexpr std::uint8_t flag_allow_short = 1;
inline constexpr std::uint8_t flag_traced = 2;

inline constexpr std::uint64_t max_tensors = 65536;
inline constexpr std::uint64_t max_meta = std::uint64_t{16} << 20;
inline constexpr std::size_t max_offers = 1024;  ///< To one worker.
/// A server hands out no request of a worker that has yet to read more than this of its replies.
inline constexpr std::size_t max_unread_replies = std::size_t{64} << 20;

/// Room for all that a message holds besides its tensors, metadata and offer.
inline constexpr std::size_t fixed_bound = 10 * max_varint_size;

}  // namespace pushmesh::exchange

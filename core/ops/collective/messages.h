// The protocol of collectives, barriers, send and recv. Numbers are varints unless a type is given.
// A node names each of its operations by a ticket, and a status is as in engine/membership.h.
//
// The first kinds of message start with their sender's epoch; see epochs.h.
//
// Agreement, along the edges of a Butterfly; see negotiator.h. Each message goes on with a Subject.
// An offset says which call of that subject is meant, counted from the next that the edge carries.
//
//   summary  the Summary of the sender's block, for that next call.
//   failure  offset (signed), the cause (a status). With an offset of 0 it stands for the summary.
//   roll     offset, Kind (u8), and of the sender's block those that have yet to call, and those
//            that have joined (each a count and members). Only a call that has to wait has one.
//
// Others.
//
//   barrier     Scope (u8), and what barrier.h says. The epoch is 0 unless it is one of workers.
//   envelope    send > recv      group id (u64), tag, ticket, priority (signed), dtype and shape,
//                                whether the bytes follow (u8), and those.
//   regrouping  member > member  the loss that made it leave the epoch (a status).
//
// Work. From the agreement every party derives its own part of one plan. Each transfer in it
// starts with its receiver's grant, and is then a matter for transfer/rendezvous.h.
//
//   dispatch  member > server  the epoch, Membership::last_arrival(), the member's ticket, the
//                              group's id (u64) and runs (sized), the Summary of all.
//   grant     the receiver's ticket, the sender's, the transfer's number between the two, Region.
//   announce  the same from the sender, with an Announcement and the size in place of the Region.
//             A small term of an allreduce starts so instead, since it can then go straight to
//             a buffer that was granted during the last call; see transfer/preposted.h.
//   query     this side's ticket, the other's, 0. It goes to a party that gets no grant from this
//             side, and that may have failed before it knew the plan.
//   abort     this side's ticket, the other's or 0, the cause (a status). It goes to the parties
//             that this side has transfers left with, and answers a grant for no operation.
//   unknown   as an abort. It answers a query for no operation, which may have succeeded.
//   done      recv > send  the sender's ticket.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/status.h"
#include "engine/peer.h"

namespace pushmesh::collective {

using Ticket = std::uint32_t;

/// Tickets count up, and wrap.
struct IssuedBefore {
  bool operator()(Ticket first, Ticket second) const {
    return static_cast<std::int32_t>(first - second) < 0;
  }
};

enum class Message : std::uint8_t {
  summary,
  failure,
  roll,
  barrier,
  envelope,
  regrouping,
  // From here on, none starts with an epoch.
  dispatch,
  grant,
  announce,
  query,
  abort,
  unknown,
  done,
};

/// Bounds one worker's pending operations, and so what it can make its peers remember.
inline constexpr std::size_t max_pending = 16384;
/// Bounds the names that some members have given up and others have yet to call.
inline constexpr std::size_t max_abandoned = max_pending;
/// The bytes that one worker's unmatched envelopes may carry to one other. Further tensors stay
/// behind.
inline constexpr std::uint64_t max_posted = std::uint64_t{4} << 20;
inline constexpr std::size_t max_name = 4096;

inline Ticket read_ticket(Reader& in) { return static_cast<Ticket>(in.varint(UINT32_MAX)); }

/// What starts a transfer, or asks after an operation: a grant, an announcement or a query.
struct Grant {
  PeerRef from;
  Message type = Message::grant;
  Ticket theirs = 0;
  Ticket ours = 0;
  std::uint64_t number = 0;
  Region region;  ///< Of an announcement, just the size.
  Announcement announcement = 0;
};

struct Abort {
  Ticket sender = 0;
  Ticket receiver = 0;
  Status cause;
};

/// `grant` is from the point of view of the node that sends it: `ours` is its own ticket.
void send_grant(Peer& to, const Grant& grant);
Grant read_grant(Peer& from, Message type, Reader& in);

void send_abort(Peer& to, const Abort& abort, Message type = Message::abort);
Abort read_abort(Reader& in);
/// Throws if it is ok.
Status read_cause(Reader& in);

/// A count, and so many of the indices in a group of `members`.
void write_members(Writer& out, std::span<const int> list);
std::vector<int> read_members(Reader& in, int members);
inline std::size_t members_bound(std::span<const int> list) {
  return (list.size() + 1) * max_varint_size;
}

}  // namespace pushmesh::collective

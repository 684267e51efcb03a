// The protocol of collectives, send and recv. Numbers are varints unless a type is given.
//
// Agreement. A node names each of its operations by a ticket. Each member announces its call to the
// group's coordinators: all members of a small group, and the first of a larger one or of a Scope.
//
//   announce  to a coordinator    group id (u64), its ranks unless it is standing, name,
//                                 CallForm (u8). For a call or a join, its description, and if
//                                 it is given up already, the cause (a status). For a skip, how
//                                 many joins ahead of the member the calls are, and how many it
//                                 skips; see coordinator.h.
//   agreed    from a coordinator  the member's ticket, all descriptions.
//   done      from a coordinator  the member's ticket, and the result (sized) of an eager
//                                 collective; for a barrier of a Scope also its id and the epoch.
//             or recv > send      the sender's ticket, nothing (sized).
//   report    from a coordinator  the member's ticket, whom the coordinator waits for (sized).
//   dispatch  member > server     Membership::last_arrival(), the group's ranks, all descriptions.
//   envelope  send > recv         group id (u64), tag, description.
//
// Work. From the descriptions every party derives its own part of one plan. Each transfer in it
// starts with its receiver's grant, and is then a matter for transfer/rendezvous.h.
//
//   grant  the receiver's ticket, the sender's, the transfer's number between the two, Region.
//   abort  this side's ticket, the other's or 0, the cause (a status as in engine/membership.h).
//
// A party that fails sends abort to all others, so that they cancel their transfers too.
//
// Membership; see epochs.h.
//
//   regrouping  member > member  the epoch that it has left, the loss that made it (a status).
//   epoch       member > member  the epoch that it has entered.
#pragma once

#include <cstdint>
#include <string_view>

#include "base/status.h"
#include "engine/peer.h"
#include "ops/collective/group.h"

namespace pushmesh::collective {

using Ticket = std::uint32_t;

/// Tickets count up, and wrap.
struct IssuedBefore {
  bool operator()(Ticket first, Ticket second) const {
    return static_cast<std::int32_t>(first - second) < 0;
  }
};

enum class Message : std::uint8_t {
  announce,
  agreed,
  done,
  report,
  dispatch,
  envelope,
  grant,
  abort,
  regrouping,
  epoch,
};

enum class CallForm : std::uint8_t { call, join, skip };

/// Bounds one worker's pending operations, and so what it can make its peers remember.
inline constexpr std::size_t max_pending = 16384;
/// Bounds the names that some members have given up and others have yet to call.
inline constexpr std::size_t max_abandoned = max_pending;
/// The bytes that one worker's unmatched envelopes may carry to one other. Further tensors stay
/// behind.
inline constexpr std::uint64_t max_posted = std::uint64_t{4} << 20;
inline constexpr std::size_t max_name = 4096;

inline Ticket read_ticket(Reader& in) { return static_cast<Ticket>(in.varint(UINT32_MAX)); }

struct Grant {
  PeerRef from;
  Ticket theirs = 0;
  Ticket ours = 0;
  std::uint64_t number = 0;
  Region region;
};

struct Abort {
  Ticket sender = 0;
  Ticket receiver = 0;
  Status cause;
};

/// `grant` is from the point of view of the node that sends it: `ours` is its own ticket.
void send_grant(Peer& to, const Grant& grant);
Grant read_grant(Peer& from, Reader& in);

void send_abort(Peer& to, const Abort& abort);
Abort read_abort(Reader& in);

/// What every announcement starts with.
inline void write_announcement(Writer& out, const Group& group, std::string_view name,
                               CallForm what) {
  out.fixed(group.id);
  if (!group.standing()) {
    group.write_ranks(out);
  }
  out.sized(as_bytes(name));
  out.fixed(what);
}
void send_skip(Peer& to, const Group& group, std::string_view name, std::uint64_t joins_ahead,
               std::uint64_t count);

/// For `done` and `report`.
void send_note(Peer& to, Message type, Ticket ticket, Bytes contents);

}  // namespace pushmesh::collective

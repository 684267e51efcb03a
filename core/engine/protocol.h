#pragma once

#include <cstdint>

#include "base/immovable.h"
#include "cluster/roster.h"
#include "monitor/report.h"
#include "wire/codec.h"

namespace pushmesh {

class Peer;

/// Whom a message is for. The numbers are part of the wire format.
enum class Service : std::uint8_t { endpoint, barrier, exchange, collective, store, count };

/// One operation's logic at one node. It does no I/O and reads no clock: the context tells it what
/// happened, and it acts on peers. If a handler throws, that peer is treated as lost.
class Protocol : Immovable {
 public:
  virtual ~Protocol() = default;

  virtual void on_message(Peer& from, std::uint8_t type, Reader& body) = 0;

  /// The peer has gone. Its link is closed, and touches no buffer any more. If this runs out of
  /// memory, it is called again at the next poll, and must then do just what is left.
  virtual void on_departure(Peer& peer) = 0;

  /// A newcomer has the rank of a peer that has gone, or a spare one. It has a peer of its own,
  /// and nothing that was meant for its predecessor may reach it.
  virtual void on_arrival(Peer& /*peer*/) {}

  /// A worker has left its epoch. `why` is for those that wait for it.
  virtual void on_regrouping(const Status& /*why*/) {}

  /// This worker has entered an epoch. Other members may have done so already.
  virtual void on_epoch(const EpochMembers& /*members*/) {}

  /// The frames that had to wait for the link have been sent.
  virtual void on_room(Peer& /*peer*/) {}

  /// Called a few times a second.
  virtual void on_tick() {}

  /// Adds to the `pending` and `waits` of `report` what is no operation.
  virtual void add_waits(Time /*now*/, monitor::Report& /*report*/) const {}
};

}  // namespace pushmesh

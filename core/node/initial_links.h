// Which links a node makes before it is ready. All others are made when they are first needed.
#pragma once

#include <cstdint>
#include <vector>

#include "cluster/roster.h"

namespace pushmesh {

/// A job of up to so many nodes is small.
inline constexpr std::int32_t small_job = 16;

/// A worker with every node, and servers with the first server.
bool linked_in_small_job(NodeId a, NodeId b);

/// The peers whose links `self` waits for, in the roster that it was given. Each of two nodes that
/// start a job has the other among these, or neither does.
///
/// In a large job they are just enough to try each kind of route: the worker before and after it on
/// its host and on its rail, and one worker for each server. A newcomer is linked to a node only
/// when that knows of it. Two workers of a large job need no such proof before they share an epoch,
/// since the scheduler tells them in order.
std::vector<NodeId> initial_peers(const Roster& roster, NodeId self,
                                  std::int32_t small = small_job);

/// Of two such nodes that start a job, the worker dials the server, and otherwise the higher rank
/// the lower. A newcomer dials all.
bool dials_first(const Member& self, NodeId peer);

}  // namespace pushmesh

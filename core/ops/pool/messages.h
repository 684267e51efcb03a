// How a server leaves the pool. Neither message has a body.
//
//   draining  server > worker  Choose other servers from now on.
//   released  worker > server  No more will come from this worker: its `drain_grace` has passed,
//                              and all that it started before has been sent.
//
// A link keeps its order, so a server that every worker has released has seen its last request.
// The scheduler takes no part, and a server can drain without one.
#pragma once

#include <cstdint>

namespace pushmesh::pool {

enum class Message : std::uint8_t { draining, released };

}  // namespace pushmesh::pool

/** @file
 * What workers, servers and endpoints have in common.
 */
#ifndef PUSHMESH_NODE_H
#define PUSHMESH_NODE_H

#include <stdint.h>

#include "pushmesh/op.h"
#include "pushmesh/status.h"

#ifdef __cplusplus
extern "C" {
#endif

/** A worker, a server or an endpoint, borrowed from pushmesh_worker_node() or its like. */
typedef struct pushmesh_node pushmesh_node;

/** Who takes part in a barrier. */
enum pushmesh_scope {
  PUSHMESH_SCOPE_WORKERS = 1,
  PUSHMESH_SCOPE_SERVERS = 2,
  PUSHMESH_SCOPE_ALL = 3
};

/**
 * Waits until a started node has joined its job and made its first links. PUSHMESH_TIMEOUT means
 * only that `timeout` passed, and the wait can be repeated. Other errors are final:
 * PUSHMESH_PEER_LOST (nodes were missing at `join_timeout`), PUSHMESH_MISMATCH (the job refused
 * this node), PUSHMESH_UNAVAILABLE, PUSHMESH_INVALID_ARGUMENT, PUSHMESH_CLOSED.
 */
pushmesh_status pushmesh_node_wait_ready(pushmesh_node* node, double timeout,
                                         pushmesh_error** error);

/** Returns the node's role, or PUSHMESH_ROLE_NONE for NULL. */
pushmesh_role pushmesh_node_role(const pushmesh_node* node);

/** Returns the node's rank among those of its role in its team, or -1 until it is ready. */
int32_t pushmesh_node_rank(const pushmesh_node* node);

/**
 * Returns the number of workers' ranks in the node's team, or -1 until it is ready. It never
 * changes: lost workers count, and so does the room that `max_workers` leaves.
 */
int32_t pushmesh_node_num_workers(const pushmesh_node* node);

/** Returns the number of servers' ranks, in the same way; see pushmesh_worker_server_ranks(). */
int32_t pushmesh_node_num_servers(const pushmesh_node* node);

/**
 * Returns the static name of the transport that links `node` to a peer, such as "shm" or "tcp", or
 * NULL if the two have no link: the peer has gone, or they have not been linked yet. In a job of
 * over 16 nodes, most links are made when first used.
 */
const char* pushmesh_node_transport(pushmesh_node* node, pushmesh_role role, int32_t rank);

/** Switches timestamps on or off for a worker's later requests; see pushmesh_reply.trace. */
void pushmesh_node_set_tracing(pushmesh_node* node, int32_t enabled);

/**
 * Submits a barrier that ends when every node of `scope`, a pushmesh_scope that includes the
 * caller, has entered one. Barriers of one scope match in order; one that is cancelled or times out
 * is withdrawn. One of workers with pushmesh_op_options.group is a collective; see collective.h.
 * Errors: PUSHMESH_PEER_LOST if a member is gone, PUSHMESH_TIMEOUT, PUSHMESH_INVALID_ARGUMENT,
 * PUSHMESH_CLOSED.
 */
pushmesh_status pushmesh_node_barrier(pushmesh_node* node, int32_t scope,
                                      const pushmesh_op_options* options, pushmesh_op** op,
                                      pushmesh_error** error);

#ifdef __cplusplus
}
#endif

#endif

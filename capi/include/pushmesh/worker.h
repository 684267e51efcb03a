/** @file
 * Workers, and their side of an exchange.
 */
#ifndef PUSHMESH_WORKER_H
#define PUSHMESH_WORKER_H

#include <stdint.h>

#include "pushmesh/config.h"
#include "pushmesh/node.h"
#include "pushmesh/op.h"
#include "pushmesh/status.h"
#include "pushmesh/tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

/** A worker. */
typedef struct pushmesh_worker pushmesh_worker;

/**
 * One request to one server. Either list may be empty, and holds at most 65,536 tensors. Keys label
 * tensors for the server; NULL keys stand for 0, 1, 2 and so on.
 */
typedef struct pushmesh_exchange {
  int32_t server;              /**< The server's rank. */
  uint32_t reserved;           /**< Zero. */
  const pushmesh_tensor* push; /**< Tensors to send. */
  const uint64_t* push_keys;   /**< One key for each, or NULL. */
  uint64_t push_count;         /**< How many. */
  const pushmesh_tensor* pull; /**< Tensors that the reply fills, by position. */
  const uint64_t* pull_keys;   /**< One key for each, or NULL. */
  uint64_t pull_count;         /**< How many. */
  const void* meta;            /**< Bytes for the server's application. */
  uint64_t meta_size;          /**< At most 16 MiB. */
} pushmesh_exchange;

/** The indices of pushmesh_reply.trace. */
enum pushmesh_trace_point {
  PUSHMESH_TRACE_REQUEST_START = 0,      /**< Submitted. */
  PUSHMESH_TRACE_REQUEST_SENT = 1,       /**< Its last byte was handed to the link. */
  PUSHMESH_TRACE_REQUEST_RECEIVED = 2,   /**< Its last byte arrived; server's clock. */
  PUSHMESH_TRACE_REQUEST_DISPATCHED = 3, /**< Given to the application; server's clock. */
  PUSHMESH_TRACE_RESPONSE_START = 4,     /**< The application responded; server's clock. */
  PUSHMESH_TRACE_RESPONSE_SENT = 5,      /**< Its last byte was handed over; server's clock. */
  PUSHMESH_TRACE_RESPONSE_RECEIVED = 6,  /**< Its last byte arrived. */
  PUSHMESH_TRACE_RESPONSE_DISPATCHED = 7 /**< The whole operation ended. */
};

/** What one server answered. The library owns it; later releases append fields. */
typedef struct pushmesh_reply {
  int32_t server;      /**< The server's rank. */
  int32_t traced;      /**< 1 if `trace` is filled. */
  const void* meta;    /**< The reply's metadata. */
  uint64_t meta_size;  /**< Its size. */
  const int64_t* rows; /**< For each pull, how much of its first dimension was filled (0-d: 1). */
  uint64_t pull_count; /**< How many pulls there were. */
  uint64_t trace[8];   /**< pushmesh_clock_ns() at each pushmesh_trace_point. */
  uint32_t paths;      /**< A union of the pushmesh_path that this exchange took; 0 for no GPU. */
} pushmesh_reply;

/**
 * Creates a worker and waits until it is ready. With no scheduler named anywhere, it is a job of
 * one. The caller releases it. Errors: those of pushmesh_node_wait_ready().
 */
pushmesh_status pushmesh_worker_open(const pushmesh_config* config, pushmesh_worker** worker,
                                     pushmesh_error** error);

/**
 * Like pushmesh_worker_open(), but returns at once; pushmesh_node_wait_ready() does the waiting. So
 * start-up can be interrupted, and one thread can start several nodes of a job.
 */
pushmesh_status pushmesh_worker_start(const pushmesh_config* config, pushmesh_worker** worker,
                                      pushmesh_error** error);

/** Returns the worker as a node, valid as long as `worker`; NULL for NULL. */
pushmesh_node* pushmesh_worker_node(pushmesh_worker* worker);

/**
 * Submits `count` requests as one operation, which ends when all have been answered. The same push
 * tensors may go to several servers. After a failure the pull tensors' contents are undefined.
 * Errors: PUSHMESH_REMOTE_ERROR, PUSHMESH_MISMATCH, PUSHMESH_PEER_LOST, PUSHMESH_TIMEOUT,
 * PUSHMESH_OUT_OF_MEMORY, PUSHMESH_INVALID_ARGUMENT, PUSHMESH_CLOSED.
 */
pushmesh_status pushmesh_worker_push_pull(pushmesh_worker* worker,
                                          const pushmesh_exchange* exchanges, uint64_t count,
                                          const pushmesh_op_options* options, pushmesh_op** op,
                                          pushmesh_error** error);

/**
 * Returns the reply to exchange `index` of a push_pull that succeeded, valid until `op` is
 * released; NULL in any other case.
 */
const pushmesh_reply* pushmesh_op_reply(const pushmesh_op* op, uint64_t index);

/**
 * Writes the ranks of the live servers to `ranks`, ascending, and returns how many there are, of
 * which it writes no more than `capacity`. A server is live from its arrival until this worker has
 * lost it, or it drains or closes. It is 0 for NULL, and until the worker is ready.
 */
uint64_t pushmesh_worker_server_ranks(pushmesh_worker* worker, int32_t* ranks, uint64_t capacity);

/**
 * Returns a number that differs for each server that has had `rank`, and so tells a replacement
 * from its predecessor. It is 0 unless a server with that rank is live.
 */
uint64_t pushmesh_worker_server_incarnation(pushmesh_worker* worker, int32_t rank);

/**
 * Submits an operation that ends when the ranks of the live servers are not just `ranks`, which are
 * in any order. That may be at once, so no change is missed between two calls.
 * pushmesh_result.rows then lists them. It has no time-out unless `options` gives one. Errors:
 * PUSHMESH_PEER_LOST if the job has given this worker up, PUSHMESH_TIMEOUT,
 * PUSHMESH_INVALID_ARGUMENT, PUSHMESH_CLOSED.
 */
pushmesh_status pushmesh_worker_watch_servers(pushmesh_worker* worker, const int32_t* ranks,
                                              uint64_t count, const pushmesh_op_options* options,
                                              pushmesh_op** op, pushmesh_error** error);

/** Ends pending operations with PUSHMESH_CLOSED, and leaves the job. */
void pushmesh_worker_close(pushmesh_worker* worker);

/** Closes and frees `worker`. */
void pushmesh_worker_release(pushmesh_worker* worker);

#ifdef __cplusplus
}
#endif

#endif

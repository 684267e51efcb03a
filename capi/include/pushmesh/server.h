/** @file
 * Servers, and their side of an exchange.
 */
#ifndef PUSHMESH_SERVER_H
#define PUSHMESH_SERVER_H

#include <stdint.h>

#include "pushmesh/config.h"
#include "pushmesh/node.h"
#include "pushmesh/op.h"
#include "pushmesh/status.h"
#include "pushmesh/tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

/** A server. */
typedef struct pushmesh_server pushmesh_server;

/** A worker's request. Answer it once, with respond or fail, and release it. */
typedef struct pushmesh_request pushmesh_request;

/** The contents of a request. The library owns it; later releases append fields. */
typedef struct pushmesh_request_info {
  int32_t worker;   /**< The sender's rank. */
  int32_t priority; /**< Its pushmesh_op_options.priority. */
  uint64_t tag;     /**< Its pushmesh_op_options.tag. */
  /**
   * The pushed tensors: contiguous, writable, and unchanged until the request is released. One in a
   * registered buffer lasts only until the request is answered, and may be part of that answer. The
   * others are on the `receive_device` option's device. GPU work on them must have ended by then,
   * or come before an answer with PUSHMESH_OP_AFTER_STREAM.
   */
  const pushmesh_tensor* push;
  const uint64_t* push_keys;   /**< One key for each. */
  uint64_t push_count;         /**< How many. */
  const pushmesh_tensor* pull; /**< The dtypes and shapes that the worker expects; no data. */
  const uint64_t* pull_keys;   /**< One key for each. */
  uint64_t pull_count;         /**< How many. */
  const void* meta;            /**< The request's metadata. */
  uint64_t meta_size;          /**< Its size. */
  uint32_t flags;              /**< PUSHMESH_OP_ALLOW_SHORT, if the worker set it. */
} pushmesh_request_info;

/** Selects requests. Zero the struct and set `size`; later releases append fields. */
typedef struct pushmesh_receive_options {
  uint64_t size;       /**< sizeof(pushmesh_receive_options). */
  uint64_t tag;        /**< The tag to match, if `match_tag` is 1. */
  int32_t match_tag;   /**< 1 to take only requests with `tag`; others stay queued. */
  int32_t min_workers; /**< For a batch, how many workers suffice; 0 means all. */
  /**
   * For event loops: a queue of this server, or NULL. If the call times out, the queue is woken
   * once, as by pushmesh_queue_wake(), when another call might succeed.
   */
  pushmesh_queue* wake;
} pushmesh_receive_options;

/** Creates a server and waits until it is ready; otherwise as pushmesh_worker_open(). */
pushmesh_status pushmesh_server_open(const pushmesh_config* config, pushmesh_server** server,
                                     pushmesh_error** error);

/** Like pushmesh_server_open(), but returns at once; see pushmesh_worker_start(). */
pushmesh_status pushmesh_server_start(const pushmesh_config* config, pushmesh_server** server,
                                      pushmesh_error** error);

/** Returns the server as a node, valid as long as `server`; NULL for NULL. */
pushmesh_node* pushmesh_server_node(pushmesh_server* server);

/**
 * Takes the next request: highest priority first, and within a priority in each worker's order.
 * `options` may be NULL. The caller releases the request.
 *
 * Errors: PUSHMESH_FINISHED when every worker has gone or the server has drained,
 * PUSHMESH_PEER_LOST with the scheduler's role if the job has given this server up,
 * PUSHMESH_TIMEOUT, PUSHMESH_CLOSED. Three more are reported once each and leave the server usable:
 * PUSHMESH_PEER_LOST for a worker that went without closing, PUSHMESH_MISMATCH for a push that did
 * not fit its registered buffer, and PUSHMESH_OUT_OF_MEMORY for one beyond the `memory_limit`
 * option.
 */
pushmesh_status pushmesh_server_receive(pushmesh_server* server,
                                        const pushmesh_receive_options* options, double timeout,
                                        pushmesh_request** request, pushmesh_error** error);

/**
 * Waits until every worker that is still in the job, or `min_workers` of them, has a request ready,
 * and takes one from each that has, in rank order. `requests` must have room for one per worker of
 * the team. The caller releases each. A call that fails takes nothing. Errors: as
 * pushmesh_server_receive().
 */
pushmesh_status pushmesh_server_get_batch(pushmesh_server* server,
                                          const pushmesh_receive_options* options, double timeout,
                                          pushmesh_request** requests, uint64_t capacity,
                                          uint64_t* count, pushmesh_error** error);

/**
 * Cuts the contiguous `tensor` into `count` equal slots, and has pushes of `keys[i]` from
 * `workers[i]` land in slot i, those already queued included. A push must have the tensor's dtype
 * and may be smaller than its slot. It holds the slot until its request has been answered; the next
 * push waits. The memory is the library's until it is unregistered or the server is closed.
 * Errors: PUSHMESH_INVALID_ARGUMENT, also for a pair that has a slot already; PUSHMESH_CLOSED.
 */
pushmesh_status pushmesh_server_register_buffer(pushmesh_server* server,
                                                const pushmesh_tensor* tensor,
                                                const int32_t* workers, const uint64_t* keys,
                                                uint64_t count, pushmesh_error** error);

/**
 * Removes the slots that were cut from `tensor`. Errors: PUSHMESH_INVALID_ARGUMENT if it is not
 * registered, or if a request that has not been answered holds one of them; PUSHMESH_CLOSED;
 * PUSHMESH_TIMEOUT if a worker that was offered a slot has not given it back within the
 * `cancel_timeout` option. After an error the slots remain.
 */
pushmesh_status pushmesh_server_unregister_buffer(pushmesh_server* server,
                                                  const pushmesh_tensor* tensor,
                                                  pushmesh_error** error);

/**
 * Returns the nanoseconds for which the server has waited for stragglers: it had one worker's part
 * of an allreduce, or push to a synchronous table, and lacked another's. Overlapping waits of one
 * of those two kinds count once. It is 0 for NULL, and until the server is ready.
 */
uint64_t pushmesh_server_straggler_ns(pushmesh_server* server);

/**
 * Returns the nanoseconds that the server has spent adding parts of allreduces, and applying pushes
 * to tables. It is 0 for NULL, and until the server is ready.
 */
uint64_t pushmesh_server_summation_ns(pushmesh_server* server);

/**
 * Begins to leave the job without failing any request. It does not block, and may be repeated.
 * Workers take the server off their live servers at once. A worker that had chosen it already may
 * still send to it for the `drain_grace` option's time, and gets PUSHMESH_PEER_LOST after that.
 * Batches no longer wait for every worker. When all requests have been answered and no more can
 * come, receiving gives PUSHMESH_FINISHED; close the server then. Errors:
 * PUSHMESH_INVALID_ARGUMENT if it holds the only copy of a table's rows, PUSHMESH_CLOSED.
 */
pushmesh_status pushmesh_server_drain(pushmesh_server* server, pushmesh_error** error);

/** Leaves the job. Requests without an answer fail at their workers with PUSHMESH_PEER_LOST. */
void pushmesh_server_close(pushmesh_server* server);

/** Closes and frees `server`. */
void pushmesh_server_release(pushmesh_server* server);

/** Returns the request's contents, valid until it is released; NULL for NULL. */
const pushmesh_request_info* pushmesh_request_describe(const pushmesh_request* request);

/**
 * Submits the answer: one tensor for each pull, with its dtype and number of elements, or with
 * fewer whole rows if the worker allows short replies. The operation ends when `tensors` are free
 * again. The answer to a request that its worker has cancelled is dropped, with success.
 *
 * Errors: PUSHMESH_MISMATCH, which the worker gets too; PUSHMESH_INVALID_ARGUMENT, which leaves the
 * request as it was; PUSHMESH_PEER_LOST, PUSHMESH_TIMEOUT, PUSHMESH_CLOSED.
 */
pushmesh_status pushmesh_request_respond(pushmesh_request* request, const pushmesh_tensor* tensors,
                                         uint64_t count, const void* meta, uint64_t meta_size,
                                         const pushmesh_op_options* options, pushmesh_op** op,
                                         pushmesh_error** error);

/**
 * A server's loop in one call: answers `*request` as pushmesh_request_respond() does without
 * options, waits until `tensors` are free, releases the request, and then puts the next in
 * `*request` as pushmesh_server_receive() does with `options` and `timeout`. If `*request` is NULL
 * it only receives.
 *
 * `op` may be NULL. It is for callers that must not block for long: an answer that cannot end at
 * once is then handed out in `*op`, and the call succeeds with `*request` NULL, having received
 * nothing. Otherwise `*op` is NULL.
 *
 * Errors: those of the two functions. If `*request` is not NULL after one, it is the same request,
 * and has no answer. That is so if the arguments are refused.
 */
pushmesh_status pushmesh_server_respond_and_receive(
    pushmesh_server* server, pushmesh_request** request, const pushmesh_tensor* tensors,
    uint64_t count, const void* meta, uint64_t meta_size, const pushmesh_receive_options* options,
    double timeout, pushmesh_op** op, pushmesh_error** error);

/**
 * Answers with PUSHMESH_REMOTE_ERROR and `message`. It does not block, and succeeds even if the
 * worker is gone. If `message` is NULL, or quotes the error by which this server learnt of a loss,
 * the worker hears the same as for a request that is released without an answer.
 * Errors: PUSHMESH_INVALID_ARGUMENT if already answered, PUSHMESH_CLOSED.
 */
pushmesh_status pushmesh_request_fail(pushmesh_request* request, const char* message,
                                      pushmesh_error** error);

/**
 * Frees `request` and its tensors, after any answer in flight has ended. If it has no answer, its
 * worker gets PUSHMESH_REMOTE_ERROR, or PUSHMESH_PEER_LOST if this server has just been told of a
 * loss. That error names the lost node.
 */
void pushmesh_request_release(pushmesh_request* request);

#ifdef __cplusplus
}
#endif

#endif

/** @file
 * Collectives among workers, and send and receive between two.
 *
 * Every member of the group (pushmesh_op_options.group; by default all workers) calls a collective.
 * Calls with a `name` match by that name, in any order and from any thread; calls without one, and
 * repeated calls of one name, match in the order of submission. Ranks in arguments are always the
 * workers' own, and pieces are in the order of the group's list. A row is an index of the first
 * dimension; a 0-d tensor has one. An input and an output are the same memory only where stated.
 *
 * A collective that fails, times out or is cancelled on one member fails on all that have not
 * finished, also on those that call it later, and leaves its output undefined; the job stays
 * usable. Errors: PUSHMESH_MISMATCH if members disagree, with both values; PUSHMESH_PEER_LOST if
 * one is gone or closes without calling it; PUSHMESH_REMOTE_ERROR if one gave it up;
 * PUSHMESH_TIMEOUT, PUSHMESH_INVALID_ARGUMENT, PUSHMESH_OUT_OF_MEMORY, PUSHMESH_CLOSED.
 */
#ifndef PUSHMESH_COLLECTIVE_H
#define PUSHMESH_COLLECTIVE_H

#include <stdint.h>

#include "pushmesh/op.h"
#include "pushmesh/status.h"
#include "pushmesh/tensor.h"
#include "pushmesh/worker.h"

#ifdef __cplusplus
extern "C" {
#endif

/** The values of pushmesh_reduce_options.reduction. */
enum pushmesh_reduction {
  PUSHMESH_REDUCE_SUM = 0,
  PUSHMESH_REDUCE_MEAN = 1, /**< Divides by the group's size. Integers are rounded down. */
  PUSHMESH_REDUCE_MIN = 2,
  PUSHMESH_REDUCE_MAX = 3,
  PUSHMESH_REDUCE_PRODUCT = 4
};

/** The values of pushmesh_reduce_options.schedule. */
enum pushmesh_schedule {
  /** Small tensors by recursive doubling; others in parts, which servers and workers add. */
  PUSHMESH_SCHEDULE_AUTO = 0,
  /** Round a ring of the workers. Only for allreduce. */
  PUSHMESH_SCHEDULE_RING = 1
};

/** The values of pushmesh_reduce_options.compression. */
enum pushmesh_compression {
  PUSHMESH_COMPRESS_NONE = 0,
  PUSHMESH_COMPRESS_FLOAT16 = 1,
  PUSHMESH_COMPRESS_BFLOAT16 = 2
};

/**
 * How to reduce; NULL is a plain sum. Zero the struct and set `size`; later releases append fields.
 *
 * Integers, bool, float16, bfloat16, float32, float64, float8_e4m3fn and float8_e5m2 can be
 * reduced, and complex64 and complex128 summed and averaged. For one layout of the job the order of
 * addition is fixed, and all members get the same bits.
 */
typedef struct pushmesh_reduce_options {
  uint64_t size;     /**< sizeof(pushmesh_reduce_options). */
  int32_t reduction; /**< A pushmesh_reduction. */
  int32_t schedule;  /**< A pushmesh_schedule. */
  /**
   * A pushmesh_compression: the dtype in which an allreduce of float32 travels between hosts,
   * unless it is small, which is 8 KiB at most. Not with the ring.
   */
  int32_t compression;
  uint32_t flags;   /**< A union of pushmesh_reduce_flag. */
  double prescale;  /**< Multiplies each floating input, if its flag is set. */
  double postscale; /**< Multiplies a floating result, if its flag is set. */
} pushmesh_reduce_options;

/** The bits of pushmesh_reduce_options.flags. */
enum pushmesh_reduce_flag { PUSHMESH_REDUCE_PRESCALE = 1, PUSHMESH_REDUCE_POSTSCALE = 2 };

/** What an operation found out. The library owns it; later releases append fields. */
typedef struct pushmesh_result {
  /** For gather, allgather and alltoall without an output, the one that was allocated; else NULL.
   */
  const pushmesh_tensor* tensor;
  /**
   * For gather at its root, allgather and alltoall, the rows from each member; for recv, the rows;
   * for regroup, the members' ranks.
   */
  const int64_t* rows;
  uint64_t row_count; /**< How many entries `rows` has. */
  int32_t rank;       /**< For recv the sender, for join and regroup as they say; else -1. */
} pushmesh_result;

/** Stands for any sender in pushmesh_worker_recv(). */
enum { PUSHMESH_ANY_RANK = -1 };

/**
 * Describes a group of `count` different workers that includes the caller. It sends nothing:
 * members are in one group if they give the same ranks in the same order and the same `name`, which
 * may be NULL. The caller releases it. Errors: PUSHMESH_INVALID_ARGUMENT, PUSHMESH_CLOSED.
 */
pushmesh_status pushmesh_group_create(pushmesh_worker* worker, const int32_t* ranks, uint64_t count,
                                      const char* name, pushmesh_group** group,
                                      pushmesh_error** error);

/** Frees `group`. Operations that name it go on. */
void pushmesh_group_release(pushmesh_group* group);

/** Reduces `input` over the group into every `output`, which may be NULL or the same for in place.
 */
pushmesh_status pushmesh_worker_allreduce(pushmesh_worker* worker, const pushmesh_tensor* input,
                                          const pushmesh_tensor* output,
                                          const pushmesh_reduce_options* reduce,
                                          const pushmesh_op_options* options, pushmesh_op** op,
                                          pushmesh_error** error);

/** As allreduce, but only `root` gets the result. The others' `output` is ignored. */
pushmesh_status pushmesh_worker_reduce(pushmesh_worker* worker, const pushmesh_tensor* input,
                                       const pushmesh_tensor* output, int32_t root,
                                       const pushmesh_reduce_options* reduce,
                                       const pushmesh_op_options* options, pushmesh_op** op,
                                       pushmesh_error** error);

/**
 * Reduces `input`, and gives each member the next piece of the result, as large as its `output`.
 * The outputs may differ in size, and together have as many elements as one input.
 */
pushmesh_status pushmesh_worker_reduce_scatter(pushmesh_worker* worker,
                                               const pushmesh_tensor* input,
                                               const pushmesh_tensor* output,
                                               const pushmesh_reduce_options* reduce,
                                               const pushmesh_op_options* options, pushmesh_op** op,
                                               pushmesh_error** error);

/** Copies the `tensor` of `root` into those of the others. */
pushmesh_status pushmesh_worker_broadcast(pushmesh_worker* worker, const pushmesh_tensor* tensor,
                                          int32_t root, const pushmesh_op_options* options,
                                          pushmesh_op** op, pushmesh_error** error);

/**
 * Joins the members' inputs, whose numbers of rows may differ, in every `output`. That has exactly
 * as many elements, in any shape; `input` may be its own piece of it. If `output` is NULL the
 * library allocates it; see pushmesh_op_result().
 */
pushmesh_status pushmesh_worker_allgather(pushmesh_worker* worker, const pushmesh_tensor* input,
                                          const pushmesh_tensor* output,
                                          const pushmesh_op_options* options, pushmesh_op** op,
                                          pushmesh_error** error);

/** As allgather, but only `root` gets the result. The others' `output` is ignored. */
pushmesh_status pushmesh_worker_gather(pushmesh_worker* worker, const pushmesh_tensor* input,
                                       const pushmesh_tensor* output, int32_t root,
                                       const pushmesh_op_options* options, pushmesh_op** op,
                                       pushmesh_error** error);

/**
 * Gives each member the next piece of the `input` of `root`, as large as its `output`. The outputs
 * together have as many elements as the input. The others' `input` is ignored.
 */
pushmesh_status pushmesh_worker_scatter(pushmesh_worker* worker, const pushmesh_tensor* input,
                                        const pushmesh_tensor* output, int32_t root,
                                        const pushmesh_op_options* options, pushmesh_op** op,
                                        pushmesh_error** error);

/**
 * Sends member i the next `splits[i]` rows of `input`, or with no splits an equal share, and joins
 * what comes from all members in `output`, which is as for allgather. `split_count` is the group's
 * size, or 0.
 */
pushmesh_status pushmesh_worker_alltoall(pushmesh_worker* worker, const pushmesh_tensor* input,
                                         const pushmesh_tensor* output, const int64_t* splits,
                                         uint64_t split_count, const pushmesh_op_options* options,
                                         pushmesh_op** op, pushmesh_error** error);

/**
 * Says that the caller has run out of work, and ends when all members have. Meanwhile the others'
 * allreduce, reduce, broadcast and group barrier go on without it; a mean still divides by the
 * group's size. pushmesh_result.rank is the member that had called the most collectives, or the
 * last in the group of several such.
 */
pushmesh_status pushmesh_worker_join(pushmesh_worker* worker, const pushmesh_op_options* options,
                                     pushmesh_op** op, pushmesh_error** error);

/**
 * Agrees on a new membership: the workers that are left, and the newcomers that have called this
 * too. It ends when every member that lives has called it and they make at least `min_workers`.
 * Collectives with no group, and barriers of workers, are then among the new members, who keep
 * their ranks. pushmesh_result.rows lists the ranks, ascending, and pushmesh_result.rank is a
 * member of the longest standing, from which to broadcast state.
 *
 * The caller's pending collectives, sends and recvs fail with PUSHMESH_PEER_LOST, and so do those
 * of others that wait for the caller. Until a regroup has succeeded it can start no more; one that
 * timed out can be repeated. Exchanges go on, and a synchronous or bounded table then counts the
 * new members. Errors: PUSHMESH_PEER_LOST if the caller was left out or the scheduler is gone (an
 * elastic job waits `rejoin_timeout` for it), PUSHMESH_TIMEOUT, PUSHMESH_INVALID_ARGUMENT,
 * PUSHMESH_CLOSED.
 */
pushmesh_status pushmesh_worker_regroup(pushmesh_worker* worker, int32_t min_workers,
                                        const pushmesh_op_options* options, pushmesh_op** op,
                                        pushmesh_error** error);

/**
 * Sends `tensor` to another worker under pushmesh_op_options.tag, and ends when a recv has taken
 * it; so of two workers that send to each other, at least one must not block. Messages of one tag
 * and group keep their order. Errors: as for collectives; PUSHMESH_MISMATCH comes on both sides.
 */
pushmesh_status pushmesh_worker_send(pushmesh_worker* worker, const pushmesh_tensor* tensor,
                                     int32_t destination, const pushmesh_op_options* options,
                                     pushmesh_op** op, pushmesh_error** error);

/**
 * Receives a send with the same tag and group from `source`, or from PUSHMESH_ANY_RANK. It has the
 * dtype and number of elements of `tensor`, or fewer whole rows under PUSHMESH_OP_ALLOW_SHORT.
 */
pushmesh_status pushmesh_worker_recv(pushmesh_worker* worker, const pushmesh_tensor* tensor,
                                     int32_t source, const pushmesh_op_options* options,
                                     pushmesh_op** op, pushmesh_error** error);

/**
 * Returns the result of an operation of this header that succeeded, valid with its tensor until
 * `op` is released; NULL in any other case.
 */
const pushmesh_result* pushmesh_op_result(const pushmesh_op* op);

#ifdef __cplusplus
}
#endif

#endif

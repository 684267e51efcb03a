/** @file
 * The parameter store: named tables that live on the servers, which need no code for it.
 *
 * A table is keyed (rows of `width` elements under any 64-bit keys) or dense (`width` elements in
 * all). A worker's operations on one table take effect in the order of submission, whatever their
 * priority.
 *
 * Keys are a tensor of int64, uint64 or int32 of any shape, in any order and with repeats; a signed
 * key stands for its 64 bits. Values have the table's dtype and one row for each key: their last
 * dimension is `width`, unless that is 1. For a dense table keys are NULL, and values have `width`
 * elements in any shape.
 *
 * Cancelling an operation, or its time-out, frees its buffers at once and withdraws nothing that
 * was sent: such a push is still applied, and still counts. A server that refuses a request changes
 * nothing, and the error says if others have done their part.
 *
 * A table with two `copies` outlasts the loss of any one server: no operation fails, and each push
 * is applied once. A newcomer at that server's rank catches up while the table is in use.
 *
 * A table is lost with the last copy of any row, or when only some servers have taken a synchronous
 * step. Until it is restored or dropped, every operation on it and every save fails: with
 * PUSHMESH_PEER_LOST if a node went, and otherwise with PUSHMESH_MISMATCH.
 *
 * Errors of every operation: PUSHMESH_INVALID_ARGUMENT, also for a wrong width or dtype;
 * PUSHMESH_OUT_OF_MEMORY at a server's `memory_limit`; PUSHMESH_PEER_LOST, PUSHMESH_TIMEOUT,
 * PUSHMESH_CLOSED.
 */
#ifndef PUSHMESH_STORE_H
#define PUSHMESH_STORE_H

#include <stdint.h>

#include "pushmesh/op.h"
#include "pushmesh/status.h"
#include "pushmesh/tensor.h"
#include "pushmesh/worker.h"

#ifdef __cplusplus
extern "C" {
#endif

/** A worker's handle of a table. It stays valid after its worker is released. */
typedef struct pushmesh_table pushmesh_table;

/**
 * What a step does with the sum of the values pushed for a row. The optimizers need float32 or
 * float64, and follow torch.optim, with sparse gradients if the table is keyed. Weight decay, which
 * torch.optim refuses for those, then acts on the pushed rows only.
 */
enum pushmesh_update {
  PUSHMESH_UPDATE_ASSIGN = 0,  /**< No sum: the last value of the highest rank replaces the row. */
  PUSHMESH_UPDATE_ADD = 1,     /**< Adds it. */
  PUSHMESH_UPDATE_SGD = 2,     /**< SGD. Momentum also moves rows that the step leaves out. */
  PUSHMESH_UPDATE_ADAGRAD = 3, /**< Adagrad. */
  PUSHMESH_UPDATE_ADAM = 4     /**< Adam if the table is dense, SparseAdam if it is keyed. */
};

/**
 * How the pushes of different workers make steps. A table's workers are those that started the job,
 * and after pushmesh_worker_regroup() the members. Each regroup counts pushes anew, and a
 * synchronous step that lacks some fails with PUSHMESH_PEER_LOST.
 */
enum pushmesh_consistency {
  /** Each push is a step, taken on arrival. */
  PUSHMESH_CONSISTENCY_ASYNC = 0,
  /**
   * The n-th pushes of all workers are added in rank order, make one step, and end when it is
   * taken. They fail with PUSHMESH_PEER_LOST if a worker dies or closes without making its own.
   */
  PUSHMESH_CONSISTENCY_SYNC = 1,
  /**
   * As async, but a worker's n-th push ends only when every worker that has not closed has made
   * n - `staleness`. It ends with PUSHMESH_PEER_LOST if it waits for one that has died.
   */
  PUSHMESH_CONSISTENCY_BOUNDED = 2
};

/** The first value of an element. It depends on the seed, key and column, and on nothing else. */
enum pushmesh_initializer {
  PUSHMESH_INIT_CONSTANT = 0, /**< `init_mean`. */
  PUSHMESH_INIT_UNIFORM = 1,  /**< Within `init_scale` of `init_mean`. */
  PUSHMESH_INIT_NORMAL = 2    /**< Around `init_mean`, with standard deviation `init_scale`. */
};

/** The bits of pushmesh_table_options.flags. */
enum pushmesh_table_flag {
  PUSHMESH_TABLE_DENSE = 1,     /**< Dense, not keyed. */
  PUSHMESH_TABLE_MEAN = 2,      /**< A synchronous step divides its sum by its number of workers. */
  PUSHMESH_TABLE_MAXIMIZE = 4,  /**< Optimizers: `maximize`. */
  PUSHMESH_TABLE_NESTEROV = 8,  /**< SGD: `nesterov`. */
  PUSHMESH_TABLE_AMSGRAD = 16,  /**< Adam: `amsgrad`. */
  PUSHMESH_TABLE_DECOUPLED = 32 /**< Adam: decoupled weight decay, as in AdamW. */
};

/** The bits of pushmesh_table_options.stated. */
enum pushmesh_table_field {
  PUSHMESH_FIELD_WIDTH = 1,                  /**< `width`. */
  PUSHMESH_FIELD_DTYPE = 2,                  /**< `dtype`. */
  PUSHMESH_FIELD_UPDATE = 4,                 /**< `update`. */
  PUSHMESH_FIELD_CONSISTENCY = 8,            /**< `consistency`. */
  PUSHMESH_FIELD_STALENESS = 16,             /**< `staleness`. */
  PUSHMESH_FIELD_INITIALIZER = 32,           /**< `initializer`. */
  PUSHMESH_FIELD_SEED = 64,                  /**< `seed`. */
  PUSHMESH_FIELD_INIT_MEAN = 128,            /**< `init_mean`. */
  PUSHMESH_FIELD_INIT_SCALE = 256,           /**< `init_scale`. */
  PUSHMESH_FIELD_WEIGHT_DECAY = 512,         /**< `weight_decay`. */
  PUSHMESH_FIELD_MOMENTUM = 1024,            /**< `momentum`. */
  PUSHMESH_FIELD_DAMPENING = 2048,           /**< `dampening`. */
  PUSHMESH_FIELD_LEARNING_RATE_DECAY = 4096, /**< `learning_rate_decay`. */
  PUSHMESH_FIELD_INITIAL_ACCUMULATOR = 8192, /**< `initial_accumulator`. */
  PUSHMESH_FIELD_BETA1 = 16384,              /**< `beta1`. */
  PUSHMESH_FIELD_BETA2 = 32768,              /**< `beta2`. */
  PUSHMESH_FIELD_EPSILON = 65536,            /**< `epsilon`. */
  PUSHMESH_FIELD_COPIES = 131072             /**< `copies`. */
};

/**
 * Declares a table. Set `size`, call pushmesh_table_defaults(), then set `width` and whatever else
 * differs; later releases append fields. Numbers that the other fields give no use are ignored.
 *
 * A field or flag that has its default value counts as omitted, unless `stated` or `stated_flags`
 * has its bit. An omitted seed follows from the table's name. A restored table takes all that is
 * omitted from its snapshot, except for `copies`, which a snapshot does not record.
 */
typedef struct pushmesh_table_options {
  uint64_t size;        /**< sizeof(pushmesh_table_options). */
  uint64_t width;       /**< Elements in a row (up to 2^24), or in all of a dense table. */
  pushmesh_dtype dtype; /**< float32, float64, float16, bfloat16, int32 or int64. */
  uint32_t flags;       /**< A union of pushmesh_table_flag. */
  int32_t update;       /**< A pushmesh_update. */
  int32_t consistency;  /**< A pushmesh_consistency. */
  int32_t staleness;    /**< For bounded consistency; 0 or more. */
  int32_t initializer;  /**< A pushmesh_initializer; for integers, only the constant. */
  uint64_t seed;        /**< Of the initializer. Tables that state one seed start out alike. */
  double init_mean;     /**< See pushmesh_initializer. */
  double init_scale;    /**< See pushmesh_initializer. */
  double learning_rate; /**< Optimizers: `lr`, until pushmesh_table_set_learning_rate(). */
  double weight_decay;  /**< Optimizers. */
  double momentum;      /**< SGD. */
  double dampening;     /**< SGD. */
  double learning_rate_decay; /**< Adagrad: `lr_decay`. */
  double initial_accumulator; /**< Adagrad: `initial_accumulator_value`. */
  double beta1;               /**< Adam. */
  double beta2;               /**< Adam. */
  double epsilon;             /**< Adagrad and Adam: `eps`. */
  uint32_t stated;            /**< A union of pushmesh_table_field. */
  uint32_t stated_flags;      /**< A union of pushmesh_table_flag. */
  uint64_t copies;            /**< How many servers hold each row: 1 or 2. 0 stands for 1. */
} pushmesh_table_options;

/** A table's size and age. The library owns it; later releases append fields. */
typedef struct pushmesh_table_stats {
  uint64_t rows;               /**< Rows that were pushed or assigned; 0 if it is dense. */
  uint64_t bytes;              /**< The servers' memory for values, optimizer state and index. */
  uint64_t step;               /**< Steps that every server has taken, restored ones included. */
  const uint64_t* server_rows; /**< `rows`, by the rank of the server that they began on. */
  uint64_t server_count;       /**< How many servers the job started with. */
  uint64_t copies;             /**< The fewest up-to-date copies that any row has at present. */
} pushmesh_table_stats;

/**
 * Fills `options`, whose `size` is set, for an asynchronous keyed table of float32 zeros, with
 * `update`, which it states, torch.optim's defaults for that, and an `init_scale` of 1.
 * Errors: PUSHMESH_INVALID_ARGUMENT.
 */
pushmesh_status pushmesh_table_defaults(int32_t update, pushmesh_table_options* options,
                                        pushmesh_error** error);

/**
 * Submits the opening of the table `name` (1 to 255 bytes), which is created unless it exists. It
 * waits for no other worker. With a NULL `declaration` the table must exist, and is taken as it is.
 *
 * If the call succeeds, `table` receives a handle, which the caller releases. It can be used once
 * the operation has succeeded. Errors: PUSHMESH_MISMATCH if the table was declared otherwise, with
 * both values; PUSHMESH_INVALID_ARGUMENT, also if the job started with fewer servers than `copies`.
 */
pushmesh_status pushmesh_worker_open_table(pushmesh_worker* worker, const char* name,
                                           const pushmesh_table_options* declaration,
                                           pushmesh_table** table,
                                           const pushmesh_op_options* options, pushmesh_op** op,
                                           pushmesh_error** error);

/**
 * Returns the table's declaration, valid until `table` is released; NULL for NULL, and until the
 * opening has succeeded. Call it again after a restore, which may have changed the declaration.
 */
const pushmesh_table_options* pushmesh_table_describe(const pushmesh_table* table);

/**
 * Submits a push, which ends when its step has been taken. A worker with nothing for a synchronous
 * step pushes no keys. Errors: PUSHMESH_MISMATCH if the learning rates of one step differ.
 */
pushmesh_status pushmesh_table_push(pushmesh_table* table, const pushmesh_tensor* keys,
                                    const pushmesh_tensor* values,
                                    const pushmesh_op_options* options, pushmesh_op** op,
                                    pushmesh_error** error);

/** Submits a pull into `output`. A row that does not exist reads as its first values. */
pushmesh_status pushmesh_table_pull(pushmesh_table* table, const pushmesh_tensor* keys,
                                    const pushmesh_tensor* output,
                                    const pushmesh_op_options* options, pushmesh_op** op,
                                    pushmesh_error** error);

/**
 * Submits a push and then a pull, in one trip. `pull_keys` may be `push_keys` or others, such as
 * those of the next batch, and `output` may be the same memory as `values`.
 */
pushmesh_status pushmesh_table_push_pull(pushmesh_table* table, const pushmesh_tensor* push_keys,
                                         const pushmesh_tensor* values,
                                         const pushmesh_tensor* pull_keys,
                                         const pushmesh_tensor* output,
                                         const pushmesh_op_options* options, pushmesh_op** op,
                                         pushmesh_error** error);

/**
 * Submits values that replace the table's, whatever its update rule: pretrained weights, say. It is
 * no step, waits for no other worker, and leaves the optimizer's state alone.
 */
pushmesh_status pushmesh_table_assign(pushmesh_table* table, const pushmesh_tensor* keys,
                                      const pushmesh_tensor* values,
                                      const pushmesh_op_options* options, pushmesh_op** op,
                                      pushmesh_error** error);

/**
 * Sets the learning rate that later pushes through this handle carry. It sends nothing.
 * Errors: PUSHMESH_INVALID_ARGUMENT, also for a table without an optimizer.
 */
pushmesh_status pushmesh_table_set_learning_rate(pushmesh_table* table, double learning_rate,
                                                 pushmesh_error** error);

/**
 * Returns the learning rate that pushes through this handle carry: the declared one, then the last
 * that was set or restored. It is 0 for NULL, and for a table without an optimizer.
 */
double pushmesh_table_learning_rate(const pushmesh_table* table);

/**
 * Submits the notice that this worker will push no more, so that the others go on without it: for
 * a worker that has run out of data, or only reads. It may still pull and assign.
 */
pushmesh_status pushmesh_table_leave(pushmesh_table* table, const pushmesh_op_options* options,
                                     pushmesh_op** op, pushmesh_error** error);

/** Submits a query, whose answer pushmesh_op_table_stats() gives. */
pushmesh_status pushmesh_table_query(pushmesh_table* table, const pushmesh_op_options* options,
                                     pushmesh_op** op, pushmesh_error** error);

/** Returns the answer to a query that succeeded, valid until `op` is released; else NULL. */
const pushmesh_table_stats* pushmesh_op_table_stats(const pushmesh_op* op);

/** Frees the handle. The table stays on the servers, and operations on it go on. */
void pushmesh_table_release(pushmesh_table* table);

/**
 * Submits the removal of the table `name`, lost or not, from all servers. One worker calls it.
 * Operations that are pending on the table fail, and so do later ones through any worker's old
 * handles. The name can then be declared anew. It succeeds if there is no such table.
 */
pushmesh_status pushmesh_worker_drop_table(pushmesh_worker* worker, const char* name,
                                           const pushmesh_op_options* options, pushmesh_op** op,
                                           pushmesh_error** error);

/**
 * Submits a snapshot of all tables, with their optimizers' state. One worker calls it. It has every
 * push that had ended before, and any other either whole or not at all; pushes wait meanwhile. A
 * table's learning rate is that of its last step, unless this worker has set another since it last
 * pushed.
 *
 * It goes to the folder `name` in the servers' `snapshot_dir`, which they must share, and replaces
 * one of that name only when it is complete and on disk. A name has 1 to 255 bytes, no slash and no
 * leading dot. The save waits while another job saves or restores that name.
 *
 * Errors: PUSHMESH_UNAVAILABLE if it cannot be written; PUSHMESH_INVALID_ARGUMENT if the job has no
 * tables and the snapshot that it would replace has some.
 */
pushmesh_status pushmesh_worker_save_tables(pushmesh_worker* worker, const char* name,
                                            const pushmesh_op_options* options, pushmesh_op** op,
                                            pushmesh_error** error);

/**
 * Submits the restoring of the snapshot `name`, which any number of servers may have written. One
 * worker calls it, before or after tables are opened, while the others wait at a barrier.
 *
 * It replaces the rows, state, step and learning rate of each table in the snapshot, also for the
 * handles that any worker has open, and creates the tables that do not exist. What a declaration
 * omits is the snapshot's. What it states wins, but must agree with the snapshot on the width,
 * dtype, density, update rule and the state that this keeps. A table that is open cannot change its
 * dtype or density. No server changes anything until all have read and checked their part.
 *
 * Errors: PUSHMESH_INVALID_ARGUMENT if there is no such snapshot; PUSHMESH_MISMATCH if it is
 * truncated, altered, of a later format or at odds with a declaration; PUSHMESH_UNAVAILABLE if it
 * cannot be read.
 */
pushmesh_status pushmesh_worker_restore_tables(pushmesh_worker* worker, const char* name,
                                               const pushmesh_op_options* options, pushmesh_op** op,
                                               pushmesh_error** error);

#ifdef __cplusplus
}
#endif

#endif

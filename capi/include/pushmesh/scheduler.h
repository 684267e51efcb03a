/** @file
 * The scheduler, which introduces a job's nodes to each other and watches their health.
 */
#ifndef PUSHMESH_SCHEDULER_H
#define PUSHMESH_SCHEDULER_H

#include <stdint.h>

#include "pushmesh/config.h"
#include "pushmesh/status.h"

#ifdef __cplusplus
extern "C" {
#endif

/** A scheduler. It runs on a thread of its own. */
typedef struct pushmesh_scheduler pushmesh_scheduler;

/**
 * Starts a scheduler that listens at the `scheduler` option; port 0 picks a free one. It returns at
 * once, and the caller releases it. Errors: PUSHMESH_UNAVAILABLE if the port is taken,
 * PUSHMESH_INVALID_ARGUMENT.
 */
pushmesh_status pushmesh_scheduler_open(const pushmesh_config* config,
                                        pushmesh_scheduler** scheduler, pushmesh_error** error);

/** Returns the "host:port" to give to nodes, valid until release; NULL for NULL. */
const char* pushmesh_scheduler_address(const pushmesh_scheduler* scheduler);

/**
 * Waits until the job has assembled and all its nodes have gone. PUSHMESH_TIMEOUT means only that
 * `timeout` passed. Errors: PUSHMESH_PEER_LOST if a node never came or went without closing,
 * PUSHMESH_CLOSED.
 */
pushmesh_status pushmesh_scheduler_wait(pushmesh_scheduler* scheduler, double timeout,
                                        pushmesh_error** error);

/** Stops the scheduler. A job that has assembled goes on without it. */
void pushmesh_scheduler_close(pushmesh_scheduler* scheduler);

/** Closes and frees `scheduler`. */
void pushmesh_scheduler_release(pushmesh_scheduler* scheduler);

/**
 * Watches a running job for `seconds`, from 0 to 86,400, and describes it as `pushmesh status`
 * does: as JSON (docs/reference/monitoring.md), or for people if `as_text` is not 0. The options
 * `scheduler` and `token` name the job, of which the caller need not be a part. Unless `timeline`
 * is NULL or empty, that time's operations are written to this file, for Perfetto. A node that does
 * not answer adds a second at most. The caller frees `report` with pushmesh_string_release().
 * Errors: PUSHMESH_PEER_LOST if the scheduler is silent for 5 s or goes, PUSHMESH_MISMATCH for a
 * wrong token, PUSHMESH_UNAVAILABLE, PUSHMESH_INVALID_ARGUMENT.
 */
pushmesh_status pushmesh_job_report(const pushmesh_config* config, double seconds,
                                    const char* timeline, int32_t as_text, char** report,
                                    pushmesh_error** error);

#ifdef __cplusplus
}
#endif

#endif

/** @file
 * Status codes, roles and error objects.
 */
#ifndef PUSHMESH_STATUS_H
#define PUSHMESH_STATUS_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/** The outcome of a call: one of pushmesh_status_code. Later releases may add codes. */
typedef int32_t pushmesh_status;

/** The values of pushmesh_status. */
enum pushmesh_status_code {
  PUSHMESH_OK = 0,
  PUSHMESH_INVALID_ARGUMENT = 1, /**< The call was refused and changed nothing. */
  PUSHMESH_TIMEOUT = 2,          /**< A deadline passed. */
  PUSHMESH_PEER_LOST = 3,        /**< A node that the call needs died, froze or left. */
  PUSHMESH_MISMATCH = 4,         /**< Two nodes disagree; the message has both values. */
  PUSHMESH_REMOTE_ERROR = 5,     /**< A server's application failed or dropped the request. */
  PUSHMESH_CLOSED = 6,           /**< The handle is closed, or was inherited through fork. */
  PUSHMESH_CANCELLED = 7,        /**< The operation was cancelled. */
  PUSHMESH_FINISHED = 8,         /**< No more requests will come to this server. */
  PUSHMESH_OUT_OF_MEMORY = 9,    /**< Memory, or a stated limit on it, ran out. */
  PUSHMESH_UNAVAILABLE = 10,     /**< The system lacks or refused a port, device or resource. */
  PUSHMESH_INTERNAL = 11         /**< A defect in the library. */
};

/** What a node does in its job: one of pushmesh_role_code. */
typedef int32_t pushmesh_role;

/** The values of pushmesh_role. */
enum pushmesh_role_code {
  PUSHMESH_ROLE_NONE = 0,
  PUSHMESH_ROLE_WORKER = 1,
  PUSHMESH_ROLE_SERVER = 2,
  PUSHMESH_ROLE_SCHEDULER = 3,
  PUSHMESH_ROLE_ENDPOINT = 4 /**< It is in no job, and has no rank. */
};

/** A failure: its code, its message and the peer that it concerns. Immutable. */
typedef struct pushmesh_error pushmesh_error;

/** Returns a static name such as "peer lost", or "unknown". */
const char* pushmesh_status_name(pushmesh_status status);

/** Returns a static name such as "worker", or "none". */
const char* pushmesh_role_name(pushmesh_role role);

/** Returns the status that came with `error`; PUSHMESH_OK for NULL. */
pushmesh_status pushmesh_error_code(const pushmesh_error* error);

/** Returns the cause in words, valid until `error` is released; "" for NULL. */
const char* pushmesh_error_message(const pushmesh_error* error);

/** Returns the role of the peer that `error` concerns, or PUSHMESH_ROLE_NONE. */
pushmesh_role pushmesh_error_peer_role(const pushmesh_error* error);

/** Returns the rank of the peer that `error` concerns, or -1. */
int32_t pushmesh_error_peer_rank(const pushmesh_error* error);

/** Frees `error`. */
void pushmesh_error_release(pushmesh_error* error);

#ifdef __cplusplus
}
#endif

#endif

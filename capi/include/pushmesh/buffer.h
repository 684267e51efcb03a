/** @file
 * Memory that travels fastest.
 */
#ifndef PUSHMESH_BUFFER_H
#define PUSHMESH_BUFFER_H

#include <stdint.h>

#include "pushmesh/node.h"
#include "pushmesh/status.h"
#include "pushmesh/tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

/**
 * Memory that a node's peers on the same host can map, so that a tensor anywhere inside it moves in
 * one copy, which sender and receiver share. A forked child shares it too.
 */
typedef struct pushmesh_buffer pushmesh_buffer;

/**
 * Allocates `bytes` zeroed bytes on `device`, aligned to 256. For PUSHMESH_DEVICE_CUDA_HOST
 * the id names a GPU whose context may be used to pin them. The caller releases the buffer.
 * Errors: PUSHMESH_OUT_OF_MEMORY, PUSHMESH_INVALID_ARGUMENT for a device that does not exist,
 * PUSHMESH_UNAVAILABLE without CUDA, PUSHMESH_CLOSED.
 */
pushmesh_status pushmesh_node_alloc(pushmesh_node* node, uint64_t bytes, pushmesh_device device,
                                    pushmesh_buffer** buffer, pushmesh_error** error);

/** Returns the buffer's first byte, or NULL for NULL. */
void* pushmesh_buffer_data(const pushmesh_buffer* buffer);

/** Returns the size that was asked for, or 0 for NULL. */
uint64_t pushmesh_buffer_size(const pushmesh_buffer* buffer);

/**
 * Frees `buffer`, which no operation or registration may still be using. Neither may queued GPU
 * work, except after pushmesh_stream_record_use().
 */
void pushmesh_buffer_release(pushmesh_buffer* buffer);

#ifdef __cplusplus
}
#endif

#endif

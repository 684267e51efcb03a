#pragma once

#include <functional>

#include "cuda/primary_context.h"

namespace pushmesh::cuda {

/// Call it before there is anything to dispose of: once the process is exiting, it is too late.
void prepare_disposal();

/// Has `pending` run soon, in `context`, on a thread of its own. Freeing, unpinning and unmapping
/// can wait for the whole device, where a stream may be waiting for the caller. Once the process is
/// exiting, or in a forked child, it is never run.
void dispose(const PrimaryContext& context, std::function<void()> pending) noexcept;

}  // namespace pushmesh::cuda

// What the rest of the library asks of CUDA. It needs none of CUDA's headers, and in a build
// without them everything here is refused as unavailable.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/clock.h"
#include "memory/memory.h"
#include "pushmesh/op.h"

namespace pushmesh::cuda {

/// A node's memory. It loads the driver if there is one, but leaves it uninitialized until a device
/// is used, since a process cannot use CUDA after a fork from one that has.
Memory make_memory();

struct Report {
  bool built = false;
  bool available = false;
  std::vector<std::string> details;
};

/// It initializes the driver, and creates no context.
Report report();

// The rest is as in pushmesh/stream.h.

/// Met when the work that is now queued on `stream` has ended.
std::shared_ptr<StartCondition> mark(const pushmesh_stream& stream);
/// Later work on `stream` waits for as long as the result lives.
std::shared_ptr<void> hold(const pushmesh_stream& stream);

void record_use(const pushmesh_stream& stream, const void* data);
void* map_pinned(void* host, std::int32_t device);
void write_flag(const pushmesh_stream& stream, void* flag, const void* sequence);
void wait_flag(const pushmesh_stream& stream, const void* flag, const void* sequence,
               Duration timeout);
void increment(const pushmesh_stream& stream, void* sequence);

}  // namespace pushmesh::cuda

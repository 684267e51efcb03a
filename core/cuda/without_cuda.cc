// For a build that did not find the CUDA Toolkit.
#include "cuda/support.h"

namespace pushmesh::cuda {
namespace {

constexpr const char* reason =
    "this build has no CUDA support; build it again where the CUDA Toolkit's nvcc is on PATH";

[[noreturn]] void refuse() { fail(Code::unavailable, "{}", reason); }

}  // namespace

Memory make_memory() { return Memory(nullptr, {Code::unavailable, reason}); }
Report report() { return {.details = {reason}}; }

std::shared_ptr<StartCondition> mark(const pushmesh_stream& /*stream*/) { refuse(); }
std::shared_ptr<void> hold(const pushmesh_stream& /*stream*/) { refuse(); }
void record_use(const pushmesh_stream& /*stream*/, const void* /*data*/) { refuse(); }
void* map_pinned(void* /*host*/, std::int32_t /*device*/) { refuse(); }
void write_flag(const pushmesh_stream& /*stream*/, void* /*flag*/, const void* /*sequence*/) {
  refuse();
}
void wait_flag(const pushmesh_stream& /*stream*/, const void* /*flag*/, const void* /*sequence*/,
               Duration /*timeout*/) {
  refuse();
}
void increment(const pushmesh_stream& /*stream*/, void* /*sequence*/) { refuse(); }

}  // namespace pushmesh::cuda

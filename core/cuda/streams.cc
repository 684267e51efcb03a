// Orders the application's streams with our work, without stopping the host.
#include <atomic>
#include <bit>

#include "base/process.h"
#include "cuda/primary_context.h"
#include "cuda/support.h"

namespace pushmesh::cuda {
namespace {

/// A caller's stream, checked, with its context current.
class Stream : Immovable {
 public:
  explicit Stream(const pushmesh_stream& given)
      : context(PrimaryContext::in_use(given.device)),
        handle(std::bit_cast<CUstream>(given.handle)),
        scope_(context) {
    if (given.reserved != 0) {
      fail(Code::invalid_argument, "pushmesh_stream.reserved must be 0");
    }
    CUcontext owner = nullptr;
    check(driver().cuStreamGetCtx(handle, &owner), "use the CUDA stream");
    if (owner != context.handle()) {
      fail(Code::invalid_argument, "stream {:#x} is not in the primary context of CUDA device {}",
           given.handle, given.device);
    }
  }

  void refuse_capture() const {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    const CUresult result = driver().cuStreamIsCapturing(handle, &status);
    if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT || status != CU_STREAM_CAPTURE_STATUS_NONE) {
      fail(Code::invalid_argument,
           "the CUDA stream is being captured, and a graph cannot replay an operation; capture "
           "write_flag and wait_flag instead, and submit it from a thread that watches the flag");
    }
    check(result, "use the CUDA stream");
  }

  void launch(Kernel kernel, FlagLaunch argument) const {
    check(context.launch(kernel, handle, &argument, 1), "queue work on the CUDA stream");
  }

  /// Where the stream's device sees a flag.
  [[nodiscard]] std::int64_t* word(const void* address, const char* name) const {
    const Allocation allocation = allocation_at(address);
    if (allocation.memory_type == 0 || address_of(address) % sizeof(std::int64_t) != 0) {
      fail(Code::invalid_argument, "`{}` ({}) is not an aligned int64 in device or pinned memory",
           name, address);
    }
    if (allocation.on_device() && allocation.managed == 0 && allocation.device != context.index()) {
      fail(Code::invalid_argument, "`{}` is on CUDA device {}, but the stream is on device {}",
           name, allocation.device, context.index());
    }
    return static_cast<std::int64_t*>(const_cast<void*>(address));
  }

  PrimaryContext& context;
  CUstream handle;

 private:
  PrimaryContext::Scope scope_;
};

class Mark final : public StartCondition {
 public:
  explicit Mark(const Stream& stream) : context_(stream.context) {
    check(context_.record(stream.handle, event_), "use the CUDA stream");
  }
  ~Mark() override { context_.give_back(event_); }

  bool met() override {
    const PrimaryContext::Scope scope(context_);
    const CUresult result = driver().cuEventQuery(event_);
    if (result != CUDA_ERROR_NOT_READY) {
      check(result, "go on after the work on its CUDA stream");
    }
    return result == CUDA_SUCCESS;
  }

 private:
  PrimaryContext& context_;
  CUevent event_ = nullptr;
};

/// The wait is the stream's own, and takes no multiprocessor.
class Hold : Immovable {
 public:
  explicit Hold(PrimaryContext& context) : context_(context), latch_(context.take_latch()) {}

  ~Hold() {
    // A forked child shares the page, and must not let its parent's stream go.
    if (!fork_guard_.inherited()) {
      std::atomic_ref(*latch_.host).store(opening_, std::memory_order_release);
      // At once: a stream that has yet to look is content with any later value.
      context_.give_back(latch_);
    }
  }

  void apply(CUstream stream) const {
    check(driver().cuStreamWaitValue32(stream, latch_.device, opening_, CU_STREAM_WAIT_VALUE_GEQ),
          "hold the CUDA stream");
  }

 private:
  ForkGuard fork_guard_;
  PrimaryContext& context_;
  PrimaryContext::Latch latch_;
  std::uint32_t opening_ = std::atomic_ref(*latch_.host).load() + 1;
};

}  // namespace

std::shared_ptr<StartCondition> mark(const pushmesh_stream& stream) {
  const Stream checked(stream);
  checked.refuse_capture();
  return std::make_shared<Mark>(checked);
}

std::shared_ptr<void> hold(const pushmesh_stream& stream) {
  const Stream checked(stream);
  checked.refuse_capture();
  auto held = std::make_shared<Hold>(checked.context);
  held->apply(checked.handle);
  return held;
}

void* map_pinned(void* host, std::int32_t device) {
  find_device(device);
  if (allocation_at(host).memory_type != CU_MEMORYTYPE_HOST) {
    fail(Code::invalid_argument, "{} is not pinned host memory", host);
  }
  const PrimaryContext::Scope scope(PrimaryContext::of(device));
  CUdeviceptr address = 0;
  check(driver().cuMemHostGetDevicePointer(&address, host, 0), "map pinned memory");
  return to_pointer(address);
}

void write_flag(const pushmesh_stream& stream, void* flag, const void* sequence) {
  const Stream checked(stream);
  checked.launch(Kernel::write_flag,
                 {checked.word(flag, "flag"), checked.word(sequence, "sequence")});
}

void wait_flag(const pushmesh_stream& stream, const void* flag, const void* sequence,
               Duration timeout) {
  const Stream checked(stream);
  checked.launch(Kernel::wait_flag, {checked.word(flag, "flag"), checked.word(sequence, "sequence"),
                                     static_cast<std::uint64_t>(timeout.count())});
}

void increment(const pushmesh_stream& stream, void* sequence) {
  const Stream checked(stream);
  checked.launch(Kernel::increment, {.sequence = checked.word(sequence, "sequence")});
}

}  // namespace pushmesh::cuda

#include "cuda/primary_context.h"

#include <algorithm>
#include <map>

// kernels.cu, compiled.
extern "C" const unsigned char pushmesh_kernel_image[];

namespace pushmesh::cuda {
namespace {

constexpr std::array kernel_names{"pushmesh_combine", "pushmesh_repack", "pushmesh_write_flag",
                                  "pushmesh_wait_flag", "pushmesh_increment"};
constexpr unsigned block_size = 256;
/// Half of what a multiprocessor holds, so that the application's kernels keep running.
constexpr std::uint64_t blocks_per_multiprocessor = 4;

struct PrimaryContexts {
  std::mutex mutex;
  std::map<std::int32_t, std::unique_ptr<PrimaryContext>> by_index;
};

PrimaryContexts& contexts() {
  static auto* const all = new PrimaryContexts;
  return *all;
}

}  // namespace

PrimaryContext& PrimaryContext::of(std::int32_t index) {
  const std::scoped_lock lock(contexts().mutex);
  auto& all = contexts().by_index;
  auto found = all.find(index);
  if (found == all.end()) {
    found = all.emplace(index, std::unique_ptr<PrimaryContext>(new PrimaryContext(index))).first;
  }
  return *found->second;
}

PrimaryContext& PrimaryContext::in_use(std::int32_t index) {
  {
    const std::scoped_lock lock(contexts().mutex);
    if (const auto found = contexts().by_index.find(index); found != contexts().by_index.end()) {
      return *found->second;
    }
  }
  unsigned flags = 0;
  int active = 0;
  check(driver().cuDevicePrimaryCtxGetState(find_device(index), &flags, &active),
        "look at a CUDA device");
  if (active == 0) {
    fail(Code::invalid_argument, "this process has not used CUDA device {}; is it the right one?",
         index);
  }
  return of(index);
}

PrimaryContext::PrimaryContext(std::int32_t index)
    : index_(index),
      device_(find_device(index)),
      most_blocks_(blocks_per_multiprocessor *
                   std::max(1, attribute(device_, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT))) {
  check(driver().cuDevicePrimaryCtxRetain(&handle_, device_),
        fmt::format("use CUDA device {}", index));
  // All at once: loading a kernel can wait for the whole device, which by then may wait for us.
  const Scope scope(*this);
  const std::string action = fmt::format(
      "load Pushmesh's kernels, which need compute capability 7.5 and a driver for CUDA {}, on "
      "device {}",
      CUDA_VERSION / 1000, index);
  CUmodule module = nullptr;
  check(driver().cuModuleLoadData(&module, pushmesh_kernel_image), action);
  for (std::size_t kernel = 0; kernel < kernels_.size(); ++kernel) {
    check(driver().cuModuleGetFunction(&kernels_[kernel], module, kernel_names[kernel]), action);
  }
}

PrimaryContext::Scope::Scope(const PrimaryContext& context)
    : pushed_(driver().cuCtxPushCurrent(context.handle_) == CUDA_SUCCESS) {
  driver().cuThreadExchangeStreamCaptureMode(&mode_);
}

PrimaryContext::Scope::~Scope() {
  driver().cuThreadExchangeStreamCaptureMode(&mode_);
  if (CUcontext popped = nullptr; pushed_) {
    driver().cuCtxPopCurrent(&popped);
  }
}

CUresult PrimaryContext::record(CUstream stream, CUevent& event) {
  {
    const std::scoped_lock lock(mutex_);
    if (events_.empty()) {
      events_.reserve(++event_count_);
      if (const CUresult result = driver().cuEventCreate(&event, CU_EVENT_DISABLE_TIMING);
          result != CUDA_SUCCESS) {
        return result;
      }
    } else {
      event = events_.back();
      events_.pop_back();
    }
  }
  const CUresult result = driver().cuEventRecord(event, stream);
  if (result != CUDA_SUCCESS) {
    give_back(std::exchange(event, nullptr));
  }
  return result;
}

void PrimaryContext::give_back(CUevent event) noexcept {
  const std::scoped_lock lock(mutex_);
  events_.push_back(event);
}

PrimaryContext::Latch PrimaryContext::take_latch() {
  const std::scoped_lock lock(mutex_);
  if (latches_.empty()) {
    constexpr std::size_t count = 1024;
    constexpr std::size_t size = count * sizeof(std::uint32_t);
    latches_.reserve(latches_.capacity() + count);
    // Our own page: at exit the driver may have freed its memory before a latch is opened.
    const std::shared_ptr<Segment>& page = latch_pages_.emplace_back(Segment::create(size));
    CUdeviceptr mapped = 0;
    check(driver().cuMemHostRegister(page->data(), size, CU_MEMHOSTREGISTER_DEVICEMAP),
          "pin memory");
    check(driver().cuMemHostGetDevicePointer(&mapped, page->data(), 0), "map pinned memory");
    auto* words = reinterpret_cast<std::uint32_t*>(page->data());
    for (std::size_t at = 0; at < count; ++at) {
      latches_.push_back({words + at, mapped + at * sizeof(std::uint32_t)});
    }
  }
  const Latch latch = latches_.back();
  latches_.pop_back();
  return latch;
}

void PrimaryContext::give_back(const Latch& latch) noexcept {
  const std::scoped_lock lock(mutex_);
  latches_.push_back(latch);
}

CUresult PrimaryContext::launch(Kernel kernel, CUstream stream, void* argument,
                                std::uint64_t count) const {
  const auto blocks = static_cast<unsigned>(
      std::clamp<std::uint64_t>((count + block_size - 1) / block_size, 1, most_blocks_));
  return driver().cuLaunchKernel(kernels_[static_cast<std::size_t>(kernel)], blocks, 1, 1,
                                 count == 1 ? 1 : block_size, 1, 1, 0, stream, &argument, nullptr);
}

}  // namespace pushmesh::cuda

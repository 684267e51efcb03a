// Finds the GPU that a tensor is on.
#include <array>

#include "cuda/gpu.h"
#include "cuda/support.h"

namespace pushmesh::cuda {
namespace {

class Gpus final : public Devices {
 public:
  Gpu& open(std::int32_t index) override {
    auto found = gpus_.find(index);
    if (found == gpus_.end()) {
      opened_.reserve(gpus_.size() + 1);
      found = gpus_.emplace(index, std::make_unique<Gpu>(PrimaryContext::of(index))).first;
      opened_.push_back(found->second.get());
    }
    if (const Status& failure = found->second->failure(); !failure.ok()) {
      throw Error(failure);
    }
    return *found->second;
  }

  [[nodiscard]] std::span<DeviceMemory* const> opened() const override { return opened_; }

  /// The address is checked first, so that a wrong device gets no context.
  Buffer locate(std::int32_t index, std::byte* data, std::uint64_t size) override {
    if (!gpus_.contains(index)) {
      find_device(index);
    }
    const Allocation allocation = allocation_at(data);
    const void* address = data;
    if (!allocation.on_device()) {
      fail(Code::invalid_argument, "it is marked as on CUDA device {}, but {} is {}", index,
           address,
           allocation.memory_type == CU_MEMORYTYPE_HOST ? "pinned host memory"
                                                        : "host memory, or has been freed");
    }
    if (allocation.device != index && allocation.managed == 0) {
      fail(Code::invalid_argument, "it is marked as on CUDA device {}, but {} is on device {}",
           index, address, allocation.device);
    }
    if (allocation.exportable != 0 ? address_of(data) + size > allocation.start + allocation.size
                                   : !allocation_at(data + size - 1).on_device()) {
      fail(Code::invalid_argument, "its {} bytes at {} run past the end of their allocation", size,
           address);
    }
    Gpu& gpu = open(index);
    return {data, size, gpu.segment_of(allocation), &gpu};
  }

  void check_on_host(const std::byte* data) override {
    unsigned type = 0;
    CUpointer_attribute name = CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
    void* value = &type;
    if (driver_.cuPointerGetAttributes(1, &name, &value, address_of(data)) != CUDA_SUCCESS ||
        type != CU_MEMORYTYPE_DEVICE) {
      return;
    }
    if (const Allocation allocation = allocation_at(data); allocation.managed == 0) {
      fail(Code::invalid_argument, "it is marked as on the CPU, but {} is on CUDA device {}",
           static_cast<const void*>(data), allocation.device);
    }
  }

 private:
  const Driver& driver_ = driver();
  std::map<std::int32_t, std::unique_ptr<Gpu>> gpus_;
  std::vector<DeviceMemory*> opened_;
};

std::string describe_device(std::int32_t index) {
  const CUdevice device = find_device(index);
  std::array<char, 256> name{};
  std::size_t bytes = 0;
  check(driver().cuDeviceGetName(name.data(), name.size() - 1, device), "name a CUDA device");
  check(driver().cuDeviceTotalMem(&bytes, device), "look at a CUDA device");
  const bool dma_buf = attribute(device, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) != 0;
  const bool rdma = attribute(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED) != 0;
  return fmt::format("Device {} is {}: compute capability {}.{}, {} MiB, {}.", index, name.data(),
                     attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
                     attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR), bytes >> 20,
                     dma_buf ? "GPUDirect RDMA by dma-buf"
                     : rdma  ? "GPUDirect RDMA if nvidia-peermem is loaded"
                             : "no GPUDirect RDMA");
}

std::string version_name(int version) {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

}  // namespace

Memory make_memory() {
  try {
    return Memory(std::make_shared<Gpus>());
  } catch (const Error& error) {
    return Memory(nullptr, error.status());
  }
}

Report report() {
  Report found{.built = true,
               .details = {fmt::format("Built with CUDA {}.", version_name(CUDA_VERSION))}};
  try {
    int version = 0;
    check(driver().cuDriverGetVersion(&version), "read the driver's version");
    found.details.push_back(fmt::format("The driver is for CUDA {}.", version_name(version)));
    for (std::int32_t index = 0, count = device_count(); index < count; ++index) {
      found.details.push_back(describe_device(index));
      found.available = true;
    }
  } catch (const Error& error) {
    found.details.push_back(fmt::format("No GPU can be used: {}.", error.what()));
  }
  return found;
}

}  // namespace pushmesh::cuda

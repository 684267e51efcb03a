#include "bench/payload.h"

#include <unistd.h>

#include "bench/gpu.h"
#include "bench/pattern.h"

namespace pushmesh::cli {
namespace {

constexpr pushmesh_device cpu_device = {PUSHMESH_DEVICE_CPU, 0};
constexpr std::size_t page = 4096;

std::uint64_t number_of(NodeId id) {
  return (2 * static_cast<std::uint64_t>(id.rank)) + (id.role == PUSHMESH_ROLE_SERVER ? 1 : 0);
}

}  // namespace

Payload::Payload(pushmesh_node* node, std::uint64_t size, bool alloc,
                 std::optional<std::int32_t> gpu)
    : size_(static_cast<std::int64_t>(size)), gpu_(size != 0 ? gpu : std::nullopt) {
  if (size == 0) {
    return;
  }
  require_memory(static_cast<double>(size));
  if (gpu) {
    buffer_ =
        make<Buffer>(pushmesh_node_alloc, node, size, pushmesh_device{PUSHMESH_DEVICE_CUDA, *gpu});
  } else if (alloc) {
    buffer_ = make<Buffer>(pushmesh_node_alloc, node, size, cpu_device);
    data_ = static_cast<std::uint8_t*>(pushmesh_buffer_data(buffer_.get()));
    return;
  }
  ordinary_.reset(std::aligned_alloc(page, (size + page - 1) / page * page));
  if (!ordinary_) {
    throw Failure(fmt::format("cannot allocate {} bytes", size));
  }
  data_ = static_cast<std::uint8_t*>(ordinary_.get());
}

pushmesh_tensor Payload::tensor() const {
  pushmesh_tensor tensor = byte_tensor(data_, &size_);
  if (gpu_) {
    tensor.data = pushmesh_buffer_data(buffer_.get());
    tensor.device = {PUSHMESH_DEVICE_CUDA, *gpu_};
  }
  return tensor;
}

void Payload::upload() {
  if (gpu_) {
    copy_with_gpu(*gpu_, tensor().data, data_, size_);
  }
}

Payload& Payload::download() {
  if (gpu_) {
    copy_with_gpu(*gpu_, data_, tensor().data, size_);
  }
  return *this;
}

std::vector<std::uint8_t> contents_of(const pushmesh_tensor& tensor) {
  const auto* first = static_cast<const std::uint8_t*>(tensor.data) + tensor.byte_offset;
  if (tensor.device.type != PUSHMESH_DEVICE_CUDA || size_of(tensor) == 0) {
    return {first, first + size_of(tensor)};
  }
  std::vector<std::uint8_t> bytes(size_of(tensor));
  copy_with_gpu(tensor.device.id, bytes.data(), first, bytes.size());
  return bytes;
}

void Payload::fill(std::uint64_t pass, NodeId sender) {
  pattern_fill(data_, size_, pass, number_of(sender));
  upload();
}

pushmesh_tensor vector_of(pushmesh_dtype dtype, void* data, const std::int64_t* count) {
  return {.data = data, .device = cpu_device, .ndim = 1, .dtype = dtype, .shape = count};
}

pushmesh_tensor byte_tensor(void* data, const std::int64_t* size) {
  return vector_of({PUSHMESH_DTYPE_UINT, 8, 1}, data, size);
}

void check_payload(const void* data, std::uint64_t size, std::uint64_t pass, NodeId sender) {
  const auto* bytes = static_cast<const std::uint8_t*>(data);
  const std::uint64_t offset = pattern_check(bytes, size, pass, number_of(sender));
  if (offset != size) {
    throw Failure(fmt::format("wrong data from {}: byte {} of {} is {:#04x}, not {:#04x}",
                              to_string(sender), offset, size, bytes[offset],
                              pattern_byte(pass, number_of(sender), offset)));
  }
}

void require_memory(double bytes) {
  constexpr double gibibyte = 1 << 30;
  const double installed =
      static_cast<double>(sysconf(_SC_PHYS_PAGES)) * static_cast<double>(sysconf(_SC_PAGESIZE));
  if (bytes > installed) {
    throw Failure(fmt::format("these sizes need {:.1f} GiB of memory, and this host has {:.1f} GiB",
                              bytes / gibibyte, installed / gibibyte));
  }
}

}  // namespace pushmesh::cli

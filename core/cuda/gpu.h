#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>

#include "cuda/primary_context.h"
#include "memory/device_memory.h"

namespace pushmesh::cuda {

/// One node's use of one GPU. Copies run on its copy engines.
class Gpu final : public DeviceMemory {
 public:
  explicit Gpu(PrimaryContext& context);
  ~Gpu() override;

  /// The segment for an allocation on this device, which lasts until that is freed; null for one
  /// that can be neither shared nor registered.
  Segment* segment_of(const Allocation& allocation);

  DeviceWork copy(const Buffer& to, const Buffer& from) override;
  DeviceWork zero(const Buffer& buffer) override;
  DeviceWork pack(const Tensor& tensor, std::byte* packed) override;
  DeviceWork unpack(const std::byte* packed, const Tensor& tensor, std::uint64_t rows) override;
  DeviceWork combine(const Combination& work) override;

  std::optional<DeviceHandle> share(const Segment& segment) override;
  std::shared_ptr<std::byte> open(const DeviceHandle& handle) override;
  std::shared_ptr<void> pin(const std::shared_ptr<Segment>& segment) override;
  Descriptor offer_to_card(const Segment& segment) override;
  void flush_card_writes() override;
  void maintain() override;

 private:
  /// Each has a stream, so that they overlap.
  enum class StreamKind : std::uint8_t { to_host, from_host, between_devices, kernels, count };

  struct Borrowed {
    unsigned long long id;
    std::shared_ptr<Segment> segment;
  };

  bool collect(Ticket ticket) override;
  /// Runs `enqueue(CUstream)`, which returns a CUresult.
  template <typename Enqueue>
  DeviceWork start(StreamKind kind, const Enqueue& enqueue);
  void note(CUresult result);

  PrimaryContext& context_;
  bool must_flush_;
  std::array<CUstream, static_cast<std::size_t>(StreamKind::count)> streams_{};
  std::map<CUdeviceptr, Borrowed> borrowed_;  ///< By first address; they do not overlap.
};

}  // namespace pushmesh::cuda

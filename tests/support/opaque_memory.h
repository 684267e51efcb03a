#pragma once

#include <cstdint>
#include <functional>
#include <map>

#include "memory/device_memory.h"

namespace pushmesh {

/// One device, for simulations. The host faults if it touches its memory, and work happens only
/// after it has been asked about several times, so a missing copy or a missing wait shows.
class OpaqueMemory final : public DeviceMemory, public Devices {
 public:
  static constexpr pushmesh_device name{PUSHMESH_DEVICE_CUDA, 0};

  OpaqueMemory();

  /// Where a test can see the bytes at a device address.
  static std::byte* peek(const std::byte* device);

  DeviceWork copy(const Buffer& to, const Buffer& from) override;
  DeviceWork zero(const Buffer& buffer) override;
  DeviceWork pack(const Tensor& tensor, std::byte* packed) override;
  DeviceWork unpack(const std::byte* packed, const Tensor& tensor, std::uint64_t rows) override;
  DeviceWork combine(const Combination& work) override;

  using DeviceMemory::open;
  DeviceMemory& open(std::int32_t /*index*/) override { return *this; }
  [[nodiscard]] std::span<DeviceMemory* const> opened() const override { return {&self_, 1}; }
  Buffer locate(std::int32_t /*index*/, std::byte* data, std::uint64_t size) override {
    return {data, size, nullptr, this};
  }
  void check_on_host(const std::byte* /*data*/) override {}

  bool full = false;     ///< It has no further segment to give.
  int combinations = 0;  ///< How many it has been asked for.
  bool faulty = false;   ///< Work ends without having been done, and the device fails.

 private:
  DeviceWork defer(std::function<void()> work);
  bool collect(Ticket ticket) override;

  DeviceMemory* self_ = this;
  std::map<Ticket, std::function<void()>> pending_;
  Ticket last_ = 0;
  unsigned questions_ = 0;
};

}  // namespace pushmesh

// Memory that the host cannot touch, and the device that works on it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>

#include "base/descriptor.h"
#include "base/status.h"
#include "memory/heap.h"
#include "memory/tensor.h"

namespace pushmesh {

struct Combination;
class DeviceWork;

/// Lets another node of this host open a segment of device memory. It travels as it is.
struct DeviceHandle {
  std::array<std::byte, 64> opaque{};
  std::uint64_t process = 0;
  std::uint64_t address = 0;
  std::uint64_t size = 0;
};

/// One node's use of one device, under the node's lock.
///
/// Work starts now and ends later, in any order, and waits for nothing of the application's. It
/// does not throw: a device that fails stays failed, and its work ends once that has been reported.
class DeviceMemory : Immovable {
 public:
  using Ticket = std::uint64_t;

  /// The most terms that combine() takes.
  static constexpr std::size_t max_terms = 128;

  virtual ~DeviceMemory() = default;

  [[nodiscard]] pushmesh_device device() const { return device_; }
  [[nodiscard]] Heap& heap() const { return *heap_; }
  /// Shareable host memory that the device copies to and from at full speed.
  [[nodiscard]] Heap& pinned_heap() const { return *pinned_heap_; }

  /// Either side may be host memory, or that of another device.
  virtual DeviceWork copy(const Buffer& to, const Buffer& from) = 0;
  virtual DeviceWork zero(const Buffer& buffer) = 0;
  /// These three are as in kernels/, with all their memory on this device.
  virtual DeviceWork pack(const Tensor& tensor, std::byte* packed) = 0;
  virtual DeviceWork unpack(const std::byte* packed, const Tensor& tensor, std::uint64_t rows) = 0;
  virtual DeviceWork combine(const Combination& work) = 0;

  // Short cuts, any of which a device may lack.

  virtual std::optional<DeviceHandle> share(const Segment& /*segment*/) { return {}; }
  /// A peer's segment as this device sees it, or null.
  virtual std::shared_ptr<std::byte> open(const DeviceHandle& /*handle*/) { return nullptr; }
  /// Keeps host memory alive and within reach of this device's copies; null if it cannot.
  virtual std::shared_ptr<void> pin(const std::shared_ptr<Segment>& /*segment*/) { return nullptr; }
  /// Readies a segment for a network card, and gives its dma-buf if there is such a thing.
  virtual Descriptor offer_to_card(const Segment& /*segment*/) { return {}; }
  /// Makes what a card has written visible to work that is queued already.
  virtual void flush_card_writes() {}
  /// Forgets the application's allocations that have been freed.
  virtual void maintain() {}

  [[nodiscard]] const Status& failure() const { return failure_; }
  /// True once after a failure. The caller ends all that depends on the device.
  bool report_failure() { return !failure_.ok() && !std::exchange(reported_, true); }

 protected:
  DeviceMemory(pushmesh_device device, Heap::Source own, Heap::Source pinned)
      : device_(device),
        heap_(std::make_shared<Heap>(std::move(own), this)),
        pinned_heap_(std::make_shared<Heap>(std::move(pinned), nullptr)) {}

  void set_failure(Status cause) {
    if (failure_.ok()) {
      failure_ = std::move(cause);
    }
  }

 private:
  friend class DeviceWork;

  /// Whether the work has ended, well or badly, without waiting. If it has, the ticket is void.
  virtual bool collect(Ticket ticket) = 0;

  pushmesh_device device_;
  std::shared_ptr<Heap> heap_;
  std::shared_ptr<Heap> pinned_heap_;
  Status failure_;
  bool reported_ = false;
};

/// A copy or a kernel that has been started, or nothing.
class [[nodiscard]] DeviceWork {
 public:
  DeviceWork() = default;
  DeviceWork(DeviceMemory& device, DeviceMemory::Ticket ticket)
      : device_(&device), ticket_(ticket) {}

  /// Failed work seems to go on until the failure has been reported, so that nobody uses its bytes.
  bool running() { return device_ != nullptr && !poll(); }

  /// Whether it no longer touches memory, though it may have failed.
  bool ended() {
    collected_ = collected_ || device_ == nullptr || device_->collect(ticket_);
    return collected_;
  }

 private:
  bool poll() {
    if (ended() && (device_->failure_.ok() || device_->reported_)) {
      device_ = nullptr;
    }
    return device_ == nullptr;
  }

  DeviceMemory* device_ = nullptr;
  DeviceMemory::Ticket ticket_ = 0;
  bool collected_ = false;
};

/// For buffers of which at least one is on a device.
inline DeviceWork start_copy(const Buffer& to, const Buffer& from) {
  return (from.device != nullptr ? from.device : to.device)->copy(to, from);
}

/// All the devices that one node can use.
class Devices : Immovable {
 public:
  virtual ~Devices() = default;

  /// Starts to use device `index`, unless it is in use. Throws if it cannot be had.
  virtual DeviceMemory& open(std::int32_t index) = 0;
  [[nodiscard]] virtual std::span<DeviceMemory* const> opened() const = 0;

  /// Describes bytes that are said to be on device `index`. Throws if they are not.
  virtual Buffer locate(std::int32_t index, std::byte* data, std::uint64_t size) = 0;
  /// Throws if `data` is on a device.
  virtual void check_on_host(const std::byte* data) = 0;
};

/// Work of the application's that an operation must not overtake.
class StartCondition : Immovable {
 public:
  virtual ~StartCondition() = default;
  /// It does not block. Throws if the work has failed.
  virtual bool met() = 0;
};

}  // namespace pushmesh

#include "transport/rdma/registrar.h"

#include <cerrno>

#include "memory/device_memory.h"
#include "memory/segment.h"
#include "transport/rdma/protocol.h"

namespace pushmesh::rdma {
namespace {

/// Locked memory may come free, but asking for it with every piece would double the cost of a copy.
constexpr Duration pause_after_refusal = std::chrono::milliseconds(100);

/// What a segment keeps for a device. One node uses it, under its lock.
struct Attachment {
  std::shared_ptr<Device> device;  ///< Its address is the key, and so must not be reused.
  Registration registration;
  Access access = Access::source;
  Time retry_at;
};

Attachment& attachment_of(Segment& segment, Device& device) {
  auto* kept = static_cast<Attachment*>(segment.attachment(&device));
  if (kept == nullptr) {
    auto created = std::make_shared<Attachment>(Attachment{.device = device.shared_from_this()});
    kept = created.get();
    segment.attach(&device, std::move(created));
  }
  return *kept;
}

}  // namespace

Registration Registrar::attempt(Device& device, std::byte* data, std::uint64_t size,
                                Access access) {
  Registration registration = device.register_memory(data, size, access);
  if (registration) {
    ++counters_.registrations;
  } else {
    hub_.note_refusal(device, size, errno);
  }
  return registration;
}

Registration Registrar::of_segment(Device& device, Segment& segment, Access access) {
  Attachment* kept = &attachment_of(segment, device);
  // Peers get no access to a segment until part of it is a destination.
  if (kept->registration && kept->access >= access) {
    return kept->registration;
  }
  if (Clock::now() < kept->retry_at) {
    return nullptr;
  }
  kept->registration.reset();  // Two would count twice against the limit.
  kept->registration = attempt(device, segment.data(), segment.size(), access);
  kept->access = access;
  kept->retry_at = kept->registration ? Time{} : deadline_in(pause_after_refusal);
  return kept->registration;
}

bool Registrar::reaches(const Buffer& buffer) {
  for (std::size_t rail = 0; buffer.segment != nullptr && rail < devices_.size(); ++rail) {
    Segment& segment = *buffer.segment;
    Device& device = *devices_[rail];
    Attachment& kept = attachment_of(segment, device);
    if (kept.retry_at != never) {
      // With all access at once, since nothing could be copied instead if more were refused later.
      kept.access = Access::destination;
      kept.retry_at = never;
      const Descriptor dma_buf = buffer.device->offer_to_card(segment);
      kept.registration =
          device.register_memory(segment.data(), segment.size(), kept.access, dma_buf.get());
      if (kept.registration) {
        ++counters_.registrations;
      } else {
        hub_.note_gpu_refusal(device, errno);
      }
    }
    if (!kept.registration) {
      return false;
    }
  }
  return buffer.segment != nullptr;
}

Registration Registrar::find(std::size_t rail, const Buffer& buffer, Access access) {
  Device& device = *devices_[rail];
  if (buffer.segment != nullptr) {
    if (Registration kept = of_segment(device, *buffer.segment, access)) {
      return kept;
    }
  }
  if (buffer.size < least_worthwhile ||
      (buffer.size >= refused_size_ && Clock::now() < retry_at_)) {
    return nullptr;
  }
  Registration own = attempt(device, buffer.data, buffer.size, access);
  if (!own) {
    refused_size_ = buffer.size;
    retry_at_ = deadline_in(pause_after_refusal);
  }
  return own;
}

Region Registrar::expose(RegionId id, const Buffer& buffer) {
  Region region{.id = id, .size = buffer.size};
  RemoteMemory memory{.address = reinterpret_cast<std::uintptr_t>(buffer.data)};
  for (std::size_t rail = 0; rail < devices_.size(); ++rail) {
    Registration registration = find(rail, buffer, Access::destination);
    if (!registration) {
      revoke(region);
      return region;
    }
    memory.keys[rail] = registration->rkey;
    if (registration.use_count() == 1) {  // No segment has it.
      exposed_[id][rail] = std::move(registration);
    }
  }
  region.direct = 1;
  region.address = std::bit_cast<decltype(region.address)>(memory);
  return region;
}

}  // namespace pushmesh::rdma

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <unordered_map>
#include <utility>
#include <vector>

#include "transport/link.h"
#include "transport/rdma/hub.h"

namespace pushmesh::rdma {

/// Decides which of a link's buffers the card reaches in place.
///
/// A segment is registered whole, once for each device, and the segment owns the registration. No
/// other memory is remembered by its address, which could be unmapped and reused at any time.
class Registrar {
 public:
  /// Registering and releasing memory costs about as much as copying this much of it.
  static constexpr std::uint64_t least_worthwhile = std::uint64_t{1} << 20;

  /// With the device of each of the link's rails.
  Registrar(Hub& hub, std::vector<Device*> devices, LinkCounters& counters)
      : hub_(hub), devices_(std::move(devices)), counters_(counters) {}

  /// The registration of the buffer's segment, or else a new one for the buffer alone if that is
  /// worth it. Null means that the bytes are to be copied.
  Registration find(std::size_t rail, const Buffer& buffer, Access access);

  /// Registers the segment of device memory on every rail, once and for all, if that can be done.
  bool reaches(const Buffer& buffer);

  Region expose(RegionId id, const Buffer& buffer);
  void revoke(const Region& region) noexcept { exposed_.erase(region.id); }
  void revoke_all() noexcept { exposed_.clear(); }

 private:
  Registration of_segment(Device& device, Segment& segment, Access access);
  Registration attempt(Device& device, std::byte* data, std::uint64_t size, Access access);

  Hub& hub_;
  std::vector<Device*> devices_;
  LinkCounters& counters_;
  /// What regions have that no segment keeps for them.
  std::unordered_map<RegionId, std::array<Registration, max_rails>> exposed_;
  /// After a buffer was refused, none as large is tried until `retry_at_`.
  std::uint64_t refused_size_ = 0;
  Time retry_at_;
};

}  // namespace pushmesh::rdma

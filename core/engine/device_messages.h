// How bytes leave and reach devices, below all protocols. Numbers are varints.
//
//   share        receiver > sender  segment, DeviceHandle.
//   unshare      receiver > sender  segment.
//   copied       sender > receiver  region, size: so many bytes were written without the link.
//   want_berths  sender > receiver
//   berths       receiver > sender  a Region for each.
//   docking      sender > receiver  berth, region, offset, size.
//   vacant       receiver > sender  berth.
//
// A `off_link` region is device memory that the link cannot reach. Its address is a segment that
// was shared, or 0, and an offset. A sender that has opened the segment copies straight into it.
// Any other writes each chunk to a berth, which is pinned memory of the receiver's, and says where
// it belongs; the receiver copies it there and hands the berth back.
#pragma once

#include <cstddef>
#include <cstdint>

namespace pushmesh {

/// They follow the peer's own types.
enum class DeviceMessage : std::uint8_t {
  share = 16,
  unshare,
  copied,
  want_berths,
  berths,
  docking,
  vacant,
};

inline constexpr std::size_t berth_count = 8;
/// Long enough to copy that the calls to the driver cost little beside it.
inline constexpr std::uint64_t berth_size = std::uint64_t{1} << 20;

/// Bounds what a peer can make a sender remember. Further segments are staged.
inline constexpr std::size_t max_shared_segments = 4096;

}  // namespace pushmesh

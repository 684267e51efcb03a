#include "engine/device_receiver.h"

#include <algorithm>
#include <limits>

#include "engine/peer.h"
#include "pushmesh/op.h"

namespace pushmesh {
namespace {

RegionId read_region(Reader& body) {
  return static_cast<RegionId>(body.varint(std::numeric_limits<RegionId>::max()));
}

}  // namespace

Region DeviceReceiver::expose(RegionId id, const Buffer& buffer) {
  last_device_ = buffer.device;
  Region region{.id = id, .off_link = 1, .size = buffer.size};
  if (peer_.capabilities().same_host && buffer.segment != nullptr && share(buffer)) {
    region.direct = 1;
    region.address = {buffer.segment->id(),
                      static_cast<std::uint64_t>(buffer.data - buffer.segment->data())};
  }
  return region;
}

bool DeviceReceiver::share(const Buffer& buffer) {
  Segment& segment = *buffer.segment;
  if (shared_.contains(segment.id())) {
    return true;
  }
  tick();  // The peer cannot open an allocation while it has a former one at that address.
  const std::optional<DeviceHandle> handle =
      shared_.size() < max_shared_segments ? buffer.device->share(segment) : std::nullopt;
  if (handle) {
    shared_.emplace(segment.id(), segment.weak_from_this());
    open_to_peer_ = true;
    peer_.send(Service::endpoint, DeviceMessage::share, max_varint_size + sizeof *handle,
               [&](Writer& out) {
                 out.varint(segment.id());
                 out.fixed(*handle);
               });
  }
  return handle.has_value();
}

void DeviceReceiver::tick() {
  std::erase_if(shared_, [&](const auto& entry) {
    const bool freed = entry.second.expired();
    if (freed) {
      peer_.send_numbers(DeviceMessage::unshare, {entry.first});
    }
    return freed;
  });
}

void DeviceReceiver::revoke(RegionId id) {
  for (Berth& berth : berths_) {
    if (berth.region == id) {
      berth.work.wait();
    }
  }
}

void DeviceReceiver::on_message(DeviceMessage type, Reader& body) {
  if (type == DeviceMessage::want_berths) {
    open_berths();
  } else if (type == DeviceMessage::docking) {
    on_docking(body);
  } else {
    open_to_peer_ = true;
    const RegionId region = read_region(body);
    peer_.count_landed(region, body.varint(max_tensor_bytes), PUSHMESH_PATH_IPC);
  }
}

void DeviceReceiver::open_berths() {
  if (last_device_ == nullptr || berths_.front().block) {
    fail_malformed("berths were asked for without need");
  }
  for (Berth& berth : berths_) {
    berth.block = last_device_->pinned_heap().allocate(berth_size);
    peer_.expose(berth.recv, berth.block.buffer());
  }
  peer_.send(Service::endpoint, DeviceMessage::berths, berth_count * sizeof(Region),
             [&](Writer& out) {
               for (const Berth& berth : berths_) {
                 out.fixed(berth.recv.regions().front());
               }
             });
}

void DeviceReceiver::on_docking(Reader& body) {
  Berth& berth = berths_.at(body.varint(berth_count - 1));
  if (!berth.block || berth.size != 0) {
    fail_malformed("a berth is not vacant");
  }
  berth.region = read_region(body);
  berth.offset = body.varint();
  berth.size = body.varint(berth_size);
  berth.expected += berth.size;
}

bool DeviceReceiver::poll() {
  bool moved = false;
  for (Berth& berth : berths_) {
    moved = (berth.size != 0 && berth.recv.landed() >= berth.expected && empty(berth)) || moved;
  }
  return moved;
}

bool DeviceReceiver::empty(Berth& berth) {
  const bool fresh = berth.device == nullptr;
  if (fresh) {
    // What is for a region that has been revoked is dropped.
    if (const Buffer to = peer_.destination(berth.region, berth.offset, berth.size, true);
        to.data != nullptr) {
      berth.device = to.device;
      berth.work = to.device->copy(to, berth.block.buffer().slice(0, berth.size));
    }
  }
  const bool running = berth.work.running();
  if (berth.device != nullptr && !berth.device->failure().ok()) {
    fail(Code::unavailable, "this node gave it up, as {}", berth.device->failure().message());
  }
  if (running) {
    return fresh;
  }
  berth.device = nullptr;
  peer_.send_numbers(DeviceMessage::vacant, {static_cast<std::uint64_t>(&berth - berths_.data())});
  peer_.count_landed(berth.region, std::exchange(berth.size, 0), PUSHMESH_PATH_STAGED);
  return true;
}

bool DeviceReceiver::quiet() {
  return std::ranges::all_of(berths_, [](Berth& berth) { return berth.work.ended(); });
}

bool DeviceReceiver::watching() const {
  return std::ranges::any_of(berths_, [](const Berth& berth) { return berth.device != nullptr; });
}

}  // namespace pushmesh

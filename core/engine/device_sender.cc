#include "engine/device_sender.h"

#include <algorithm>
#include <functional>

#include "engine/peer.h"
#include "pushmesh/op.h"

namespace pushmesh {
namespace {

/// An urgent transfer, or a cancellation, waits for a few of these.
constexpr std::uint64_t largest_copy = std::uint64_t{16} << 20;
constexpr std::uint64_t largest_write = std::uint64_t{4} << 20;

/// Several to a tensor, so that the stages overlap, unless they would be too small to pay.
std::uint64_t staged_chunk(std::uint64_t whole) {
  constexpr std::uint64_t grain = std::uint64_t{256} << 10;
  return std::clamp(whole / 4 / grain * grain, grain, berth_size);
}

}  // namespace

void DeviceSender::add(SendRequest& transfer, std::int32_t priority) {
  transfer.priority_ = priority;
  transfer.state_ = SendRequest::State::sending;
  waiting_.insert(
      std::ranges::upper_bound(waiting_, priority, std::greater{}, &SendRequest::priority_),
      &transfer);
}

void DeviceSender::stop(SendRequest& transfer) {
  if (transfer.sending()) {
    std::erase(waiting_, &transfer);
    transfer.state_ = std::ranges::count(chunks_, &transfer, &Chunk::cargo) != 0
                          ? SendRequest::State::draining
                          : SendRequest::State::idle;
  }
}

void DeviceSender::on_message(DeviceMessage type, Reader& body) {
  if (type == DeviceMessage::share && imports_.size() < max_shared_segments) {
    const std::uint64_t segment = body.varint();
    imports_[segment] = {body.fixed<DeviceHandle>()};
  } else if (type == DeviceMessage::unshare) {
    imports_.erase(body.varint());
  } else if (type == DeviceMessage::berths && berths_.empty()) {
    for (std::size_t berth = 0; berth < berth_count; ++berth) {
      vacant_.push_back(berth);
      if (berths_.emplace_back(body.fixed<Region>()).size < berth_size) {
        fail_malformed("a berth is too small");
      }
    }
  } else if (type == DeviceMessage::vacant && vacant_.size() < berths_.size()) {
    vacant_.push_back(body.varint(berth_count - 1));
  } else {
    fail_malformed("a message about device memory is out of place");
  }
}

bool DeviceSender::poll() {
  bool moved = false;
  for (Chunk& chunk : chunks_) {
    moved = (chunk.state != Chunk::State::free && move_on(chunk)) || moved;
  }
  for (Chunk& chunk : chunks_) {
    if (chunk.state == Chunk::State::free) {
      if (waiting_.empty() || !start_chunk(chunk, *waiting_.front())) {
        break;
      }
      moved = true;
    }
  }
  return moved;
}

bool DeviceSender::watching() const {
  return std::ranges::any_of(chunks_, [](const Chunk& chunk) {
    return chunk.state == Chunk::State::fetching || chunk.state == Chunk::State::copying;
  });
}

/// Returns false if it must wait for a berth.
bool DeviceSender::start_chunk(Chunk& chunk, SendRequest& cargo) {
  const SendRequest::Piece& piece = cargo.pieces_[cargo.next_];
  DeviceMemory* device = piece.source.device;
  Window window = open(device, piece.target);
  const bool by_ipc = window.data != nullptr;
  const bool needs_berth = piece.target.off_link != 0 && !by_ipc;
  const std::optional<std::size_t> berth = needs_berth ? take_berth() : std::nullopt;
  if (needs_berth && !berth) {
    return false;
  }
  chunk.target = berth ? berths_[*berth] : piece.target;
  chunk.offset = berth ? 0 : cargo.offset_;
  if (!by_ipc) {
    window = pin(device, chunk.target);
  }
  const bool copied = window.data != nullptr;
  const bool fetched = device != nullptr && !copied && !link_.reaches(piece.source);
  const std::uint64_t limit = berth || fetched ? staged_chunk(piece.source.size)
                              : copied         ? largest_copy
                                               : largest_write;
  const Buffer source =
      piece.source.slice(cargo.offset_, std::min(limit, piece.source.size - cargo.offset_));
  if (fetched) {
    chunk.staging = device->pinned_heap().allocate(source.size);
  }

  chunk.cargo = &cargo;
  chunk.device = device;
  chunk.size = source.size;
  if (copied) {
    chunk.state = Chunk::State::copying;
    chunk.mapping = std::move(window.mapping);
    chunk.work = device->copy(
        {window.data + chunk.offset, source.size, nullptr, by_ipc ? device : nullptr}, source);
  } else if (fetched) {
    chunk.state = Chunk::State::fetching;
    chunk.work = device->copy(chunk.staging.buffer(), source);
  } else {
    start_write(chunk, source);
  }
  if (berth) {
    peer_.send_numbers(DeviceMessage::docking,
                       {*berth, piece.target.id, cargo.offset_, source.size});
  }

  cargo.paths_ |= by_ipc ? PUSHMESH_PATH_IPC : 0;
  cargo.paths_ |= !by_ipc && (berth || copied || fetched) ? PUSHMESH_PATH_STAGED : 0;
  cargo.paths_ |= device != nullptr && !copied && !fetched ? PUSHMESH_PATH_GPUDIRECT : 0;
  if (cargo.step(source.size)) {
    stop(cargo);
    cargo.owner_.advance();
  }
  return true;
}

std::optional<std::size_t> DeviceSender::take_berth() {
  if (!std::exchange(berths_wanted_, true)) {
    peer_.send_numbers(DeviceMessage::want_berths, {});
  }
  if (vacant_.empty()) {
    return {};
  }
  const std::size_t berth = vacant_.back();
  vacant_.pop_back();
  return berth;
}

/// A node whose source is host memory may have no device at all, and is given no context for this.
DeviceSender::Window DeviceSender::open(DeviceMemory* device, const Region& target) {
  const auto found = target.off_link != 0 ? imports_.find(target.address[0]) : imports_.end();
  if (device == nullptr || found == imports_.end()) {
    return {};
  }
  auto& [handle, mappings] = found->second;
  const std::uint64_t offset = target.address[1];
  if (offset > handle.size || target.size > handle.size - offset) {
    fail_malformed("a region lies outside its device memory");
  }
  const auto [entry, fresh] = mappings.try_emplace(device);
  if (fresh) {
    entry->second = device->open(handle);
  }
  return entry->second ? Window{entry->second.get() + offset, entry->second} : Window{};
}

DeviceSender::Window DeviceSender::pin(DeviceMemory* device, const Region& target) {
  const Buffer mapped = device != nullptr ? link_.map(target) : Buffer{};
  if (mapped.data == nullptr) {
    return {};
  }
  const auto [entry, fresh] = pins_.try_emplace(mapped.segment->id());
  if (fresh) {
    const std::shared_ptr<Segment> segment = mapped.segment->shared_from_this();
    entry->second = {segment, device->pin(segment)};
  }
  return entry->second.mapping ? Window{mapped.data, entry->second.mapping} : Window{};
}

void DeviceSender::start_write(Chunk& chunk, const Buffer& source) {
  chunk.state = Chunk::State::writing;
  chunk.write.clear();
  chunk.write.add(source, chunk.target, chunk.offset);
  peer_.write(chunk.write, chunk.cargo->priority_);
}

bool DeviceSender::move_on(Chunk& chunk) {
  const bool running = chunk.work.running();
  if (chunk.device != nullptr && !chunk.device->failure().ok()) {
    fail(Code::unavailable, "this node gave it up, as {}", chunk.device->failure().message());
  }
  if (running || chunk.write.holds_sources()) {
    return false;
  }
  if (chunk.state == Chunk::State::fetching) {
    start_write(chunk, chunk.staging.buffer());
    return true;
  }
  if (chunk.state == Chunk::State::copying) {
    peer_.send_numbers(DeviceMessage::copied, {chunk.target.id, chunk.size});
  }
  chunk.state = Chunk::State::free;
  chunk.staging.reset();
  chunk.mapping.reset();
  SendRequest& cargo = *std::exchange(chunk.cargo, nullptr);
  if (!cargo.sending() && std::ranges::count(chunks_, &cargo, &Chunk::cargo) == 0) {
    cargo.state_ = SendRequest::State::idle;
    cargo.owner_.advance();
  }
  return true;
}

void DeviceSender::tick() {
  for (auto& [segment, import] : imports_) {
    std::erase_if(import.mappings, [](const auto& entry) { return entry.second == nullptr; });
  }
  // Once the link has forgotten a segment, only its pin keeps it.
  std::erase_if(pins_, [](const auto& entry) {
    return entry.second.segment.use_count() <= (entry.second.mapping ? 1 : 0);
  });
}

bool DeviceSender::quiet() {
  return std::ranges::all_of(chunks_, [](Chunk& chunk) { return chunk.work.ended(); });
}

void DeviceSender::halt() {
  for (SendRequest* transfer : std::exchange(waiting_, {})) {
    transfer->state_ = SendRequest::State::idle;
  }
  for (Chunk& chunk : chunks_) {
    if (chunk.cargo != nullptr) {
      std::exchange(chunk.cargo, nullptr)->state_ = SendRequest::State::idle;
    }
  }
}

}  // namespace pushmesh

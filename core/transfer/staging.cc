#include "transfer/staging.h"

#include <algorithm>

#include "pushmesh/op.h"
#include "transfer/preposted.h"

namespace pushmesh {
namespace {

/// An urgent transfer, or a cancellation, waits for a few of these.
constexpr std::uint64_t largest_copy = std::uint64_t{16} << 20;
constexpr std::uint64_t largest_write = std::uint64_t{4} << 20;

/// Several to a tensor, so that the stages overlap, unless they would be too small to pay.
std::uint64_t staged_chunk(std::uint64_t whole) {
  constexpr std::uint64_t grain = std::uint64_t{256} << 10;
  return std::clamp(whole / 4 / grain * grain, grain, bounce_size);
}

void check_device(const DeviceMemory* device) {
  if (device != nullptr && !device->failure().ok()) {
    fail(Code::unavailable, "this node gave it up, as {}", device->failure().message());
  }
}

}  // namespace

bool DeviceSender::holds(const SendRequest& request) const {
  return std::ranges::count(chunks_, &request, &Chunk::whole) != 0;
}

void DeviceSender::on_message(TransferMessage type, Reader& body) {
  const std::uint64_t segment = body.varint();
  if (type == TransferMessage::unshare) {
    imports_.erase(segment);
  } else if (imports_.size() < max_shared_segments) {
    imports_[segment] = {body.fixed<DeviceHandle>()};
  } else {
    fail_malformed("too much device memory is shared");
  }
}

bool DeviceSender::poll() {
  bool moved = false;
  for (Chunk& chunk : chunks_) {
    moved = (chunk.state != Chunk::State::free && move_on(chunk)) || moved;
  }
  for (Chunk& chunk : chunks_) {
    if (chunk.state == Chunk::State::free && !queue_.empty()) {
      start_chunk(chunk, queue_.front());
      moved = true;
    }
  }
  return moved;
}

bool DeviceSender::busy() const {
  return !queue_.empty() || std::ranges::any_of(chunks_, [](const Chunk& chunk) {
    return chunk.state != Chunk::State::free;
  });
}

bool DeviceSender::watching() const {
  return std::ranges::any_of(chunks_, [](const Chunk& chunk) {
    return chunk.state == Chunk::State::fetching || chunk.state == Chunk::State::copying;
  });
}

void DeviceSender::start_chunk(Chunk& chunk, SendRequest& whole) {
  const auto& [source, target] = whole.pieces_[whole.next_];
  Mapping mapping = open(source.device, target);
  const bool by_ipc = mapping.data != nullptr;
  const bool bounces = target.off_link != 0 && !by_ipc;
  if (!by_ipc && !bounces) {
    mapping = pin(source.device, target);
  }
  const bool written = source.device == nullptr || rendezvous_.link_->reaches(source);
  const std::uint64_t limit = mapping.data != nullptr ? largest_copy
                              : written && !bounces   ? largest_write
                                                      : staged_chunk(source.size);
  chunk.whole = &whole;
  chunk.source = source.slice(whole.offset_, std::min(limit, source.size - whole.offset_));
  chunk.target = target;
  chunk.offset = whole.offset_;
  bounces ? announce(chunk) : dispatch(chunk, std::move(mapping), by_ipc);
  if (whole.step(chunk.source.size)) {
    rendezvous_.stop_writing(whole);
    whole.owner_.advance();
  }
}

void DeviceSender::announce(Chunk& chunk) {
  chunk.state = Chunk::State::announced;
  chunk.whole->paths_ |= PUSHMESH_PATH_STAGED;
  chunk.write.clear();
  chunk.write.add(chunk.source);
  chunk.write.pauses_ = true;
  const Announcement announcement = rendezvous_.announce(
      chunk.write, 0, rendezvous_.preposted().best_fit(Service::transfer, chunk.write));
  rendezvous_.tell(TransferMessage::chunk,
                   {chunk.target.id, chunk.offset, chunk.source.size, announcement});
  move_on(chunk);
}

/// Starts a chunk whose target the link or `mapping` reaches.
void DeviceSender::dispatch(Chunk& chunk, Mapping mapping, bool by_ipc) {
  DeviceMemory* device = chunk.source.device;
  if (mapping.data != nullptr) {
    chunk.state = Chunk::State::copying;
    chunk.whole->paths_ |= by_ipc ? PUSHMESH_PATH_IPC : PUSHMESH_PATH_STAGED;
    chunk.mapping = std::move(mapping.owner);
    chunk.work = device->copy(
        {mapping.data + chunk.offset, chunk.source.size, nullptr, by_ipc ? device : nullptr},
        chunk.source);
  } else if (device != nullptr && !rendezvous_.link_->reaches(chunk.source)) {
    chunk.staging = device->pinned_heap().allocate(chunk.source.size);
    chunk.state = Chunk::State::fetching;
    chunk.whole->paths_ |= PUSHMESH_PATH_STAGED;
    chunk.work = device->copy(chunk.staging.buffer(), chunk.source);
  } else {
    chunk.whole->paths_ |= device != nullptr ? PUSHMESH_PATH_GPUDIRECT : 0;
    start_write(chunk, chunk.source);
  }
}

/// A node whose source is host memory may have no device at all, and is given no context for this.
DeviceSender::Mapping DeviceSender::open(DeviceMemory* device, const Region& target) {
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
  return entry->second ? Mapping{entry->second.get() + offset, entry->second} : Mapping{};
}

DeviceSender::Mapping DeviceSender::pin(DeviceMemory* device, const Region& target) {
  const Buffer mapped = device != nullptr ? rendezvous_.link_->map(target) : Buffer{};
  if (mapped.data == nullptr) {
    return {};
  }
  const auto [entry, fresh] = pins_.try_emplace(mapped.segment->id());
  if (fresh) {
    const std::shared_ptr<Segment> segment = mapped.segment->shared_from_this();
    entry->second = {segment, device->pin(segment)};
  }
  return entry->second.mapping ? Mapping{mapped.data, entry->second.mapping} : Mapping{};
}

void DeviceSender::start_write(Chunk& chunk, const Buffer& source) {
  chunk.state = Chunk::State::writing;
  SendRequest& write = chunk.write;
  write.clear();
  write.add(source);
  Rendezvous::aim(write, {&chunk.target, 1});
  write.base_ = chunk.offset;
  write.expected_ = source.size;
  write.priority_ = chunk.whole->priority_;
  write.mark_ = 0;
  rendezvous_.writing_.insert(write);
  write.state_ = SendRequest::State::writing;
  rendezvous_.endpoint_.note_work();
}

bool DeviceSender::move_on(Chunk& chunk) {
  if (chunk.write.state_ == SendRequest::State::granted) {
    chunk.write.state_ = SendRequest::State::idle;
    chunk.target = chunk.write.pieces_[0].target;
    chunk.offset = 0;
    dispatch(chunk, pin(chunk.source.device, chunk.target), false);
    return true;
  }
  const bool running = chunk.work.running();
  check_device(chunk.source.device);
  if (running || chunk.write.pending()) {
    return false;
  }
  if (chunk.state == Chunk::State::fetching) {
    start_write(chunk, chunk.staging.buffer());
    return true;
  }
  if (chunk.state == Chunk::State::copying) {
    rendezvous_.tell(TransferMessage::copied, {chunk.target.id, chunk.source.size});
    rendezvous_.endpoint_.flush();
  }
  chunk.state = Chunk::State::free;
  chunk.staging.reset();
  chunk.mapping.reset();
  SendRequest& whole = *std::exchange(chunk.whole, nullptr);
  if (!whole.sending() && !holds(whole)) {
    whole.state_ = SendRequest::State::idle;
    whole.owner_.advance();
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

void DeviceSender::close() noexcept {
  for (SendRequest* request : queue_) {
    request->state_ = SendRequest::State::idle;
  }
  for (const Chunk& chunk : chunks_) {
    if (chunk.whole != nullptr) {
      chunk.whole->state_ = SendRequest::State::idle;
    }
  }
}

Region DeviceReceiver::expose(RegionId id, const Buffer& buffer) {
  Region region{.id = id, .off_link = 1, .size = buffer.size};
  if (rendezvous_.endpoint_.capabilities().same_host && buffer.segment != nullptr &&
      share(buffer)) {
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
    rendezvous_.endpoint_.send_soon(Service::transfer, TransferMessage::share,
                                    max_varint_size + sizeof *handle, [&](Writer& out) {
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
      rendezvous_.tell(TransferMessage::unshare, {entry.first});
    }
    return freed;
  });
}

void DeviceReceiver::redirect(const RecvRequest& from, RecvRequest& to) {
  for (const auto& chunk : chunks_) {
    chunk->whole = chunk->whole == &from ? &to : chunk->whole;
  }
}

void DeviceReceiver::on_message(TransferMessage type, Reader& body) {
  const RegionId region = read_id(body);
  if (type == TransferMessage::copied) {
    open_to_peer_ = true;
    rendezvous_.on_landed(region, body.varint(max_tensor_bytes), PUSHMESH_PATH_IPC);
    return;
  }
  // As many may be granted, pre-posted and waiting.
  if (chunks_.size() == 3 * max_chunks) {
    fail_malformed("too many chunks are under way");
  }
  Chunk& chunk = *chunks_.emplace_back(spare_chunks_.take());
  chunk.region = region;
  chunk.offset = body.varint();
  chunk.size = body.varint(bounce_size);
  if (chunk.size == 0) {
    fail_malformed("a chunk is empty");
  }
  rendezvous_.accept(chunk.bounce, Service::transfer, body.varint(), chunk.size);
}

bool DeviceReceiver::poll() {
  std::size_t granted = std::ranges::count_if(
      chunks_, [](const auto& chunk) { return !chunk->bounce.awaits_grant(); });
  bool moved = false;
  for (const auto& chunk : chunks_) {
    moved = (chunk->size != 0 && move_on(*chunk, granted)) || moved;
  }
  std::size_t freed = std::erase_if(chunks_, [&](std::unique_ptr<Chunk>& chunk) {
    if (chunk->size == 0) {
      spare_chunks_.give(std::move(chunk));
      chunk.reset();
    }
    return chunk == nullptr;
  });
  PrepostedBuffers& preposted = rendezvous_.preposted();
  for (; freed != 0 && last_device_ != nullptr &&
         chunks_.size() + preposted.count(Service::transfer) < max_chunks;
       --freed) {
    const PrepostedBuffers::Wanted wanted{{.size = bounce_size}};
    preposted.offer(Service::transfer, {&wanted, 1}, last_device_->pinned_heap(), max_chunks);
  }
  return moved;
}

bool DeviceReceiver::move_on(Chunk& chunk, std::size_t& granted) {
  RecvRequest& bounce = chunk.bounce;
  const bool fresh = chunk.whole == nullptr;
  if (fresh) {
    const Buffer to = rendezvous_.locate(chunk.region, chunk.offset, chunk.size, true);
    if (bounce.awaits_grant() && to.data == nullptr) {
      rendezvous_.cancel(bounce);
      ++granted;
    } else if (bounce.awaits_grant() && granted < max_chunks) {
      bounce.charge = Charge(rendezvous_.memory_.budget(), chunk.size, Budget::Use::scratch);
      Block block = to.device->pinned_heap().allocate(chunk.size);
      const Buffer buffer = block.buffer();
      rendezvous_.post(bounce, buffer, std::move(block));
      rendezvous_.grant(bounce);
      ++granted;
      return true;
    } else if (bounce.pending()) {
      return false;
    } else if (to.data != nullptr && bounce.complete()) {
      // Otherwise its region has been revoked, and it is dropped.
      chunk.whole = rendezvous_.find_recv(chunk.region);
      ++chunk.whole->copies_;
      chunk.device = last_device_ = to.device;
      chunk.work = to.device->copy(to, bounce.parts[0].buffer.slice(0, chunk.size));
    }
  }
  const bool running = chunk.work.running();
  check_device(chunk.device);
  if (running) {
    return fresh;
  }
  bounce.clear();
  --granted;
  chunk.device = nullptr;
  const std::uint64_t size = std::exchange(chunk.size, 0);
  if (RecvRequest* whole = std::exchange(chunk.whole, nullptr)) {
    --whole->copies_;
    whole->landed_ += size;
    whole->paths_ |= PUSHMESH_PATH_STAGED;
    if (rendezvous_.end_if_quiet(*whole)) {
      whole->owner_.advance();
    }
  }
  return true;
}

bool DeviceReceiver::watching() const {
  return std::ranges::any_of(chunks_, [](const auto& chunk) { return chunk->whole != nullptr; });
}

bool DeviceReceiver::quiet() {
  return std::ranges::all_of(chunks_, [](const auto& chunk) { return chunk->work.ended(); });
}

void DeviceReceiver::close() noexcept {
  for (const auto& chunk : chunks_) {
    if (chunk->whole != nullptr && --chunk->whole->copies_ == 0) {
      rendezvous_.revoke(*chunk->whole);
    }
  }
}

}  // namespace pushmesh

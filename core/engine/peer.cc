#include "engine/peer.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "engine/context.h"
#include "engine/device_receiver.h"
#include "engine/device_sender.h"
#include "pushmesh/op.h"

namespace pushmesh {
namespace {

/// A header is the service and the type.
constexpr std::size_t header_bound = 2;

}  // namespace

struct Peer::DeviceEnds {
  DeviceEnds(Peer& peer, Link& link) : sender(peer, link), receiver(peer) {}

  DeviceSender sender;
  DeviceReceiver receiver;
};

Peer::Peer(Context& context, const Member& peer)
    : context_(context), activity_(context.activity()), id_(peer.id), name_(to_string(peer)) {
  if (peer.vacant) {
    left_cleanly_ = true;
    close_status_ = {Code::peer_lost, name_ + " is not in the job at present", id_};
  }
}

Peer::~Peer() = default;

template <typename Call>
void Peer::guarded(const Call& call) {
  if (usable_) {
    try {
      call();
    } catch (const std::exception&) {
      const Status cause = current_failure();
      link_failed_ = cause.code() == Code::peer_lost;
      if (!link_failed_) {
        // The peer sees only a closed link, and no operation of ours may be there to say why.
        context_.log()(LogLevel::warning, "{} gives up its link to {}: {}",
                       to_string(context_.self()), name_, cause.message());
      }
      disconnect(cause.message());
    }
  }
}

void Peer::attach(std::unique_ptr<Link> link) {
  link_ = std::move(link);
  capabilities_ = link_->capabilities();
  usable_ = true;
  send_heartbeat();
}

void Peer::disconnect(std::string why) {
  if (usable_) {
    usable_ = false;
    fault_ = std::move(why);
    activity_.work_pending = true;
  }
}

void Peer::abandon(const Status& why) {
  left_cleanly_ = why.ok();
  fault_ = fmt::format("it went before it was linked ({})", why.message());
  phase_ = Phase::closing;
  tear_down();
}

void Peer::close_now(std::string why) {
  disconnect(std::move(why));
  while (!wind_down()) {
    std::this_thread::yield();
  }
}

/// Returns false if the peer could still write to our memory.
bool Peer::close_link() {
  bool reachable = false;
  if (device_ends_) {
    device_ends_->sender.halt();
    reachable = device_ends_->receiver.open_to_peer() && !link_failed_ && !left_cleanly_ &&
                std::ranges::any_of(destinations_.values(), &Destination::direct);
  }
  if (link_->close() && !reachable) {
    return true;
  }
  for (const Destination& destination : destinations_.values()) {
    if (destination.direct) {
      context_.memory().retire(destination.buffer.segment);
    }
  }
  return false;
}

void Peer::settle_close_status() {
  std::string message =
      left_cleanly_ ? name_ + " has closed" : fmt::format("{} was lost: {}", name_, fault_);
  NodeId culprit = id_;
  if (!passed_on_.ok()) {
    message = consequence_of(passed_on_, name_, "has closed since").message();
    culprit = passed_on_.peer();
  }
  if (link_ && !close_link()) {
    const std::string warning = fmt::format(
        ". {} is stopped in the middle of a write, which it finishes if it wakes: do not reuse "
        "the alloc memory or GPU memory that it was filling",
        to_string(id_));
    message += warning;
    context_.amend_failures(warning);
  }
  close_status_ = Status(Code::peer_lost, std::move(message), culprit);
  phase_ = Phase::gone;
  outbox_.clear();
  fragments_ = {};
}

/// If memory runs out in the middle of this, the next call goes on from there.
void Peer::tear_down() {
  if (phase_ != Phase::gone) {
    settle_close_status();
  }
  // The link stays until the protocols have let go, so that it sees their regions revoked.
  context_.announce_departure(*this, told_);
  for (const Destination& destination : destinations_.values()) {
    revoke(*destination.recv);
  }
  device_ends_.reset();
  link_.reset();
  context_.note_unlinked(*this);
}

/// Returns whether the last bytes have landed, whatever has become of the link, or never will.
bool Peer::flush_devices() {
  usable_ = silenced_ = true;
  guarded([&] { device_ends_->receiver.poll(); });
  const bool healthy = std::exchange(usable_, false);
  if (healthy && device_ends_->receiver.watching()) {
    return false;
  }
  left_cleanly_ = healthy;
  return true;
}

/// Takes the steps of the end that need no waiting, and returns whether they were the last.
bool Peer::wind_down() {
  if (phase_ == Phase::open) {
    usable_ = false;
    phase_ = heard_goodbye() && device_ends_ ? Phase::flushing : Phase::closing;
    left_cleanly_ = heard_goodbye() && !device_ends_;
  }
  if (phase_ == Phase::flushing) {
    if (!flush_devices()) {
      return false;
    }
    phase_ = Phase::closing;
  }
  // Devices first: a peer that sees the link closed takes back the memory that they copy to.
  if ((device_ends_ && !(device_ends_->sender.quiet() && device_ends_->receiver.quiet())) ||
      !link_->try_close()) {
    return false;
  }
  tear_down();
  return true;
}

bool Peer::poll(bool readable) {
  bool moved = false;
  guarded([&] {
    moved = readable && link_->progress(*this);
    if (outbox_.has_frames() || outbox_.has_transfers()) {
      moved = pump() || moved;
    }
    if (device_ends_) {
      moved = poll_devices() || moved;
    }
  });
  if (usable_ && !heard_goodbye()) {
    return moved;
  }
  try {
    if (wind_down()) {
      return true;
    }
  } catch (const std::bad_alloc&) {
    ++activity_.events;  // Some operations may have ended.
  }
  activity_.watching = true;
  return moved;
}

bool Peer::pump() {
  bool moved = usable_ && outbox_.flush_frames(*link_);
  if (moved && !outbox_.has_frames()) {
    context_.announce_room(*this);
  }
  moved = (usable_ && outbox_.write_chunks(*link_)) || moved;
  moved = (usable_ && outbox_.collect_released(*link_)) || moved;
  if (moved) {
    ++activity_.traffic;
    liveness_.spoke();
  }
  return moved;
}

Peer::DeviceEnds& Peer::device_ends() {
  if (!device_ends_) {
    device_ends_ = std::make_unique<DeviceEnds>(*this, *link_);
  }
  return *device_ends_;
}

bool Peer::poll_devices() {
  auto& [sender, receiver] = *device_ends_;
  const bool received = usable_ && receiver.poll();
  const bool moved = (usable_ && sender.poll()) || received;
  activity_.traffic += moved ? 1 : 0;
  activity_.watching = activity_.watching || sender.watching() || receiver.watching();
  return moved;
}

void Peer::tick(Duration elapsed) {
  guarded([&] {
    link_->maintain();
    if (device_ends_) {
      device_ends_->sender.tick();
      device_ends_->receiver.tick();
    }
  });
  liveness_.tick(elapsed);
  const Duration patience = context_.settings().peer_timeout;
  if (liveness_.silent_for() >= patience) {
    disconnect(fmt::format(
        "nothing has come from it for {:g} s (peer_timeout), so it is frozen or cut off",
        to_seconds(patience)));
  } else if (liveness_.heartbeat_due() && !congested()) {
    send_heartbeat();
  }
}

void Peer::send_heartbeat() {
  const std::uint64_t traffic = activity_.traffic;
  send(Service::endpoint, Type::heartbeat, max_varint_size, [&](Writer& out) {
    out.varint(static_cast<std::uint64_t>(context_.settings().peer_timeout.count()));
  });
  activity_.traffic = traffic;
}

void Peer::send_numbers(DeviceMessage type, std::initializer_list<std::uint64_t> numbers) {
  send(Service::endpoint, type, numbers.size() * max_varint_size, [&](Writer& out) {
    for (const std::uint64_t number : numbers) {
      out.varint(number);
    }
  });
}

void Peer::say_goodbye() {
  // Writes are not ordered with frames, so the peer is told how much to wait for.
  const Status& loss = context_.first_loss();
  send(Service::endpoint, Type::goodbye, max_varint_size + status_bound(loss), [&](Writer& out) {
    out.varint(outbox_.written());
    write_status(out, loss);
  });
  silenced_ = true;
}

bool Peer::arm() {
  bool idle = phase_ != Phase::open;
  guarded([&] { idle = link_->arm(); });
  return idle;
}

void Peer::disarm(bool ready) {
  guarded([&] { link_->disarm(ready); });
}

void Peer::write_header(Writer& out, Service service, std::uint8_t type) {
  out.fixed(static_cast<std::uint8_t>(service));
  out.fixed(type);
}

Writer Peer::begin_message(Service service, std::uint8_t type, std::size_t bound) {
  if (batched_ != 0) {
    flush();
  }
  bound += header_bound;
  std::byte* room = nullptr;
  if (!outbox_.has_frames() && bound <= capabilities_.max_frame && !silenced_) {
    guarded([&] { room = link_->begin_frame(bound); });
  }
  draft_.clear();
  if (room == nullptr) {
    draft_.resize(bound);
    room = draft_.data();
  }
  Writer out({room, bound});
  write_header(out, service, type);
  return out;
}

void Peer::end_message(std::size_t size) {
  if (draft_.empty()) {
    guarded([&] { link_->end_frame(size); });
  } else if (usable_ && !silenced_) {
    draft_.resize(size);
    queue_message(std::exchange(draft_, {}));
  }
  message_bytes_sent_ += size;
  liveness_.spoke();
  ++activity_.traffic;
  activity_.work_pending = true;
}

Writer Peer::begin_batched(Service service, std::uint8_t type, std::size_t bound) {
  bound += header_bound;
  if (batched_ + sizeof(BatchedSize) + bound + header_bound > capabilities_.max_frame) {
    flush();
  }
  if (batched_ == 0) {
    context_.flush_soon(*this);
  }
  const std::size_t start = batched_ + sizeof(BatchedSize);
  batch_.resize(std::max(batch_.size(), start + bound));
  Writer out({batch_.data() + start, bound});
  write_header(out, service, type);
  return out;
}

void Peer::end_batched(std::size_t size) {
  Writer prefix({batch_.data() + batched_, sizeof(BatchedSize)});
  prefix.fixed(static_cast<BatchedSize>(size));
  batched_ += sizeof(BatchedSize) + size;
}

void Peer::flush() {
  if (const std::size_t size = std::exchange(batched_, 0); size != 0) {
    send(Service::endpoint, Type::batch, size,
         [&](Writer& out) { out.raw(Bytes(batch_).first(size)); });
  }
}

void Peer::queue_message(std::vector<std::byte> message) {
  if (backlog() + message.size() > max_backlog) {
    disconnect(fmt::format("it has left more than {} MiB of messages unread", max_backlog >> 20));
    return;
  }
  if (message.size() <= capabilities_.max_frame) {
    outbox_.add(std::move(message));
    return;
  }
  for (Bytes rest = message; !rest.empty();) {
    const Bytes part = rest.first(std::min(rest.size(), capabilities_.max_frame - header_bound));
    rest = rest.subspan(part.size());
    std::vector<std::byte> frame(header_bound + part.size());
    Writer out(frame);
    write_header(out, Service::endpoint,
                 static_cast<std::uint8_t>(rest.empty() ? Type::last_fragment : Type::fragment));
    out.raw(part);
    frame.resize(out.size());
    outbox_.add(std::move(frame));
  }
}

void Peer::on_frame(Bytes frame) {
  message_bytes_received_ += frame.size();
  liveness_.heard();
  if (usable_) {
    dispatch(frame, false);
  }
}

void Peer::dispatch(Bytes message, bool nested) {
  Reader in(message);
  const auto service = static_cast<Service>(in.fixed<std::uint8_t>());
  const auto type = in.fixed<std::uint8_t>();
  if (service == Service::endpoint && !nested) {
    on_own_message(static_cast<Type>(type), in);
  } else if (!silenced_) {
    ++activity_.traffic;
    context_.protocol(service).on_message(*this, type, in);
  }
}

void Peer::on_own_message(Type type, Reader& body) {
  switch (type) {
    case Type::heartbeat: {
      const Duration patience(body.varint(static_cast<std::uint64_t>(forever.count())));
      liveness_.set_peer_patience(patience);
      context_.tick_often_enough_for(patience);
      activity_.events += std::exchange(greeted_, true) ? 0 : 1;
      return;
    }
    case Type::goodbye: {
      const std::uint64_t written = body.varint();
      passed_on_ = read_loss(body, id_, context_.self());
      final_landed_ = written;
      return;
    }
    case Type::batch:
      while (body.left() != 0 && usable_) {
        dispatch(body.raw(body.fixed<BatchedSize>()), true);
      }
      return;
    case Type::fragment:
    case Type::last_fragment: {
      if (fragments_.size() + body.left() > max_message) {
        fail_malformed("a message is too long");
      }
      const Bytes part = body.raw(body.left());
      fragments_.insert(fragments_.end(), part.begin(), part.end());
      ++activity_.traffic;
      if (type == Type::last_fragment) {
        dispatch(std::exchange(fragments_, {}), true);
      }
      return;
    }
  }
  switch (const auto message = static_cast<DeviceMessage>(type)) {
    case DeviceMessage::copied:
    case DeviceMessage::want_berths:
    case DeviceMessage::docking:
      return device_ends().receiver.on_message(message, body);
    case DeviceMessage::share:
    case DeviceMessage::unshare:
    case DeviceMessage::berths:
    case DeviceMessage::vacant:
      return device_ends().sender.on_message(message, body);
  }
  fail_malformed("a message has an unknown type");
}

void Peer::start(SendRequest& transfer, std::int32_t priority) {
  if (transfer.empty() || gone()) {
    return;
  }
  if (transfer.needs_device()) {
    device_ends().sender.add(transfer, priority);
    activity_.work_pending = true;
  } else {
    write(transfer, priority);
  }
}

void Peer::write(SendRequest& transfer, std::int32_t priority) {
  outbox_.add(transfer, priority);
  activity_.work_pending = true;
}

void Peer::stop(SendRequest& transfer) {
  if (transfer.needs_device() && device_ends_) {
    device_ends_->sender.stop(transfer);
  } else {
    outbox_.stop(transfer);
  }
}

void Peer::expose(RecvRequest& recv, const Buffer& buffer) {
  // If the link has failed, this placeholder keeps the caller going until it hears of that.
  Region& region = recv.regions_.emplace_back(Region{.size = buffer.size});
  guarded([&] {
    region.id = destinations_.insert({buffer, &recv});
    region = buffer.device == nullptr || link_->reaches(buffer)
                 ? link_->expose(region.id, buffer)
                 : device_ends().receiver.expose(region.id, buffer);
    destinations_.find(region.id)->direct = region.direct != 0;
    recv.direct_ = recv.direct_ || region.direct != 0;
  });
}

std::optional<Region> Peer::lend(const Buffer& buffer) {
  std::optional<Region> region;
  guarded([&] { region = link_->lend(buffer); });
  return region;
}

Buffer Peer::map(const Region& region) {
  Buffer view;
  guarded([&] { view = link_->map(region); });
  return view;
}

void Peer::hand_over(RecvRequest& from, RecvRequest& to) {
  to.regions_.swap(from.regions_);
  to.landed_ = std::exchange(from.landed_, 0);
  to.paths_ = std::exchange(from.paths_, 0);
  to.direct_ = std::exchange(from.direct_, false);
  for (const Region& region : to.regions_) {
    if (Destination* destination = destinations_.find(region.id)) {
      destination->recv = &to;
    }
  }
}

void Peer::revoke_regions(RecvRequest& recv) {
  for (const Region& region : recv.regions_) {
    const Destination* destination = destinations_.find(region.id);
    if (destination == nullptr) {
      continue;
    }
    if (region.off_link != 0) {
      device_ends_->receiver.revoke(region.id);
    } else {
      link_->revoke(region);
      if (DeviceMemory* device = destination->buffer.device) {
        device->flush_card_writes();
      }
    }
    destinations_.erase(region.id);
  }
  recv.paths_ = 0;
  recv.regions_.clear();
  recv.landed_ = 0;
  recv.direct_ = false;
}

Buffer Peer::destination(RegionId id, std::uint64_t offset, std::uint64_t size, bool on_device) {
  const Destination* found = destinations_.find(id);
  if (found == nullptr) {
    return {};
  }
  const Buffer& buffer = found->buffer;
  if (offset > buffer.size || size > buffer.size - offset ||
      (buffer.device != nullptr) != on_device) {
    fail_malformed("a write does not fit its region");
  }
  return buffer.slice(offset, size);
}

std::byte* Peer::locate(RegionId id, std::uint64_t offset, std::uint64_t size) {
  // No sign of life: a link asks at every poll while it waits for the rest of a write.
  return destination(id, offset, size, false).data;
}

void Peer::on_landed(RegionId id, std::uint64_t size) {
  liveness_.heard();
  landed_ += size;
  count_landed(id, size, PUSHMESH_PATH_GPUDIRECT);
}

void Peer::count_landed(RegionId id, std::uint64_t size, std::uint32_t path) {
  ++activity_.traffic;
  if (const Destination* found = destinations_.find(id)) {
    RecvRequest& recv = *found->recv;
    recv.landed_ += size;
    recv.paths_ |= found->buffer.device != nullptr ? path : 0;
    recv.owner_.advance();
  }
}

}  // namespace pushmesh

#include "transfer/channel.h"

#include <algorithm>

namespace pushmesh {

void Channel::attach(std::unique_ptr<Link> link) {
  link_ = std::move(link);
  capabilities_ = link_->capabilities();
  // Up to 8 KiB in shared memory, a transfer of its own is slower once the receiver reads the data.
  eager_limit_ = capabilities_.max_frame / 2;
  connected_ = true;
  awaits_link_ = false;
  std::list<std::vector<std::byte>> messages = std::exchange(frames_, {});
  backlog_ = 0;
  with_link([&](Link&) {
    send_heartbeat();
    for (std::vector<std::byte>& message : messages) {
      queue(std::move(message));
    }
    send_backlog();
  });
}

void Channel::disconnect(std::string why) {
  if (connected_ || awaits_link_) {
    activity_.abandoned = activity_.abandoned || awaits_link_;
    connected_ = awaits_link_ = false;
    fault_text_ = std::move(why);
    note_work();
  }
}

void Channel::join_active() noexcept {
  activity_.active.push_back(this);
  active_ = true;
}

void Channel::on_failure() {
  const Status cause = current_failure();
  if (connected_) {
    fault_ = cause.code() == Code::peer_lost ? Fault::link_broke : Fault::local_error;
    disconnect(cause.message());
  }
}

void Channel::drop_messages() {
  frames_.clear();
  backlog_ = batched_ = 0;
  fragments_ = {};
}

std::byte* Channel::begin_slowly(Service service, std::size_t bound) {
  if (batched_ != 0) {
    if (service != Service::channel && fits_batch(bound)) {
      detour_ = Detour::batch;
      return begin_batched(bound);
    }
    flush();
    if (std::byte* frame = begin_frame(bound)) {
      detour_ = Detour::frame;
      return frame;
    }
  }
  detour_ = Detour::draft;
  draft_.resize(bound);
  return draft_.data();
}

void Channel::end_slowly(std::size_t size) {
  if (detour_ == Detour::frame) {
    end_frame(size);
  } else if (detour_ == Detour::batch) {
    end_batched(size);
    flush();
  } else {
    if (awaits_link_) {
      connect();
    }
    if (awaits_link_ || (connected_ && !silenced_)) {
      draft_.resize(size);
      queue(std::exchange(draft_, {}));
    }
    note_sent(size);
  }
}

bool Channel::fits_batch(std::size_t bound) const {
  return header_size + batched_ + sizeof(BatchedSize) + bound <= capabilities_.max_frame;
}

std::byte* Channel::begin_batched(std::size_t bound) {
  if (!fits_batch(bound)) {
    flush();
  }
  if (!flush_due_ && connected_) {
    activity_.unflushed.push_back(this);
    flush_due_ = true;
  }
  activity_.work_pending = true;
  const std::size_t start = batched_ + sizeof(BatchedSize);
  batch_.resize(std::max(batch_.size(), start + bound));
  return batch_.data() + start;
}

void Channel::end_batched(std::size_t size) {
  Writer({batch_.data() + batched_, sizeof(BatchedSize)}).fixed(static_cast<BatchedSize>(size));
  batched_ += sizeof(BatchedSize) + size;
}

void Channel::flush() {
  if (const std::size_t size = std::exchange(batched_, 0); size != 0) {
    // Others were told that these messages have gone, so the link cannot go on without them.
    with_link([&](Link&) {
      send(Service::channel, Control::batch, size,
           [&](Writer& out) { out.raw(Bytes(batch_).first(size)); });
    });
  }
}

void flush_batches(Activity& activity) {
  for (Channel* channel : activity.unflushed) {
    channel->flush_due_ = false;
    channel->flush();
  }
  activity.unflushed.clear();
}

void Channel::queue(std::vector<std::byte> message) {
  const auto add = [&](std::vector<std::byte> frame) {
    backlog_ += frames_.emplace_back(std::move(frame)).capacity();
  };
  if (backlog_ + message.size() > max_backlog) {
    disconnect(fmt::format("it has left more than {} MiB of messages unread", max_backlog >> 20));
  } else if (awaits_link_ || message.size() <= capabilities_.max_frame) {
    add(std::move(message));
  } else {
    for (Bytes rest = message; !rest.empty();) {
      const Bytes part = rest.first(std::min(rest.size(), capabilities_.max_frame - header_size));
      rest = rest.subspan(part.size());
      std::vector<std::byte> frame(header_size + part.size());
      Writer out(frame);
      out.fixed(Service::channel);
      out.fixed(rest.empty() ? Control::last_fragment : Control::fragment);
      out.raw(part);
      add(std::move(frame));
    }
  }
}

bool Channel::send_backlog() {
  const std::size_t before = backlog_;
  for (; connected_ && !frames_.empty(); frames_.pop_front()) {
    const std::vector<std::byte>& frame = frames_.front();
    std::byte* room = link_->begin_frame(frame.size());
    if (room == nullptr) {
      break;
    }
    std::memcpy(room, frame.data(), frame.size());
    link_->end_frame(frame.size());
    backlog_ -= frame.capacity();
  }
  return backlog_ != before;
}

void Channel::dispatch(Bytes message, bool nested) {
  Reader in(message);
  const auto [service, type] = in.fixed<Header>();
  if (service == Service::channel) {
    if (nested) {
      fail_malformed("a message is nested too deeply");
    }
    on_control(static_cast<Control>(type), in);
  } else if (!silenced_) {
    ++activity_.traffic;
    on_message(service, type, in);
  }
}

void Channel::on_control(Control type, Reader& body) {
  if (type == Control::batch) {
    while (body.left() != 0 && connected_) {
      dispatch(body.raw(body.fixed<BatchedSize>()), true);
    }
  } else if (type == Control::fragment || type == Control::last_fragment) {
    if (fragments_.size() + body.left() > max_message) {
      fail_malformed("a message is too long");
    }
    const Bytes part = body.raw(body.left());
    fragments_.insert(fragments_.end(), part.begin(), part.end());
    ++activity_.traffic;
    if (type == Control::last_fragment) {
      dispatch(std::exchange(fragments_, {}), true);
    }
  } else {
    if (type == Control::heartbeat) {
      peer_patience_ = Duration(body.varint(static_cast<std::uint64_t>(forever.count())));
    }
    on_message(Service::channel, static_cast<std::uint8_t>(type), body);
  }
}

void Channel::watch_liveness(Duration elapsed, Duration passed) {
  unheard_for_ = std::exchange(heard_, false) ? Duration{} : unheard_for_ + elapsed;
  unspoken_for_ = std::exchange(spoken_, false) ? passed - elapsed : unspoken_for_ + passed;
  if (unheard_for_ >= patience_) {
    if (!congested()) {
      send(Service::channel, Control::given_up, 0, [](Writer& /*out*/) {});  // In case it wakes.
    }
    disconnect(fmt::format(
        "nothing has come from it for {:g} s (peer_timeout), so it is frozen or cut off",
        to_seconds(patience_)));
  } else if (unspoken_for_ >= peer_patience_ / 4 && !congested()) {
    send_heartbeat();
  }
}

void Channel::send_heartbeat() {
  const std::uint64_t traffic = activity_.traffic;
  send(Service::channel, Control::heartbeat, max_varint_size,
       [&](Writer& out) { out.varint(static_cast<std::uint64_t>(patience_.count())); });
  activity_.traffic = traffic;
}

}  // namespace pushmesh

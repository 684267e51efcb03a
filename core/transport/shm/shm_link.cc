#include "transport/shm/shm_link.h"

#include "base/status.h"
#include "transport/shm/receiver.h"
#include "transport/shm/sender.h"
#include "transport/shm/side_channel.h"

namespace pushmesh::shm {
namespace {

class ShmLink final : public Link {
 public:
  ShmLink(Descriptor socket, std::shared_ptr<Segment> memory, ShmLayout& layout, std::size_t own)
      : Link({.transport = "shm",
              .same_host = true,
              .mappable = true,
              .one_sided = true,
              .max_frame = max_frame}),
        memory_(std::move(memory)),
        channel_(std::move(socket), layout.flags[own], layout.flags[1 - own]),
        sender_(layout.directions[own], channel_),
        receiver_(layout.directions[1 - own], channel_) {}

  ~ShmLink() override { close(); }

  std::byte* begin_frame(std::size_t size) override { return sender_.begin_frame(size); }
  void end_frame(std::size_t size) override { sender_.end_frame(size); }

  Region expose(RegionId id, const Buffer& buffer) override {
    Region region{.id = id, .size = buffer.size};
    if (channel_.share(buffer)) {
      region.direct = 1;
      region.address = {buffer.segment->id(), segment_offset(buffer)};
    }
    return region;
  }

  std::optional<Region> lend(const Buffer& buffer) override {
    return buffer.size >= least_loan && channel_.share(buffer) ? std::optional(expose(0, buffer))
                                                               : std::nullopt;
  }

  Buffer map(const Region& region) override {
    full_fence();
    return region.direct == 0 || channel_.peer_gone()
               ? Buffer{}
               : channel_.view(region.address[0], region.address[1], region.size);
  }

  /// The peer keeps a whole segment mapped for as long as it lives.
  void revoke(const Region& /*region*/) noexcept override {}

  std::uint64_t write(const Buffer& source, const Region& target, std::uint64_t offset) override {
    return sender_.write(source, target, offset);
  }

  [[nodiscard]] std::uint64_t released() const override { return sender_.released(); }

  bool progress(LinkEvents& events) override {
    // Read first, so that all that the peer did before it went is seen below.
    const bool gone = channel_.peer_gone();
    const bool reclaimed = sender_.waiting() && sender_.reclaim();
    if (receiver_.receive(events)) {
      return true;
    }
    if (gone && !reclaimed) {
      fail(Code::peer_lost, "{}",
           channel_.peer_closed() ? "it closed the link" : "its process ended");
    }
    return reclaimed;
  }

  [[nodiscard]] pollfd interest() const override { return {channel_.socket(), POLLIN, 0}; }

  bool arm() override {
    const bool waiting = sender_.waiting();
    channel_.arm(waiting ? on_record | on_consumption : on_record);
    armed_ = true;
    return !receiver_.has_record() && !channel_.peer_gone() && !(waiting && sender_.can_reclaim());
  }

  void disarm(bool ready) override {
    channel_.disarm();
    armed_ = false;
    if (ready) {
      channel_.read_notes();
    }
  }

  void maintain() override {
    if (!armed_) {  // Otherwise this could swallow a sleeper's doorbell.
      channel_.read_notes();
    }
    channel_.sweep();
  }

  bool try_close() noexcept override { return channel_.try_close(); }
  bool close() noexcept override { return channel_.close(); }

 private:
  std::shared_ptr<Segment> memory_;
  SideChannel channel_;
  Sender sender_;
  Receiver receiver_;
  bool armed_ = false;
};

}  // namespace

std::unique_ptr<Link> make_link(Descriptor socket, std::shared_ptr<Segment> memory, Side side) {
  auto& layout = *reinterpret_cast<ShmLayout*>(memory->data());
  return std::make_unique<ShmLink>(std::move(socket), std::move(memory), layout,
                                   static_cast<std::size_t>(side));
}

}  // namespace pushmesh::shm

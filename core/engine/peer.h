#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/id_table.h"
#include "base/status.h"
#include "cluster/roster.h"
#include "engine/device_messages.h"
#include "engine/liveness.h"
#include "engine/outbox.h"
#include "engine/protocol.h"
#include "engine/transfer.h"
#include "transport/link.h"

namespace pushmesh {

class Context;

/// This node's dealings with one peer: messages of any size in order, transfers, heartbeats and
/// the goodbye. Protocols may call it at any time. What goes wrong with the link never throws at
/// them; they hear of it later, through Protocol::on_departure().
class Peer final : public std::enable_shared_from_this<Peer>, LinkEvents, Immovable {
 public:
  /// Bounds what a peer can make us buffer for one message.
  static constexpr std::size_t max_message = std::size_t{128} << 20;
  /// Bounds the messages that wait here for a peer that does not read them. Beyond it, it is lost.
  static constexpr std::size_t max_backlog = std::size_t{1} << 30;

  Peer(Context& context, const Member& peer);
  ~Peer();

  [[nodiscard]] NodeId id() const { return id_; }
  /// "server 1 (gpu-7, pid 4121)".
  [[nodiscard]] const std::string& name() const { return name_; }
  /// Those of the link, also after it has gone; empty before it has come.
  [[nodiscard]] const Capabilities& capabilities() const { return capabilities_; }
  [[nodiscard]] LinkCounters counters() const { return link_ ? link_->counters() : LinkCounters{}; }
  [[nodiscard]] monitor::Traffic traffic() const;
  /// How many bytes of tensors are better put in a message than transferred.
  [[nodiscard]] std::size_t inline_limit() const { return capabilities_.max_frame / 2; }

  [[nodiscard]] bool linked() const { return link_ != nullptr; }
  /// Whether the peer is known to have the link too.
  [[nodiscard]] bool greeted() const { return greeted_; }
  [[nodiscard]] bool gone() const { return !close_status_.ok(); }
  /// Whether a peer that is gone said goodbye.
  [[nodiscard]] bool left_cleanly() const { return left_cleanly_; }
  /// Whether it said goodbye, and gave no loss as its reason.
  [[nodiscard]] bool left_by_choice() const { return left_cleanly_ && passed_on_.ok(); }
  /// Why the peer is gone: a peer_lost that names it, or else the node whose loss made it close.
  [[nodiscard]] const Status& close_status() const { return close_status_; }
  /// Whether a message would have to wait. Protocol::on_room() says when that ends.
  [[nodiscard]] bool congested() const { return !usable_ || outbox_.has_frames(); }
  /// Bytes of messages that are waiting.
  [[nodiscard]] std::size_t backlog() const { return outbox_.backlog(); }

  /// Sends what `fill(Writer&)` writes, `bound` bytes at most, and returns its size.
  template <typename Type, typename Fill>
  std::size_t send(Service service, Type type, std::size_t bound, const Fill& fill) {
    Writer out = begin_message(service, static_cast<std::uint8_t>(type), bound);
    const std::size_t header = out.size();
    fill(out);
    end_message(out.size());
    return out.size() - header;
  }

  /// Like send(), but the message may share a frame with others, until the context has next polled.
  template <typename Type, typename Fill>
  void send_soon(Service service, Type type, std::size_t bound, const Fill& fill) {
    if (bound > inline_limit()) {
      send(service, type, bound, fill);
      return;
    }
    Writer out = begin_batched(service, static_cast<std::uint8_t>(type), bound);
    fill(out);
    end_batched(out.size());
  }

  void start(SendRequest& transfer, std::int32_t priority);
  void stop(SendRequest& transfer);

  /// Adds a region for `buffer`, which is not empty, to `recv`.
  void expose(RecvRequest& recv, const Buffer& buffer);

  /// Moves the regions of `from`, and the count of what has landed in them, to the empty `to`.
  void hand_over(RecvRequest& from, RecvRequest& to);

  /// Ends and forgets the regions of `recv`. If it is direct, call this only when all that the
  /// peer says it wrote has landed, or the peer is gone.
  void revoke(RecvRequest& recv) {
    if (!recv.regions_.empty()) {
      revoke_regions(recv);
    }
  }

  /// As Link::lend() and Link::map(). Both give nothing once the link has failed.
  std::optional<Region> lend(const Buffer& buffer);
  Buffer map(const Region& region);

  /// Gives the peer up at the next poll. `why` completes "the peer was lost: ".
  void disconnect(std::string why);

  // For the sender and the receiver of device memory.

  void send_numbers(DeviceMessage type, std::initializer_list<std::uint64_t> numbers);
  /// Starts a transfer that the link can carry as it is.
  void write(SendRequest& transfer, std::int32_t priority);
  /// Part of an exposed buffer, or nothing if it is revoked. Throws unless it is there, and is on a
  /// device just if `on_device`.
  Buffer destination(RegionId id, std::uint64_t offset, std::uint64_t size, bool on_device);
  /// `path` is a pushmesh_path, and counts only for device memory.
  void count_landed(RegionId id, std::uint64_t size, std::uint32_t path);

  // The rest is for the context.

  void attach(std::unique_ptr<Link> link);
  /// For a peer that went before it was linked. `why` is ok if it left cleanly.
  void abandon(const Status& why);
  /// Disconnects it, and waits until it has gone.
  void close_now(std::string why);
  /// `readable` is false if the link is known to have nothing. Returns whether anything moved.
  bool poll(bool readable);
  /// Sends what send_soon() has gathered.
  void flush();
  void tick(Duration elapsed);
  /// Tells the peer that nothing more will come. It answers by closing the link.
  void say_goodbye();
  [[nodiscard]] pollfd interest() const {
    return phase_ == Phase::open ? link_->interest() : pollfd{.fd = -1};
  }
  bool arm();
  void disarm(bool ready);

 private:
  enum class Type : std::uint8_t { heartbeat, goodbye, fragment, last_fragment, batch };
  /// Each phase of the end is polled until it is over, so that none holds up other peers.
  enum class Phase : std::uint8_t {
    open,
    flushing,  ///< The peer has said goodbye, and its last bytes are on their way to a device.
    closing,   ///< Our devices and the link are letting go of buffers.
    gone,      ///< Protocols are being told.
  };
  using BatchedSize = std::uint32_t;
  struct DeviceEnds;
  struct Destination {
    Buffer buffer;
    RecvRequest* recv = nullptr;
    bool direct = false;
  };

  void on_frame(Bytes frame) override;
  std::byte* locate(RegionId id, std::uint64_t offset, std::uint64_t size) override;
  void on_landed(RegionId id, std::uint64_t size) override;

  Writer begin_message(Service service, std::uint8_t type, std::size_t bound);
  void end_message(std::size_t size);
  Writer begin_batched(Service service, std::uint8_t type, std::size_t bound);
  void end_batched(std::size_t size);
  static void write_header(Writer& out, Service service, std::uint8_t type);
  void queue_message(std::vector<std::byte> message);
  void dispatch(Bytes message, bool nested);
  void on_own_message(Type type, Reader& body);
  void revoke_regions(RecvRequest& recv);
  void send_heartbeat();
  DeviceEnds& device_ends();
  bool poll_devices();
  bool close_link();
  bool pump();
  [[nodiscard]] bool heard_goodbye() const { return final_landed_ && landed_ >= *final_landed_; }
  bool wind_down();
  bool flush_devices();
  void settle_close_status();
  void tear_down();
  template <typename Call>
  void guarded(const Call& call);

  Context& context_;
  Activity& activity_;
  NodeId id_;
  std::string name_;
  std::unique_ptr<Link> link_;
  Capabilities capabilities_;
  Phase phase_ = Phase::open;
  std::size_t told_ = 0;   ///< How many protocols have dealt with the departure.
  bool usable_ = false;    ///< Linked, and nothing has gone wrong.
  bool silenced_ = false;  ///< We have said goodbye.
  bool greeted_ = false;
  bool left_cleanly_ = false;
  bool link_failed_ = false;  ///< It broke, rather than being given up while the peer may live.
  std::string fault_;
  Status close_status_;
  Status passed_on_;  ///< The loss in the peer's goodbye.

  Outbox outbox_;
  std::vector<std::byte> draft_;  ///< The message being written, if the link had no room for it.
  std::vector<std::byte> batch_;  ///< Messages, each after its size.
  std::size_t batched_ = 0;
  std::vector<std::byte> fragments_;
  IdTable<Destination> destinations_;
  std::unique_ptr<DeviceEnds> device_ends_;  ///< Null until device memory is involved.
  std::uint64_t message_bytes_sent_ = 0;
  std::uint64_t message_bytes_received_ = 0;
  std::uint64_t landed_ = 0;
  std::optional<std::uint64_t> final_landed_;  ///< From the peer's goodbye.
  Liveness liveness_;
};

/// A pointer for whatever may outlast the peer. The context frees the peer of a peer that has been
/// replaced once none of these is left.
class PeerRef {
 public:
  PeerRef() = default;
  PeerRef(Peer* peer) { *this = peer; }

  /// Objects that are recycled mostly keep their peers, and then this costs nothing.
  PeerRef& operator=(Peer* peer) {
    if (peer != held_.get()) {
      held_ = peer != nullptr ? peer->shared_from_this() : nullptr;
    }
    return *this;
  }

  operator Peer*() const { return held_.get(); }
  Peer* operator->() const { return held_.get(); }

 private:
  std::shared_ptr<Peer> held_;
};

}  // namespace pushmesh

#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "cluster/roster.h"
#include "engine/poll_entry.h"
#include "monitor/report.h"
#include "transfer/rendezvous.h"

namespace pushmesh {

class Context;

/// Another node, with or without a link. Protocols may send to it at any time, and hear that it has
/// gone through Protocol::on_departure().
class Peer final : public Channel, public std::enable_shared_from_this<Peer> {
 public:
  Peer(Context& context, const Member& member);
  /// The link must go before `poll_entry_`, to which it gives notice.
  ~Peer();

  [[nodiscard]] NodeId id() const { return id_; }
  /// "server 1 (gpu-7, pid 4121)".
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const Placement& placement() const { return placement_; }
  /// It takes on nothing until the peer is linked().
  Rendezvous& rendezvous() { return rendezvous_ ? *rendezvous_ : make_rendezvous(); }
  [[nodiscard]] LinkCounters counters() const { return link_ ? link_->counters() : LinkCounters{}; }
  [[nodiscard]] monitor::Traffic traffic() const;

  /// Whether it is known to have the link too.
  [[nodiscard]] bool greeted() const { return greeted_; }
  [[nodiscard]] bool gone() const { return !close_status_.ok(); }
  /// Whether one that is gone said goodbye, or may have said so to a scheduler that is gone.
  [[nodiscard]] bool left_cleanly() const { return left_cleanly_; }
  /// Whether it said goodbye, and gave no loss as its reason.
  [[nodiscard]] bool left_by_choice() const { return left_cleanly_ && passed_on_.ok(); }
  /// Why it is gone: a peer_lost that names it, or else the node whose loss made it close.
  [[nodiscard]] const Status& close_status() const { return close_status_; }

  /// On a worker: whether this server has said that it drains.
  [[nodiscard]] bool draining() const { return draining_; }
  /// Whether this server has been draining for `drain_grace`, or is gone.
  [[nodiscard]] bool out_of_service() const { return grace_over_ || gone(); }
  void end_grace() { grace_over_ = true; }

  /// For one without a rank, which is known only by what it says. Throws if it has sent bytes.
  void introduce(std::string name, const Placement& placement);

  /// Protocol::on_room() says when the link is there, and on_departure() that it cannot be made.
  void connect() override;

 private:
  friend class Context;
  friend class Membership;
  friend class Poller;

  /// Each phase of the end is polled until it is over, so that none holds up other peers.
  enum class Phase : std::uint8_t {
    open,
    flushing,  ///< It has said goodbye, and its last bytes are on their way to a device.
    closing,   ///< Our devices and the link are letting go of buffers.
    gone,      ///< Protocols are being told.
  };

  void attach(std::unique_ptr<Link> link);
  /// Gives up one that has no link, on the scheduler's word. `why` is ok if it left cleanly,
  /// which it may have done because of a `loss`.
  void abandon(const Status& why, const Status& loss = {});
  /// Ends one that has no link, if it has been given up.
  void end_if_abandoned();
  /// `readable` is false if the link is known to have nothing. Returns whether anything moved.
  bool poll(bool readable) {
    bool moved = false;
    with_link([&](Link& link) { moved = readable && link.progress(*this); });
    return (has_work() && poll_further()) || moved;
  }
  /// Whether it needs polling even if its link has nothing.
  [[nodiscard]] bool has_work() const {
    return congested() || final_landed_ || (rendezvous_ && rendezvous_->busy());
  }
  [[nodiscard]] bool ending() const { return phase_ != Phase::open; }
  bool poll_further();
  void tick(Duration elapsed);
  /// Says that nothing more will come. The other end answers by closing the link.
  void say_goodbye();
  [[nodiscard]] pollfd interest() const {
    return phase_ == Phase::open ? link_->interest() : pollfd{.fd = -1};
  }
  bool arm();
  void disarm(bool ready);

  void on_frame(Bytes frame) override;
  void on_message(Service service, std::uint8_t type, Reader body) override;
  void on_own_message(Service service, std::uint8_t type, Reader body);
  std::byte* locate(RegionId id, std::uint64_t offset, std::uint64_t size) override;
  void on_landed(RegionId id, std::uint64_t size) override;

  Rendezvous& make_rendezvous();
  [[nodiscard]] std::uint64_t written() const { return rendezvous_ ? rendezvous_->written() : 0; }
  [[nodiscard]] bool heard_goodbye() const { return final_landed_ && landed_ >= *final_landed_; }
  bool wind_down();
  bool flush_devices();
  void note_own_pause(Time now);
  void blame_own_pause();
  void settle_close_status();
  void tear_down();

  Context& context_;
  std::unique_ptr<Rendezvous> rendezvous_;     ///< Null until a transfer needs it.
  std::optional<std::uint64_t> final_landed_;  ///< From its goodbye.
  std::uint64_t landed_ = 0;
  NodeId id_;
  std::string name_;
  Placement placement_;
  Phase phase_ = Phase::open;
  std::size_t told_ = 0;  ///< How many protocols have dealt with its departure.
  bool dialled_ = false;
  bool greeted_ = false;
  bool ended_ = false;  ///< It is gone, and all protocols have been told.
  bool left_cleanly_ = false;
  bool draining_ = false;
  bool grace_over_ = false;
  bool gave_up_ = false;  ///< It has said that it takes this node for frozen.
  Duration own_pause_{};  ///< The last that was long, by this peer's measure.
  Time own_pause_ended_ = Time::min();
  Status close_status_;
  Status passed_on_;  ///< The loss in its goodbye.
  PollEntry poll_entry_{*this};
};

/// A pointer for whatever may outlast a peer. One that has been replaced is freed once none of
/// these is left.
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

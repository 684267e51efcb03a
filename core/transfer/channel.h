#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <string>
#include <vector>

#include "base/clock.h"
#include "base/status.h"
#include "transfer/activity.h"
#include "transport/link.h"
#include "wire/codec.h"

namespace pushmesh {

/// Whom a message is for. The numbers are part of the wire format.
enum class Service : std::uint8_t {
  channel,
  transfer,
  exchange,
  collective,
  store,
  rma,
  pool,
  count
};

/// This end of a link, as messages of any size in order, with heartbeats that show whether the
/// other end lives. The first message asks for the link, and messages wait until it has come. What
/// goes wrong with the link never throws at a sender: the channel stops being connected(), and
/// drops what it is given.
class Channel : protected LinkEvents, Immovable {
 public:
  /// Bounds what a peer can make us buffer for one message.
  static constexpr std::size_t max_message = std::size_t{128} << 20;
  /// Bounds the messages that wait here for a peer that does not read them. Beyond it, it is lost.
  static constexpr std::size_t max_backlog = std::size_t{1} << 30;
  /// The eager_limit() before there is a link: that of the transports with the smallest frames.
  static constexpr std::size_t unlinked_eager_limit = std::size_t{8} << 10;

  /// Those of the link, also after it has gone; empty before it has come.
  [[nodiscard]] const Capabilities& capabilities() const { return capabilities_; }
  /// How many bytes of tensors are better put in a message than sent by rendezvous.
  [[nodiscard]] std::size_t eager_limit() const { return eager_limit_; }
  [[nodiscard]] Activity& activity() const { return activity_; }

  [[nodiscard]] bool linked() const { return link_ != nullptr; }
  /// It has never been linked, and has not been given up.
  [[nodiscard]] bool awaits_link() const { return awaits_link_; }
  /// Linked, and nothing has gone wrong.
  [[nodiscard]] bool connected() const { return connected_; }
  /// Whether a message would have to wait. Protocol::on_room() says when that ends.
  [[nodiscard]] bool congested() const { return !connected_ || backlog_ != 0; }
  /// The memory that the waiting messages take.
  [[nodiscard]] std::size_t backlog() const { return backlog_; }

  /// Sends what `fill(Writer&)` writes, `bound` bytes at most, and returns its size.
  template <typename Type, typename Fill>
  std::size_t send(Service service, Type type, std::size_t bound, const Fill& fill) {
    bound += header_size;
    std::byte* const frame = batched_ == 0 ? begin_frame(bound) : nullptr;
    Writer out({frame != nullptr ? frame : begin_slowly(service, bound), bound});
    out.fixed(Header{service, static_cast<std::uint8_t>(type)});
    fill(out);
    frame != nullptr ? end_frame(out.size()) : end_slowly(out.size());
    return out.size() - header_size;
  }

  /// Like send(), but the message may wait to share a frame, until the next send() or poll.
  template <typename Type, typename Fill>
  void send_soon(Service service, Type type, std::size_t bound, const Fill& fill) {
    if (bound > eager_limit() || !connected_) {
      send(service, type, bound, fill);
      return;
    }
    bound += header_size;
    Writer out({begin_batched(bound), bound});
    out.fixed(Header{service, static_cast<std::uint8_t>(type)});
    fill(out);
    end_batched(out.size());
  }

  /// Sends what send_soon() has gathered.
  void flush();

  /// Starts to make the link, unless that has been done or the peer has been given up.
  virtual void connect() = 0;

  /// Has the next poll visit it, and wakes a poller that is asleep.
  void note_work() {
    activity_.work_pending = true;
    activate();
  }

  /// Gives the peer up at the next poll. `why` completes "the peer was lost: ".
  void disconnect(std::string why);

  /// Runs `call(Link&)` if it is connected, and disconnects if that throws.
  template <typename Call>
  void with_link(const Call& call) {
    if (connected_) {
      try {
        call(*link_);
      } catch (const std::exception&) {
        on_failure();
      }
    }
  }

 protected:
  enum class Control : std::uint8_t {
    heartbeat,
    goodbye,
    fragment,
    last_fragment,
    batch,
    given_up
  };
  /// Why it is no longer connected.
  enum class Fault : std::uint8_t { given_up, link_broke, local_error };

  /// It gives the peer up after a silence of `patience`.
  Channel(Activity& activity, Duration patience) : activity_(activity), patience_(patience) {}
  ~Channel() = default;

  /// Each message but those that frame others. Heartbeats come here too, after they are noted.
  virtual void on_message(Service service, std::uint8_t type, Reader body) = 0;

  /// For LinkEvents::on_frame(). `deliver` does what on_message() does, without a virtual call.
  template <typename Deliver>
  void receive(Bytes frame, const Deliver& deliver) {
    bytes_received_ += frame.size();
    heard_ = true;
    if (frame.size() >= header_size && frame[0] != std::byte{} && connected_ && !silenced_) {
      ++activity_.traffic;
      deliver(static_cast<Service>(frame[0]), static_cast<std::uint8_t>(frame[1]),
              Reader(frame.subspan(header_size)));
    } else if (connected_) {
      dispatch(frame, false);
    }
  }

  void attach(std::unique_ptr<Link> link);
  /// Hands the link the frames that had to wait. Returns whether any went.
  bool send_backlog();
  /// Sends a heartbeat, or gives the peer up, when that is due. Of the time that has
  /// `passed` since the last call, this process may have run only for `elapsed`.
  void watch_liveness(Duration elapsed, Duration passed);
  void activate() {
    if (!active_) [[unlikely]] {
      join_active();
    }
  }
  void note_heard() { heard_ = true; }
  void note_spoken() { spoken_ = true; }
  [[nodiscard]] Duration peer_patience() const { return peer_patience_; }
  void drop_messages();

  std::unique_ptr<Link> link_;
  bool connected_ = false;
  bool awaits_link_ = true;
  bool active_ = true;     ///< False while polls pass it over. Only the poller makes it so.
  bool silenced_ = false;  ///< It has said goodbye, and neither sends nor delivers any more.
  Fault fault_ = Fault::given_up;
  std::string fault_text_;
  std::uint64_t bytes_sent_ = 0;
  std::uint64_t bytes_received_ = 0;

 private:
  struct Header {
    Service service;
    std::uint8_t type;
  };
  static constexpr std::size_t header_size = sizeof(Header);
  using BatchedSize = std::uint32_t;

  /// Null if the message cannot go straight to the link.
  std::byte* begin_frame(std::size_t bound) {
    std::byte* room = nullptr;
    if (backlog_ == 0 && bound <= capabilities_.max_frame && !silenced_) {
      with_link([&](Link& link) { room = link.begin_frame(bound); });
    }
    return room;
  }
  void end_frame(std::size_t size) {
    with_link([&](Link& link) { link.end_frame(size); });
    note_sent(size);
  }
  void note_sent(std::size_t size) {
    bytes_sent_ += size;
    spoken_ = true;
    ++activity_.traffic;
    note_work();
  }
  void join_active() noexcept;
  std::byte* begin_slowly(Service service, std::size_t bound);
  void end_slowly(std::size_t size);
  [[nodiscard]] bool fits_batch(std::size_t bound) const;
  std::byte* begin_batched(std::size_t bound);
  void end_batched(std::size_t size);
  void queue(std::vector<std::byte> message);
  void send_heartbeat();
  void on_failure();

  void dispatch(Bytes message, bool nested);
  void on_control(Control type, Reader& body);

  Activity& activity_;
  Capabilities capabilities_;
  std::size_t eager_limit_ = unlinked_eager_limit;
  std::size_t backlog_ = 0;
  std::size_t batched_ = 0;
  bool flush_due_ = false;  ///< It is in Activity::unflushed.

  // Liveness adds up ticks instead of reading a clock. So traffic costs one store, and time for
  // which this process was itself stopped is not held against the peer.
  bool heard_ = false;
  bool spoken_ = false;
  Duration unheard_for_{};
  Duration unspoken_for_{};
  Duration patience_;
  Duration peer_patience_{};  ///< Its own setting, which may differ from ours.

  /// Where the message that is being written will go, if not straight to the link.
  enum class Detour : std::uint8_t { frame, batch, draft } detour_ = Detour::draft;
  std::vector<std::byte> draft_;
  std::vector<std::byte> batch_;              ///< Messages, each after its size.
  std::list<std::vector<std::byte>> frames_;  ///< Whole messages, until there is a link.
  std::vector<std::byte> fragments_;

  friend void flush_batches(Activity& activity);
};

/// Sends what all channels have gathered.
void flush_batches(Activity& activity);

}  // namespace pushmesh

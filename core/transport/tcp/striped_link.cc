
#include <sys/socket.h>

#include <algorithm>
#include <deque>

#include "transport/tcp/links.h"
#include "transport/tcp/stream.h"
#include "transport/tcp/stripe.h"

namespace pushmesh::tcp {
namespace {

/// A smaller write is over before an I/O thread has woken.
constexpr std::uint64_t least_striped = std::uint64_t{128} << 10;

/// Small enough to spread a megabyte over four streams.
constexpr std::uint64_t stripe_piece = std::uint64_t{256} << 10;

/// What keeps an I/O thread busy until the link's thread has woken to give it more.
constexpr std::uint64_t stripe_backlog = std::uint64_t{1} << 20;

class StripedLink final : public Link {
 public:
  StripedLink(std::unique_ptr<Link> first, std::shared_ptr<IoThreads> io_threads, Duration patience)
      : Link(first->capabilities()),
        patience_(patience),
        io_threads_(std::move(io_threads)),
        first_(std::move(first)),
        watched_(first_->interest()),
        sockets_{watched_.fd} {
    ready_.add(watched_);
    ready_.add({shared_->news.fd(), POLLIN, 0});
  }

  ~StripedLink() override { close(); }

  void add(Descriptor socket) {
    const std::scoped_lock lock(shared_->mutex);
    sockets_.push_back(socket.get());
    stripes_.reserve(stripes_.size() + 1);
    stripes_.push_back(Stripe::start(make_link(std::move(socket)), shared_, *io_threads_));
  }

  std::byte* begin_frame(std::size_t size) override { return first_->begin_frame(size); }

  void end_frame(std::size_t size) override {
    if (end_.ok()) {
      first_->end_frame(size);
      follow_first();
    }
  }

  Region expose(RegionId id, const Buffer& buffer) override {
    const std::scoped_lock lock(shared_->mutex);
    shared_->regions[id] = buffer;
    return first_->expose(id, buffer);
  }

  void revoke(const Region& region) noexcept override {
    std::unique_lock lock(shared_->mutex);
    shared_->regions.erase(region.id);
    shared_->let_go.wait(lock, [&] {
      return std::ranges::none_of(stripes_, [&](auto& one) { return one->filling(region.id); });
    });
  }

  std::uint64_t write(const Buffer& source, const Region& target, std::uint64_t offset) override {
    if (!end_.ok()) {
      return 0;
    }
    return source.size < least_striped ? write_on_first(source, target, offset)
                                       : write_on_stripe(source, target, offset);
  }

  void flush() override {
    first_->flush();
    follow_first();
  }

  [[nodiscard]] std::uint64_t released() const override {
    return unreleased_.empty() ? accepted_ : unreleased_.front().start;
  }

  bool progress(LinkEvents& events) override {
    bool moved = progress_first(events);
    moved = read_shared() || moved;
    for (const StripeState::ArrivedPiece& arrival : arrivals_) {
      events.on_landed(arrival.region, arrival.size);
    }
    if (first_ended_ && stripes_ended_) {
      throw Error(end_);
    }
    return moved;
  }

  [[nodiscard]] pollfd interest() const override { return {ready_.fd(), POLLIN, 0}; }

  bool arm() override { return first_ended_ || first_->arm(); }
  void disarm(bool ready) override { first_->disarm(ready); }

  void maintain() override {
    first_->maintain();
    const std::scoped_lock lock(shared_->mutex);
    for (const auto& stripe : stripes_) {
      stripe->maintain(patience_);
    }
  }

  bool try_close() noexcept override {
    const std::scoped_lock lock(shared_->mutex);
    bool idle = true;
    for (const auto& stripe : stripes_) {
      idle = stripe->stop() && idle;
    }
    return idle;
  }

  bool close() noexcept override {
    const std::scoped_lock lock(shared_->mutex);
    for (const auto& stripe : stripes_) {
      stripe->close();
    }
    return first_->close();
  }

 private:
  struct Unreleased {
    std::uint64_t start;   ///< Among all the bytes that this link has accepted.
    const Stripe* stripe;  ///< Null for the first connection.
    std::uint64_t mark;    ///< What that one's released() must reach.
  };

  std::uint64_t write_on_first(const Buffer& source, const Region& target, std::uint64_t offset) {
    const std::uint64_t size = first_->write(source, target, offset);
    if (size != 0) {
      accepted_on_first_ += size;
      unreleased_.push_back({accepted_, nullptr, accepted_on_first_});
      accepted_ += size;
    }
    follow_first();
    return size;
  }

  std::uint64_t write_on_stripe(const Buffer& source, const Region& target, std::uint64_t offset) {
    const auto backlog = [](const auto& one) { return one->queued() - one->released(); };
    const std::scoped_lock lock(shared_->mutex);
    // Of those with the least to do, the one that has waited longest.
    const auto idlest = std::ranges::min_element(stripes_, {}, backlog);
    if (backlog(*idlest) >= stripe_backlog) {
      return 0;
    }
    std::rotate(idlest, idlest + 1, stripes_.end());
    Stripe& stripe = *stripes_.back();
    const std::uint64_t size = std::min(source.size, stripe_piece);
    stripe.queue({source.slice(0, size), target.id, offset});
    unreleased_.push_back({accepted_, &stripe, stripe.queued()});
    accepted_ += size;
    return size;
  }

  bool progress_first(LinkEvents& events) {
    if (first_ended_) {
      return false;
    }
    try {
      const bool moved = first_->progress(events);
      follow_first();
      return moved;
    } catch (const Hangup& hangup) {
      first_ended_ = true;
      ready_.remove(watched_.fd);
      wind_down(hangup.status());
      return true;
    }
  }

  /// Keeps interest() true to the first connection's.
  void follow_first() {
    if (const pollfd wanted = first_->interest();
        wanted.events != watched_.events && !first_ended_) {
      ready_.change(watched_ = wanted);
    }
    if (!unreleased_.empty()) {
      const std::scoped_lock lock(shared_->mutex);
      if (forget_released()) {
        shared_->announce();
      }
    }
  }

  bool forget_released() {
    const auto held = std::ranges::find_if(unreleased_, [&](const Unreleased& write) {
      return (write.stripe == nullptr ? first_->released() : write.stripe->released()) < write.mark;
    });
    const bool any = held != unreleased_.begin();
    unreleased_.erase(unreleased_.begin(), held);
    return any;
  }

  /// Returns whether there was news.
  bool read_shared() {
    arrivals_.clear();
    const std::scoped_lock lock(shared_->mutex);
    const bool released = forget_released();
    if (!std::exchange(shared_->has_news, false)) {
      return released;
    }
    shared_->news.clear();
    arrivals_.swap(shared_->arrivals);
    stripes_ended_ = true;
    for (const auto& stripe : stripes_) {
      stripes_ended_ = stripes_ended_ && stripe->ended();
    }
    if (!shared_->fault.ok()) {
      throw Error(shared_->fault);
    }
    if (!shared_->hangup.ok()) {
      wind_down(shared_->hangup);
    }
    return true;
  }

  /// When one connection ends, the others may still have bytes to deliver, so the link lasts until
  /// all have ended. In case that one was cut alone, each side that notices stops sending on all.
  void wind_down(const Status& cause) {
    if (end_.ok()) {
      end_ = cause;
      for (const int socket : sockets_) {
        shutdown(socket, SHUT_WR);
      }
    }
  }

  Duration patience_;
  std::shared_ptr<IoThreads> io_threads_;
  std::shared_ptr<StripeState> shared_ = std::make_shared<StripeState>();
  std::unique_ptr<Link> first_;
  std::vector<std::shared_ptr<Stripe>> stripes_;
  Epoll ready_;
  pollfd watched_;
  std::vector<int> sockets_;

  std::deque<Unreleased> unreleased_;
  std::uint64_t accepted_ = 0;
  std::uint64_t accepted_on_first_ = 0;
  std::vector<StripeState::ArrivedPiece> arrivals_;

  Status end_;  ///< Of the connection that ended first.
  bool first_ended_ = false;
  bool stripes_ended_ = false;
};

}  // namespace

std::unique_ptr<Link> make_striped_link(Descriptor first, std::vector<Descriptor> stripes,
                                        std::shared_ptr<IoThreads> io_threads, Duration patience) {
  auto link =
      std::make_unique<StripedLink>(make_link(std::move(first)), std::move(io_threads), patience);
  for (Descriptor& socket : stripes) {
    link->add(std::move(socket));
  }
  return link;
}

}  // namespace pushmesh::tcp

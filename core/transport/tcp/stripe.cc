#include "transport/tcp/stripe.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <utility>

#include "transport/tcp/stream.h"

namespace pushmesh::tcp {
namespace {

/// After so many, the other sockets that are ready come first.
constexpr int most_turns = 8;

}  // namespace

Stripe::Stripe(std::unique_ptr<Link> connection, std::shared_ptr<StripeState> shared,
               IoThreads& io_threads)
    : connection_(std::move(connection)),
      socket_(connection_->interest().fd),
      shared_(std::move(shared)),
      io_threads_(io_threads) {}

std::shared_ptr<Stripe> Stripe::start(std::unique_ptr<Link> connection,
                                      std::shared_ptr<StripeState> shared, IoThreads& io_threads) {
  std::shared_ptr<Stripe> stripe(new Stripe(std::move(connection), std::move(shared), io_threads));
  io_threads.add(stripe->connection_->interest(), stripe);
  return stripe;
}

void Stripe::queue(const Piece& piece) {
  pieces_.push_back(piece);
  queued_ += piece.source.size;
  if (pieces_.size() == 1 && !busy_) {
    watch();
  }
}

void Stripe::watch() const {
  pollfd interest = connection_->interest();
  if (!pieces_.empty()) {
    interest.events |= POLLOUT;
  }
  io_threads_.watch_again(interest);
}

// Heartbeats take the first connection, and do not show that this one is cut off. TCP_USER_TIMEOUT
// would, but it also ends a connection whose reader is only suspended.
void Stripe::maintain(Duration patience) {
  if (!busy_) {
    connection_->maintain();
  }
  tcp_info info{};
  socklen_t size = sizeof info;
  getsockopt(socket_, IPPROTO_TCP, TCP_INFO, &info, &size);
  const Time now = Clock::now();
  const bool unanswered = info.tcpi_retransmits != 0 || info.tcpi_probes != 0;
  unanswered_since_ = unanswered ? std::min(unanswered_since_, now) : never;
  if (now >= after(unanswered_since_, patience) &&
      std::chrono::milliseconds(info.tcpi_last_ack_recv) >= patience) {
    fail(Code::peer_lost, "one of its streams (tcp_streams) has been cut off for {:g} s",
         to_seconds(patience));
  }
}

bool Stripe::stop() noexcept {
  stopped_ = true;
  return !busy_;
}

void Stripe::close() noexcept {
  stop();
  if (!std::exchange(closed_, true)) {
    shared_->let_go.wait(shared_->mutex, [&] { return !busy_; });
    io_threads_.remove(socket_);
    connection_->close();
  }
}

void Stripe::serve() noexcept {
  std::unique_lock lock(shared_->mutex);
  if (busy_ || stopped_ || ended_) {
    return;
  }
  busy_ = true;
  lock.unlock();
  Status hangup;
  Status fault = attempt([&] {
    try {
      for (int turn = 0; turn < most_turns && take_turn(); ++turn) {
      }
    } catch (const Hangup& end) {
      hangup = end.status();
    }
  });
  lock.lock();
  busy_ = false;
  leave_region();
  if (fault.ok() && hangup.ok()) {
    fault = attempt([&] { watch(); });
  }
  ended_ = !fault.ok() || !hangup.ok();
  if (ended_) {
    (fault.ok() ? shared_->hangup : shared_->fault) = fault.ok() ? hangup : fault;
    shared_->announce();
  }
  if (closed_) {
    shared_->let_go.notify_all();
  }
}

/// Returns whether another turn is worth trying.
bool Stripe::take_turn() {
  std::unique_lock lock(shared_->mutex);
  const Piece next = pieces_.empty() ? Piece{} : pieces_.front();
  lock.unlock();

  const bool taken = next.source.size != 0 &&
                     connection_->write(next.source, {.id = next.region}, next.offset) != 0;
  const bool moved = connection_->progress(*this);

  lock.lock();
  leave_region();
  if (taken) {
    pieces_.pop_front();
  }
  if (std::exchange(released_, connection_->released()) != connection_->released()) {
    shared_->announce();
  }
  return (taken || moved) && !stopped_;
}

void Stripe::leave_region() {
  if (std::exchange(filling_, std::nullopt)) {
    shared_->let_go.notify_all();
  }
}

void Stripe::on_frame(Bytes /*frame*/) { fail_malformed("a frame came on a stream for tensors"); }

std::byte* Stripe::locate(RegionId id, std::uint64_t offset, std::uint64_t size) {
  const std::scoped_lock lock(shared_->mutex);
  leave_region();
  const auto found = shared_->regions.find(id);
  if (found == shared_->regions.end()) {
    return nullptr;
  }
  const Buffer& buffer = found->second;
  if (offset > buffer.size || size > buffer.size - offset) {
    fail_malformed("a write does not fit its region");
  }
  filling_ = id;
  return buffer.data + offset;
}

void Stripe::on_landed(RegionId id, std::uint64_t size) {
  const std::scoped_lock lock(shared_->mutex);
  leave_region();
  std::vector<StripeState::ArrivedPiece>& arrivals = shared_->arrivals;
  if (arrivals.empty() || arrivals.back().region != id) {
    arrivals.push_back({id, 0});
  }
  arrivals.back().size += size;
  shared_->announce();
}

}  // namespace pushmesh::tcp

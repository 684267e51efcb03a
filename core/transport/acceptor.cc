#include "transport/acceptor.h"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>

#include "base/status.h"

namespace pushmesh {
namespace {

/// A connection that cannot be accepted keeps its listener readable, so retrying at once would
/// spin.
constexpr auto pause_after_failure = std::chrono::milliseconds(100);

}  // namespace

Acceptor::Acceptor(const Settings& settings, std::vector<const Transport*> transports,
                   const Identity& self, Connector::Expects welcomes, Connector::OnLink on_link)
    : log_(settings.log_level),
      patience_(settings.peer_timeout),
      key_(derive_key(settings.token)),
      transports_(std::move(transports)),
      self_(self),
      welcomes_(std::move(welcomes)),
      on_link_(std::move(on_link)) {}

Time Acceptor::watch(std::vector<pollfd>& watched) const {
  const bool paused = Clock::now() < paused_until_;
  Time wake = paused ? paused_until_ : never;
  for (const Pending& pending : pending_) {
    watched.push_back({pending.handshake.socket(), POLLIN, 0});
    wake = std::min(wake, pending.deadline);
  }
  for (const Transport* transport : transports_) {
    watched.push_back({paused || full() ? -1 : transport->listener(), POLLIN, 0});
  }
  return wake;
}

void Acceptor::advance(std::span<const pollfd> results) {
  auto result = results.begin();
  const Time now = Clock::now();
  for (auto pending = pending_.begin(); pending != pending_.end(); ++result) {
    const bool over = result->revents != 0 && advance(pending->handshake);
    pending = over || now >= pending->deadline ? pending_.erase(pending) : std::next(pending);
  }
  try {
    for (const Transport* transport : transports_) {
      if ((result++)->revents != 0 && !full()) {
        admit(*transport);
      }
    }
  } catch (const Error& error) {
    log_(std::exchange(warned_, true) ? LogLevel::debug : LogLevel::warning,
         "{} keeps its peers waiting: {}", to_string(self_.node), error.what());
    paused_until_ = deadline_in(pause_after_failure);
  }
}

bool Acceptor::sets_up(const Identity& peer) const {
  return std::ranges::any_of(pending_, [&](const Pending& pending) {
    return pending.proven() && pending.handshake.peer() == peer;
  });
}

void Acceptor::stop_accepting() {
  transports_.clear();
  pending_.remove_if([](const Pending& pending) { return !pending.proven(); });
}

bool Acceptor::full() const {
  return pending_.size() == max_pending && std::ranges::all_of(pending_, &Pending::proven);
}

void Acceptor::admit(const Transport& transport) {
  const int fd = accept4(transport.listener(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (fd < 0 && (errno == EAGAIN || errno == ECONNABORTED)) {
    return;
  }
  if (fd < 0 && (errno == EMFILE || errno == ENFILE) && evict_unauthenticated()) {
    return;
  }
  Descriptor socket(fd, "cannot accept a connection");
  if (pending_.size() == max_pending && !evict_unauthenticated()) {
    // A real peer that is dropped before it has proven itself dials again.
    pending_.erase(std::ranges::min_element(
        pending_, {}, [](const Pending& pending) { return pending.handshake.stage(); }));
  }
  pending_.push_back(
      {Handshake::accept(transport, std::move(socket), key_, self_), deadline_in(patience_)});
}

/// Drops the oldest connection that has not even named this job.
bool Acceptor::evict_unauthenticated() {
  const auto oldest =
      std::ranges::find(pending_, Handshake::Stage::stranger,
                        [](const Pending& entry) { return entry.handshake.stage(); });
  if (oldest == pending_.end()) {
    return false;
  }
  pending_.erase(oldest);
  return true;
}

/// Returns whether the handshake is over, one way or the other.
bool Acceptor::advance(Handshake& handshake) {
  try {
    std::unique_ptr<Link> link = handshake.advance(welcomes_);
    if (!link) {
      return false;
    }
    on_link_(handshake.peer(), std::move(link));
  } catch (const std::exception& error) {
    const bool proven = handshake.stage() == Handshake::Stage::proven;
    // A dialer that hangs up has said why, and may well come back over another transport.
    const bool ours = current_failure().code() != Code::peer_lost;
    const LogLevel level = !proven ? LogLevel::debug : ours ? LogLevel::warning : LogLevel::info;
    log_(level, "{} dropped a connection from {}: {}", to_string(self_.node),
         proven ? to_string(handshake.peer().node) : "a stranger", error.what());
  }
  return true;
}

}  // namespace pushmesh

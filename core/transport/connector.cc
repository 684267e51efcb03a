#include "transport/connector.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <list>
#include <optional>
#include <sstream>

#include "base/network.h"
#include "base/status.h"
#include "base/text.h"
#include "transport/acceptor.h"
#include "transport/handshake.h"

namespace pushmesh {

/// One try to reach a peer over one transport. The peer's first address is the one to use, and the
/// others are dialled as well once it has failed or stayed silent. Whichever answers the handshake
/// first gets the link; the rest are dropped before they can become one.
class ConnectAttempt {
 public:
  struct Parties {
    const Transport& transport;
    const Digest& key;
    const Identity& self;
    const Identity& peer;
  };

  /// `head_start` is how long the first address may take to connect before the others are tried.
  ConnectAttempt(const Parties& parties, const std::vector<std::string>& addresses,
                 Duration head_start);

  /// Throws with each address's reason, timeout at `deadline`, or closed when `stop` is raised.
  std::unique_ptr<Link> run(Time deadline, const Signal& stop);

  /// The peer was reached, so a failure is the transport's own.
  [[nodiscard]] bool proven() const { return proven_; }
  /// It was reached at another address than its first.
  [[nodiscard]] bool diverted() const { return diverted_; }

 private:
  struct Attempt {
    std::string address;
    bool first = false;
    Time due;  ///< When to dial, or to advance the handshake, even if no socket is ready.
    Time expiry = never;
    Duration pause = std::chrono::milliseconds(2);
    Descriptor socket;  ///< While it connects.
    std::optional<Handshake> handshake;
  };

  std::unique_ptr<Link> advance(Attempt& attempt);
  std::unique_ptr<Link> step(Attempt& attempt);
  void note_failure(const Attempt& attempt, const Status& why);
  void start_others(Time when);
  std::vector<bool> wait(Time deadline, const Signal& stop) const;

  Parties parties_;
  std::list<Attempt> attempts_;
  Code code_ = Code::unavailable;
  std::string reasons_;
  bool first_connected_ = false;
  bool others_started_ = false;
  bool proven_ = false;
  bool diverted_ = false;
};

namespace {

constexpr Duration longest_redial_pause = std::chrono::milliseconds(500);

/// A peer that has yet to get its roster takes connections, but does not answer them.
constexpr Duration answer_head_start = std::chrono::seconds(5);

/// For an address other than the first to connect. A dead peer must not hide behind a silent one.
constexpr Duration fallback_connect_time = std::chrono::milliseconds(3500);

}  // namespace

ConnectAttempt::ConnectAttempt(const Parties& parties, const std::vector<std::string>& addresses,
                               Duration head_start)
    : parties_(parties) {
  for (const std::string& address : addresses) {
    const bool first = attempts_.empty();
    attempts_.push_back({address, first, first ? Time::min() : deadline_in(head_start)});
  }
}

std::unique_ptr<Link> ConnectAttempt::run(Time deadline, const Signal& stop) {
  while (!attempts_.empty()) {
    const std::vector<bool> ready = wait(deadline, stop);
    auto is_ready = ready.begin();
    for (auto attempt = attempts_.begin(); attempt != attempts_.end(); ++is_ready) {
      try {
        if (auto link = *is_ready ? advance(*attempt) : nullptr) {
          diverted_ = !attempt->first;
          return link;
        }
        if (Clock::now() >= attempt->expiry) {
          fail(Code::unavailable, "no answer from {}", attempt->address);
        }
      } catch (const Error& error) {
        if (proven_) {
          throw;
        }
        note_failure(*attempt, error.status());
        attempt = attempts_.erase(attempt);
        continue;
      }
      if (attempt->handshake && attempt->handshake->stage() != Handshake::Stage::stranger) {
        attempts_.erase(std::next(attempt), attempts_.end());
        attempts_.erase(attempts_.begin(), attempt);
        break;
      }
      ++attempt;
    }
    if (!attempts_.empty() && Clock::now() >= deadline) {
      append_item(reasons_, fmt::format("no answer from {} in time", attempts_.front().address));
      throw Error({Code::timeout, reasons_});
    }
  }
  throw Error({code_, reasons_});
}

std::unique_ptr<Link> ConnectAttempt::advance(Attempt& attempt) {
  try {
    return step(attempt);
  } catch (const Error& error) {
    proven_ = attempt.handshake && attempt.handshake->stage() == Handshake::Stage::proven;
    // A crowded listener hangs up on real peers too. A dead one refuses the next connection.
    if (proven_ || error.status().code() != Code::peer_lost) {
      throw;
    }
  }
  attempt.handshake.reset();
  attempt.due = deadline_in(attempt.pause);
  attempt.pause = std::min(2 * attempt.pause, longest_redial_pause);
  return nullptr;
}

std::unique_ptr<Link> ConnectAttempt::step(Attempt& attempt) {
  attempt.due = never;
  if (attempt.handshake) {
    auto link = attempt.handshake->advance();
    attempt.due = link ? never : attempt.handshake->retry_at();
    return link;
  }
  if (!attempt.socket) {
    others_started_ |= !attempt.first;
    attempt.socket = parties_.transport.connect(attempt.address);
    if (!attempt.socket) {
      fail(Code::peer_lost, "it is too busy");
    }
    attempt.expiry = attempt.first ? never : deadline_in(fallback_connect_time);
    return nullptr;
  }
  attempt.expiry = never;
  if (const int cause = connect_error(attempt.socket.get()); cause != 0 && cause != ECONNRESET) {
    fail_system(fmt::format("cannot connect to {}", attempt.address), cause);
  }
  if (attempt.first && !std::exchange(first_connected_, true)) {
    start_others(deadline_in(answer_head_start));
  }
  attempt.handshake = Handshake::dial(parties_.transport, std::move(attempt.socket), parties_.key,
                                      parties_.self, parties_.peer);
  return nullptr;
}

void ConnectAttempt::note_failure(const Attempt& attempt, const Status& why) {
  append_item(reasons_, why.message());
  if (attempt.first) {
    code_ = why.code();
    start_others(Time::min());
  }
}

void ConnectAttempt::start_others(Time when) {
  for (Attempt& attempt : attempts_) {
    if (!attempt.first && !others_started_) {
      attempt.due = when;
    }
  }
}

/// Returns which attempts can go on.
std::vector<bool> ConnectAttempt::wait(Time deadline, const Signal& stop) const {
  std::vector<pollfd> watched;
  for (const Attempt& attempt : attempts_) {
    watched.push_back(attempt.handshake ? pollfd{attempt.handshake->socket(), POLLIN, 0}
                                        : pollfd{attempt.socket.get(), POLLOUT, 0});
    deadline = std::min({deadline, attempt.due, attempt.expiry});
  }
  watched.push_back({stop.fd(), POLLIN, 0});
  const int timeout = milliseconds_until(std::max(deadline, Clock::now()));
  if (poll(watched.data(), watched.size(), timeout) < 0 && errno != EINTR) {
    fail_system("cannot wait for a connection", errno);
  }
  if (watched.back().revents != 0) {
    fail(Code::closed, "the node was closed while it connected to {}",
         to_string(parties_.peer.node));
  }
  std::vector<bool> ready;
  for (const Attempt& attempt : attempts_) {
    ready.push_back(watched[ready.size()].revents != 0 || Clock::now() >= attempt.due);
  }
  return ready;
}

namespace {

/// A transport that this node listens on.
struct Offer {
  Offer(const char* kind, std::unique_ptr<Transport> opened)
      : name(kind), transport(std::move(opened)) {}

  const char* name;
  std::unique_ptr<Transport> transport;
  std::atomic<bool> warned = false;
};

/// How long a peer's first address has to itself. That outlasts one lost packet, so that chance
/// puts no link on a slower network; but not while first addresses are known to fail.
constexpr Duration usual_head_start = std::chrono::milliseconds(1500);
constexpr Duration short_head_start = std::chrono::milliseconds(50);

std::vector<std::string> in_dialling_order(std::string_view list, const std::string& reachable) {
  const std::vector<std::string_view> items = split(list, ',');
  std::vector<std::string> addresses(items.begin(), items.end());
  if (addresses.size() > 1) {
    const auto known = std::ranges::find(addresses, reachable, [](const std::string& address) {
      return parse_endpoint(address).host;
    });
    if (known != addresses.end()) {
      std::rotate(addresses.begin(), known, std::next(known));
    }
  }
  return addresses;
}

}  // namespace

struct Connector::State {
  Settings settings;
  Log log;
  Digest key;
  std::string reachable;
  std::atomic<bool> diverted = false;  ///< The last link was not made at the first address.
  std::list<Offer> offers;
  std::optional<Acceptor> acceptor;
};

Connector::Connector(const Settings& settings, const std::vector<std::string>& hosts,
                     std::string reachable)
    : state_(new State{settings, Log(settings.log_level), derive_key(settings.token),
                       std::move(reachable)}) {
  const bool automatic = settings.transport == "auto";
  for (const TransportKind& kind : transport_kinds()) {
    if (!automatic && settings.transport != kind.name) {
      continue;
    }
    try {
      state_->offers.emplace_back(kind.name, kind.open(settings, hosts));
    } catch (const Error& error) {
      if (!automatic || &kind == &transport_kinds().back() ||
          error.status().code() == Code::invalid_argument) {
        throw;
      }
      state_->log(LogLevel::info, "transport {} is unavailable: {}", kind.name, error.what());
    }
  }
}

Connector::~Connector() = default;

Addresses Connector::addresses() const {
  Addresses addresses;
  for (const Offer& offer : state_->offers) {
    addresses[offer.name] = offer.transport->address();
  }
  return addresses;
}

void Connector::accept(const Identity& self, OnLink on_link) {
  std::vector<const Transport*> transports;
  for (const Offer& offer : state_->offers) {
    transports.push_back(offer.transport.get());
  }
  state_->acceptor.emplace(state_->settings, std::move(transports), self, std::move(on_link));
}

void Connector::stop_listening() {
  state_->acceptor.reset();
  for (const Offer& offer : state_->offers) {
    shutdown(offer.transport->listener(), SHUT_RDWR);
  }
}

std::unique_ptr<Link> Connector::dial(const Identity& self, const Identity& peer,
                                      const Addresses& addresses, Time deadline,
                                      const Signal& stop) {
  std::string message = fmt::format("cannot connect to {}", to_string(peer.node));
  Code code = Code::unavailable;
  for (Offer& offer : state_->offers) {
    const auto address = addresses.find(offer.name);
    if (address == addresses.end()) {
      message += fmt::format("; {}: it does not offer this transport", offer.name);
      continue;
    }
    ConnectAttempt call({*offer.transport, state_->key, self, peer},
                        in_dialling_order(address->second, state_->reachable),
                        state_->diverted ? short_head_start : usual_head_start);
    try {
      auto link = call.run(deadline, stop);
      state_->diverted = call.diverted();
      return link;
    } catch (const Error& error) {
      code = error.status().code();
      if (code == Code::closed) {
        throw;
      }
      message += fmt::format("; {}: {}", offer.name, error.what());
      if (code == Code::timeout || (code == Code::mismatch && !call.proven())) {
        throw Error(Status(code, message, peer.node));  // No other transport would do better.
      }
      if (call.proven() && &offer != &state_->offers.back() && !offer.warned.exchange(true)) {
        state_->log(LogLevel::warning, "cannot use {} with {}, so trying a slower transport: {}",
                    offer.name, to_string(peer.node), error.what());
      }
    }
  }
  if (state_->settings.transport != "auto") {
    message += fmt::format(" (PUSHMESH_TRANSPORT={} allows no other; auto would)",
                           state_->settings.transport);
  }
  throw Error(Status(code, message, peer.node));
}

std::vector<TransportReport> report_transports() {
  std::vector<TransportReport> reports;
  for (const TransportKind& kind : transport_kinds()) {
    try {
      reports.push_back({kind.name, true, kind.report()});
    } catch (const Error& error) {
      reports.push_back({kind.name, false});
      std::istringstream lines(error.what());
      for (std::string line; std::getline(lines, line);) {
        reports.back().details.push_back(line);
      }
    }
  }
  return reports;
}

}  // namespace pushmesh

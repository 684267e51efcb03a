#include "transport/connector.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <list>
#include <mutex>
#include <optional>
#include <sstream>
#include <thread>

#include "base/network.h"
#include "base/status.h"
#include "base/threads.h"
#include "transport/acceptor.h"
#include "transport/dial.h"

namespace pushmesh {
namespace {

/// After the thread has run out of something, so that it does not spin.
constexpr auto pause_after_shortage = std::chrono::milliseconds(100);

void wait_for_any(std::vector<pollfd>& watched, Time wake) {
  const int timeout = milliseconds_until(std::max(wake, Clock::now()));
  // poll() refuses more entries than there may be descriptors, and dials that wait have none.
  const auto is_open = [](const pollfd& entry) { return entry.fd >= 0; };
  std::vector<pollfd> open;
  std::ranges::copy_if(watched, std::back_inserter(open), is_open);
  if (poll(open.data(), open.size(), timeout) < 0 && errno != EINTR) {
    fail_system("cannot wait for connections", errno);
  }
  auto result = open.begin();
  for (pollfd& entry : watched) {
    entry = is_open(entry) ? *result++ : entry;
  }
}

}  // namespace

/// One thread makes all links, so it knows when two nodes dial each other. Then the dial of the
/// lesser node goes through: that node defers the other's, and the other suspends its own.
struct Connector::State {
  struct Outgoing {
    Target target;
    OnFailure on_failure;
    std::optional<Dial> dial;  ///< Empty until it starts, and while the peer's is being set up.
    std::size_t watched_at = 0;
    Status failure;
  };

  void run();
  void serve_round();
  Time watch(Outgoing& entry, std::vector<pollfd>& watched);
  /// Returns whether it is over.
  bool advance(Outgoing& entry, std::span<const pollfd> results);
  bool welcomes(const Identity& peer);
  void deliver(const Identity& peer, std::unique_ptr<Link> link);
  void stop(Time deadline);

  DialResources resources;
  Signal wake;

  std::mutex mutex;
  std::list<Outgoing> requests;  ///< Those that the thread has yet to take.
  Time stop_by = never;

  // The thread's own.
  Identity self;
  OnLink on_link;
  Expects expects;
  std::optional<Acceptor> acceptor;
  std::list<Outgoing> outgoing;
  bool warned = false;
  std::thread thread;
};

void Connector::State::run() {
  while (true) {
    {
      const std::scoped_lock lock(mutex);
      outgoing.splice(outgoing.end(), requests);
      if (stop_by != never) {
        acceptor->stop_accepting();
        outgoing.remove_if(
            [](const Outgoing& entry) { return !entry.dial || !entry.dial->proven(); });
        if (Clock::now() >= stop_by || (outgoing.empty() && acceptor->idle())) {
          break;
        }
      }
    }
    try {
      serve_round();
    } catch (const std::exception& error) {
      resources.log(std::exchange(warned, true) ? LogLevel::debug : LogLevel::warning,
                    "{} keeps its peers waiting: {}", to_string(self.node), error.what());
      std::this_thread::sleep_for(pause_after_shortage);
    }
  }
  outgoing.clear();
  acceptor.reset();
}

void Connector::State::serve_round() {
  std::vector<pollfd> watched{{wake.fd(), POLLIN, 0}};
  Time due = acceptor->watch(watched);
  for (Outgoing& entry : outgoing) {
    due = std::min(due, watch(entry, watched));
  }
  {
    const std::scoped_lock lock(mutex);
    due = std::min(due, stop_by);
  }
  wait_for_any(watched, due);
  if (watched.front().revents != 0) {
    wake.clear();
  }
  for (auto entry = outgoing.begin(); entry != outgoing.end();) {
    entry = advance(*entry, watched) ? outgoing.erase(entry) : std::next(entry);
  }
  acceptor->advance(std::span(watched).subspan(1));
}

Time Connector::State::watch(Outgoing& entry, std::vector<pollfd>& watched) {
  if (!entry.dial && entry.failure.ok() && !acceptor->sets_up(entry.target.peer)) {
    entry.failure = attempt([&] { entry.dial.emplace(resources, self, entry.target); });
  }
  entry.watched_at = watched.size();
  if (!entry.failure.ok()) {
    return Time::min();
  }
  return entry.dial ? entry.dial->watch(watched) : entry.target.deadline;
}

bool Connector::State::advance(Outgoing& entry, std::span<const pollfd> results) {
  if (entry.dial) {
    bool linked = false;
    entry.failure = attempt([&] {
      if (auto link = entry.dial->advance(results.subspan(entry.watched_at))) {
        const Target& target = entry.target;
        (target.guest ? target.guest->on_link : on_link)(target.peer, std::move(link));
        linked = true;
      }
    });
    if (linked) {
      return true;
    }
  } else if (entry.failure.ok() && Clock::now() >= entry.target.deadline) {
    entry.failure = {Code::timeout, "it did not finish setting up the link in time",
                     entry.target.peer.node};
  }
  if (!entry.failure.ok()) {
    entry.dial.reset();
    entry.on_failure(entry.failure);
  }
  return !entry.failure.ok();
}

bool Connector::State::welcomes(const Identity& peer) {
  if (expects && !expects(peer)) {
    return false;
  }
  const auto own = std::ranges::find_if(
      outgoing, [&](const Outgoing& entry) { return entry.dial && entry.target.peer == peer; });
  if (own != outgoing.end()) {
    if (self.node < peer.node) {
      return false;
    }
    own->dial.reset();
  }
  return true;
}

void Connector::State::deliver(const Identity& peer, std::unique_ptr<Link> link) {
  on_link(peer, std::move(link));
  // Only now, since a dial may have been asked for until on_link() had the link.
  const std::scoped_lock lock(mutex);
  outgoing.splice(outgoing.end(), requests);
  outgoing.remove_if([&](const Outgoing& entry) { return entry.target.peer == peer; });
}

void Connector::State::stop(Time deadline) {
  if (thread.joinable()) {
    {
      const std::scoped_lock lock(mutex);
      stop_by = std::min(deadline, never - Duration(1));
    }
    wake.raise();
    thread.join();
  }
}

Connector::Connector(const Settings& settings, const std::vector<std::string>& hosts,
                     std::string reachable)
    : state_(new State{
          {settings, Log(settings.log_level), derive_key(settings.token), std::move(reachable)}}) {
  const bool automatic = settings.transport == "auto";
  for (const TransportKind& kind : transport_kinds()) {
    if (!automatic && settings.transport != kind.name) {
      continue;
    }
    try {
      state_->resources.offers.emplace_back(kind.name, kind.open(settings, hosts));
    } catch (const Error& error) {
      if (!automatic || &kind == &transport_kinds().back() ||
          error.status().code() == Code::invalid_argument) {
        throw;
      }
      state_->resources.log(LogLevel::info, "transport {} is unavailable: {}", kind.name,
                            error.what());
    }
  }
}

Connector::~Connector() { state_->stop(Time::min()); }

Addresses Connector::addresses() const {
  Addresses addresses;
  for (const auto& offer : state_->resources.offers) {
    addresses[offer.name] = offer.transport->address();
  }
  return addresses;
}

std::uint64_t Connector::host() const {
  // Asking for RDMA keeps TCP from standing in for it, and is no reason to give up NVLink.
  if (!addresses().contains(std::string(host_transport)) &&
      state_->resources.settings.transport != "rdma") {
    return 0;
  }
  std::string boot;
  if (!(std::ifstream("/proc/sys/kernel/random/boot_id") >> boot)) {
    boot = host_name();
  }
  struct stat network{};
  stat("/proc/thread-self/ns/net", &network);
  const Digest digest = derive_key(fmt::format("{} {} {}", boot, network.st_ino, geteuid()));
  std::uint64_t host = 0;
  std::memcpy(&host, digest.data(), sizeof host);
  return host | 1;
}

Cards Connector::cards() const {
  for (const auto& offer : state_->resources.offers) {
    if (const Cards cards = offer.transport->cards(); cards.count != 0) {
      return cards;
    }
  }
  return {};
}

void Connector::set_local_rank(int local_rank) {
  for (const auto& offer : state_->resources.offers) {
    offer.transport->set_local_rank(local_rank);
  }
}

void Connector::prepare(Segment& segment, bool writable) const {
  for (const auto& offer : state_->resources.offers) {
    offer.transport->prepare(segment, writable);
  }
}

void Connector::accept(const Identity& self, OnLink on_link, Expects expects) {
  State& state = *state_;
  std::vector<const Transport*> transports;
  for (const auto& offer : state.resources.offers) {
    transports.push_back(offer.transport.get());
  }
  state.self = self;
  state.on_link = std::move(on_link);
  state.expects = std::move(expects);
  state.acceptor.emplace(
      state.resources.settings, std::move(transports), self,
      [&state](const Identity& peer) { return state.welcomes(peer); },
      [&state](const Identity& peer, std::unique_ptr<Link> link) {
        state.deliver(peer, std::move(link));
      });
  state.thread = start_thread("pushmesh-link", [&state] { state.run(); });
}

void Connector::start_dial(Target target, OnFailure on_failure) {
  {
    const std::scoped_lock lock(state_->mutex);
    State::Outgoing& entry = state_->requests.emplace_back();
    entry.target = std::move(target);
    entry.on_failure = std::move(on_failure);
  }
  state_->wake.raise();
}

void Connector::stop(Time deadline) {
  state_->stop(deadline);
  for (const auto& offer : state_->resources.offers) {
    shutdown(offer.transport->listener(), SHUT_RDWR);
  }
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

#include "cluster/locator.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <list>

#include "base/status.h"
#include "cluster/beacon.h"

namespace pushmesh::control {
namespace {

/// How long a target has before the next is dialled too, and before it is given up.
constexpr Duration head_start = std::chrono::milliseconds(100);
constexpr Duration dial_time = std::chrono::milliseconds(2500);

constexpr Duration first_search_pause = std::chrono::milliseconds(10);
constexpr Duration longest_search_pause = std::chrono::milliseconds(250);

/// After this long the name is looked up again, as it may have moved.
constexpr Duration address_lifetime = std::chrono::seconds(5);

/// One connection that is only made to see who is there.
struct Dial {
  HostPort target;
  Descriptor socket;
  Time expiry = deadline_in(dial_time);
  bool connected = false;
  std::string heard;

  /// The scheduler's port, 0 if it is not there, or nothing if that is yet to be seen.
  std::optional<std::uint16_t> advance(std::string_view beacon_of) {
    if (!std::exchange(connected, true)) {
      if (connect_error(socket.get()) != 0) {
        return 0;
      }
      return beacon_of.empty() ? std::optional(target.port) : std::nullopt;
    }
    std::array<char, Beacon::longest_line> bytes{};
    const ssize_t count = recv(socket.get(), bytes.data(), bytes.size(), 0);
    if (count < 0 && errno == EAGAIN) {
      return std::nullopt;
    }
    heard.append(bytes.data(), static_cast<std::size_t>(std::max<ssize_t>(count, 0)));
    if (count > 0 && !heard.ends_with('\n') && heard.size() < Beacon::longest_line) {
      return std::nullopt;
    }
    return read_beacon(heard, beacon_of);
  }
};

void await_dials(std::vector<pollfd>& watched, Time until, const Signal& stop) {
  watched.push_back({stop.fd(), POLLIN, 0});
  if (poll(watched.data(), watched.size(), milliseconds_until(until)) < 0 && errno != EINTR) {
    fail_system("cannot wait for the scheduler", errno);
  }
  if (watched.back().revents != 0) {
    fail(Code::closed, "this node was closed before its job had assembled");
  }
}

/// Drops the dials that have failed. `watched` has poll()'s result for each.
std::optional<Route> advance_dials(std::list<Dial>& dials, const std::vector<pollfd>& watched,
                                   std::string_view beacon_of) {
  auto result = watched.begin();
  for (auto dial = dials.begin(); dial != dials.end(); ++result) {
    const auto port = result->revents != 0 ? dial->advance(beacon_of) : std::nullopt;
    if (port && *port != 0) {
      return Route{{dial->target.host, *port}, local_host(dial->socket.get())};
    }
    dial = port || Clock::now() >= dial->expiry ? dials.erase(dial) : std::next(dial);
  }
  return std::nullopt;
}

std::vector<HostPort> list_targets(const Settings& settings, const std::vector<std::string>& hosts,
                                   std::uint16_t port) {
  std::vector<std::uint16_t> ports{port};
  if (settings.beacon) {
    const auto announcing = beacon_ports(settings.job_name);
    ports.assign(announcing.begin(), announcing.end());
  }
  std::vector<HostPort> targets;
  for (const std::uint16_t each : ports) {
    for (const std::string& host : hosts) {
      targets.push_back({host, each});
    }
  }
  return targets;
}

}  // namespace

std::optional<Route> dial_any(const std::vector<HostPort>& targets, std::string_view beacon_of,
                              Time deadline, const Signal& stop) {
  std::list<Dial> dials;
  auto next = targets.begin();
  for (Time next_start = Time::min(); next != targets.end() || !dials.empty();) {
    if (next != targets.end() && Clock::now() >= next_start) {
      if (Descriptor socket = start_connecting(*next)) {
        dials.push_back({*next, std::move(socket)});
        next_start = deadline_in(head_start);
      }
      ++next;
      continue;
    }
    std::vector<pollfd> watched;
    watched.reserve(dials.size() + 1);
    for (const Dial& dial : dials) {
      watched.push_back(
          {dial.socket.get(), static_cast<short>(dial.connected ? POLLIN : POLLOUT), 0});
    }
    await_dials(watched,
                std::min({deadline, next == targets.end() ? never : next_start,
                          dials.empty() ? never : dials.front().expiry}),
                stop);
    const std::size_t before = dials.size();
    if (auto route = advance_dials(dials, watched, beacon_of)) {
      return route;
    }
    if (dials.size() < before) {
      next_start = Time::min();
    }
    if (Clock::now() >= deadline) {
      break;
    }
  }
  return std::nullopt;
}

std::optional<Route> find_scheduler(const Settings& settings, Time deadline, const Signal& stop,
                                    std::size_t attempt) {
  const HostPort named = parse_endpoint(settings.scheduler);
  std::vector<HostPort> targets;
  Time stale = Time::min();
  for (Duration pause = first_search_pause;; pause = std::min(2 * pause, longest_search_pause)) {
    if (Clock::now() >= stale) {
      std::vector<std::string> hosts = resolve_scheduler(named, deadline, stop);
      hosts.insert(hosts.end(), settings.scheduler_aliases.begin(),
                   settings.scheduler_aliases.end());
      if (attempt == 0 && targets.empty()) {
        require_route(hosts, named);
      }
      std::ranges::rotate(hosts,
                          hosts.begin() + static_cast<std::ptrdiff_t>(attempt % hosts.size()));
      targets = list_targets(settings, hosts, named.port);
      stale = deadline_in(address_lifetime);
    }
    if (auto route = dial_any(targets, settings.beacon ? settings.job_name : "", deadline, stop)) {
      return route;
    }
    std::vector<pollfd> nothing;
    await_dials(nothing, std::min(deadline, deadline_in(pause)), stop);
    if (Clock::now() >= deadline) {
      return std::nullopt;
    }
  }
}

}  // namespace pushmesh::control

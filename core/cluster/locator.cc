#include "cluster/locator.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <list>

#include "base/launchers.h"
#include "base/status.h"
#include "base/threads.h"
#include "cluster/keys.h"
#include "cluster/listener.h"

namespace pushmesh::control {
namespace {

/// Above the ports that Linux hands to outgoing connections.
constexpr std::uint64_t first_beacon_port = 61000;

constexpr std::string_view beacon_greeting = "pushmesh ";

}  // namespace

std::array<std::uint16_t, 8> beacon_ports(std::string_view job_name) {
  constexpr std::uint64_t range = UINT16_MAX + 1 - first_beacon_port;
  constexpr std::uint64_t stride = 563;  // Has no divisor in common with the range.
  std::uint64_t next = to_id(derive_key(job_name.substr(0, job_name.find('/')))) % range;
  std::array<std::uint16_t, 8> ports{};
  for (std::uint16_t& port : ports) {
    port = static_cast<std::uint16_t>(first_beacon_port + next);
    next = (next + stride) % range;
  }
  return ports;
}

std::uint16_t read_beacon(std::string_view line, std::string_view job_name) {
  if (!line.starts_with(beacon_greeting) || !line.ends_with('\n')) {
    return 0;
  }
  line = line.substr(beacon_greeting.size(), line.size() - beacon_greeting.size() - 1);
  std::uint16_t port = 0;
  std::from_chars(line.data(), line.data() + line.size(), port);
  return same_job(line.substr(line.find(' ') + 1), job_name) ? port : 0;
}

Beacon::Beacon(const std::string& host, const std::string& job_name, std::uint16_t scheduler_port)
    : line_(fmt::format("{}{} {}\n", beacon_greeting, scheduler_port, job_name)) {
  const auto ports = beacon_ports(job_name);
  for (const std::uint16_t port : ports) {
    if (auto listener = listen_if_free({host, port})) {
      listener_ = std::move(listener->socket);
      thread_ = start_thread("pushmesh-beacon", [this] { serve(); });
      return;
    }
    const HostPort holder{is_numeric(host) ? host : "127.0.0.1", port};
    if (const auto twin = dial_any({holder}, job_name, never, stop_)) {
      fail(Code::unavailable,
           "port {} is already in use by the scheduler of another job that is also called \"{}\"; "
           "end that, or give this job another MASTER_PORT or PUSHMESH_JOB_NAME",
           twin->scheduler.port, job_name);
    }
  }
  fail(Code::unavailable,
       "all {} ports at which the job \"{}\" could announce its scheduler are taken, from {} on; "
       "set "
       "PUSHMESH_SCHEDULER to a free host:port, and PUSHMESH_HOST_SCHEDULER=1",
       ports.size(), job_name, ports.front());
}

Beacon::~Beacon() {
  stop_.raise();
  thread_.join();
}

void Beacon::serve() const {
  // A connection that cannot be accepted keeps the listener readable.
  constexpr Duration pause_after_failure = std::chrono::milliseconds(10);
  std::array entries{pollfd{stop_.fd(), POLLIN, 0}, pollfd{listener_.get(), POLLIN, 0}};
  while (poll(entries.data(), entries.size(), -1) < 0 || entries[0].revents == 0) {
    const int fd = accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd < 0) {
      stop_.wait(deadline_in(pause_after_failure));
      continue;
    }
    send(fd, line_.data(), line_.size(), MSG_NOSIGNAL);
    close(fd);
  }
}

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

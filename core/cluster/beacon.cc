#include "cluster/beacon.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <charconv>

#include "base/launchers.h"
#include "base/status.h"
#include "base/threads.h"
#include "cluster/keys.h"
#include "cluster/listener.h"
#include "cluster/locator.h"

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

}  // namespace pushmesh::control

#include "base/network.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <map>
#include <memory>
#include <mutex>
#include <sstream>
#include <tuple>

#include "base/parse.h"
#include "base/status.h"
#include "base/text.h"
#include "base/threads.h"

namespace pushmesh {
namespace {

constexpr auto lookup_interval = std::chrono::milliseconds(500);

std::uint16_t port_of(int socket, decltype(&getsockname) get_name) {
  // The port lies at the same offset for both families.
  sockaddr_in6 address{};
  socklen_t size = sizeof address;
  const bool known = get_name(socket, reinterpret_cast<sockaddr*>(&address), &size) == 0;
  return known && (address.sin6_family == AF_INET || address.sin6_family == AF_INET6)
             ? ntohs(address.sin6_port)
             : 0;
}

/// A socket that serves both families shows an IPv4 address inside an IPv6 one.
std::string host_of(int socket, decltype(&getsockname) get_name) {
  constexpr std::string_view mapped = "::ffff:";
  sockaddr_storage storage{};
  auto* const address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  if (get_name(socket, address, &size) != 0) {
    return {};
  }
  const std::string host = numeric_host(address);
  return host.starts_with(mapped) && host.find('.') != std::string::npos
             ? host.substr(mapped.size())
             : host;
}

struct Lookup {
  std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> list{nullptr, freeaddrinfo};
  int error = EAI_AGAIN;
};

Lookup look_up(const std::string& host, int flags, const char* port = nullptr) {
  const addrinfo hints{.ai_flags = flags, .ai_socktype = SOCK_DGRAM};
  addrinfo* list = nullptr;
  Lookup lookup;
  lookup.error = getaddrinfo(host.c_str(), port, &hints, &list);
  lookup.list.reset(list);
  return lookup;
}

/// Waits for `fd`, if it is not -1, until `deadline`.
void wait_unless_stopped(int fd, Time deadline, const Signal& stop) {
  std::array entries{pollfd{stop.fd(), POLLIN, 0}, pollfd{fd, POLLIN, 0}};
  while (poll(entries.data(), entries.size(), milliseconds_until(deadline)) < 0 && errno == EINTR) {
  }
  if (stop.raised()) {
    fail(Code::closed, "closed while looking up the scheduler's address");
  }
}

/// getaddrinfo() has no time-out and cannot be interrupted, so it runs on a thread that can be left
/// behind.
Lookup look_up_name(const std::string& host, Time deadline, const Signal& stop) {
  struct Shared {
    Signal done;
    std::mutex mutex;
    Lookup lookup;
  };
  const auto shared = std::make_shared<Shared>();
  std::thread thread = start_thread("pushmesh-lookup", [shared, host] {
    Lookup lookup = look_up(host, 0);
    const std::scoped_lock lock(shared->mutex);
    shared->lookup = std::move(lookup);
    shared->done.raise();
  });
  const auto finish = [&](std::thread*) {
    shared->done.raised() ? thread.join() : thread.detach();
  };
  const std::unique_ptr<std::thread, decltype(finish)> finisher(&thread, finish);
  wait_unless_stopped(shared->done.fd(), deadline, stop);
  const std::scoped_lock lock(shared->mutex);
  return std::move(shared->lookup);
}

}  // namespace

HostPort parse_endpoint(std::string_view text) {
  const std::string_view whole = trim(text);
  const std::size_t colon = whole.rfind(':');
  std::string host(trim(whole.substr(0, colon)));
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) {
    host = host.substr(1, host.size() - 2);
  }
  const auto in_name = [](char c) {
    return (c >= 'a' && c <= 'z') || (c >= '0' && c <= '9') || c == '.' || c == '-' || c == '_';
  };
  const bool valid = bracketed ? is_ipv6(host) && is_numeric(host)
                               : !host.empty() && std::ranges::all_of(normalize(host), in_name);
  if (colon == std::string::npos || !valid) {
    fail(Code::invalid_argument,
         "\"{}\" is not host:port, as in node1:7100, 10.0.0.1:7100 or [::1]:7100", text);
  }
  try {
    return {host,
            static_cast<std::uint16_t>(parse_integer(whole.substr(colon + 1), 0, UINT16_MAX))};
  } catch (const Error& error) {
    fail(Code::invalid_argument, "the port of \"{}\" is wrong: {}", text, error.what());
  }
}

std::string to_string(const HostPort& endpoint) {
  return is_ipv6(endpoint.host) ? fmt::format("[{}]:{}", endpoint.host, endpoint.port)
                                : fmt::format("{}:{}", endpoint.host, endpoint.port);
}

std::optional<SocketAddress> socket_address(const HostPort& endpoint) {
  const Lookup found =
      look_up(endpoint.host, AI_NUMERICHOST, std::to_string(endpoint.port).c_str());
  if (!found.list) {
    return std::nullopt;
  }
  SocketAddress address{.size = found.list->ai_addrlen};
  std::memcpy(&address.storage, found.list->ai_addr, address.size);
  return address;
}

std::string numeric_host(const sockaddr* address) {
  const socklen_t size = address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  std::array<char, NI_MAXHOST> text{};
  getnameinfo(address, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

std::uint16_t local_port(int socket) { return port_of(socket, getsockname); }

std::uint16_t remote_port(int socket) { return port_of(socket, getpeername); }

std::string local_host(int socket) { return host_of(socket, getsockname); }

std::string remote_host(int socket) { return host_of(socket, getpeername); }

Descriptor start_connecting(const HostPort& target) {
  const std::optional<SocketAddress> address = socket_address(target);
  if (!address) {
    return {};
  }
  const int fd = socket(address->family(), SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  if (fd < 0 && errno == EAFNOSUPPORT) {
    return {};
  }
  Descriptor result(fd, "cannot create a socket");
  const int on = 1;
  setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  if (connect(fd, address->get(), address->size) != 0 && errno != EINPROGRESS) {
    return {};
  }
  return result;
}

int connect_error(int socket) {
  int cause = 0;
  socklen_t size = sizeof cause;
  getsockopt(socket, SOL_SOCKET, SO_ERROR, &cause, &size);
  if (const std::uint16_t port = local_port(socket);
      cause == 0 && port != 0 && port == remote_port(socket) &&
      local_host(socket) == host_of(socket, getpeername)) {
    const linger reset{.l_onoff = 1, .l_linger = 0};  // So that nothing stays on the port.
    setsockopt(socket, SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
    return ECONNREFUSED;
  }
  return cause;
}

bool is_numeric(const std::string& host) { return look_up(host, AI_NUMERICHOST).list != nullptr; }

bool is_loopback(const std::string& host) {
  const Lookup lookup = look_up(host, AI_NUMERICHOST);
  if (!lookup.list) {
    return normalize(host) == "localhost";
  }
  const std::string address = numeric_host(lookup.list->ai_addr);
  return address.starts_with("127.") || address == "::1";
}

std::vector<std::string> resolve_scheduler(const HostPort& scheduler, Time deadline,
                                           const Signal& stop) {
  if (normalize(scheduler.host) == "localhost") {
    return {"127.0.0.1", "::1"};
  }
  Lookup lookup = look_up(scheduler.host, AI_NUMERICHOST);
  while (!lookup.list) {
    lookup = look_up_name(scheduler.host, deadline, stop);
    if (!lookup.list) {
      wait_unless_stopped(-1, std::min(deadline, deadline_in(lookup_interval)), stop);
      if (Clock::now() >= deadline) {
        throw Error(
            {Code::peer_lost,
             fmt::format("the scheduler never answered at {}: its name does not resolve ({})",
                         to_string(scheduler), gai_strerror(lookup.error)),
             {Role::scheduler, 0}});
      }
    }
  }
  std::vector<std::string> hosts;
  for (const bool ipv4 : {true, false}) {
    for (const addrinfo* entry = lookup.list.get(); entry != nullptr; entry = entry->ai_next) {
      std::string host = numeric_host(entry->ai_addr);
      if ((entry->ai_family == AF_INET) == ipv4 && std::ranges::count(hosts, host) == 0) {
        hosts.push_back(std::move(host));
      }
    }
  }
  return hosts;
}

void require_route(const std::vector<std::string>& hosts, const HostPort& scheduler) {
  int cause = 0;
  for (const std::string& host : hosts) {
    const SocketAddress target = socket_address({host, 1}).value_or(SocketAddress{});
    // Connecting a datagram socket sends nothing.
    const int fd = socket(target.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0);
    const int error = fd >= 0 && connect(fd, target.get(), target.size) == 0 ? 0 : errno;
    if (fd >= 0) {
      close(fd);
    }
    if (error == 0) {
      return;
    }
    cause = cause != 0 ? cause : error;
  }
  fail_system("cannot reach the scheduler at " + to_string(scheduler), cause);
}

namespace {

/// Such an address means nothing on another host, where the interface has another name.
bool is_link_local(std::string_view address) { return address.starts_with("fe80:"); }

/// Keeps rosters small on hosts that have an interface for each container.
constexpr std::size_t most_outward_addresses = 16;

/// The interface's first address that peers can use, of the preferred family if it has one.
std::string usable_address(const Interface& interface, bool prefer_ipv6) {
  std::string best;
  for (const std::string& address : interface.addresses) {
    if (!is_link_local(address) &&
        (best.empty() || (is_ipv6(best) != prefer_ipv6 && is_ipv6(address) == prefer_ipv6))) {
      best = address;
    }
  }
  return best;
}

std::string default_route_interface() {
  std::ifstream routes("/proc/net/route");
  for (std::string line; std::getline(routes, line);) {
    std::string name;
    std::string destination;
    std::istringstream(line) >> name >> destination;
    if (destination == "00000000") {
      return name;
    }
  }
  return {};
}

}  // namespace

std::vector<Interface> list_interfaces() {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) {
    fail_system("cannot list the network interfaces", errno);
  }
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(list, freeifaddrs);
  std::vector<Interface> interfaces;
  for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    if ((entry->ifa_flags & IFF_UP) == 0) {
      continue;
    }
    auto interface = std::ranges::find(interfaces, entry->ifa_name, &Interface::name);
    if (interface == interfaces.end()) {
      interface =
          interfaces.insert(interface, {.name = entry->ifa_name,
                                        .running = (entry->ifa_flags & IFF_RUNNING) != 0,
                                        .tunnel = (entry->ifa_flags & IFF_POINTOPOINT) != 0});
    }
    const sockaddr* const address = entry->ifa_addr;
    if (address != nullptr && (address->sa_family == AF_INET || address->sa_family == AF_INET6)) {
      interface->addresses.push_back(numeric_host(address));
    }
  }
  return interfaces;
}

std::string host_name() {
  std::array<char, NI_MAXHOST> name{};
  return gethostname(name.data(), name.size() - 1) == 0 ? name.data() : "localhost";
}

std::vector<std::string> outward_addresses() {
  const std::string preferred = default_route_interface();
  const std::vector<Interface> interfaces = list_interfaces();
  std::multimap<std::tuple<bool, bool, bool, bool>, std::string> ranked;
  for (const Interface& interface : interfaces) {
    for (const bool ipv6 : {false, true}) {
      std::string address = usable_address(interface, ipv6);
      if (!address.empty() && is_ipv6(address) == ipv6 && !is_loopback(address)) {
        ranked.emplace(
            std::tuple(!interface.running, interface.tunnel, interface.name != preferred, ipv6),
            std::move(address));
      }
    }
  }
  std::vector<std::string> addresses;
  for (const auto& [rank, address] : ranked) {
    if (addresses.size() < most_outward_addresses) {
      addresses.push_back(address);
    }
  }
  if (addresses.empty()) {
    addresses.emplace_back("127.0.0.1");
  }
  return addresses;
}

std::string interface_address(const std::string& wanted, bool prefer_ipv6) {
  std::string known;
  for (const Interface& interface : list_interfaces()) {
    if (std::ranges::find(interface.addresses, wanted) != interface.addresses.end()) {
      return wanted;
    }
    std::string address = usable_address(interface, prefer_ipv6);
    if (interface.name == wanted && !address.empty()) {
      return address;
    }
    append_item(known,
                fmt::format("{} ({})", interface.name, address.empty() ? "no address" : address));
  }
  fail(
      Code::invalid_argument,
      "the interface \"{}\" does not exist on {}, is down or has no address; the interfaces are {}",
      wanted, host_name(), known);
}

std::vector<std::string> advertised_addresses(const Settings& settings, const std::string& source) {
  if (!settings.interface.empty()) {
    return {interface_address(settings.interface, is_ipv6(source))};
  }
  if (is_loopback(parse_endpoint(settings.scheduler).host)) {
    return {source};
  }
  std::vector<std::string> addresses = outward_addresses();
  // Debian maps a host's own name to 127.0.1.1. The job may still have nodes on other hosts.
  if (!is_loopback(source)) {
    std::erase_if(addresses,
                  [&](const std::string& other) { return other == source || is_loopback(other); });
    addresses.insert(addresses.begin(), source);
  }
  return addresses;
}

}  // namespace pushmesh

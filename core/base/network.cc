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
#include <memory>
#include <mutex>
#include <sstream>

#include "base/parse.h"
#include "base/status.h"
#include "base/text.h"
#include "base/threads.h"

namespace pushmesh {
namespace {

constexpr auto lookup_interval = std::chrono::milliseconds(500);

bool is_ipv6(std::string_view address) { return address.find(':') != std::string::npos; }

/// Such an address means nothing on another host, where the interface has another name.
bool is_link_local(std::string_view address) { return address.starts_with("fe80:"); }

std::string numeric(const sockaddr* address) {
  const socklen_t size = address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  std::array<char, NI_MAXHOST> text{};
  getnameinfo(address, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

std::uint16_t port_of(int socket, decltype(&getsockname) get_name) {
  // The port lies at the same offset for both families.
  sockaddr_in6 address{};
  socklen_t size = sizeof address;
  const bool known = get_name(socket, reinterpret_cast<sockaddr*>(&address), &size) == 0;
  return known && (address.sin6_family == AF_INET || address.sin6_family == AF_INET6)
             ? ntohs(address.sin6_port)
             : 0;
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

/// The address that the kernel would send from. Connecting a datagram socket sends nothing.
std::string source_address(const std::string& destination, const Endpoint& scheduler) {
  const Lookup target = look_up(destination, AI_NUMERICHOST, "1");
  const std::string action = "cannot reach the scheduler at " + to_string(scheduler);
  if (!target.list) {
    fail(Code::unavailable, "{}: {}", action, gai_strerror(target.error));
  }
  const Descriptor probe(socket(target.list->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0), action);
  sockaddr_storage storage{};
  auto* const source = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  if (connect(probe.get(), target.list->ai_addr, target.list->ai_addrlen) != 0 ||
      getsockname(probe.get(), source, &size) != 0) {
    fail_system(action, errno);
  }
  return numeric(source);
}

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

Endpoint parse_endpoint(std::string_view text) {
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

std::string to_string(const Endpoint& endpoint) {
  return is_ipv6(endpoint.host) ? fmt::format("[{}]:{}", endpoint.host, endpoint.port)
                                : fmt::format("{}:{}", endpoint.host, endpoint.port);
}

std::optional<SocketAddress> socket_address(const Endpoint& endpoint) {
  const Lookup found =
      look_up(endpoint.host, AI_NUMERICHOST, std::to_string(endpoint.port).c_str());
  if (!found.list) {
    return std::nullopt;
  }
  SocketAddress address{.size = found.list->ai_addrlen};
  std::memcpy(&address.storage, found.list->ai_addr, address.size);
  return address;
}

std::uint16_t local_port(int socket) { return port_of(socket, getsockname); }

std::uint16_t remote_port(int socket) { return port_of(socket, getpeername); }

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
      interface = interfaces.insert(interface, {entry->ifa_name, {}});
    }
    const sockaddr* const address = entry->ifa_addr;
    if (address != nullptr && (address->sa_family == AF_INET || address->sa_family == AF_INET6)) {
      interface->addresses.push_back(numeric(address));
    }
  }
  return interfaces;
}

std::string host_name() {
  std::array<char, NI_MAXHOST> name{};
  return gethostname(name.data(), name.size() - 1) == 0 ? name.data() : "localhost";
}

bool is_numeric(const std::string& host) { return look_up(host, AI_NUMERICHOST).list != nullptr; }

bool is_loopback(const std::string& host) {
  const Lookup lookup = look_up(host, AI_NUMERICHOST);
  if (!lookup.list) {
    return normalize(host) == "localhost";
  }
  const std::string address = numeric(lookup.list->ai_addr);
  return address.starts_with("127.") || address == "::1";
}

std::string outward_address() {
  const std::string preferred = default_route_interface();
  std::string best;
  for (const Interface& interface : list_interfaces()) {
    const std::string address = usable_address(interface, false);
    if (!address.empty() && !is_loopback(address) &&
        (best.empty() || interface.name == preferred)) {
      best = address;
    }
  }
  return best.empty() ? "127.0.0.1" : best;
}

std::string locate_scheduler(const Endpoint& scheduler, Time deadline, const Signal& stop) {
  if (normalize(scheduler.host) == "localhost") {
    return "127.0.0.1";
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
  for (const addrinfo* entry = lookup.list.get(); entry != nullptr; entry = entry->ai_next) {
    if (entry->ai_family == AF_INET) {
      return numeric(entry->ai_addr);
    }
  }
  return numeric(lookup.list->ai_addr);
}

std::string advertised_address(const Settings& settings, Time deadline, const Signal& stop) {
  const Endpoint scheduler =
      settings.scheduler.empty() ? Endpoint{"127.0.0.1"} : parse_endpoint(settings.scheduler);
  if (!settings.interface.empty()) {
    return interface_address(settings.interface, is_ipv6(scheduler.host));
  }
  const std::string source = source_address(locate_scheduler(scheduler, deadline, stop), scheduler);
  // Debian maps a host's own name to 127.0.1.1. The job may still have nodes on other hosts.
  return is_loopback(source) && !is_loopback(scheduler.host) ? outward_address() : source;
}

}  // namespace pushmesh

#include "base/interfaces.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <fstream>
#include <memory>
#include <sstream>

#include "base/network.h"
#include "base/status.h"
#include "base/text.h"

namespace pushmesh {
namespace {

/// Such an address means nothing on another host, where the interface has another name.
bool is_link_local(std::string_view address) { return address.starts_with("fe80:"); }

/// The address that the kernel would send from. Connecting a datagram socket sends nothing.
std::string source_address(const std::string& destination, const Endpoint& scheduler) {
  const std::string action = "cannot reach the scheduler at " + to_string(scheduler);
  const std::optional<SocketAddress> target = socket_address({destination, 1});
  if (!target) {
    fail_system(action, EADDRNOTAVAIL);
  }
  const Descriptor probe(socket(target->family(), SOCK_DGRAM | SOCK_CLOEXEC, 0), action);
  sockaddr_storage storage{};
  auto* const source = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  if (connect(probe.get(), target->get(), target->size) != 0 ||
      getsockname(probe.get(), source, &size) != 0) {
    fail_system(action, errno);
  }
  return numeric_host(source);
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
      interface->addresses.push_back(numeric_host(address));
    }
  }
  return interfaces;
}

std::string host_name() {
  std::array<char, NI_MAXHOST> name{};
  return gethostname(name.data(), name.size() - 1) == 0 ? name.data() : "localhost";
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

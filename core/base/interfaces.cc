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
#include <map>
#include <memory>
#include <sstream>
#include <tuple>

#include "base/network.h"
#include "base/status.h"
#include "base/text.h"

namespace pushmesh {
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

#include <ifaddrs.h>
#include <netinet/in.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <sstream>

#include "base/status.h"
#include "base/text.h"
#include "transport/rdma/ports.h"

namespace pushmesh::rdma {
namespace {

using Path = std::filesystem::path;

template <typename T>
T read_value(const Path& file, const T& fallback) {
  T value;
  return std::ifstream(file) >> value ? value : fallback;
}

/// Sorted, and empty if there is no such folder.
std::vector<Path> list(const Path& folder) {
  std::error_code ignored;
  std::vector<Path> entries(std::filesystem::directory_iterator(folder, ignored), {});
  std::ranges::sort(entries);
  return entries;
}

PciPlace place_of(const Path& device) {
  PciPlace place{.numa_node = read_value(device / "numa_node", -1)};
  std::error_code ignored;
  for (const Path& part : std::filesystem::canonical(device, ignored)) {
    if (!place.path.empty() ||
        (part.string().starts_with("pci") && part.string().find(':') != std::string::npos)) {
      place.path.push_back(part);
    }
  }
  return place;
}

/// Looks through a VLAN to the bond below it.
int count_bond_members(const Path& interface) {
  std::ifstream members(interface / "bonding/slaves");
  auto count = static_cast<int>(std::distance(std::istream_iterator<std::string>(members), {}));
  for (const Path& entry : list(interface)) {
    if (entry.filename().string().starts_with("lower_")) {
      count = std::max(count, count_bond_members(entry));
    }
  }
  return count;
}

/// NVIDIA's and AMD's display controllers and accelerators, by address, as nvidia-smi counts them.
std::vector<Path> list_gpus(const Path& sysfs) {
  std::vector<Path> gpus = list(sysfs / "bus/pci/devices");
  std::erase_if(gpus, [](const Path& device) {
    const auto vendor = read_value<std::string>(device / "vendor", {});
    if (vendor != "0x10de" && vendor != "0x1002") {
      return true;
    }
    const auto kind = read_value<std::string>(device / "class", {});
    return !kind.starts_with("0x03") && !kind.starts_with("0x12");
  });
  return gpus;
}

std::optional<std::size_t> to_index(std::string_view text) {
  text = trim(text);
  std::size_t index = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), index);
  return error == std::errc() && end == text.end() ? std::optional(index) : std::nullopt;
}

/// By convention a process takes the visible GPU that has its local rank.
std::optional<std::size_t> guess_gpu(std::size_t count, const Environment& environment) {
  std::optional<std::size_t> rank;
  for (const char* name :
       {"STEPMESH_GPU", "LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"}) {
    rank = rank ? rank : to_index(variable(environment, name));
  }
  std::vector<std::optional<std::size_t>> visible;
  if (const auto found = environment.find("CUDA_VISIBLE_DEVICES"); found != environment.end()) {
    std::istringstream items(found->second);
    for (std::string item; std::getline(items, item, ',');) {
      visible.push_back(to_index(item));
    }
  } else {
    for (std::size_t index = 0; index < count; ++index) {
      visible.emplace_back(index);
    }
  }
  if (visible.size() == 1) {
    return visible.front();
  }
  return rank && !visible.empty() ? visible[*rank % visible.size()] : std::nullopt;
}

/// Tools print the domain with four digits, with eight, or not at all if it is 0.
std::string_view without_leading_zeros(std::string_view address) {
  return address.substr(std::min(address.find_first_not_of("0:"), address.size()));
}

/// An IPv4 address or netmask goes into the last four bytes of `base`.
GidValue to_gid_value(const sockaddr& address, GidValue base) {
  if (address.sa_family == AF_INET) {
    std::memcpy(&base[12], &reinterpret_cast<const sockaddr_in&>(address).sin_addr, 4);
  } else if (address.sa_family == AF_INET6) {
    std::memcpy(base.data(), &reinterpret_cast<const sockaddr_in6&>(address).sin6_addr, 16);
  }
  return base;
}

}  // namespace

void read_subnets(Port& port) {
  ifaddrs* entries = nullptr;
  if (!port.ethernet || getifaddrs(&entries) != 0) {
    entries = nullptr;
  }
  GidValue ones;
  ones.fill(0xff);
  for (Gid& gid : port.gids) {
    // Without its netmask, an IPv4 address is in a subnet with no other.
    gid.prefix_bits = is_ipv4(gid.value) ? 128 : 64;
    for (const ifaddrs* entry = entries; entry != nullptr; entry = entry->ifa_next) {
      if (entry->ifa_addr != nullptr && entry->ifa_netmask != nullptr &&
          to_gid_value(*entry->ifa_addr, {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff}) == gid.value) {
        gid.prefix_bits = 0;
        for (const std::uint8_t byte : to_gid_value(*entry->ifa_netmask, ones)) {
          gid.prefix_bits += std::popcount(byte);
        }
      }
    }
  }
  freeifaddrs(entries);
}

void read_topology(const std::string& sysfs, Port& port) {
  const Path device = Path(sysfs) / "class/infiniband" / port.device;
  port.gigabits = read_value(device / "ports" / std::to_string(port.number) / "rate", 0.0);
  port.pci = place_of(device / "device");
  for (const Gid& gid : port.gids) {
    if (!gid.interface.empty()) {
      port.interfaces.push_back(gid.interface);
      port.bond_members = std::max(port.bond_members,
                                   count_bond_members(Path(sysfs) / "class/net" / gid.interface));
    }
  }
  // An InfiniBand GID names no interface, but IPoIB's belong to the same PCI function.
  for (const Path& interface : list(device / "device/net")) {
    if (read_value(interface / "dev_port", 0) == port.number - 1) {
      port.interfaces.push_back(interface.filename());
    }
  }
}

std::optional<PciPlace> find_gpu(const std::string& sysfs, const std::string& wish,
                                 const Environment& environment) {
  const std::string wanted = normalize(wish);
  if (wanted == "none") {
    return {};
  }
  const std::vector<Path> gpus = list_gpus(sysfs);
  const auto index = wanted.empty() ? guess_gpu(gpus.size(), environment) : to_index(wanted);
  std::string known;
  for (std::size_t at = 0; at < gpus.size(); ++at) {
    const std::string address = gpus[at].filename();
    if (index == at || without_leading_zeros(address) == without_leading_zeros(wanted)) {
      return place_of(gpus[at]);
    }
    append_item(known, fmt::format("{} ({})", at, address));
  }
  if (!wanted.empty()) {
    fail(Code::invalid_argument, "rdma_gpu: there is no GPU \"{}\"; this machine has {}", wish,
         known.empty() ? "none" : known);
  }
  return {};
}

}  // namespace pushmesh::rdma

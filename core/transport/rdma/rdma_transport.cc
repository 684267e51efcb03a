#include "transport/rdma/rdma_transport.h"

#include <algorithm>

#include "base/network.h"
#include "base/options.h"
#include "base/status.h"
#include "base/text.h"
#include "transport/rdma/connection.h"
#include "transport/rdma/device.h"
#include "transport/rdma/ports.h"
#include "transport/tcp/tcp_transport.h"

namespace pushmesh::rdma {
namespace {

class RdmaTransport final : public tcp::SocketTransport {
 public:
  RdmaTransport(const std::vector<std::string>& hosts, std::shared_ptr<Hub> hub, Cards cards)
      : SocketTransport(hosts), hub_(std::move(hub)), cards_(cards) {}

  [[nodiscard]] Cards cards() const override { return cards_; }

  [[nodiscard]] std::unique_ptr<LinkSetup> set_up(Side side) const override {
    return make_setup(hub_, side, history_);
  }

 private:
  std::shared_ptr<Hub> hub_;
  Cards cards_;
  mutable SetupHistory history_;
};

/// A server that has been given a GPU keeps to the ports near it, as a worker does.
bool serves_all_rails(const Settings& settings, const Environment& environment) {
  const bool has_gpu =
      settings.rdma_gpu.empty()
          ? settings.receive_device || !variable(environment, "STEPMESH_GPU").empty()
          : normalize(settings.rdma_gpu) != "none";
  return settings.role == Role::server && !has_gpu;
}

std::vector<Rail> choose_for(const std::vector<Port>& ports, const Settings& settings,
                             const std::string& host) {
  AffinityHint node{.address = host};
  if (!ports.empty()) {
    for (const Interface& interface : list_interfaces()) {
      if (std::ranges::count(interface.addresses, host) != 0) {
        node.interface = interface.name;
      }
    }
    const Environment environment = process_environment();
    node.all_ports = serves_all_rails(settings, environment);
    node.gpu = node.all_ports ? std::nullopt : find_gpu("/sys", settings.rdma_gpu, environment);
  }
  return choose_rails(ports, settings, node);
}

std::string describe(const std::vector<Rail>& rails) {
  std::string text;
  for (const Rail& rail : rails) {
    append_item(text, fmt::format("{} with GID {}", rail.port.name(), rail.gid.index));
  }
  return text;
}

/// Those of the environment that bear on the choice of ports.
Settings settings_for_report() {
  Environment environment = process_environment();
  std::erase_if(environment, [](const auto& entry) {
    return !entry.first.starts_with("PUSHMESH_RDMA_") && entry.first != "PUSHMESH_INTERFACE";
  });
  return Options().resolve(Role::worker, environment);
}

}  // namespace

std::unique_ptr<Transport> open_transport(const Settings& settings,
                                          const std::vector<std::string>& hosts) {
  if (normalize(settings.rdma_devices) == "none") {
    fail(Code::unavailable, "rdma_devices=none turns RDMA off");
  }
  const Log log(settings.log_level);
  try {
    const std::vector<Rail> rails = choose_for(list_ports(), settings, hosts.front());
    log(LogLevel::info, "RDMA uses {}", describe(rails));
    return std::make_unique<RdmaTransport>(hosts, std::make_shared<Hub>(settings, rails),
                                           describe_cards(rails));
  } catch (const Error& error) {
    // Most machines have no RDMA, which is worth a warning only to someone who has asked for it.
    if (settings.transport == "auto" && !settings.rdma_devices.empty() &&
        error.status().code() != Code::invalid_argument) {
      log(LogLevel::warning, "rdma_devices is set, but RDMA is unavailable: {}", error.what());
    }
    throw;
  }
}

std::vector<std::string> report() {
  const std::vector<Port> ports = list_ports();
  std::vector<std::string> details;
  for (const Port& port : ports) {
    std::ranges::move(describe(port), std::back_inserter(details));
  }
  details.push_back(describe_locked_memory());
  try {
    const Settings settings = settings_for_report();
    const std::string host = settings.interface.empty() ? outward_addresses().front()
                                                        : interface_address(settings.interface);
    const std::vector<Rail> rails = choose_for(ports, settings, host);
    const Hub hub(settings, rails);
    const Ring ring(hub.device(0), large_ring, Access::destination);
    details.push_back("a node would use " + describe(rails));
    Settings as_server = settings;
    as_server.role = Role::server;
    if (const auto all = choose_for(ports, as_server, host); describe(all) != describe(rails)) {
      details.push_back("a server would use " + describe(all));
    }
  } catch (const Error& error) {
    std::string lines = error.what();
    for (const std::string& detail : details) {
      append_item(lines, detail, "\n");
    }
    throw Error({error.status().code(), lines});
  }
  return details;
}

}  // namespace pushmesh::rdma

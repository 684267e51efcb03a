#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/immovable.h"
#include "base/node_id.h"
#include "base/settings.h"
#include "transport/link.h"

namespace pushmesh {

/// Where a node listens, by transport name.
using Addresses = std::map<std::string, std::string>;

/// Who is at one end of a link.
struct Identity {
  std::uint64_t job = 0;  ///< Random, and different for each team.
  NodeId node;
  std::uint64_t incarnation = 0;  ///< Random: tells a node from an earlier holder of its rank.
};

/// Makes a node's links: listens on each transport that the settings allow, and shakes hands.
class Connector : Immovable {
 public:
  using OnLink = std::function<void(const Identity& peer, std::unique_ptr<Link> link)>;

  /// Listens at the numeric addresses `hosts`, best first, on ports that the system picks. A peer
  /// that has the address `reachable` is dialled there first.
  Connector(const Settings& settings, const std::vector<std::string>& hosts, std::string reachable);
  Connector(const Settings& settings, const std::string& host) : Connector(settings, {host}, "") {}
  ~Connector();

  [[nodiscard]] Addresses addresses() const;

  /// Starts a thread that hands each proven peer of this job to `on_link`, and drops anything else
  /// that connects. Peers that dial earlier wait.
  void accept(const Identity& self, OnLink on_link);

  /// Refuses all further connections, and drops those that have not become links.
  void stop_listening();

  /// Opens the best link that works. Throws, with each transport's reason, if none does by
  /// `deadline`; throws closed when `stop` is raised.
  std::unique_ptr<Link> dial(const Identity& self, const Identity& peer, const Addresses& addresses,
                             Time deadline, const Signal& stop);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

struct TransportReport {
  std::string name;
  bool available = false;
  std::vector<std::string> details;
};

/// Tries each transport on this machine, best first, for `pushmesh info`.
std::vector<TransportReport> report_transports();

}  // namespace pushmesh

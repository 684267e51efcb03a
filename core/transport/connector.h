#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/clock.h"
#include "base/immovable.h"
#include "base/node_id.h"
#include "base/settings.h"
#include "base/status.h"
#include "transport/link.h"
#include "transport/transport.h"
#include "wire/secrets.h"

namespace pushmesh {

/// Where a node listens, by transport name.
using Addresses = std::map<std::string, std::string>;

/// Who is at one end of a link.
struct Identity {
  std::uint64_t job = 0;  ///< Random, and different for each team.
  NodeId node;
  std::uint64_t incarnation = 0;  ///< Random: tells a node from an earlier holder of its rank.

  friend bool operator==(const Identity&, const Identity&) = default;
};

/// Makes a node's links: listens on each transport that the settings allow, and shakes hands.
class Connector : Immovable {
 public:
  using OnLink = std::function<void(const Identity& peer, std::unique_ptr<Link> link)>;
  using OnFailure = std::function<void(const Status& why)>;
  /// Whether a link from `peer` can be taken now. If not, the peer dials again until its deadline.
  using Expects = std::function<bool(const Identity& peer)>;

  /// For dialling a listener that is not of this node's job.
  struct Guest {
    Identity self;
    Digest key;
    OnLink on_link;
  };

  struct Target {
    Identity peer;
    Addresses addresses;
    bool remote = false;  ///< It is known to have another host().
    Time deadline = never;
    std::optional<Guest> guest;
  };

  /// Listens at the numeric addresses `hosts`, best first, on ports that the system picks. A peer
  /// that has the address `reachable` is dialled there first.
  Connector(const Settings& settings, const std::vector<std::string>& hosts, std::string reachable);
  Connector(const Settings& settings, const std::string& host) : Connector(settings, {host}, "") {}
  ~Connector();

  [[nodiscard]] Addresses addresses() const;
  /// The same for nodes that can share memory: those of one user in one network namespace of one
  /// running system. 0 if this node does not offer that, unless it has asked for RDMA alone.
  [[nodiscard]] std::uint64_t host() const;
  /// Those of the best transport that has any.
  [[nodiscard]] Cards cards() const;
  /// Lets the nodes of a host take different cards. It comes before accept(), if at all.
  void set_local_rank(int local_rank);

  /// As Transport::prepare(), for all.
  void prepare(Segment& segment, bool writable) const;

  /// Starts the thread that makes links and calls all these functions. It hands each proven peer of
  /// this job to `on_link`, and drops anything else that connects. Peers that dial earlier wait.
  void accept(const Identity& self, OnLink on_link, Expects expects = {});

  /// Has that thread open the best link that works, beside all the others, and hand it to
  /// `on_link`. If the peer dials this node meanwhile, just one link is made. `on_failure` is given
  /// each transport's reason. It is not to be called for a peer that `on_link` has had.
  void start_dial(Target target, OnFailure on_failure);

  /// Ends that thread, and refuses all further connections. Links that the other end may have
  /// already get until `deadline` to be finished, and other dials are dropped without a word.
  void stop(Time deadline);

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

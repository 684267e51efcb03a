#pragma once

#include <deque>
#include <optional>

#include "support/failure.h"
#include "support/sample.h"
#include "support/team.h"
#include "transport/simulated_link.h"

namespace pushmesh {

/// Connects pairs on `network`, which must outlive them.
inline std::function<LinkPair()> connector_of(SimulatedNetwork& network) {
  return [&network] {
    auto [first, second] = network.connect();
    return LinkPair{std::move(first), std::move(second), [&network] { return network.step(); },
                    &network};
  };
}

/// A team on simulated links, where every run is the same.
class TeamTest : public testing::Test {
 protected:
  Team& start(int workers, int servers, const Settings& settings = {}) {
    return team_.emplace(workers, servers, Team::anywhere(connector_of(network_)), settings);
  }

  const Sample& sample(const Contents& contents, const char* dtype) {
    return samples_.emplace_back(memory_, Place::ordinary, contents, dtype);
  }
  Tensor bytes(std::uint64_t size, const char* dtype = "uint8") {
    return sample(pattern(size, size), dtype).tensor();
  }

  SimulatedNetwork& network() { return network_; }

 private:
  SimulatedNetwork network_{1};
  Memory memory_;
  std::deque<Sample> samples_;
  std::optional<Team> team_;
};

}  // namespace pushmesh

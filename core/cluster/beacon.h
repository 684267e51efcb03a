// How nodes learn the port of a scheduler that their launcher's variables place only on a host.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <thread>

#include "base/descriptor.h"
#include "base/immovable.h"
#include "base/network.h"

namespace pushmesh::control {

/// The ports at which the beacon of the job with this name may be, in the order that it tries them.
std::array<std::uint16_t, 8> beacon_ports(std::string_view job_name);

/// The scheduler's port if `line` is all that this job's beacon says, and otherwise 0.
std::uint16_t read_beacon(std::string_view line, std::string_view job_name);

/// Tells whoever connects the job's name and its scheduler's port, neither of which is a secret. So
/// a node can tell another job, which it passes by, from its own job refusing its token.
class Beacon : Immovable {
 public:
  static constexpr std::size_t longest_line = 1024;

  /// Listens on `host` as a scheduler would. Throws if a job of this name has a beacon there.
  Beacon(const std::string& host, const std::string& job_name, std::uint16_t scheduler_port);
  ~Beacon();

 private:
  void serve() const;

  std::string line_;
  Descriptor listener_;
  Signal stop_;
  std::thread thread_;
};

}  // namespace pushmesh::control

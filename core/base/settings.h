#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/clock.h"
#include "base/log.h"
#include "base/node_id.h"

namespace pushmesh {

/// Changes whenever nodes of two releases could no longer understand each other.
inline constexpr std::uint32_t protocol_version = 6;

inline constexpr int max_tcp_streams = 16;
inline constexpr int max_rdma_queue_pairs = 8;
inline constexpr int max_ack_timeout = 31;

/// Where network cards read and write GPU memory themselves.
enum class GpuDirect : std::uint8_t {
  off,
  nearby,  ///< Behind the GPU's PCI switch, if a probe works.
  on,      ///< At any distance, if a probe works.
  force,   ///< Wherever the memory can be registered.
};

/// The RDMA ports that a node may choose from.
struct PortFilter {
  struct Entry {
    std::string device;
    int port = -1;  ///< -1 for any.
  };

  std::string text;            ///< As it was written.
  bool excludes = false;       ///< The entries are the ports to avoid.
  bool exact = false;          ///< Otherwise an entry's device is a prefix.
  std::vector<Entry> entries;  ///< With none, all ports pass.
};

/// A node's options, parsed and merged from all their sources. options.cc describes each.
struct Settings {
  Role role = Role::worker;                    ///< What they were resolved for.
  std::string scheduler;                       ///< "host:port", or empty for a job of one.
  bool host_scheduler = false;                 ///< This node runs the scheduler inside itself.
  std::vector<std::string> scheduler_aliases;  ///< Further numeric addresses of its host.
  bool beacon =
      false;  ///< The port is only the scheduler's first choice, and a beacon tells which.
  std::string job_name;
  std::optional<std::int32_t> workers;
  std::optional<std::int32_t> servers;
  std::optional<std::int32_t> rank;
  std::string team;
  std::int32_t teams = 1;
  std::optional<bool> elastic;
  std::optional<std::int32_t> max_workers;
  std::optional<std::int32_t> max_servers;
  std::string transport = "auto";
  std::string interface;
  std::string token;  ///< After load_token(), empty only in an open job.
  std::string token_file;
  bool insecure = false;
  Duration join_timeout = std::chrono::seconds(300);
  Duration peer_timeout = std::chrono::seconds(30);
  std::optional<Duration> rejoin_timeout;
  Duration drain_grace = std::chrono::seconds(1);
  Duration timeout = std::chrono::seconds(1800);
  Duration cancel_timeout = std::chrono::seconds(2);
  Duration spin = std::chrono::microseconds(500);
  std::uint64_t prefetch = std::uint64_t{128} << 20;
  std::uint64_t memory_limit = 0;           ///< 0 stands for the default of server_budget().
  std::optional<std::uint64_t> sum_window;  ///< If empty, it follows the link and the job.
  std::string snapshot_dir = "snapshots";
  std::optional<std::int32_t> receive_device;  ///< A CUDA device; none for the CPU.
  GpuDirect gpudirect = GpuDirect::nearby;
  bool gpu_ipc = true;
  bool trace = false;
  std::string timeline;    ///< The file that a scheduler writes, if any.
  std::string metrics;     ///< The "host:port" at which it serves them, if any.
  std::vector<int> cores;  ///< Sorted; empty for any.
  LogLevel log_level = LogLevel::warning;

  // Those that are empty are chosen automatically.
  std::optional<int> tcp_streams;
  std::string rdma_devices;
  std::string rdma_gpu;
  std::optional<int> rdma_gid_index;
  std::optional<std::uint32_t> rdma_mtu;
  std::optional<int> rdma_queue_pairs;
  std::uint8_t rdma_traffic_class = 0;
  std::uint8_t rdma_service_level = 0;
  std::uint16_t rdma_pkey_index = 0;
  std::uint8_t rdma_ack_timeout = 20;  ///< As verbs take it: 4.096 us * 2^this, or 0 for no limit.
  std::uint8_t rdma_retries = 7;
  bool rdma_ece = true;

  // NCCL's variables that mean less than the options which they stand in for.
  PortFilter nccl_ib_hca;
  std::optional<int> nccl_ib_gid_index;  ///< For RoCE only.
  std::string nccl_error;  ///< Of one that cannot be read, which makes RDMA unavailable.

  [[nodiscard]] bool takes_newcomers() const {
    return elastic.value_or(max_workers || max_servers);
  }
  /// A `service` is a job that started with no workers.
  [[nodiscard]] Duration rejoin_time(bool service) const {
    return rejoin_timeout.value_or(service ? forever : std::chrono::seconds(30));
  }
  /// At most a socket for each stream, of which `auto` gives up to 8, and two to wait on.
  [[nodiscard]] std::int64_t descriptors_per_link() const { return tcp_streams.value_or(8) + 2; }
};

}  // namespace pushmesh

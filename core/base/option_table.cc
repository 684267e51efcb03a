// Every option. A new one is a field of Settings and a row here; then run `make options-page`.
#include <sched.h>

#include <algorithm>
#include <array>
#include <bit>

#include "base/network.h"
#include "base/options.h"
#include "base/parse.h"
#include "base/status.h"
#include "base/text.h"

namespace pushmesh {
namespace {

template <auto field, auto parse>
void store(Settings& settings, std::string_view value) {
  settings.*field = parse(value);
}

std::string_view verbatim(std::string_view text) { return text; }

std::string endpoint_text(std::string_view text) { return to_string(parse_endpoint(text)); }

/// ":9100" is every interface, as it is to Prometheus's own exporters.
std::string metrics_address(std::string_view text) {
  const bool port_alone = text.find_first_not_of("0123456789") == std::string_view::npos;
  const char* const host = text.starts_with(':') ? "0.0.0.0" : "";
  return endpoint_text(fmt::format("{}{}", port_alone ? "127.0.0.1:" : host, text));
}

std::vector<int> core_list(std::string_view text) { return parse_ranges(text, CPU_SETSIZE - 1); }

template <std::int32_t least>
std::int32_t count(std::string_view text) {
  return static_cast<std::int32_t>(parse_integer(text, least, max_nodes));
}

std::string_view short_name(std::string_view text) {
  constexpr std::size_t longest = 255;
  if (text.size() > longest) {
    fail(Code::invalid_argument, "the name has {} bytes, and may have {}", text.size(), longest);
  }
  if (text.find('/') != std::string_view::npos) {
    fail(Code::invalid_argument, "the name \"{}\" has a slash, and may have none", text);
  }
  return text;
}

Duration positive_duration(std::string_view text) {
  const Duration duration = parse_duration(text);
  if (duration == Duration::zero()) {
    fail(Code::invalid_argument, "\"{}\" leaves no time at all; write inf for no limit", text);
  }
  return duration;
}

std::string_view transport_name(std::string_view text) {
  static constexpr std::array<std::string_view, 4> names{"auto", "shm", "tcp", "rdma"};
  return names.at(parse_choice(text, names));
}

LogLevel level(std::string_view text) {
  static constexpr std::array<std::string_view, 5> names{"off", "error", "warning", "info",
                                                         "debug"};
  return normalize(text) == "warn" ? LogLevel::warning
                                   : static_cast<LogLevel>(parse_choice(text, names));
}

/// "auto" stands for the field's empty value.
template <auto field, auto parse>
void store_unless_auto(Settings& settings, std::string_view value) {
  settings.*field = {};
  if (normalize(value) != "auto") {
    settings.*field = parse(value);
  }
}

template <std::uint8_t least, std::uint8_t most>
std::uint8_t small_number(std::string_view text) {
  return static_cast<std::uint8_t>(parse_integer(text, least, most));
}

std::optional<std::int32_t> cuda_index(std::string_view text) {
  constexpr std::string_view prefix = "cuda:";
  const std::string name = normalize(text);
  if (name == "cpu") {
    return {};
  }
  if (name != "cuda" && !name.starts_with(prefix)) {
    fail(Code::invalid_argument, "\"{}\" is not a device; write cpu, or cuda:0", text);
  }
  return name == "cuda" ? 0 : count<0>(name.substr(prefix.size()));
}

std::uint32_t path_mtu(std::string_view text) {
  const std::uint64_t size = parse_size(text);
  if (!std::has_single_bit(size) || size < 256 || size > 4096) {
    fail(Code::invalid_argument, "\"{}\" is none of RDMA's MTUs: 256, 512, 1024, 2048, 4096", text);
  }
  return static_cast<std::uint32_t>(size);
}

std::uint16_t pkey_index(std::string_view text) {
  return static_cast<std::uint16_t>(parse_integer(text, 0, UINT16_MAX));
}

/// The exponent of the shortest time-out that a card can keep and that is at least this long.
std::uint8_t ack_timeout(std::string_view text) {
  const Duration wanted = positive_duration(text);
  for (std::uint8_t exponent = 1; exponent <= max_ack_timeout; ++exponent) {
    if (std::chrono::nanoseconds(std::int64_t{4096} << exponent) >= wanted) {
      return exponent;
    }
  }
  return 0;
}

GpuDirect gpudirect_use(std::string_view text) {
  static constexpr std::array<std::string_view, 4> names{"off", "auto", "on", "force"};
  bool on = false;
  if (attempt([&] { on = parse_bool(text); }).ok()) {
    return on ? GpuDirect::on : GpuDirect::off;
  }
  return static_cast<GpuDirect>(parse_choice(text, names));
}

constexpr auto rows = std::to_array<OptionRow>({
    {{"scheduler", "", "The scheduler's address, as host:port."},
     store<&Settings::scheduler, endpoint_text>},
    {{"host_scheduler", "false", "Whether worker 0 runs the scheduler inside itself."},
     store<&Settings::host_scheduler, parse_bool>},
    {{"job_name", "",
      "A name that keeps out the nodes of jobs with other names; if absent, the launcher's."},
     store<&Settings::job_name, short_name>},
    {{"workers", "", "The number of workers in each team; learnt from other nodes if absent."},
     store<&Settings::workers, count<0>>},
    {{"servers", "",
      "The number of servers in each team; learnt from other nodes if absent, else 0."},
     store<&Settings::servers, count<0>>},
    {{"rank", "", "This node's rank within its role and team; assigned if absent."},
     store<&Settings::rank, count<0>>},
    {{"team", "", "The name of this node's team, when one scheduler serves several."},
     store<&Settings::team, short_name>},
    {{"teams", "1", "The number of teams that the scheduler serves."},
     store<&Settings::teams, count<1>>},
    {{"elastic", "",
      "Whether nodes may join the running job; if absent, only with max_workers or max_servers."},
     store<&Settings::elastic, parse_bool>},
    {{"max_workers", "", "The number of workers to which an elastic job may grow."},
     store<&Settings::max_workers, count<1>>},
    {{"max_servers", "", "The number of servers to which an elastic job may grow."},
     store<&Settings::max_servers, count<1>>},
    {{"transport", "auto",
      "What carries tensors: shm, tcp, rdma, or auto for the best that works."},
     store<&Settings::transport, transport_name>},
    {{"interface", "",
      "The name or address of the only network interface for tensors; if absent, the one that "
      "reaches the scheduler is tried first."},
     store<&Settings::interface, verbatim>},
    {{"token", "",
      "The job's secret, which every node and the scheduler must share; if absent, the launcher's "
      "or the token file's."},
     store<&Settings::token, verbatim>},
    {{"token_file", "",
      "The private file that holds the token, made on first use; if absent, ~/.pushmesh-token."},
     store<&Settings::token_file, verbatim>},
    {{"insecure", "false",
      "Whether a job that is given no token admits anyone, instead of using the token file."},
     store<&Settings::insecure, parse_bool>},
    {{"join_timeout", "300", "Seconds to wait for the job to assemble."},
     store<&Settings::join_timeout, positive_duration>},
    {{"peer_timeout", "30", "Seconds of silence after which a peer counts as lost."},
     store<&Settings::peer_timeout, positive_duration>},
    {{"rejoin_timeout", "",
      "Seconds for which an elastic job waits for a worker when it has none, and regroup for a "
      "scheduler; if absent, 30, or no limit in a job that starts with workers=0."},
     store<&Settings::rejoin_timeout, parse_duration>},
    {{"drain_grace", "1",
      "Seconds for which a worker may still send to a server that has begun to drain."},
     store<&Settings::drain_grace, parse_duration>},
    {{"timeout", "1800", "Seconds that an operation may take, unless its call says otherwise."},
     store<&Settings::timeout, parse_duration>},
    {{"cancel_timeout", "2",
      "Seconds that a peer may hold a cancelled operation's buffers before it loses its link."},
     store<&Settings::cancel_timeout, parse_duration>},
    {{"spin", "500us", "How long a waiting thread polls before it sleeps."},
     store<&Settings::spin, parse_duration>},
    {{"prefetch", "128MiB",
      "Bytes of requests that a server takes in before its application asks for them."},
     store<&Settings::prefetch, parse_size>},
    {{"memory_limit", "0",
      "Bytes that a server may hold in tables, received pushes and replies together; 0 shares half "
      "of the machine's or container's memory among the servers on the host."},
     store<&Settings::memory_limit, parse_size>},
    {{"receive_device", "cpu",
      "Where a server puts pushes that have no registered buffer: cpu, or cuda:N."},
     store<&Settings::receive_device, cuda_index>},
    {{"gpudirect", "auto",
      "Where RDMA cards reach GPU memory directly: auto (behind the GPU's PCI switch, if a probe "
      "works), on (at any distance), force (with no probe either), or off."},
     store<&Settings::gpudirect, gpudirect_use>},
    {{"gpu_ipc", "true", "Whether the nodes of one host open each other's GPU memory by CUDA IPC."},
     store<&Settings::gpu_ipc, parse_bool>},
    {{"sum_window", "auto",
      "Bytes of other nodes' parts that a node holds at once to add them up; auto is enough to "
      "keep "
      "its link busy in a job of any size."},
     store_unless_auto<&Settings::sum_window, parse_size>},
    {{"snapshot_dir", "snapshots", "The folder, shared by all servers, for snapshots of tables."},
     store<&Settings::snapshot_dir, verbatim>},
    {{"trace", "false", "Whether requests record timestamps from the start."},
     store<&Settings::trace, parse_bool>},
    {{"timeline", "", "A file to which the scheduler writes all nodes' operations, for Perfetto."},
     store<&Settings::timeline, verbatim>},
    {{"metrics", "",
      "The host:port at which the scheduler serves Prometheus metrics; a port alone is on "
      "loopback."},
     store<&Settings::metrics, metrics_address>},
    {{"cores", "", "The cores that the library's own threads run on, such as 3 or 0-3,8."},
     store<&Settings::cores, core_list>},
    {{"log_level", "warning",
      "What is written to standard error: off, error, warning, info or debug."},
     store<&Settings::log_level, level>},
    {{"tcp_streams", "auto",
      "The connections and threads that share large tensors over TCP; auto is one for each 25 "
      "Gbit/s of the interface."},
     store_unless_auto<&Settings::tcp_streams, small_number<1, max_tcp_streams>>},
    {{"rdma_devices", "auto",
      "The RDMA ports to use, such as mlx5_0,mlx5_1:2; large tensors are striped over them."},
     store_unless_auto<&Settings::rdma_devices, verbatim>},
    {{"rdma_gpu", "auto",
      "The GPU that RDMA ports should be near: its index, PCI address or UUID, or none."},
     store_unless_auto<&Settings::rdma_gpu, verbatim>},
    {{"rdma_gid_index", "auto", "The entry of each RDMA port's GID table to use."},
     store_unless_auto<&Settings::rdma_gid_index, small_number<0, 255>>},
    {{"rdma_mtu", "auto", "The largest RDMA packet, from 256 to 4096 bytes; auto is the port's."},
     store_unless_auto<&Settings::rdma_mtu, path_mtu>},
    {{"rdma_queue_pairs", "auto",
      "The queue pairs for tensors, for each peer and port; auto is one for each member of a "
      "bond."},
     store_unless_auto<&Settings::rdma_queue_pairs, small_number<1, max_rdma_queue_pairs>>},
    {{"rdma_traffic_class", "0",
      "The traffic class of RDMA packets: 4 times their DSCP, plus ECN."},
     store<&Settings::rdma_traffic_class, small_number<0, 255>>},
    {{"rdma_service_level", "0", "The service level of RDMA packets, from 0 to 15."},
     store<&Settings::rdma_service_level, small_number<0, 15>>},
    {{"rdma_pkey_index", "0", "The entry of each RDMA port's table of partition keys to use."},
     store<&Settings::rdma_pkey_index, pkey_index>},
    {{"rdma_ack_timeout", "4",
      "Seconds after which a card sends an unacknowledged packet again, rounded up to 4.096 us "
      "times a power of two."},
     store<&Settings::rdma_ack_timeout, ack_timeout>},
    {{"rdma_retries", "7",
      "How often a card sends a packet again before it gives up, from 0 to 7."},
     store<&Settings::rdma_retries, small_number<0, 7>>},
    {{"rdma_ece", "true",
      "Whether queue pairs negotiate enhanced connection establishment, where both cards offer "
      "it."},
     store<&Settings::rdma_ece, parse_bool>},
});

}  // namespace

std::span<const OptionRow> option_rows() { return rows; }

std::span<const OptionInfo> option_table() {
  static constexpr auto table = [] {
    std::array<OptionInfo, rows.size()> infos{};
    std::ranges::transform(rows, infos.begin(), &OptionRow::info);
    return infos;
  }();
  return table;
}

}  // namespace pushmesh

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "transport/link.h"
#include "transport/rdma/hub.h"
#include "transport/rdma/ports.h"

namespace pushmesh::rdma {

/// What the other end of a queue pair connects to.
struct QueuePairAddress {
  std::uint32_t number = 0;
  std::uint32_t first_packet = 0;
};

struct Work {
  ibv_wr_opcode opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
  std::uint32_t immediate = 0;
  std::array<ibv_sge, 2> parts{};  ///< Up to the first that is empty.
  std::uint64_t address = 0;
  std::uint32_t key = 0;
  bool awaited = false;  ///< Someone needs to hear when it is done, even if it is small.
};

/// Stands for a work request in QueuePair::done().
using Ticket = std::uint64_t;

/// One of a link's rails.
struct LinkRail {
  std::size_t port = 0;  ///< Among the hub's.
  Route route;
};

/// One reliable-connected queue pair. It posts in batches, and asks for few completions.
class QueuePair : Immovable {
 public:
  /// `rail` is the place of `path` among the link's.
  QueuePair(Hub& hub, std::size_t rail, const LinkRail& path, const Notifier& notifier,
            LinkCounters& counters);
  ~QueuePair() { close(); }

  [[nodiscard]] std::size_t rail() const { return rail_; }
  [[nodiscard]] const Route& route() const { return route_; }
  [[nodiscard]] QueuePairAddress address() const { return {entry_.pair->qp_num, first_packet_}; }
  void connect(const QueuePairAddress& peer);

  [[nodiscard]] bool has_room() const {
    return added_ - completions_.completed < entry_.queues->send_depth();
  }

  /// Needs room. The work is posted by flush() at the latest.
  Ticket add(const Work& work);
  void flush();

  /// Whether the card has finished with the work's parts. It means nothing before flush().
  [[nodiscard]] bool done(Ticket ticket) const { return ticket <= completions_.completed; }

  /// Takes what the hub has drained. Returns whether there was anything.
  bool collect() { return entry_.queues->collect(*entry_.pair, completions_); }
  [[nodiscard]] bool has_completions() const {
    return entry_.queues->has_completions(*entry_.pair);
  }
  /// Those of the last collect().
  [[nodiscard]] std::span<const ReceivedMessage> arrivals() const { return completions_.arrivals; }

  [[nodiscard]] bool failed() const {
    return completions_.status != IBV_WC_SUCCESS || refusal_ != 0;
  }
  /// Why it failed, and what to change. It completes "the peer was lost: ".
  [[nodiscard]] std::string failure() const;
  /// The same for a peer that does not answer.
  [[nodiscard]] std::string silence() const;

  /// Afterwards the card neither reads nor writes for this queue pair.
  void close() noexcept;

 private:
  static constexpr std::size_t max_batch = 16;

  Hub& hub_;
  const Device& device_;
  std::size_t rail_;
  Route route_;
  const Notifier& notifier_;
  LinkCounters& counters_;
  std::uint32_t first_packet_;
  Completions completions_;
  int refusal_ = 0;  ///< The errno value with which posting failed.

  Ticket added_ = 0;
  Ticket signalled_ = 0;
  std::array<ibv_send_wr, max_batch> batch_{};
  std::array<std::array<ibv_sge, 2>, max_batch> parts_{};
  std::size_t batched_ = 0;
  std::uint64_t batched_bytes_ = 0;
  bool batch_awaited_ = false;
  Hub::LinkEntry entry_;
};

}  // namespace pushmesh::rdma

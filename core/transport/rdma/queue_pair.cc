#include "transport/rdma/queue_pair.h"

#include <arpa/inet.h>

#include <bit>
#include <cerrno>
#include <cstring>
#include <system_error>

#include "base/status.h"
#include "transport/rdma/protocol.h"
#include "wire/secrets.h"

namespace pushmesh::rdma {
namespace {

/// An acknowledgement may take 4.096 us * 2^18, about a second, which a congested fabric needs.
constexpr std::uint8_t ack_timeout = 18;

/// Soft-RoCE takes 7, the most, for no limit.
constexpr std::uint8_t retries = 6;

/// Credits leave no cause to wait for a receive. If a card does, it tries every 0.64 ms, for ever.
constexpr std::uint8_t receive_pause = 12;
constexpr std::uint8_t receive_retries = 7;

constexpr std::uint8_t hop_limit = 255;

/// So that a late packet for an earlier queue pair of the same number is not taken for a new one.
std::uint32_t random_packet_number() {
  const Digest random = random_digest();
  return random[0] << 16 | random[1] << 8 | random[2];
}

}  // namespace

QueuePair::QueuePair(Hub& hub, std::size_t rail, const LinkRail& path, const Notifier& notifier,
                     LinkCounters& counters)
    : hub_(hub),
      device_(hub.device(path.port)),
      rail_(rail),
      route_(path.route),
      notifier_(notifier),
      counters_(counters),
      first_packet_(random_packet_number()) {
  completions_.arrivals.reserve(max_arrivals);
  entry_ = hub.create_pair(path.port, notifier);
}

void QueuePair::connect(const QueuePairAddress& peer) {
  const Settings& settings = hub_.settings();
  const auto port = static_cast<std::uint8_t>(device_.rail().port.number);
  ibv_qp_attr attributes{
      .path_mtu = static_cast<ibv_mtu>(std::countr_zero(route_.mtu / 128)),
      .rq_psn = peer.first_packet,
      .sq_psn = first_packet_,
      .dest_qp_num = peer.number,
      .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
      .ah_attr = {.grh = {.sgid_index = static_cast<std::uint8_t>(device_.rail().gid.index),
                          .hop_limit = hop_limit,
                          .traffic_class = settings.rdma_traffic_class},
                  .dlid = route_.lid,
                  .sl = settings.rdma_service_level,
                  .is_global = route_.global,
                  .port_num = port},
      .min_rnr_timer = receive_pause,
      .port_num = port,
      .timeout = ack_timeout,
      .retry_cnt = retries,
      .rnr_retry = receive_retries};
  std::memcpy(attributes.ah_attr.grh.dgid.raw, route_.gid.data(), route_.gid.size());

  // Each step takes the attributes that its mask names.
  const auto enter = [&](ibv_qp_state state, int mask) {
    attributes.qp_state = state;
    const int cause = verbs().modify_qp(entry_.pair, &attributes, mask | IBV_QP_STATE);
    // On RoCE the kernel looks the peer's address up here, which can take it a second.
    if (cause == ETIMEDOUT || cause == ENETUNREACH || cause == EHOSTUNREACH) {
      fail(Code::unavailable, "cannot connect a queue pair: {}", silence());
    }
    if (cause != 0) {
      fail(Code::unavailable,
           "cannot connect a queue pair on {} ({}); check rdma_gid_index, rdma_service_level and "
           "the kernel's log",
           device_.name(), std::generic_category().message(cause));
    }
  };
  enter(IBV_QPS_INIT, IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX | IBV_QP_PORT);
  enter(IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                         IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
  enter(IBV_QPS_RTS, IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                         IBV_QP_MAX_QP_RD_ATOMIC);
}

Ticket QueuePair::add(const Work& work) {
  const std::uint32_t size = work.parts[0].length + work.parts[1].length;
  const bool inlined = !work.awaited && size <= entry_.max_inline;
  parts_[batched_] = work.parts;
  ibv_send_wr& request = batch_[batched_];
  request.wr_id = ++added_;
  request.next = nullptr;
  request.sg_list = parts_[batched_].data();
  request.num_sge = size == 0 ? 0 : work.parts[1].length == 0 ? 1 : 2;
  request.opcode = work.opcode;
  request.send_flags = inlined && size != 0 ? IBV_SEND_INLINE : 0;
  request.imm_data = htonl(work.immediate);
  request.wr.rdma = {work.address, work.key};
  if (batched_ != 0) {
    batch_[batched_ - 1].next = &request;
  }
  ++batched_;
  batched_bytes_ += size;
  batch_awaited_ = batch_awaited_ || !inlined;
  // Once the card has this much to do, keeping it waiting costs more than a doorbell.
  if (batched_ == max_batch || batched_bytes_ >= max_piece) {
    flush();
  }
  return inlined ? 0 : added_;
}

void QueuePair::flush() {
  if (batched_ == 0) {
    return;
  }
  // A completion vouches for all earlier requests, and only it frees their places in the queue.
  if (batch_awaited_ || added_ - signalled_ >= entry_.queues->send_depth() / 4) {
    batch_[batched_ - 1].send_flags |= IBV_SEND_SIGNALED;
    signalled_ = added_;
    ++counters_.completions;
  }
  ibv_send_wr* refused = nullptr;
  if (!failed()) {
    refusal_ = ibv_post_send(entry_.pair, batch_.data(), &refused);
  }
  if (refusal_ != 0) {
    notifier_.notify();
  }
  counters_.work_requests += batched_;
  ++counters_.doorbells;
  batched_ = 0;
  batched_bytes_ = 0;
  batch_awaited_ = false;
}

std::string QueuePair::silence() const {
  if (!device_.active()) {
    return fmt::format("this node's RDMA port {} is down; check its cable and its interface",
                       device_.name());
  }
  return fmt::format(
      "its RDMA port at {} does not answer {} (GID {}); check that it is up, that the network "
      "between them carries RDMA with an MTU of {}, and rdma_devices, rdma_gid_index and rdma_mtu",
      route_.global ? address_text(route_.gid) : fmt::format("LID {}", route_.lid), device_.name(),
      device_.rail().gid.index, route_.mtu);
}

std::string QueuePair::failure() const {
  if (completions_.status == IBV_WC_RETRY_EXC_ERR || !device_.active()) {
    return silence();
  }
  if (completions_.status == IBV_WC_SUCCESS) {
    return fmt::format("{} refused a work request ({}); see the kernel's log", device_.name(),
                       std::generic_category().message(std::abs(refusal_)));
  }
  return fmt::format("an RDMA operation on {} failed with \"{}\" (vendor code {:#x}); {}",
                     device_.name(), verbs().wc_status_str(completions_.status),
                     completions_.vendor_error,
                     completions_.status == IBV_WC_REM_ACCESS_ERR
                         ? "it no longer has that memory registered, so look at why it let go"
                         : "see the kernel's log on both hosts");
}

void QueuePair::close() noexcept {
  if (entry_.pair != nullptr) {
    entry_.queues->destroy_pair(std::exchange(entry_.pair, nullptr));
  }
}

}  // namespace pushmesh::rdma

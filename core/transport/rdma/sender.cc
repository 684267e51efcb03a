#include "transport/rdma/sender.h"

#include <algorithm>
#include <cstring>

#include "memory/buffer.h"

namespace pushmesh::rdma {
namespace {

constexpr std::size_t record_lane = 0;

/// The stage is registered on the first rail only.
constexpr std::size_t stage_queue_pair = 1;

/// Writes leave this much credit and room, so that an urgent frame finds some.
constexpr std::uint32_t credits_for_frames = 8;
constexpr std::size_t room_for_frames = padded(sizeof(RecordHeader) + max_frame);

/// A region is cut into one stripe for each queue pair, within these bounds.
constexpr std::uint64_t least_stripe = std::uint64_t{64} << 10;
constexpr std::uint64_t longest_stripe = std::uint64_t{2} << 20;

/// Keeps a card busy while the next stripe is prepared. A more urgent tensor waits for this much.
constexpr std::uint64_t max_backlog = 2 * longest_stripe;

ibv_sge part_of(const Buffer& buffer, const Registration& registration) {
  return {reinterpret_cast<std::uintptr_t>(buffer.data), static_cast<std::uint32_t>(buffer.size),
          registration->lkey};
}

Work credit_message(Credit credit) {
  return {.opcode = IBV_WR_SEND_WITH_IMM, .immediate = std::bit_cast<std::uint32_t>(credit)};
}

}  // namespace

Sender::Sender(Connection& connection)
    : connection_(connection), backlogs_(connection.queue_pairs.size()) {}

bool Sender::can_stage(std::size_t size) const { return stage_.fits(size) && !staged_.full(); }

bool Sender::can_record(std::size_t size) const {
  return can_stage(size) && peer_inbox_.fits(size) && connection_.record_lane().has_room();
}

std::byte* Sender::stage() const { return connection_.rings.stage() + stage_.offset(); }

std::byte* Sender::begin_frame(std::size_t size) {
  return credits_ != 0 && can_record(sizeof(RecordHeader) + size) ? stage() + sizeof(RecordHeader)
                                                                  : nullptr;
}

void Sender::end_frame(std::size_t size) {
  send_record(no_region, sizeof(RecordHeader) + size, {});
  --credits_;
  ++connection_.counters.frames;
}

std::uint64_t Sender::write(const Buffer& source, const Region& target, std::uint64_t offset) {
  if (credits_ <= credits_for_frames || loans_.full()) {
    return 0;
  }
  const std::uint64_t size = target.direct != 0 ? write_direct(source, target, offset)
                                                : write_piece(source, target.id, offset);
  if (size != 0) {
    accepted_ += size;
    --credits_;
    ++connection_.counters.writes;
  }
  return size;
}

/// QueuePairs take turns, but a slow one is passed over.
std::optional<std::size_t> Sender::choose_queue_pair() const {
  const std::size_t count = backlogs_.size() - 1;
  for (std::size_t step = 0; step < count; ++step) {
    const std::size_t queue_pair = 1 + (turn_ + step) % count;
    if (backlogs_[queue_pair] < max_backlog && connection_.queue_pairs[queue_pair].has_room()) {
      return queue_pair;
    }
  }
  return {};
}

std::uint64_t Sender::write_direct(const Buffer& source, const Region& target,
                                   std::uint64_t offset) {
  const std::optional<std::size_t> chosen = choose_queue_pair();
  if (!chosen) {
    return 0;
  }
  QueuePair& queue_pair = connection_.queue_pairs[*chosen];
  const std::uint64_t share = padded(target.size / (backlogs_.size() - 1) + 1);
  const Buffer stripe = source.slice(
      0, std::min<std::uint64_t>({source.size, std::clamp(share, least_stripe, longest_stripe),
                                  queue_pair.route().max_message}));
  const RemoteMemory memory = remote_memory(target);
  Work work{.immediate = target.id, .address = memory.address + offset};

  if (Registration registration =
          connection_.registrar.find(queue_pair.rail(), stripe, Access::source)) {
    work.parts[0] = part_of(stripe, registration);
    work.key = memory.keys[queue_pair.rail()];
    work.awaited = true;
    lend(*chosen, queue_pair.add(work), stripe.size, std::move(registration));
    turn_ = *chosen;
    return stripe.size;
  }

  const std::size_t size = std::min<std::uint64_t>(source.size, max_piece);
  if (!can_stage(size + room_for_frames) || !connection_.queue_pairs[stage_queue_pair].has_room()) {
    return 0;
  }
  copy_block(stage(), source.data, size);
  connection_.counters.bytes_copied += size;
  work.key = memory.keys[0];
  send_staged(stage_queue_pair, work, size);
  return size;
}

std::uint64_t Sender::write_piece(const Buffer& source, RegionId region, std::uint64_t offset) {
  constexpr std::size_t header = sizeof(RecordHeader) + sizeof offset;
  const Buffer piece = source.slice(0, std::min<std::uint64_t>(source.size, max_piece));
  if (!can_record(header + piece.size + room_for_frames)) {
    return 0;
  }
  std::memcpy(stage() + sizeof(RecordHeader), &offset, sizeof offset);
  if (Registration registration = connection_.registrar.find(0, piece, Access::source)) {
    const Ticket ticket = send_record(region, header, part_of(piece, registration));
    lend(record_lane, ticket, piece.size, std::move(registration));
  } else {
    copy_block(stage() + header, piece.data, piece.size);
    connection_.counters.bytes_copied += piece.size;
    send_record(region, header + piece.size, {});
  }
  return piece.size;
}

/// The record is `staged` bytes, of which this fills in the header, and then `borrowed`.
Ticket Sender::send_record(RegionId region, std::size_t staged, const ibv_sge& borrowed) {
  const RecordHeader header{std::exchange(owed_, {}), region};
  std::memcpy(stage(), &header, sizeof header);
  const Work work{.immediate = no_region,
                  .parts = {ibv_sge{}, borrowed},
                  .address = connection_.peer_inbox.address + peer_inbox_.offset(),
                  .key = connection_.peer_inbox.keys[0],
                  .awaited = borrowed.length != 0};
  peer_inbox_.head += padded(staged + borrowed.length);
  return send_staged(record_lane, work, staged);
}

Ticket Sender::send_staged(std::size_t queue_pair, Work work, std::size_t size) {
  work.parts[0] = connection_.rings.staged(stage_.offset(), size);
  stage_.head += padded(size);
  const Ticket ticket = connection_.queue_pairs[queue_pair].add(work);
  staged_.push({queue_pair, ticket, stage_.head});
  return ticket;
}

void Sender::lend(std::size_t queue_pair, Ticket ticket, std::uint64_t size,
                  Registration registration) {
  loans_.push({queue_pair, ticket, accepted_, size, std::move(registration)});
  backlogs_[queue_pair] += size;
}

void Sender::flush() {
  for (QueuePair& queue_pair : connection_.queue_pairs) {
    queue_pair.flush();
  }
  for (; !staged_.empty() &&
         connection_.queue_pairs[staged_.front().queue_pair].done(staged_.front().ticket);
       staged_.pop()) {
    stage_.tail = staged_.front().end;
  }
  if (staged_.empty()) {
    stage_ = {};  // Small frames then keep to one cache line.
  }
}

void Sender::settle() {
  const bool due =
      owed_.writes >= window / credit_parts || owed_.lines >= ring_size / line_size / credit_parts;
  // A queue pair without room has a completion to come, and so another call.
  if (due && connection_.record_lane().has_room()) {
    connection_.record_lane().add(credit_message(std::exchange(owed_, {})));
  }
  flush();
  for (; !loans_.empty() &&
         connection_.queue_pairs[loans_.front().queue_pair].done(loans_.front().ticket);
       loans_.pop()) {
    backlogs_[loans_.front().queue_pair] -= loans_.front().size;
  }
}

void Sender::receive(Credit credit) {
  credits_ += credit.writes;
  peer_inbox_.tail += credit.lines * line_size;
  if (credits_ > window || peer_inbox_.tail > peer_inbox_.head) {
    fail_malformed("it gave credit for what was never sent");
  }
}

std::optional<Ticket> Sender::say_farewell() {
  QueuePair& queue_pair = connection_.record_lane();
  if (!queue_pair.has_room()) {
    return {};
  }
  Work work = credit_message({});
  work.awaited = true;
  return queue_pair.add(work);
}

void Sender::drop_loans() {
  while (!loans_.empty()) {
    loans_.pop();
  }
}

}  // namespace pushmesh::rdma

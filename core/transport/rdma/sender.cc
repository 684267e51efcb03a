#include "transport/rdma/sender.h"

#include <algorithm>
#include <cstring>

#include "memory/buffer.h"

namespace pushmesh::rdma {
namespace {

constexpr std::size_t record_lane = 0;

/// The stage is registered on the first rail only.
constexpr std::size_t stage_queue_pair = 1;

/// Writes leave this much credit, so that an urgent frame finds some.
constexpr std::uint32_t credits_for_frames = 8;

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
    : connection_(connection),
      inbox_address_(connection.peer_inbox),
      backlogs_(connection.queue_pairs.size()) {}

bool Sender::can_stage(std::size_t size, std::size_t spare) const {
  return stage_.fits(size, spare) && !staged_.full();
}

bool Sender::can_record(std::size_t size, std::size_t spare) const {
  return can_stage(size, spare) && peer_inbox_.fits(size, spare) &&
         connection_.record_lane().has_room();
}

const Ring& Sender::stage_ring() const {
  return connection_.large_stage ? *connection_.large_stage : connection_.stage;
}

std::byte* Sender::stage() const { return stage_ring().data() + stage_.offset(); }

std::byte* Sender::begin_frame(std::size_t size) {
  return credits_ != 0 && can_record(sizeof(RecordHeader) + size) ? stage() + sizeof(RecordHeader)
                                                                  : nullptr;
}

void Sender::end_frame(std::size_t size) {
  send_record(RecordKind::frame, sizeof(RecordHeader) + size, {});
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

  const std::size_t size = std::min<std::uint64_t>(source.size, stage_.shape().piece);
  if (!can_stage(size, stage_.shape().spare) ||
      !connection_.queue_pairs[stage_queue_pair].has_room()) {
    return 0;
  }
  copy_block(stage(), source.data, size);
  connection_.counters.bytes_copied += size;
  work.key = memory.keys[0];
  send_staged(stage_queue_pair, work, size);
  return size;
}

std::uint64_t Sender::write_piece(const Buffer& source, RegionId region, std::uint64_t offset) {
  constexpr std::size_t header = sizeof(RecordHeader) + sizeof(PieceHeader);
  const RingShape& shape =
      stage_.shape().size < peer_inbox_.shape().size ? stage_.shape() : peer_inbox_.shape();
  const Buffer piece = source.slice(0, std::min<std::uint64_t>(source.size, shape.piece));
  if (!can_record(header + piece.size, shape.spare)) {
    return 0;
  }
  const PieceHeader place{offset, region};
  std::memcpy(stage() + sizeof(RecordHeader), &place, sizeof place);
  if (Registration registration = connection_.registrar.find(0, piece, Access::source)) {
    const Ticket ticket = send_record(RecordKind::piece, header, part_of(piece, registration));
    lend(record_lane, ticket, piece.size, std::move(registration));
  } else {
    copy_block(stage() + header, piece.data, piece.size);
    connection_.counters.bytes_copied += piece.size;
    send_record(RecordKind::piece, header + piece.size, {});
  }
  return piece.size;
}

/// The record is `staged` bytes, of which this fills in the header, and then `borrowed`.
Ticket Sender::send_record(RecordKind kind, std::size_t staged, const ibv_sge& borrowed) {
  const RecordHeader header{std::exchange(owed_, {}), kind};
  credit_due_ = false;
  std::memcpy(stage(), &header, sizeof header);
  const Work work{.immediate = no_region,
                  .parts = {ibv_sge{}, borrowed},
                  .address = inbox_address_.address + peer_inbox_.offset(),
                  .key = inbox_address_.keys[0],
                  .awaited = borrowed.length != 0};
  peer_inbox_.push(staged + borrowed.length);
  inbox_load_.add(padded(staged + borrowed.length));
  return send_staged(record_lane, work, staged);
}

Ticket Sender::send_staged(std::size_t queue_pair, Work work, std::size_t size) {
  work.parts[0] = stage_ring().part(stage_.offset(), size);
  stage_.push(size);
  const Ticket ticket = connection_.queue_pairs[queue_pair].add(work);
  staged_.push({queue_pair, ticket, size});
  if (stage_load_.add(padded(size)) && !connection_.large_stage) {
    grow_stage();
  }
  return ticket;
}

[[gnu::noinline]] void Sender::grow_stage() {
  connection_.grow(connection_.large_stage, Access::source);
  if (connection_.large_stage) {
    stage_ = RingSpace(large_ring);
    former_stage_entries_ = staged_.size();
  }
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
    if (former_stage_entries_ != 0) {
      --former_stage_entries_;
    } else {
      stage_.pop(staged_.front().size);
    }
  }
  if (staged_.empty()) {
    stage_ = RingSpace(stage_.shape());  // Small frames then keep to one cache line.
  }
}

void Sender::settle() {
  if (offer_due_ || offered_inbox_) {
    send_notices();
  }
  const bool due =
      credit_due_ || owed_.writes >= window / credit_parts || owed_.lines >= lines_due_;
  // A queue pair without room has a completion to come, and so another call.
  if (due && connection_.record_lane().has_room()) {
    connection_.record_lane().add(credit_message(std::exchange(owed_, {})));
    credit_due_ = false;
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
  const std::size_t freed = credit.lines * line_size;
  if (credits_ > window || freed > former_inbox_used_ + peer_inbox_.used()) {
    fail_malformed("it gave credit for what was never sent");
  }
  const std::size_t former = std::min(freed, former_inbox_used_);
  former_inbox_used_ -= former;
  peer_inbox_.pop(freed - former);
}

void Sender::note_inbox(const RingShape& shape) {
  lines_due_ = shape.size / line_size / credit_parts;
  credit_due_ = true;
}

void Sender::accept_inbox(const RemoteMemory& inbox) {
  if (offered_inbox_) {
    fail_malformed("it offers a second large inbox");
  }
  offered_inbox_ = inbox;
  inbox_load_ = {};
}

/// What finds no room is tried again by settle(), for which the credit that frees some is a cause.
void Sender::send_notices() {
  const auto has_room = [&] { return credits_ != 0 && can_record(line_size); };
  if (offer_due_ && has_room()) {
    const RemoteMemory inbox = connection_.large_inbox->for_peer();
    std::memcpy(stage() + sizeof(RecordHeader), &inbox, sizeof inbox);
    send_record(RecordKind::offer, sizeof(RecordHeader) + sizeof inbox, {});
    --credits_;
    offer_due_ = false;
  }
  if (!offered_inbox_ || former_inbox_used_ != 0 || !has_room()) {
    return;
  }
  if (!in_large_inbox_) {
    move_to(RecordKind::large, *offered_inbox_, large_ring);
  } else if (inbox_load_.idle()) {
    move_to(RecordKind::small, connection_.peer_inbox, small_inbox);
    offered_inbox_.reset();
  }
}

void Sender::move_to(RecordKind kind, const RemoteMemory& inbox, const RingShape& shape) {
  send_record(kind, sizeof(RecordHeader), {});
  --credits_;
  former_inbox_used_ = peer_inbox_.used();
  inbox_address_ = inbox;
  peer_inbox_ = RingSpace(shape);
  in_large_inbox_ = kind == RecordKind::large;
}

void Sender::tick() {
  inbox_load_.tick();
  stage_load_.tick();
  if (offered_inbox_ && inbox_load_.idle()) {
    send_notices();
    flush();
  }
  if (connection_.large_stage && stage_load_.idle() && staged_.empty()) {
    connection_.large_stage.reset();
    stage_ = RingSpace(small_stage);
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

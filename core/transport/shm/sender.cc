#include "transport/shm/sender.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>

namespace pushmesh::shm {
namespace {

/// Small enough that the receiver starts soon, and that each chunk is still in a cache for it.
constexpr std::size_t stage_chunk = std::size_t{64} << 10;

/// Faulting a stage in again costs more than filling it, so a pause between steps must not free it.
constexpr unsigned idle_trims = 20;

}  // namespace

std::uint64_t Sender::write(const Buffer& source, const Region& target, std::uint64_t offset) {
  // A shared copy needs two records.
  if (ring_.reserve(sizeof(WriteRecord), line_size) == nullptr) {
    refuse();
    return 0;
  }
  const Buffer part = source.slice(0, std::min<std::uint64_t>(source.size, max_write));
  WriteRecord transfer{.region = target.id,
                       .size = static_cast<std::uint32_t>(part.size),
                       .offset = offset,
                       .region_size = target.size};
  const bool lendable = part.size >= least_loan && channel_.share(part);
  if (lendable) {
    transfer.segment = part.segment->id();
    transfer.source = segment_offset(part);
  }
  std::byte* to = target.direct == 0
                      ? nullptr
                      : channel_.resolve(target.address[0], target.address[1] + offset, part.size);

  std::size_t size = 0;
  if (to != nullptr) {
    size = lendable && can_lend() ? place_together(part, transfer, to) : place(part, transfer, to);
  } else {
    size = lendable ? lend(transfer) : stage(part, transfer);
  }
  if (size == 0) {
    refuse();
  }
  accepted_ += size;
  return size;
}

std::size_t Sender::stage(const Buffer& source, WriteRecord transfer) {
  const std::size_t start = stage_head_ % stage_size;
  const std::size_t size = std::min({std::size_t{transfer.size}, stage_chunk, stage_size - start});
  const std::uint64_t end = stage_head_ + whole_lines(size);
  if (end - stage_consumed_ > stage_size) {
    // In this order, so that room which is freed after a refusal moves the ring's position too.
    ring_.refresh();
    stage_consumed_ = read_consumed(direction_.stage_consumed, stage_consumed_, stage_head_);
    if (end - stage_consumed_ > stage_size) {
      return 0;
    }
  }
  stage_copier_.copy(&direction_.stage[start], source.data, size, stage_size);
  transfer.size = static_cast<std::uint32_t>(size);
  transfer.source = std::exchange(stage_head_, end);
  // A sleeper that is woken for each chunk may take this core, empty the stage and sleep again. So
  // it hears of the last one, or from refuse() when the stage is full.
  post(Kind::staged, transfer, size == source.size);
  return size;
}

std::size_t Sender::lend(WriteRecord transfer) {
  if (!can_lend()) {
    return 0;
  }
  // All loans together hold up a frame no longer than one direct write does.
  transfer.size = std::min<std::uint32_t>(transfer.size, max_write / max_loans);
  post(Kind::lent, transfer);
  add_loan(ring_.head());
  return transfer.size;
}

std::size_t Sender::place(const Buffer& source, const WriteRecord& transfer, std::byte* to) {
  channel_.copy_to_peer(to, source.data, source.size, transfer.region_size);
  post(Kind::landed, transfer);
  return source.size;
}

std::size_t Sender::place_together(const Buffer& source, WriteRecord transfer, std::byte* to) {
  Claims claims(word_at(post(Kind::shared, transfer)), source.size);
  const std::uint64_t record_end = ring_.head();
  while (const std::size_t piece = claims.next()) {
    const std::size_t start = claims.mine() - piece;
    channel_.copy_to_peer(to + start, source.data + start, piece, transfer.region_size);
  }
  if (claims.mine() != source.size) {
    add_loan(record_end);
  }
  if (claims.mine() != 0) {
    transfer.size = static_cast<std::uint32_t>(claims.mine());
    post(Kind::landed, transfer);
  }
  return source.size;
}

/// Returns the record's payload. write() has made sure of the room.
std::byte* Sender::post(Kind kind, const WriteRecord& transfer, bool wake) {
  std::byte* payload = ring_.reserve(sizeof transfer);
  std::memcpy(payload, &transfer, sizeof transfer);
  ring_.publish(kind, sizeof transfer);
  if (wake) {
    channel_.wake_peer(on_record);
  }
  return payload;
}

void Sender::add_loan(std::uint64_t record_end) {
  loans_[loans_end_++ % max_loans] = {record_end, accepted_};
}

void Sender::refuse() {
  if (!refused_at_) {
    refused_at_ = ring_.consumed();
    channel_.wake_peer(on_record);
  }
}

bool Sender::loan_returned() const {
  return loans_begin_ != loans_end_ && oldest_loan().record_end <= ring_.consumed();
}

bool Sender::room_returned() const { return refused_at_ && *refused_at_ != ring_.consumed(); }

bool Sender::can_reclaim() {
  ring_.refresh();
  return loan_returned() || room_returned();
}

bool Sender::reclaim() {
  if (!can_reclaim()) {
    return false;
  }
  while (loan_returned()) {
    ++loans_begin_;
  }
  refused_at_.reset();
  return true;
}

void Sender::trim() {
  if (std::exchange(head_at_trim_, stage_head_) != stage_head_) {
    trims_left_ = idle_trims;
    return;
  }
  if (trims_left_ == 0 || direction_.stage_consumed.load() != stage_head_) {
    return;
  }
  if (--trims_left_ == 0) {
    // Its first and last pages are shared with other fields.
    const auto page = static_cast<std::uintptr_t>(sysconf(_SC_PAGESIZE));
    const std::size_t lead = -reinterpret_cast<std::uintptr_t>(direction_.stage.data()) % page;
    madvise(&direction_.stage[lead], (stage_size - lead) / page * page, MADV_REMOVE);
  }
}

}  // namespace pushmesh::shm

#include "transport/shm/receiver.h"

#include "base/status.h"
#include "transport/shm/copy.h"

namespace pushmesh::shm {
namespace {

// What one call handles before other links get their turn.
constexpr int max_records = 64;
constexpr std::size_t max_bytes = std::size_t{256} << 10;

}  // namespace

[[gnu::noinline]] void Receiver::receive_more(LinkEvents& events) {
  std::size_t bytes = 0;
  for (int count = 0; count < max_records && bytes < max_bytes; ++count) {
    if (ring_.report_due()) {
      report();
    }
    const Record record = ring_.peek();
    if (record.payload == nullptr) {
      return;
    }
    if (record.kind == Kind::frame) {
      deliver(record, events);
    } else if (record.kind == Kind::padding) {
      ring_.pop(record);
    } else {
      bytes += handle_transfer(record, events);
    }
  }
  if (ring_.report_due()) {
    report();
  }
}

std::size_t Receiver::handle_transfer(const Record& record, LinkEvents& events) {
  const auto transfer = Reader({record.payload, record.size}).fixed<WriteRecord>();
  if (transfer.size == 0 || transfer.size > max_write) {
    fail_malformed("a write has an impossible size");
  }
  const auto locate = [&] {
    return events.locate(transfer.region, transfer.offset, transfer.size);
  };
  std::size_t landed = transfer.size;
  switch (record.kind) {
    case Kind::staged:
      landed = copy_staged(transfer, locate());
      break;
    case Kind::lent:
      landed = copy_lent(transfer, locate());
      break;
    case Kind::shared:
      landed = copy_shared(transfer, locate(), record.payload);
      break;
    case Kind::landed:
      break;
    default:
      fail_malformed("a record is of an unknown kind");
  }
  ring_.pop(record);
  if (record.kind == Kind::staged && ring_.peek().kind == Kind::staged) {
    ring_.report();  // A sender that sleeps is woken once, when the whole stage is free.
  } else if (record.kind != Kind::landed) {
    report();  // At once: the sender may be waiting for its source, or for room in the stage.
  }
  if (landed != 0) {
    events.on_landed(transfer.region, landed);
  }
  return landed;
}

std::size_t Receiver::copy_staged(const WriteRecord& transfer, std::byte* to) {
  const std::size_t start = transfer.source % stage_size;
  if (transfer.size > stage_size - start) {
    fail_malformed("a write runs past the end of its stage");
  }
  if (to != nullptr) {
    copy_bulk(to, &direction_.stage[start], transfer.size, transfer.region_size);
  }
  direction_.stage_consumed.store(transfer.source + whole_lines(transfer.size),
                                  std::memory_order_release);
  return transfer.size;
}

std::size_t Receiver::copy_lent(const WriteRecord& transfer, std::byte* to) {
  if (channel_.peer_closed()) {
    return 0;
  }
  if (to == nullptr) {
    return transfer.size;
  }
  const std::byte* from = channel_.resolve(transfer.segment, transfer.source, transfer.size);
  if (from == nullptr) {
    fail(Code::peer_lost, "this node cannot read its shared memory: {}",
         channel_.mapping_failure());
  }
  copy_bulk(to, from, transfer.size, transfer.region_size);
  return loan_still_good() ? transfer.size : 0;
}

std::size_t Receiver::copy_shared(const WriteRecord& transfer, std::byte* to, std::byte* counter) {
  if (to == nullptr || transfer.taken >= transfer.size) {
    return 0;
  }
  const std::byte* from = channel_.resolve(transfer.segment, transfer.source, transfer.size);
  if (from == nullptr) {
    return 0;  // The sender finishes alone.
  }
  Claims claims(word_at(counter), transfer.size);
  while (const std::size_t piece = claims.next()) {
    const std::size_t start = transfer.size - claims.mine();
    copy_bulk(to + start, from + start, piece, transfer.region_size);
  }
  return loan_still_good() ? claims.mine() : 0;
}

/// A sender that closes takes its sources back without waiting, so what was just read from one
/// counts only if the link is still open afterwards.
bool Receiver::loan_still_good() const {
  full_fence();
  return !channel_.peer_closed();
}

void Receiver::report() {
  ring_.report();
  channel_.wake_peer(on_consumption);
}

}  // namespace pushmesh::shm

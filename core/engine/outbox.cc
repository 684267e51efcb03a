#include "engine/outbox.h"

#include <algorithm>
#include <cstring>
#include <functional>

namespace pushmesh {

void Outbox::add(std::vector<std::byte> frame) {
  backlog_ += frames_.emplace_back(std::move(frame)).capacity();
}

void Outbox::add(SendRequest& transfer, std::int32_t priority) {
  transfer.priority_ = priority;
  transfer.mark_ = 0;
  sending_.insert(
      std::ranges::upper_bound(sending_, priority, std::greater{}, &SendRequest::priority_),
      &transfer);
  transfer.state_ = SendRequest::State::sending;
}

void Outbox::stop(SendRequest& transfer) {
  if (transfer.sending()) {
    end_sending(transfer);
  }
}

void Outbox::end_sending(SendRequest& transfer) {
  sending_.erase(std::ranges::find(sending_, &transfer));
  if (transfer.mark_ <= released_) {
    transfer.state_ = SendRequest::State::idle;
    return;
  }
  transfer.state_ = SendRequest::State::draining;
  draining_.insert(std::ranges::upper_bound(draining_, transfer.mark_, {}, &SendRequest::mark_),
                   &transfer);
}

bool Outbox::flush_frames(Link& link) {
  bool moved = false;
  while (!frames_.empty()) {
    const std::vector<std::byte>& frame = frames_.front();
    std::byte* room = link.begin_frame(frame.size());
    if (room == nullptr) {
      break;
    }
    std::memcpy(room, frame.data(), frame.size());
    link.end_frame(frame.size());
    backlog_ -= frame.capacity();
    frames_.pop_front();
    moved = true;
  }
  return moved;
}

bool Outbox::write_chunks(Link& link) {
  // Enough to batch small tensors, and little enough that other links and arrivals get their turn.
  constexpr std::uint64_t turn = std::uint64_t{256} << 10;
  const std::uint64_t before = written_;
  while (!sending_.empty() && frames_.empty() && written_ - before < turn) {
    SendRequest& transfer = *sending_.front();
    const auto& [source, target, start] = transfer.pieces_[transfer.next_];
    const std::uint64_t accepted =
        link.write(source.slice(transfer.offset_, source.size - transfer.offset_), target,
                   start + transfer.offset_);
    if (accepted == 0) {
      break;
    }
    written_ += accepted;
    transfer.mark_ = written_;
    if (transfer.step(accepted)) {
      end_sending(transfer);
      transfer.owner_.advance();
    }
  }
  link.flush();
  return written_ != before;
}

bool Outbox::collect_released(const Link& link) {
  released_ = link.released();
  bool moved = false;
  while (!draining_.empty() && draining_.front()->mark_ <= released_) {
    SendRequest& transfer = *draining_.front();
    draining_.erase(draining_.begin());
    transfer.state_ = SendRequest::State::idle;
    transfer.owner_.advance();
    moved = true;
  }
  return moved;
}

void Outbox::clear() {
  frames_.clear();
  backlog_ = 0;
  for (auto* transfers : {&sending_, &draining_}) {
    for (SendRequest* transfer : *transfers) {
      transfer->state_ = SendRequest::State::idle;
    }
    transfers->clear();
  }
}

}  // namespace pushmesh

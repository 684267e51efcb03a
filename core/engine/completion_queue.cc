#include "engine/completion_queue.h"

#include <algorithm>

#include "base/status.h"

namespace pushmesh {

void CompletionQueue::check_room() const {
  if (completions_.size() >= max_unread) {
    fail(Code::invalid_argument, "{} completions are unread in the queue already; poll it",
         max_unread);
  }
}

void CompletionQueue::push(const pushmesh_completion& completion) {
  completions_.push_back(completion);
  changed();
}

void CompletionQueue::wake() {
  woken_ = true;
  changed();
}

void CompletionQueue::close() {
  closed_ = true;
  changed();
}

std::size_t CompletionQueue::take(std::span<pushmesh_completion> out) {
  const std::size_t count = std::min(out.size(), completions_.size());
  const auto end = completions_.begin() + static_cast<std::ptrdiff_t>(count);
  std::copy(completions_.begin(), end, out.begin());
  completions_.erase(completions_.begin(), end);
  woken_ = false;
  changed();
  return count;
}

int CompletionQueue::descriptor() {
  if (!signal_) {
    signal_.emplace();
  }
  const int fd = signal_->fd();
  changed();
  return fd;
}

void CompletionQueue::changed() {
  if (ready()) {
    ++activity_.events;
  }
  if (signal_ && raised_ != ready()) {
    raised_ = ready();
    if (raised_) {
      signal_->raise();
    } else {
      signal_->clear();
    }
  }
}

}  // namespace pushmesh

#include "engine/operation.h"

#include <algorithm>

#include "engine/context.h"
#include "engine/prepared.h"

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

Operation::Operation(Context& context, const char* verb) : context_(context), verb_(verb) {}

Operation::~Operation() = default;

void Operation::forget_outcome() {
  status_ = {};
  paths_ = 0;
  began_ = never;
}

std::string Operation::title() const {
  return name_.empty() ? verb_ : fmt::format("{} \"{}\"", verb_, name_);
}

bool Operation::replayed() const { return prepared && prepared->captured; }

std::string Operation::delay() const {
  return gated() ? "the work that was queued on its CUDA stream" : awaited();
}

[[gnu::flatten]] void Operation::begin(const Submission& submission) {
  if (!name_.empty() || failed() || !submission.name.empty() || submission.start ||
      submission.queue) [[unlikely]] {
    take_options(submission);
  }
  cancelled_ = false;
  paths_ = 0;
  timeout_ = submission.timeout.value_or(context_.settings().timeout);
  deadline_ = context_.operations().schedule(timeout_);
  began_ = context_.moment();
  stalled_at_ = context_.now() + stall_warning;
  context_.operations().add(*this);
  done_.store(false, std::memory_order_relaxed);
}

[[gnu::noinline]] void Operation::take_options(const Submission& submission) {
  name_ = submission.name;
  if (submission.queue) {
    queues_.emplace_back(submission.queue, submission.queue_tag);
  }
  status_ = {};
  start_ = submission.start;
}

void Operation::keep_until_done(std::shared_ptr<void> hold) {
  if (!done()) {
    holds_.push_back(std::move(hold));
  }
}

void Operation::check_gate() {
  try {
    if (!start_->met()) {
      return;
    }
  } catch (const Error& error) {
    cancel(error.status().code(), error.what());
    return;
  }
  start_.reset();
  proceed();
}

// Once this node has been given up, no earlier loss tells the application what to do.
void Operation::note_failure(const Status& cause) {
  if (status_.ok()) {
    Membership& members = context_.members();
    const bool outdated = members.contact() == Contact::expelled &&
                          cause.code() == Code::peer_lost &&
                          cause.peer() != members.contact_status().peer();
    const Status& why = outdated ? members.contact_status() : cause;
    members.note_loss(why);
    try {
      status_ = {why.code(), fmt::format("{} failed: {}", title(), why.message()), why.peer()};
    } catch (const std::bad_alloc&) {
      status_ = why;
    }
  }
}

void Operation::amend_failure(std::string_view words) {
  if (failed()) {
    status_ = {status_.code(), fmt::format("{}{}", status_.message(), words), status_.peer()};
  }
}

[[gnu::noinline]] void Operation::tell_journal() {
  Journal& journal = context_.journal();
  const Code code = status_.code();
  if (journal.recording()) {
    journal.record(verb_, name_, code, began_, context_.moment());
  }
  // Those others are the application's own doing, here or at a server.
  if (failed() && code != Code::cancelled && code != Code::closed &&
      code != Code::invalid_argument && code != Code::remote_error && logs_failure()) {
    journal.log_last(context_.self(), code, context_.now());
  }
}

[[gnu::flatten]] void Operation::finish() {
  context_.journal().note_end(verb_, name_, status_.code(), context_.now());
  if (failed() || context_.journal().recording()) [[unlikely]] {
    tell_journal();
  }
  context_.operations().remove(*this);
  if (!failed()) {
    context_.members().note_success(began_);
  }
  ++context_.activity().events;
  if (start_ || !queues_.empty() || !holds_.empty()) [[unlikely]] {
    tell_others();
  } else {
    done_.store(true, std::memory_order_release);
  }
}

[[gnu::noinline]] void Operation::tell_others() {
  start_.reset();
  for (const auto& [queue, tag] : queues_) {
    queue->push({tag, static_cast<pushmesh_status>(status_.code()), 0});
  }
  queues_.clear();
  done_.store(true, std::memory_order_release);
  holds_.clear();
}

void Operation::report_to(std::shared_ptr<CompletionQueue> queue, std::uint64_t tag) {
  if (done()) {
    queue->push({tag, static_cast<pushmesh_status>(status_.code()), 0});
  } else {
    queues_.emplace_back(std::move(queue), tag);
  }
}

void Operation::cancel(Code code, std::string_view why) {
  if (done() || cancelled_) {
    return;
  }
  if (!failed()) {
    note_failure({code, std::string(why)});
  }
  cancelled_ = true;
  start_.reset();
  deadline_ = context_.operations().schedule(context_.settings().cancel_timeout);
  try {
    abort();
  } catch (const std::bad_alloc&) {
    // The timers cancel it again, and its first cause stands.
    cancelled_ = false;
    deadline_ = context_.operations().schedule({});
    throw;
  }
}

/// Some peers may have heard of it and others not, and would pair it with their next calls.
void Operation::break_off() {
  const Status cause = current_failure();
  context_.disconnect_all(fmt::format("this node left its job when a {} could not start: {}",
                                      title(), cause.message()));
  cancel(cause.code(), cause.message());
}

void Operation::on_deadline() {
  deadline_ = never;
  if (cancelled_) {
    force();
  } else {
    cancel(Code::timeout,
           fmt::format("it timed out after {:g} s, waiting for {}", to_seconds(timeout_), delay()));
  }
}

void Operation::give_up_on(Peer& peer) {
  peer.disconnect(fmt::format(
      "it did not let go of the buffers of a cancelled {} within {:g} s (cancel_timeout)", title(),
      to_seconds(context_.settings().cancel_timeout)));
}

}  // namespace pushmesh

#include "signals.h"

#include <pthread.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "failure.h"

namespace pushmesh::cli {

Signals::Signals(const std::vector<int>& numbers) {
  sigemptyset(&set_);
  for (const int number : numbers) {
    sigaddset(&set_, number);
  }
  pthread_sigmask(SIG_BLOCK, &set_, nullptr);
  // A shell starts background jobs with SIGINT ignored, and an ignored SIGCHLD loses exit statuses.
  for (const int number : numbers) {
    std::signal(number, SIG_DFL);
  }
}

int Signals::wait(std::optional<Clock::duration> limit) const {
  if (!limit) {
    int number = 0;
    sigwait(&set_, &number);
    return number;
  }
  const auto left = std::chrono::nanoseconds(std::max(*limit, Clock::duration::zero())).count();
  const timespec span{.tv_sec = left / std::nano::den, .tv_nsec = left % std::nano::den};
  return std::max(sigtimedwait(&set_, nullptr, &span), 0);
}

SignalThread::SignalThread(const std::vector<int>& numbers, std::function<void(int)> handle)
    : signals_(numbers),
      waking_signal_(numbers.front()),
      thread_([this, handle = std::move(handle)] {
        for (int number = signals_.wait(); !leaving_; number = signals_.wait()) {
          handle(number);
        }
      }) {}

SignalThread::~SignalThread() {
  leaving_ = true;
  pthread_kill(thread_.native_handle(), waking_signal_);
  thread_.join();
}

Interruption::Interruption(std::function<void()> stop)
    : thread_({SIGINT, SIGTERM}, [this, stop = std::move(stop)](int number) {
        if (received_ == 0) {
          received_ = number;
          stop();
        }
      }) {}

void Interruption::check() const {
  if (const int number = received_; number != 0) {
    throw Failure("stopped by " + describe_signal(number), signal_status(number));
  }
}

std::string describe_signal(int signal) {
  return fmt::format("signal {} ({})", signal, strsignal(signal));
}

}  // namespace pushmesh::cli

// Signals, taken as events. The program installs no handler.
#pragma once

#include <atomic>
#include <chrono>
#include <csignal>
#include <functional>
#include <optional>
#include <string>
#include <thread>
#include <vector>

namespace pushmesh::cli {

using Clock = std::chrono::steady_clock;

/// Blocks signals in this thread, and in those that it starts later, so that they can be awaited.
class Signals {
 public:
  explicit Signals(const std::vector<int>& numbers);

  /// Returns the next signal, or 0 if none came in time.
  [[nodiscard]] int wait(std::optional<Clock::duration> limit = std::nullopt) const;

 private:
  sigset_t set_{};
};

/// While it lives, each of these signals runs `handle` on another thread.
class SignalThread {
 public:
  SignalThread(const std::vector<int>& numbers, std::function<void(int)> handle);
  SignalThread(const SignalThread&) = delete;
  SignalThread& operator=(const SignalThread&) = delete;
  ~SignalThread();

 private:
  Signals signals_;
  int waking_signal_;
  std::atomic<bool> leaving_ = false;
  std::thread thread_;
};

/// While it lives, the first SIGINT or SIGTERM runs `stop` on another thread.
class Interruption {
 public:
  explicit Interruption(std::function<void()> stop);

  /// Throws a Failure with the signal's exit status if one has come.
  void check() const;

 private:
  std::atomic<int> received_ = 0;
  SignalThread thread_;
};

/// "signal 9 (Killed)".
std::string describe_signal(int signal);

}  // namespace pushmesh::cli

#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "base/immovable.h"
#include "base/log.h"
#include "base/settings.h"
#include "base/status.h"

namespace pushmesh::store {

/// Runs its argument under the lock of the node's engine.
using Enter = std::function<void(const std::function<void()>&)>;

/// A thread for slow work, which under the engine's lock would stall heartbeats and other traffic.
/// It starts with its first item.
class Helper : Immovable {
 public:
  using Work = std::function<void()>;
  using Sequel = std::function<void(const Status&)>;

  Helper(const char* name, Enter enter, const Settings& settings)
      : name_(name), enter_(std::move(enter)), cores_(settings.cores), log_(settings.log_level) {}
  ~Helper() { stop(); }

  /// Runs `work` after that given earlier, and then `sequel` with its outcome, under the lock.
  /// Returns false, having done nothing, if the thread has been stopped or cannot be started.
  [[nodiscard]] bool run(const Work& work, const Sequel& sequel);

  /// Waits for the work that was given. The caller does not hold the engine's lock.
  void stop();

 private:
  struct Item {
    Work work;
    Sequel sequel;
  };

  void serve();

  const char* name_;
  Enter enter_;
  std::vector<int> cores_;
  Log log_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<Item> items_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace pushmesh::store

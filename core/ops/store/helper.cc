#include "ops/store/helper.h"

#include "base/threads.h"

namespace pushmesh::store {

bool Helper::run(const Work& work, const Sequel& sequel) {
  const std::scoped_lock lock(mutex_);
  const auto enqueue = [&] {
    if (!thread_.joinable()) {
      thread_ = start_thread(name_, [this] { serve(); });
    }
    items_.push_back({work, sequel});
    wake_.notify_one();
  };
  return !stopping_ && attempt(enqueue).ok();
}

void Helper::serve() {
  pin_this_thread(cores_);
  while (true) {
    std::unique_lock lock(mutex_);
    wake_.wait(lock, [&] { return stopping_ || !items_.empty(); });
    if (items_.empty()) {
      return;
    }
    const Item item = std::move(items_.front());
    items_.pop_front();
    lock.unlock();
    const Status outcome = attempt(item.work);
    if (const Status fault = attempt([&] { enter_([&] { item.sequel(outcome); }); }); !fault.ok()) {
      log_(LogLevel::error, "{}: {}", name_, fault.message());
    }
  }
}

void Helper::stop() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  if (thread_.joinable()) {
    thread_.join();
  }
}

}  // namespace pushmesh::store

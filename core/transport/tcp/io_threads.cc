#include "transport/tcp/io_threads.h"

#include "base/threads.h"

namespace pushmesh::tcp {

IoThreads::IoThreads(int threads) {
  sockets_.add({stop_.fd(), POLLIN, 0});
  threads_.reserve(static_cast<std::size_t>(threads));
  try {
    for (int index = 0; index < threads; ++index) {
      threads_.push_back(start_thread("pushmesh-tcp", [this] { run(); }));
    }
  } catch (const std::exception&) {
    stop();
    throw;
  }
}

IoThreads::~IoThreads() { stop(); }

void IoThreads::stop() noexcept {
  stop_.raise();
  for (std::thread& thread : threads_) {
    thread.join();
  }
}

void IoThreads::add(pollfd interest, std::weak_ptr<IoTask> task) {
  const std::scoped_lock lock(mutex_);
  tasks_[interest.fd] = std::move(task);
  sockets_.add(interest, EPOLLONESHOT);
}

void IoThreads::remove(int socket) noexcept {
  const std::scoped_lock lock(mutex_);
  sockets_.remove(socket);
  tasks_.erase(socket);
}

std::shared_ptr<IoThreads::IoTask> IoThreads::find(int socket) {
  const std::scoped_lock lock(mutex_);
  const auto found = tasks_.find(socket);
  return found == tasks_.end() ? nullptr : found->second.lock();
}

void IoThreads::run() {
  for (int socket = sockets_.wait(); socket != stop_.fd(); socket = sockets_.wait()) {
    if (const std::shared_ptr<IoTask> task = find(socket)) {
      task->serve();
    }
  }
}

}  // namespace pushmesh::tcp

#include "transport/tcp/carriers.h"

#include "base/threads.h"

namespace pushmesh::tcp {

Carriers::Carriers(int threads) {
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

Carriers::~Carriers() { stop(); }

void Carriers::stop() noexcept {
  stop_.raise();
  for (std::thread& thread : threads_) {
    thread.join();
  }
}

void Carriers::add(pollfd interest, std::weak_ptr<Job> job) {
  const std::scoped_lock lock(mutex_);
  jobs_[interest.fd] = std::move(job);
  sockets_.add(interest, EPOLLONESHOT);
}

void Carriers::remove(int socket) noexcept {
  const std::scoped_lock lock(mutex_);
  sockets_.remove(socket);
  jobs_.erase(socket);
}

std::shared_ptr<Carriers::Job> Carriers::find(int socket) {
  const std::scoped_lock lock(mutex_);
  const auto found = jobs_.find(socket);
  return found == jobs_.end() ? nullptr : found->second.lock();
}

void Carriers::run() {
  for (int socket = sockets_.wait(); socket != stop_.fd(); socket = sockets_.wait()) {
    if (const std::shared_ptr<Job> job = find(socket)) {
      job->serve();
    }
  }
}

}  // namespace pushmesh::tcp

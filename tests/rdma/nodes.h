#pragma once

#include <deque>
#include <future>
#include <mutex>

#include "transport/harness.h"

namespace pushmesh {

/// Soft-RoCE takes 7 retries for no limit, and loses packets when it is busy.
inline Settings rdma_on(const char* devices, const char* transport = "rdma") {
  return {
      .transport = transport, .rdma_devices = devices, .rdma_ack_timeout = 18, .rdma_retries = 6};
}

struct Ends {
  End dialer;
  End acceptor;
};

/// Two nodes, as if on different hosts, with any number of links between them.
class Nodes {
 public:
  Nodes(const Settings& dialer, const Settings& acceptor)
      : dialer_(dialer), acceptor_(acceptor, "127.0.0.1") {
    acceptor_.accept(server, [this](const Identity&, std::unique_ptr<Link> link) {
      const std::scoped_lock lock(mutex_);
      accepted_ = std::move(link);
    });
  }

  Ends connect() { return connect(*this); }

  /// From the dialer of `from`.
  Ends connect(Nodes& from) {
    Addresses addresses = acceptor_.addresses();
    addresses.erase("shm");
    Ends ends{End(from.dialer_.dial(worker, server, addresses, patience)), End(nullptr)};
    repeat_until([&] {
      const std::scoped_lock lock(mutex_);
      ends.acceptor.link = std::move(accepted_);
      return ends.acceptor.link != nullptr;
    });
    return ends;
  }

 private:
  std::mutex mutex_;
  std::unique_ptr<Link> accepted_;
  Dialer dialer_;
  Connector acceptor_;
};

}  // namespace pushmesh

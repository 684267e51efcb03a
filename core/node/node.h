#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "base/process.h"
#include "engine/engine.h"
#include "node/startup.h"
#include "ops/collective/collectives.h"
#include "ops/exchange/client.h"
#include "ops/exchange/server.h"

namespace pushmesh {

class Endpoint;

namespace pool {
class Drain;
class ServerPool;
}  // namespace pool

namespace store {
class Client;
class Server;
}  // namespace store

/// A worker, a server or an endpoint: an engine, the protocols of its role, and its way to peers.
class Node final : public Closable, Immovable {
 public:
  /// Starts to join the job, and does not wait. The node is closed at exit if it is still alive.
  static std::shared_ptr<Node> start(Role role, const Settings& settings, std::string name = {});

  /// Only an endpoint has a `name`.
  Node(Role role, const Settings& settings, std::string name);
  ~Node() override;

  /// Returns false if `timeout` passes first, and throws if start-up has failed.
  bool wait_ready(Duration timeout);
  void close() noexcept override;

  [[nodiscard]] Role role() const { return role_; }
  Engine& engine() { return engine_; }
  /// For that role.
  Endpoint& endpoint() { return *endpoint_; }

  /// Once this is true, the context's roster and self may be read without the lock.
  [[nodiscard]] bool ready() const { return ready_.load(std::memory_order_acquire); }

  void set_tracing(bool enabled) { tracing_.store(enabled, std::memory_order_relaxed); }
  [[nodiscard]] const std::atomic<bool>& tracing() const { return tracing_; }

  // These need the engine's lock, and throw until the node is ready.
  collective::Collectives& collectives() { return checked(collectives_); }
  exchange::Client& exchange_client() { return checked(client_); }
  exchange::Server& exchange_server() { return checked(server_); }
  store::Client& store_client() { return checked(store_client_); }
  pool::ServerPool& server_pool() { return checked(server_pool_); }
  void drain();
  /// A server's, for allreduce and tables together.
  SumTimes sum_times();

 private:
  template <typename Protocol>
  Protocol& checked(const std::unique_ptr<Protocol>& protocol) {
    if (!ready() || !protocol) {
      fail_unready();
    }
    return *protocol;
  }
  [[noreturn]] void fail_unready();
  void create_protocols();

  Role role_;
  Engine engine_;
  std::atomic<bool> ready_{false};
  std::atomic<bool> tracing_;
  Status startup_failure_;
  std::unique_ptr<collective::Collectives> collectives_;
  std::unique_ptr<exchange::Client> client_;
  std::unique_ptr<exchange::Server> server_;
  std::unique_ptr<store::Client> store_client_;
  std::unique_ptr<store::Server> store_server_;
  std::unique_ptr<pool::ServerPool> server_pool_;
  std::unique_ptr<pool::Drain> drain_;
  std::unique_ptr<Endpoint> endpoint_;
  std::mutex close_mutex_;
  bool closed_ = false;
  std::unique_ptr<Startup> startup_;  ///< Null for an endpoint, and once the node is closed.
};

}  // namespace pushmesh

#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "engine/context.h"
#include "ops/collective/collectives.h"
#include "ops/exchange/client.h"
#include "ops/exchange/server.h"
#include "transport/link_pairs.h"

namespace pushmesh {

using collective::Scope;

/// A node without threads.
struct Actor {
  Actor(const Settings& settings, const Roster& roster, NodeId id, Context::ClockSource clock,
        collective::Epochs::Ask ask = {});

  /// A send or a recv among all workers.
  collective::GroupOp& p2p(collective::Kind kind, const Tensor& tensor, std::int32_t peer,
                           const Submission& submission = {}) const {
    return collectives->submit({.kind = kind, .input = &tensor, .root = peer}, submission);
  }

  [[nodiscard]] const Memory& memory() const { return context.memory(); }

  Context context;
  std::unique_ptr<collective::Collectives> collectives;
  std::unique_ptr<exchange::Client> client;
  std::unique_ptr<exchange::Server> server;
  bool frozen = false;  ///< It is not polled, as if it had been sent SIGSTOP.
};

/// A whole team in one thread, with a clock that moves only when told to. Operations and requests
/// that it hands out are its own to clean up.
class Team : Immovable {
 public:
  using Connect = std::function<LinkPair(NodeId, NodeId)>;
  /// The same kind of link for every pair.
  static Connect anywhere(std::function<LinkPair()> connect) {
    return [connect = std::move(connect)](NodeId, NodeId) { return connect(); };
  }

  Team(int workers, int servers, const Connect& connect, const Settings& settings = {});
  ~Team();

  Actor& worker(int rank = 0) { return *actors_.at(rank); }
  Actor& server(int rank = 0) { return *actors_.at(workers_ + rank); }
  [[nodiscard]] const std::vector<std::unique_ptr<Actor>>& actors() const { return actors_; }

  /// Polls each node that is not frozen, and moves the network on.
  bool step();
  /// Steps until `done()`. Throws if that takes unreasonably long.
  void run_until(const std::function<bool()>& done);
  /// Steps until nothing has moved for a while.
  void settle();
  /// Moves the clock on, with ticks and traffic in between.
  void pass(Duration time);
  void advance_clock(Duration time) { now_ += time; }
  /// Breaks all of a node's links without a goodbye.
  static void kill(Actor& actor);
  void close(Actor& actor);

  struct Tensors {
    std::vector<Tensor> push;
    std::vector<Tensor> pull;
    std::vector<std::uint64_t> push_keys;
  };
  exchange::PushPull& push_pull(const Tensors& tensors, const Submission& submission = {},
                                int from = 0, int to = 0);
  exchange::Request& receive(const exchange::Selection& selection = {}, int at = 0);
  Operation& respond(exchange::Request& request, const std::vector<Tensor>& tensors,
                     const Submission& submission = {});
  void release(exchange::Request& request);
  const Status& wait(Operation& operation);

  template <typename Op>
  Op& keep(Op& operation) {
    operations_.push_back(&operation);
    return operation;
  }
  exchange::Request& keep_request(exchange::Request& request) {
    return *requests_.emplace_back(&request);
  }

 private:
  int workers_;
  Time now_ = Time{} + std::chrono::hours(1);
  std::vector<std::unique_ptr<Actor>> actors_;
  std::vector<std::function<bool()>> networks_;
  std::vector<Operation*> operations_;
  std::vector<exchange::Request*> requests_;
};

}  // namespace pushmesh

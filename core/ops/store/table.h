#pragma once

#include <bit>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <string>
#include <vector>

#include "base/clock.h"
#include "base/node_id.h"
#include "engine/peer.h"
#include "ops/store/helper.h"
#include "ops/store/loss_agreement.h"
#include "ops/store/rpc.h"
#include "ops/store/shard.h"

namespace pushmesh::store {

/// A message for a table, whose payload has the size that its head implies unless it was refused.
struct Request : Message {
  std::int32_t worker = 0;
  PeerRef from;
  Payload answer;        ///< Room for the rows to pull.
  Charge backlog;        ///< For small payloads, once many requests are waiting.
  bool stepped = false;  ///< A push has had its step.
  bool applied = false;  ///< It has changed the table.

  [[nodiscard]] Batch batch() const {
    return {keys().first(head.pushed), payload.bytes().data() + keys().size_bytes()};
  }
  [[nodiscard]] Keys pulled() const { return keys().last(head.pulled); }
  /// Charges for the payloads that are too small to have their own charges, or else refuses.
  void charge_backlog(Budget& budget) {
    const auto small = [](const Payload& each) {
      return each.size() <= Payload::max_eager ? each.size() : 0;
    };
    refusal = attempt([&] { backlog = Charge(budget, small(payload) + small(answer)); });
    if (!refusal.ok()) {
      payload = {};
      answer = {};
    }
  }

  [[nodiscard]] double learning_rate() const { return std::bit_cast<double>(head.learning_rate); }

 private:
  [[nodiscard]] Keys keys() const {
    return {reinterpret_cast<const Key*>(payload.bytes().data()), head.key_count()};
  }
};

/// Stands before a server's tables, to stop all servers at the same point for a snapshot.
///
/// Each worker sends its changes to every server in one order, so at any time a server has received
/// some first part of them. Servers close their gates and say how many. The largest number for each
/// worker is the cut: those changes have been sent, so every server can wait for them and let just
/// them through. Then all have applied the same changes.
class SnapshotFence {
 public:
  using Counts = std::vector<std::uint64_t>;

  SnapshotFence(std::size_t workers, std::function<void(Request)> pass)
      : pass_(std::move(pass)), held_(workers), passed_(workers) {}

  void arrive(Request request);

  /// A worker is new, or this server is: the worker's next change is its `count`th.
  void resume(std::int32_t worker, std::uint64_t count) {
    held_[worker].clear();
    passed_[worker] = count;
  }

  /// Holds all that comes, and returns how many changes of each worker have passed.
  const Counts& close();
  /// Lets requests through until `cut` changes of each worker have passed.
  void aim_at(Counts cut);
  /// Also lets through the requests that change nothing, unless they follow one that does.
  void admit_reads();
  void open();

  [[nodiscard]] bool read_only() const { return mode_ == Mode::reads; }
  [[nodiscard]] bool holds(std::int32_t worker) const { return !held_[worker].empty(); }
  [[nodiscard]] bool short_of_cut(std::int32_t worker) const {
    return passed_[worker] < cut_[worker];
  }

 private:
  enum class Mode : std::uint8_t { open, closed, reads };

  [[nodiscard]] bool admits(const Request& request) const;
  void let_pass(Request request);
  void enter(Mode mode);

  std::function<void(Request)> pass_;
  std::vector<std::list<Request>> held_;
  Counts passed_;
  Counts cut_;
  Mode mode_ = Mode::open;
};

class Server;

/// A table at one server: its shard, and each worker's requests, which are served in order as the
/// table's consistency allows.
class Table : public std::enable_shared_from_this<Table>, Immovable {
 public:
  /// `shard` is null for one that is about to be lost or replaced.
  Table(Server& server, Listing listing, std::shared_ptr<Shard> shard);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const Declaration& declaration() const { return declaration_; }
  [[nodiscard]] Listing listing() const;
  [[nodiscard]] const RowLayout& layout() const { return layout_; }
  [[nodiscard]] std::uint32_t lineage() const { return lineage_; }
  /// That of the last step.
  [[nodiscard]] double learning_rate() const { return learning_rate_; }
  [[nodiscard]] std::uint64_t steps() const { return steps_; }
  [[nodiscard]] bool synchronous() const {
    return declaration_.consistency == PUSHMESH_CONSISTENCY_SYNC;
  }
  /// Whether it can take no more steps, since they need a worker that has gone.
  [[nodiscard]] bool stranded() const;

  /// While this is true the shard belongs to a helper thread.
  [[nodiscard]] bool busy() const { return busy_; }
  [[nodiscard]] std::shared_ptr<const Shard> shard() const { return shard_; }

  [[nodiscard]] bool lost() const { return !loss_.ok(); }
  /// Throws why it is lost.
  void check_whole() const;
  /// Gives up the rows, and refuses all requests with `why` until replace().
  void lose(const Status& why);

  /// Takes in what another node knows of this table, if it is lost.
  void recall(const Listing& known);

  /// For a worker that opens the table, with a declaration or without. Throws mismatch.
  void declare(const Declaration* wanted);

  /// Its declaration, were it restored from a snapshot that has `saved`. Throws mismatch.
  [[nodiscard]] Declaration restored_as(const Declaration& saved) const;
  /// Later requests find `shard`, which comes from a snapshot.
  void replace(std::shared_ptr<Shard> shard, std::uint32_t lineage);
  /// `worker` says that it left before the table was restored.
  void on_left(std::int32_t worker);

  void accept(Request request);
  void on_newcomer(std::int32_t worker);

  /// Serves all that can be served.
  void advance();

  /// Tells the workers that are held up by others whom they are waiting for, unless they know.
  void report();

 private:
  struct WorkerState {
    std::list<Request> queue;
    std::uint64_t pushes = 0;
    bool left = false;

    /// The request at the head, if it is a push that has yet to make its step.
    [[nodiscard]] Request* fresh_push();
  };

  [[nodiscard]] bool is_newcomer(std::int32_t worker) const;
  void unwind();
  bool serve(std::int32_t worker);
  bool serve_push(std::int32_t worker);
  bool step_together();
  void step(const std::vector<Request*>& pushes, const Status& refusal);
  void pull(Request& request);
  void answer_query(Request& request);
  void finish(Request& request, const Status& outcome);

  /// The workers that the push at the head of `worker`'s queue is waiting for.
  std::vector<NodeId> laggards(std::int32_t worker);
  /// The close status of one of `workers` that will never push again, or ok.
  [[nodiscard]] Status loss_among(const std::vector<NodeId>& workers) const;

  /// Runs `work` and then `sequel`: at once, or with the helper's aid if `keys` are many.
  void run(std::uint64_t keys, const Helper::Work& work, const Helper::Sequel& sequel);

  Server& server_;
  std::string name_;
  std::shared_ptr<Shard> shard_;
  std::shared_ptr<Shard> replacement_;
  Declaration declaration_;
  RowLayout layout_;
  double learning_rate_;
  std::uint64_t steps_ = 0;
  std::uint32_t lineage_ = 0;  ///< 0 unless it has been restored.
  Status loss_;
  Status unwinding_;  ///< A loss that the requests in the queues have yet to learn of.
  bool busy_ = false;
  bool reported_ = true;
  bool straggling_ = false;  ///< A synchronous step has some of its pushes, but not all.
  Duration stepping_{};      ///< How long the shard has just taken for a step.
  std::vector<WorkerState> workers_;
  std::size_t turn_ = 0;
};

}  // namespace pushmesh::store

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
#include "ops/store/ledger.h"
#include "ops/store/loss_agreement.h"
#include "ops/store/rpc.h"
#include "ops/store/shard.h"

namespace pushmesh::store {

/// A message for a table, whose payload has the size that its head implies unless it was refused.
struct Request : Message {
  std::int32_t worker = 0;
  PeerRef from;
  std::shared_ptr<const Cohort> cohort;
  Payload answer;        ///< Room for the rows to pull.
  Charge backlog;        ///< For small payloads, once many requests are waiting.
  bool settled = false;  ///< A change has been made or refused, here or by an earlier primary.
  bool applied = false;  ///< It has changed the table.

  [[nodiscard]] WorkerId sender() const { return WorkerId::of_change(worker, head.change); }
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
      : pass_(std::move(pass)), held_(workers), passed_(workers), made_(workers) {}

  void arrive(Request request);

  /// A worker is new, or this primary is: the worker's next request is for its `count`th change or
  /// a later one. An earlier primary has made some of the changes before the `made`th.
  void restart(std::int32_t worker, std::uint64_t count, std::uint64_t made = 0) {
    held_[worker].clear();
    passed_[worker] = count;
    made_[worker] = made;
  }

  /// Holds all that comes, and returns how many changes of each worker the cut must have.
  Counts close();
  /// Lets requests through until `cut` changes of each worker have passed.
  void aim_at(Counts cut);
  /// Also lets through the requests that change nothing, unless they follow one that does.
  void admit_reads();
  void open();

  [[nodiscard]] bool read_only() const { return mode_ == Mode::reads; }
  [[nodiscard]] bool holds(std::int32_t worker) const { return !held_[worker].empty(); }
  [[nodiscard]] bool short_of_cut(std::int32_t worker) const {
    return passed_[worker] < cut_[worker] && !holds(worker);
  }

 private:
  enum class Mode : std::uint8_t { open, closed, reads };

  [[nodiscard]] bool admits(const Request& request) const;
  void let_pass(Request request);
  void enter(Mode mode);

  std::function<void(Request)> pass_;
  std::vector<std::list<Request>> held_;
  Counts passed_;
  Counts made_;
  Counts cut_;
  Mode mode_ = Mode::open;
};

class Partition;

/// What a table starts from: nothing, or what a backup has.
struct TableState {
  TableState(Listing table, std::int32_t workers)
      : listing(std::move(table)),
        learning_rate(listing.declaration.learning_rate),
        ledger(workers) {
    ledger.add_left(listing.left);
  }

  Listing listing;
  std::shared_ptr<Shard> shard;  ///< Null if it is lost, or is about to be.
  double learning_rate;
  std::uint32_t lineage = 0;
  Ledger ledger;
  Status loss;
};

/// A table at a part's primary: its shard, and each worker's requests, which are served in order as
/// the table's consistency allows.
class Table : public std::enable_shared_from_this<Table>, Immovable {
 public:
  Table(Partition& partition, TableState state);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] std::uint64_t id() const { return id_; }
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
  /// Whether it is to have a second copy.
  [[nodiscard]] bool replicated() const { return declaration_.copies > 1 && !lost(); }
  [[nodiscard]] const Ledger& ledger() const { return ledger_; }
  /// That of the latest push.
  [[nodiscard]] std::uint32_t cohort() const { return cohort_ ? cohort_->id : 0; }
  /// Whether that can take no more steps, since they need a worker that has gone.
  [[nodiscard]] bool stranded() const;

  /// While this is true the shard belongs to a helper thread.
  [[nodiscard]] bool busy() const { return busy_; }
  /// Whether shard() is what its next request will find.
  [[nodiscard]] bool at_rest() const { return !busy_ && !replacement_; }
  [[nodiscard]] std::shared_ptr<const Shard> shard() const { return shard_; }

  [[nodiscard]] bool lost() const { return !loss_.ok(); }
  [[nodiscard]] const Status& loss() const { return loss_; }
  /// Throws why it is lost.
  void check_whole() const;
  /// Gives up the rows, and refuses all requests with `why` until replace().
  void lose(const Status& why);
  /// Gives up the rows and the requests, which are another primary's now.
  void retire();

  /// Takes in what another node knows of this table, if it is lost.
  void recall(const Listing& known);

  /// For a worker that opens the table, with a declaration or without. Throws mismatch.
  void declare(const Declaration* wanted);

  /// Its declaration, were it restored from a snapshot that has `saved`. Throws mismatch.
  [[nodiscard]] Declaration restored_as(const Declaration& saved) const;
  /// Later requests find `shard`, which comes from a snapshot.
  void replace(std::shared_ptr<Shard> shard, std::uint32_t lineage);
  /// `worker` says that it left before the table was restored.
  void on_left(WorkerId worker);

  void accept(Request request);

  /// Serves all that can be served.
  void advance();

  /// Tells the workers that are held up by others whom they are waiting for, unless they know.
  void report();

 private:
  /// The request at the head of a worker's queue, if it is a push that has yet to make its step.
  [[nodiscard]] Request* fresh_push(std::int32_t worker);
  [[nodiscard]] bool has_left(WorkerId worker) const { return ledger_.left().contains(worker); }
  void unwind();
  bool serve(std::int32_t worker);
  bool serve_push(Request& request);
  bool step_together();
  void step(const std::vector<Request*>& pushes, const Status& refusal);
  /// `changes` have been made as one, or refused. That ends all but the pushes that were made.
  void settle(std::span<Request* const> changes, const Status& outcome);
  void settle(Request& change, const Status& outcome);
  void pull(Request& request);
  void answer_query(Request& request);
  void finish(Request& request, const Status& outcome);

  /// The workers that a push at the head of its queue is waiting for.
  std::vector<WorkerId> laggards(const Request& push);
  /// That of the next request of the worker's rank.
  [[nodiscard]] const Cohort& next_cohort(WorkerId worker) const;
  /// Whether that is later than `cohort`.
  [[nodiscard]] bool has_moved_on(WorkerId worker, std::uint32_t cohort) const {
    return next_cohort(worker).id > cohort;
  }
  /// Why `worker` will never push again as a member of `cohort`, or ok.
  [[nodiscard]] Status absence(WorkerId worker, std::uint32_t cohort) const;
  /// The same for any of `workers`.
  [[nodiscard]] Status loss_among(const std::vector<WorkerId>& workers, std::uint32_t cohort) const;

  /// Runs `work` and then `sequel`: at once, or with the helper's aid if `keys` are many.
  void run(std::uint64_t keys, const Helper::Work& work, const Helper::Sequel& sequel);

  Partition& partition_;
  std::string name_;
  std::uint64_t id_;
  std::shared_ptr<Shard> shard_;
  std::shared_ptr<Shard> replacement_;
  Declaration declaration_;
  RowLayout layout_;
  double learning_rate_;
  std::uint64_t steps_ = 0;
  std::uint32_t lineage_;  ///< 0 unless it has been restored.
  Status loss_;
  Status unwinding_;  ///< A loss that the requests in the queues have yet to learn of.
  bool busy_ = false;
  bool retired_ = false;
  bool reported_ = true;
  bool straggling_ = false;  ///< A synchronous step has some of its pushes, but not all.
  Duration stepping_{};      ///< How long the shard has just taken for a step.
  Ledger ledger_;
  std::shared_ptr<const Cohort> cohort_;
  std::vector<std::list<Request>> queues_;  ///< By rank.
  std::size_t turn_ = 0;
};

}  // namespace pushmesh::store

#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/id_table.h"
#include "memory/tensor.h"
#include "ops/store/handles.h"
#include "ops/store/loss_agreement.h"
#include "ops/store/messages.h"
#include "ops/store/router.h"
#include "ops/store/rpc.h"

namespace pushmesh::store {

/// Whether all the servers made a change, from their replies.
struct Tally {
  void count(const Head& reply, const Status& outcome) {
    if (reply.applied != 0) {
      applied = true;
      lineage = reply.lineage;
    } else if (refusal.ok()) {
      refusal = outcome;
    }
  }

  [[nodiscard]] bool partial() const { return applied && !refusal.ok(); }

  /// Whether only some servers took a synchronous step. No later step can make up for that.
  [[nodiscard]] bool torn() const { return partial() && synchronous && !synchronous->dropped(); }

  std::shared_ptr<const Handle> synchronous;  ///< The table, if the change is part of such a step.
  bool applied = false;
  std::uint32_t lineage = 0;
  Status refusal;
};

/// Why a table with a torn step is lost. `cause` kept a server from the step, and is ok if unknown.
inline Status torn_step(const std::string& table, const Status& cause = {}) {
  return {
      cause.code() == Code::peer_lost ? Code::peer_lost : Code::mismatch,
      fmt::format("the table \"{}\" is lost, since only some servers took a step ({}); {}", table,
                  cause.ok() ? "their step counts differ" : cause.message(), remedy_for_loss),
      cause.peer()};
}

class Client;

/// An operation of the store: one or more rounds, each of requests to some parts and all their
/// replies. Operations on a table send their first rounds in the order of submission, and only if
/// every part has a primary.
class TableOp : public Operation, Task {
 public:
  /// The caller recycles the operation once it has ended. `name` stands in for that of
  /// `submission`.
  TableOp& start(Submission submission, std::string_view name);

  [[nodiscard]] std::string awaited() const override;
  [[nodiscard]] std::vector<NodeId> awaited_nodes() const override;
  void recycle() noexcept override { delete this; }

 protected:
  struct PartRequest {
    std::int32_t part;
    Head head;
    Payload payload;
  };
  /// What an operation on the rows of one table does.
  struct Use {
    const Handle* table = nullptr;
    bool reads = false;
    bool changes = false;
  };

  TableOp(Client& client, const char* verb, Use use);
  TableOp(Client& client, const char* verb) : TableOp(client, verb, {nullptr, false, false}) {}

  [[nodiscard]] Client& client() const { return client_; }
  [[nodiscard]] Tally& tally() { return tally_; }

  /// Begins a round: sends all of `requests`, or throws and sends none.
  void ask(std::vector<PartRequest> requests);
  /// The same with one request for the parts from `first` up to `last`.
  void ask(std::int32_t first, std::int32_t last, const Head& head, Bytes payload = {});
  /// Sends a request whose reply is waited for only if the operation goes on.
  void tell(std::int32_t part, const Head& head, Payload payload = {});
  /// Tells every part that `table` is lost, and why.
  void invalidate(std::uint64_t table, std::uint32_t lineage, const Status& why);

  /// Starts to load the caller's tensors.
  virtual void load() {}
  /// Whether a copy to or from the caller's tensors is under way.
  virtual bool copying() { return false; }
  /// Called first and after each round, also once the operation has failed. The operation ends if
  /// this asks for nothing. What it throws is the failure of the operation.
  virtual void next_round() = 0;
  virtual void on_answer(std::int32_t /*part*/, const Message& /*answer*/) {}
  /// Whether its later rounds build on what each primary has already answered.
  [[nodiscard]] virtual bool needs_every_part() const { return false; }
  /// Whether it has only to hear that the parts have let go of it.
  [[nodiscard]] virtual bool releasing() const { return false; }
  /// Makes it begin again with its first round, which one without a Use does if a primary is lost.
  virtual void rewind() {}
  /// The operation ends early, after it has sent something.
  virtual void on_abandoned() {}
  /// Lets go of memory that an operation that has ended does not need.
  virtual void release() {}

 private:
  friend class Client;

  enum class Stage : std::uint8_t { waiting, loading, asking, ending };

  void proceed() override;
  void advance() override;
  void abort() override;
  void go_on();
  void on_delivery(std::int32_t part, const Message& message);
  void on_no_reply(std::int32_t part, const Status& why);
  /// Leaves the replies that are due to the client.
  void abandon();
  void end();

  Client& client_;
  Use use_;
  std::shared_ptr<const Cohort> cohort_;  ///< The worker's when it was submitted.
  bool kept_;                             ///< Its requests go to the next primary too.
  bool reading_ = false;                  ///< It counts among its table's Reads.
  std::uint32_t id_ = 0;
  std::int32_t priority_ = 0;
  Stage stage_ = Stage::waiting;
  std::vector<bool> asked_;  ///< By part: a reply is due.
  std::size_t due_ = 0;
  std::string note_;
  Tally tally_;
};

/// The store at a worker.
class Client final : public Rpc, Router::Listener {
 public:
  explicit Client(Context& context)
      : Rpc(context),
        router_(*this, *this),
        loss_agreement_(*this, router_),
        cohort_(router_.cohort()),
        epoch_(context.members().epoch()) {}

  Handles& handles() { return handles_; }
  [[nodiscard]] const Router& router() const { return router_; }

  /// This worker asks the scheduler for a regroup, perhaps not for the first time.
  void on_regrouping();
  /// The scheduler has answered.
  void on_regroup();

 private:
  friend class TableOp;

  /// An operation that has ended early, or has begun again.
  struct Abandoned {
    std::vector<bool> asked;  ///< The parts that still hold its request.
    bool kept;
    Tally tally;
  };
  /// The reads of a table with two copies that have yet to be answered. The next change waits for
  /// them, or a read that goes to a new primary would see it.
  struct Reads {
    std::size_t count = 0;
    std::list<TableOp*> behind;
  };

  void on_delivery(Peer& from, Message message) override;
  void on_gone(Peer& server) override { router_.on_gone(server, ops_.size() != 0); }
  void on_newcomer(Peer& server) override;

  void on_answer(std::int32_t part, const Message& message) override;
  void on_notice(Peer& from, const Message& message) override;
  void on_interrupted(std::int32_t part, const Status& why) override {
    on_no_replies(part, false, why);
  }
  void on_unreachable(std::int32_t part, const Status& why) override {
    on_no_replies(part, true, why);
  }
  void on_new_primary(std::int32_t part) override { loss_agreement_.on_new_primary(part); }
  void on_located() override { send_queued(); }

  void send_queued();
  /// Moves the router on to the cohort of the next operation. Returns false while some of an
  /// earlier one have yet to be sent.
  bool enter_cohort();
  /// Returns whether `op` has to wait for earlier reads, and is among those that do.
  bool defer(TableOp& op);
  void withdraw(TableOp& op);
  void on_read_ended(std::uint64_t table);
  void on_no_replies(std::int32_t part, bool kept, const Status& why);
  /// `reply` is null for one that will never come.
  void on_late_reply(std::int32_t part, std::uint32_t id, const Message* reply = nullptr);
  [[nodiscard]] Status outcome_of(std::int32_t part, const Message& reply) const;

  IdTable<TableOp*> ops_;
  std::list<TableOp*> queued_;  ///< Those that have sent nothing yet.
  bool sending_ = false;
  std::map<std::uint64_t, Reads> reads_;  ///< By table.
  std::map<std::uint32_t, Abandoned> abandoned_;
  Handles handles_;
  Router router_;
  LossAgreement loss_agreement_;
  std::shared_ptr<const Cohort> cohort_;  ///< Of the operations that are submitted now.
  std::uint32_t epoch_;
};

// What a worker can ask of the store. Each function throws, having sent nothing, if an argument is
// bad. The caller recycles the operation once it has ended.

/// The keys of a dense table are null.
struct KeyedTensor {
  const Tensor* keys = nullptr;
  const Tensor* tensor = nullptr;
};

/// `kind` is push, pull or assign. A push pulls too if `pull` has a tensor.
Operation& access_rows(Client& client, std::shared_ptr<Handle> table, Kind kind, KeyedTensor push,
                       KeyedTensor pull, const Submission& submission);

/// `declaration` may be null.
Operation& open_table(Client& client, std::shared_ptr<Handle> table, const Declaration* declaration,
                      const Submission& submission);

Operation& leave_table(Client& client, std::shared_ptr<Handle> table, const Submission& submission);

Operation& query_table(Client& client, std::shared_ptr<Handle> table, const Submission& submission);

/// Null unless `operation` is a query that has succeeded.
const pushmesh_table_stats* stats_of(const Operation& operation);

Operation& save_tables(Client& client, std::string_view name, const Submission& submission);
Operation& restore_tables(Client& client, std::string_view name, const Submission& submission);
Operation& drop_table(Client& client, std::string_view name, const Submission& submission);

}  // namespace pushmesh::store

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

/// An operation of the store: one or more rounds, each of requests to some servers and all their
/// replies. Operations send their first rounds in the order of submission, and only if no server is
/// lost.
class TableOp : public Operation, Task {
 public:
  /// The caller recycles the operation once it has ended. `name` stands in for that of
  /// `submission`.
  TableOp& start(Submission submission, std::string_view name);

  [[nodiscard]] std::string awaited() const override;
  [[nodiscard]] std::vector<NodeId> awaited_nodes() const override;
  void recycle() noexcept override { delete this; }

 protected:
  struct ServerRequest {
    std::int32_t server;
    Head head;
    Payload payload;
  };

  TableOp(Client& client, const char* verb);

  [[nodiscard]] Client& client() const { return client_; }
  [[nodiscard]] Tally& tally() { return tally_; }

  /// Begins a round: sends all of `requests`, or throws and sends none.
  void ask(std::vector<ServerRequest> requests);
  /// The same with one request for the servers from `first` up to `last`.
  void ask(std::int32_t first, std::int32_t last, const Head& head, Bytes payload = {});
  /// Sends a request whose reply is waited for only if the operation goes on.
  void tell(std::int32_t server, const Head& head, Payload payload = {});
  /// Tells every server that `table` is lost, and why.
  void invalidate(std::uint64_t table, std::uint32_t lineage, const Status& why);

  /// Starts to load the caller's tensors.
  virtual void load() {}
  /// Whether a copy to or from the caller's tensors is under way.
  virtual bool copying() { return false; }
  /// Called first and after each round, also once the operation has failed. The operation ends if
  /// this asks for nothing. What it throws is the failure of the operation.
  virtual void next_round() = 0;
  virtual void on_answer(std::int32_t /*server*/, const Message& /*answer*/) {}
  /// Whether its later rounds build on what each server has already answered.
  [[nodiscard]] virtual bool needs_every_server() const { return false; }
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
  void on_delivery(std::int32_t server, const Message& message);
  void on_gone(std::int32_t server);
  void end();

  Client& client_;
  std::uint32_t id_ = 0;
  std::int32_t priority_ = 0;
  Stage stage_ = Stage::waiting;
  std::vector<bool> asked_;  ///< By server: a reply is due.
  std::size_t due_ = 0;
  std::string note_;
  Tally tally_;
};

/// The store at a worker.
class Client final : public Rpc {
 public:
  explicit Client(Context& context) : Rpc(context), loss_agreement_(*this) {}

  Handles& handles() { return handles_; }

 private:
  friend class TableOp;

  /// An operation that has ended early.
  struct Abandoned {
    std::vector<bool> asked;  ///< The servers that still hold its request.
    Tally tally;
  };

  void on_delivery(std::int32_t rank, Message message) override;
  void on_gone(std::int32_t rank) override;
  void on_newcomer(std::int32_t rank) override;
  void on_notice(std::int32_t rank, const Message& message);
  void send_queued();
  /// `reply` is null for one that will never come.
  void on_late_reply(std::int32_t rank, std::uint32_t id, const Message* reply = nullptr);

  /// The close status of a server that has gone, or ok.
  [[nodiscard]] Status missing_server() const;
  [[nodiscard]] Status outcome_of(std::int32_t rank, const Message& reply) const;

  IdTable<TableOp*> ops_;
  std::list<TableOp*> queued_;  ///< Those that have sent nothing yet.
  std::uint64_t changes_ = 0;
  std::map<std::uint32_t, Abandoned> abandoned_;
  Handles handles_;
  LossAgreement loss_agreement_;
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

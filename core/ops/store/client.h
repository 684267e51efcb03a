#pragma once

#include <list>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/id_table.h"
#include "ops/store/handles.h"
#include "ops/store/loss_agreement.h"
#include "ops/store/rpc.h"
#include "ops/store/tally.h"

namespace pushmesh::store {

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

}  // namespace pushmesh::store

#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "engine/operand.h"
#include "engine/operation.h"
#include "ops/collective/agreement.h"
#include "ops/collective/execution.h"

namespace pushmesh::collective {

class Collectives;

/// The arguments of one collective, send or recv. Which of them count depends on the kind;
/// see collective.h.
struct Arguments {
  Kind kind{};
  const Tensor* input = nullptr;
  const Tensor* output = nullptr;
  std::int32_t root = -1;  ///< Or the other end of a send or recv, whose tensor is `input`.
  ReduceOptions reduce_options;
  std::span<const std::int64_t> splits;
  std::shared_ptr<const Group> group;        ///< Null for all workers.
  std::shared_ptr<Reservation> reservation;  ///< For a collective on a device.
};

/// What a collective, a barrier, a send, a recv and a server's share have in common: a ticket,
/// tensors, a time of waiting for the other side, and then perhaps a plan to carry out.
class GroupOp : public Operation, Task, Execution::Owner {
 public:
  [[nodiscard]] Ticket ticket() const { return ticket_; }
  [[nodiscard]] bool waiting() const { return stage_ == Stage::waiting; }
  /// Null unless it has succeeded.
  [[nodiscard]] const pushmesh_result* result() const { return succeeded() ? &result_ : nullptr; }

  [[nodiscard]] std::string awaited() const override;
  [[nodiscard]] std::vector<NodeId> awaited_nodes() const override;

  /// Frees what the checks reserved, for an operation that is only prepared.
  void set_aside();

  /// Whether its input is ready, so that launch() may be called.
  bool loaded() { return !gated() && !input_.copying() && !revisit_due(); }
  void launch();
  /// Whether it is launched in the order of submission.
  [[nodiscard]] virtual bool ordered() const { return true; }

  /// Ends it because of something that the other parties have yet to hear.
  void fail(const Status& cause);

  void on_grant(const Grant& grant);
  void on_unknown(const Peer& peer, const Status& cause);
  void on_departure(const Peer& peer);
  /// A member of the epoch has gone or is regrouping. One that regroups has finished its part in a
  /// running operation, or has sent an abort.
  void on_absence(const Peer& peer);
  /// Fails a sum that waits for a server which a member, now absent, may not have dispatched.
  void check_dispatchers();
  /// It has ended, or has failed to begin.
  virtual void on_removed() noexcept {}
  /// Whether it has offered a share of its sum to the server with this rank.
  [[nodiscard]] virtual bool counts_on(std::int32_t /*server*/) const { return false; }
  /// `done`, for an operation that is waiting.
  virtual void on_done(const Peer& from);

 protected:
  explicit GroupOp(Collectives& collectives);

  /// Checks and remembers the tensors. If both are given they may be the same object. They
  /// stay on a device if `reach` allows it and they are on the same one.
  void take_tensors(const Tensor* input, const Tensor* output, Operand::Reach reach);
  /// An operation is `self_sufficient` if the others can finish without this node's polling. It is
  /// then announced at once, and needs no background thread.
  void open(Kind kind, const Submission& submission, bool self_sufficient = false);

  /// Says to the other side what this operation is. It is waiting by then.
  virtual void announce() = 0;
  /// Tells whoever has heard of this waiting operation that it has failed.
  virtual void withdraw(const Status& cause) = 0;
  [[nodiscard]] virtual std::string awaited_while_waiting() const = 0;
  [[nodiscard]] virtual std::vector<NodeId> nodes_while_waiting() const { return {}; }
  virtual void on_absence_while_waiting(const Peer& /*peer*/) {}

  /// Carries out a plan. With `result_size_` it first allocates the output, in `allocated_`. If it
  /// cannot start, it fails, which the other parties hear when they grant or query.
  void execute(const Execution::Work& work);
  /// The same for this node's share of a collective, as party `self`.
  void execute(const Agreement& agreement, const Summary& total, std::uint32_t epoch, int self);
  /// For an operation that needs no plan, and has filled output().
  void succeed();

  /// What the other parties are told of an operation that has failed.
  [[nodiscard]] Status cause_for_others() const;

  [[nodiscard]] const Membership& members() const;
  /// Whether its tensors are all Operand::plain().
  [[nodiscard]] bool plain() const {
    return (!has_input_ || input_.plain()) && (!output_rows_ || in_place_ || output_.plain());
  }
  /// Whether it holds too much memory to be worth keeping.
  [[nodiscard]] bool bulky() const { return execution_.capacity() > 8192; }
  [[nodiscard]] bool has_input() const { return has_input_; }
  Operand& input() { return input_; }
  Operand& output() { return in_place_ ? input_ : output_; }

  Collectives& collectives_;
  bool announce_at_once_ = false;
  DeviceMemory* device_ = nullptr;            ///< Where the work is done; null for the host.
  std::optional<std::uint64_t> output_rows_;  ///< How many to store, if it has an output.
  Block allocated_;
  std::uint64_t result_size_ = 0;  ///< If that has yet to be allocated.
  std::shared_ptr<Reservation> reservation_;
  pushmesh_result result_{};

 private:
  enum class Stage : std::uint8_t { loading, waiting, running, ending, ended };

  void proceed() override;
  void advance() override;
  void abort() override;
  void force() override;
  void on_quiet() override { succeed(); }
  void on_trouble(const Status& cause) override { fail(cause); }

  Ticket ticket_ = 0;
  Stage stage_ = Stage::ended;
  bool has_input_ = false;
  bool in_place_ = false;
  Operand input_;
  Operand output_;
  Status cause_;
  std::vector<Grant> early_grants_;  ///< From parties that heard of the agreement before we did.
  // For a sum that uses servers. A dispatch can be lost after its sender has finished with all
  // other parties, and those that wait for the server need not be its partners.
  std::vector<std::pair<std::int32_t, Ticket>> workers_;  ///< The others, with their ranks.
  std::vector<std::int32_t> dispatched_;
  BulkMark bulk_;
  Execution execution_;
};

}  // namespace pushmesh::collective

#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "ops/collective/agreement.h"
#include "ops/collective/group_op.h"
#include "ops/collective/negotiator.h"

namespace pushmesh::collective {

/// One worker's call of a collective. A small one is *eager*: its bytes ride in the summaries of
/// the agreement, and there is no plan.
class Collective final : public GroupOp, Negotiator::Call {
 public:
  explicit Collective(Collectives& collectives) : GroupOp(collectives) {}

  /// Throws, having sent nothing, if an argument is bad.
  void check(Arguments call, const Submission& submission);
  /// Whether the last check(), of this same call, still holds and has reserved nothing.
  [[nodiscard]] bool stays_checked(const Arguments& /*call*/) const {
    return plain() && epoch_ == members().epoch();
  }
  /// Follows check().
  void submit(const Submission& submission);

  /// Until all have called, the first of those that have speaks for them.
  [[nodiscard]] bool logs_stall() const override { return !waiting(); }
  void on_removed() noexcept override { result_tensor_.data = allocated_.buffer().data; }
  [[nodiscard]] bool counts_on(std::int32_t server) const override {
    const Bytes weights = summary_.fields[Summary::servers];
    return server < std::ssize(weights) && weights[server] != std::byte{};
  }
  void recycle() noexcept override;

 private:
  // In collective_arguments.cc.
  void choose_tensors(Arguments& call) const;
  void describe_call(const Arguments& call);
  void describe_splits(std::span<const std::int64_t> splits);
  [[nodiscard]] bool is_small(const Arguments& call, const Butterfly& butterfly) const;
  void check_overlap(Kind kind);

  /// Whether the members' summaries say more than that they agree.
  [[nodiscard]] bool has_entries() const {
    return description_.kind < Kind::barrier &&
           (!eager_ || description_.kind == Kind::reduce_scatter ||
            description_.kind > Kind::broadcast);
  }
  void list_particulars();
  void list_pieces(Writer& out);
  void conclude(const Negotiator::Outcome& outcome);
  void prepare_rows(const Agreement& agreement);
  void take_payload(const Negotiator::Outcome& outcome, const Agreement& agreement);
  void take_pieces(const Summary& total);

  void announce() override;
  void withdraw(const Status& cause) override;
  [[nodiscard]] std::string awaited_while_waiting() const override;
  [[nodiscard]] std::vector<NodeId> nodes_while_waiting() const override;
  void on_agreed(const Negotiator::Outcome& outcome) override;
  void on_refused(const Status& cause) override { fail(cause); }

  std::shared_ptr<const Group> group_;
  std::uint32_t epoch_ = 0;
  int self_ = 0;
  std::string name_;
  Description description_;
  std::vector<std::byte> digest_;
  Entry entry_;
  std::vector<std::uint64_t> splits_;
  bool eager_ = false;
  bool one_step_ = false;
  bool wants_servers_ = false;
  Summary summary_;
  std::vector<std::byte> lists_;  ///< For the fields of that.
  std::vector<std::int64_t> rows_;
  std::vector<std::uint64_t> offsets_;  ///< Of those rows in the output.
  std::vector<std::int64_t> result_shape_;
  Tensor result_tensor_{};
};

}  // namespace pushmesh::collective

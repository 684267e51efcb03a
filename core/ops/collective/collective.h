#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "ops/collective/group_op.h"

namespace pushmesh::collective {

/// One worker's call of a collective.
class Collective final : public GroupOp {
 public:
  explicit Collective(Collectives& collectives) : GroupOp(collectives) {}

  /// Throws, having sent nothing, if an argument is bad.
  void check(Arguments call, const Submission& submission);
  /// Whether the last check(), of this same call, still holds and has reserved nothing.
  [[nodiscard]] bool stays_checked(const Arguments& call) const;
  /// Follows check().
  void submit(const Submission& submission);

  Collective* as_collective() override { return this; }
  [[nodiscard]] const Group& group() const { return *group_; }
  [[nodiscard]] bool is_described_in(const Descriptions& calls) const;

  /// All members have called, or joined, and `calls` have passed validate().
  void on_agreed(const Descriptions& calls);
  void on_done(const Peer& from, Bytes contents) override;
  /// Ends a barrier of a Scope that is waiting, on the strength of an earlier one's release.
  void pass();
  [[nodiscard]] bool ordered() const override { return !group_->scoped(); }
  void on_report(std::string_view awaited) { reported_ = awaited; }

  /// Until all have called, a coordinator speaks for all of them.
  [[nodiscard]] bool logs_stall() const override { return !waiting(); }
  void recycle() noexcept override;

 private:
  [[nodiscard]] std::int32_t self_index() const { return members().index_of(context().self()); }
  bool enter_scope();
  void choose_tensors(Arguments& call) const;
  void describe_call(const Arguments& call);
  void describe_splits(std::span<const std::int64_t> splits);
  void prepare_rows(const Descriptions& calls);

  void prepare_output(const Descriptions& calls) override;
  void announce() override;
  void withdraw(const Status& cause) override;
  [[nodiscard]] std::string awaited_while_waiting() const override;
  [[nodiscard]] std::vector<NodeId> nodes_while_waiting() const override;
  void on_absence_while_waiting(const Peer& peer) override;

  std::shared_ptr<const Group> group_;
  std::string name_;
  Description description_;
  std::string reported_;
  std::vector<std::int64_t> rows_;
  std::vector<std::int64_t> result_shape_;
  Tensor result_tensor_{};
};

}  // namespace pushmesh::collective

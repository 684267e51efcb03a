#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "ops/collective/job.h"

namespace pushmesh::collective {

/// One worker's call of a collective.
class Collective final : public Job {
 public:
  explicit Collective(Collectives& collectives) : Job(collectives) {}

  /// Throws, having sent nothing, if an argument is bad.
  void check(Call call, const Submission& submission);
  /// Follows check().
  void submit(const Submission& submission);

  Collective* as_collective() override { return this; }
  [[nodiscard]] const Group& group() const { return *group_; }
  [[nodiscard]] bool is_described_in(const Descriptions& calls) const;

  /// All members have called, or joined, and `calls` have passed judge().
  void on_agreed(const Descriptions& calls);
  void on_done(const Channel& from, Bytes contents) override;
  void on_report(std::string_view awaited) { reported_ = awaited; }

  /// Until all have called, a home speaks for all of them.
  [[nodiscard]] bool logs_stall() const override { return !waiting(); }
  void recycle() noexcept override;

 private:
  void choose_tensors(Call& call) const;
  void describe_call(const Call& call);
  void describe_splits(std::span<const std::int64_t> splits);
  void prepare_rows(const Descriptions& calls);

  void prepare_output(const Descriptions& calls) override;
  void announce() override;
  void withdraw(const Status& cause) override;
  [[nodiscard]] std::string awaited_while_waiting() const override;
  [[nodiscard]] std::vector<NodeId> nodes_while_waiting() const override;
  void on_absence_while_waiting(const Channel& peer) override;

  std::shared_ptr<const Group> group_;
  std::string name_;
  Description description_;
  std::string reported_;
  std::vector<std::int64_t> rows_;
  std::vector<std::int64_t> result_shape_;
  Tensor result_tensor_{};
};

}  // namespace pushmesh::collective

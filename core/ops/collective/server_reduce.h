#pragma once

#include "ops/collective/group_op.h"

namespace pushmesh::collective {

/// A server's part in one allreduce. Nobody waits for it, and it has no tensors: only scratch.
class ServerReduce final : public GroupOp {
 public:
  explicit ServerReduce(Collectives& collectives) : GroupOp(collectives) {}

  void start(const Agreement& agreement) {
    take_tensors(nullptr, nullptr, Operand::Reach::host);
    // The workers keep the time, and say when they give up.
    open(Kind::allreduce, {.timeout = forever});
    launch();
    execute(agreement);
  }

  void on_removed() noexcept override;
  /// Collectives owns it.
  void recycle() noexcept override {}

 private:
  void announce() override {}
  void withdraw(const Status& /*cause*/) override {}
  [[nodiscard]] std::string awaited_while_waiting() const override { return "the workers"; }
};

}  // namespace pushmesh::collective

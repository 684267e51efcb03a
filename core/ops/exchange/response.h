#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "engine/operand.h"
#include "engine/operation.h"
#include "ops/exchange/request.h"

namespace pushmesh::exchange {

/// A server's answer on its way to the worker.
class Response final : public Operation, Task {
 public:
  static constexpr const char* verb = "respond";

  explicit Response(Server& server);

  /// Throws invalid_argument, and then leaves `request` as it was.
  void submit(Request& request, std::span<const Tensor> tensors, Bytes meta,
              const Submission& submission);

  /// The worker has cancelled the request, or is gone.
  void on_abandoned();

  [[nodiscard]] std::string awaited() const override;
  [[nodiscard]] std::vector<NodeId> awaited_nodes() const override {
    return {request_->worker->id()};
  }
  void recycle() noexcept override;

 private:
  enum class Stage : std::uint8_t { loading, writing, draining };

  /// Empty if the tensors fit the pulls, in which case `rows_` is filled.
  std::string find_mismatch();
  void start_writing();
  void send_answer();
  /// Writes no more, and tells the worker `why` unless it has had its reply.
  void give_up(Code code, std::string_view why);
  void proceed() override;
  void advance() override;
  void abort() override;
  void force() override;

  Server& server_;
  Request* request_ = nullptr;
  Stage stage_ = Stage::draining;
  std::int32_t priority_ = 0;
  Operands tensors_;
  std::vector<std::uint64_t> rows_;
  std::vector<std::byte> meta_;
  SendRequest send_{*this};
  BulkMark bulk_;
};

}  // namespace pushmesh::exchange

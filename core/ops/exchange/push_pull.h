#pragma once

#include <memory>
#include <span>

#include "base/recycling.h"
#include "engine/operation.h"
#include "ops/exchange/call.h"

namespace pushmesh::exchange {

/// Requests to one or more servers, as one operation.
class PushPull final : public Operation {
 public:
  explicit PushPull(Client& client);

  /// Throws if an argument is bad.
  void bind(std::span<const pushmesh_exchange> exchanges, const Submission& submission);
  /// Follows bind(). If it throws, it has sent nothing.
  void start(const Submission& submission, bool traced);
  /// Binds it, after which Operation::prepared starts it.
  void prepare(std::span<const pushmesh_exchange> exchanges, const Submission& submission,
               const std::atomic<bool>& traced);

  /// Null unless the operation has succeeded and has such a call.
  [[nodiscard]] const pushmesh_reply* reply(std::size_t index) const;

  [[nodiscard]] std::string awaited() const override;
  [[nodiscard]] std::vector<NodeId> awaited_nodes() const override;
  void recycle() noexcept override;

  /// A server said no. The other calls go on, since their servers may be waiting for a full batch.
  void call_failed(const Status& cause) { note_failure(cause); }
  /// A server is gone, which is reported at once.
  void call_lost(const Status& cause);
  void call_ended(std::uint32_t paths);

 private:
  class PreparedCalls;

  void refuse();
  void end_traces();
  void proceed() override;
  void abort() override;
  void force() override;

  Client& client_;
  ReusedVector<std::unique_ptr<Call>> calls_;
  const Peer* lost_ = nullptr;  ///< A server that bind() has found gone.
  std::size_t unfinished_ = 0;
};

}  // namespace pushmesh::exchange

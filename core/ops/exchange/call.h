#pragma once

#include <vector>

#include "engine/context.h"
#include "engine/operand.h"
#include "ops/exchange/messages.h"
#include "pushmesh/worker.h"

namespace pushmesh::exchange {

class Client;
class PushPull;
struct ServerState;

/// One request to one server, from the worker's side.
class Call final : public Task, Immovable {
 public:
  Call(Client& client, PushPull& operation);
  ~Call() = default;

  /// Checks and copies the caller's description. Throws, having sent nothing. What is as it was the
  /// last time is not worked out again.
  void bind(const pushmesh_exchange& exchange, const Submission& submission);
  /// Whether it can start again without bind(): it reserves nothing, and has its server still.
  [[nodiscard]] bool stays_bound() const {
    return plain_ && !server_->out_of_service() && eager_limit_ == server_->eager_limit();
  }
  /// Frees what bind() reserved.
  void release();

  /// One that is `gated` takes its place in the order, and touches no tensor before proceed().
  void start(bool traced, bool gated);
  void proceed();

  [[nodiscard]] Peer& server() const { return *server_; }
  [[nodiscard]] std::int32_t priority() const { return priority_; }
  [[nodiscard]] bool ended() const { return stage_ == Stage::ended; }
  [[nodiscard]] bool bulky() const;
  pushmesh_reply& reply() { return reply_; }
  /// Whether it takes timestamps, for the caller or for an observer.
  [[nodiscard]] bool timed() const { return (flags_ & flag_traced) != 0; }
  /// The operation has ended at `now`, and this call is timed().
  void end_trace(std::uint64_t now);

  /// Whether the request can be sent, as far as this call is concerned.
  [[nodiscard]] bool gated() const { return gated_; }
  [[nodiscard]] bool replayed() const;
  bool loaded() { return !gated_ && !push_.copying(); }
  void send(std::uint32_t id);

  void on_reply(const ReplyHeader& header, Reader body);
  void on_server_gone();
  void abandon();
  void advance() override;

 private:
  enum class Stage : std::uint8_t {
    queued,    ///< Waiting for credit.
    sent,      ///< Waiting for the reply.
    settling,  ///< Waiting for its transfers to end.
    storing,   ///< Copying staged pulls out.
    ended,
  };

  [[nodiscard]] std::uint64_t push_key(std::size_t index) const {
    return push_keys_.empty() ? index : push_keys_[index];
  }
  void describe();
  void locate_eager();
  void begin_trace(bool traced);
  void queue(bool gated);
  Announcement start_transfers(ServerState& state);
  void note_pushed_keys(ServerState& state);
  [[nodiscard]] Writer write_options(Writer out, bool defines) const;
  void on_other_reply(ReplyHeader header, Reader body);
  void read_answer(const ReplyHeader& header, Reader& body);
  void stamp(pushmesh_trace_point point);
  void end();

  Client& client_;
  PushPull& operation_;
  Context& context_;
  PeerRef server_;
  ServerState* state_ = nullptr;
  std::uint32_t id_ = 0;
  Stage stage_ = Stage::ended;
  std::uint16_t flags_ = 0;
  bool gated_ = false;
  bool abandoned_ = false;
  bool answered_ = false;
  std::int32_t priority_ = 0;
  std::uint64_t tag_ = 0;

  Operands push_;
  Operands pull_;
  std::vector<std::uint64_t> push_keys_;  ///< Empty for 0, 1, 2...
  std::vector<std::uint64_t> pull_keys_;
  std::vector<std::byte> meta_;

  // What describe() makes of those.
  bool described_ = false;
  bool plain_ = false;  ///< Every tensor is.
  bool large_ = false;  ///< Some tensor is not eager.
  SchemaDefinition schema_;
  std::vector<bool> eager_;           ///< For pushes and then pulls.
  std::vector<std::byte> row_codes_;  ///< As a request has them.
  std::vector<std::span<std::byte>> eager_pushes_;
  std::vector<std::span<std::byte>> eager_pulls_;
  std::vector<std::uint64_t> large_keys_;  ///< Of the pushes that are not eager.
  std::size_t bound_ = 0;
  std::size_t eager_limit_ = 0;  ///< The server's, which changes when its link comes.

  SendRequest send_{*this};
  RecvRequest recv_{*this};
  BulkMark bulk_;
  std::vector<std::int64_t> rows_;
  bool rows_known_ = false;  ///< They are a full reply's, and all tensors are plain and eager.
  std::vector<std::byte> reply_meta_;
  pushmesh_reply reply_{};
};

}  // namespace pushmesh::exchange

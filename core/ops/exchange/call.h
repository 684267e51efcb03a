#pragma once

#include <cstdint>
#include <vector>

#include "engine/operand.h"
#include "engine/operation.h"
#include "engine/peer.h"
#include "ops/exchange/messages.h"
#include "ops/exchange/offers.h"
#include "pushmesh/worker.h"

namespace pushmesh::exchange {

class Client;
class PushPull;

/// One request to one server, from the worker's side.
class Call final : public Task, Immovable {
 public:
  Call(Client& client, PushPull& operation);
  ~Call() = default;

  /// Checks and copies the caller's description. Throws, having sent nothing.
  void prepare(const pushmesh_exchange& exchange, const Submission& submission, bool traced);
  /// Frees what prepare() reserved.
  void release();
  /// One that is `gated` takes its place in the order, and touches no tensor before proceed().
  void start(bool gated);
  void proceed();

  [[nodiscard]] Peer& server() const { return *server_; }
  [[nodiscard]] std::uint32_t id() const { return id_; }
  [[nodiscard]] std::int32_t priority() const { return priority_; }
  [[nodiscard]] bool ended() const { return stage_ == Stage::ended; }
  [[nodiscard]] bool bulky() const;
  pushmesh_reply& reply() { return reply_; }
  /// Whether it takes timestamps, for the caller or for an observer.
  [[nodiscard]] bool timed() const { return (flags_ & flag_traced) != 0; }
  /// The operation has ended at `now`, and this call is timed().
  void end_trace(std::uint64_t now);

  /// Whether the request can be sent, as far as this call is concerned.
  bool loaded() { return !gated_ && !push_.copying(); }
  /// Returns the size of the message.
  std::size_t send(std::uint32_t id, Offers& offers);

  void on_grant(Reader& body);
  void on_reply(Reader& body);
  void on_server_gone();
  void abandon();
  void advance() override;

 private:
  enum class Stage : std::uint8_t {
    queued,    ///< Waiting for credit.
    sent,      ///< Waiting for the reply.
    settling,  ///< Waiting for the last bytes to land, and for the link to let go.
    storing,   ///< Copying staged pulls out.
    ended,
  };

  [[nodiscard]] std::uint64_t push_key(std::size_t index) const {
    return push_keys_.empty() ? index : push_keys_[index];
  }
  std::uint64_t use_offer(Offers& offers);
  void write_request(Writer& out, std::uint64_t offer) const;
  void start_pushes();
  void read_answer(Reader& body);
  void stamp(pushmesh_trace_point point);

  Client& client_;
  PushPull& operation_;
  Context& context_;
  PeerRef server_;
  std::uint32_t id_ = 0;
  Stage stage_ = Stage::ended;
  std::uint8_t flags_ = 0;
  bool awaiting_grant_ = false;
  bool gated_ = false;
  bool abandoned_ = false;
  bool answered_ = false;
  std::int32_t priority_ = 0;
  std::uint64_t tag_ = 0;

  Operands push_;
  Operands pull_;
  std::vector<std::uint64_t> push_keys_;  ///< Empty for 0, 1, 2...
  std::vector<std::uint64_t> pull_keys_;
  std::vector<std::byte> meta_;  ///< The request's, and then the reply's.
  std::vector<std::int64_t> rows_;
  std::vector<Offers::Push> large_pushes_;
  std::vector<Region> targets_;  ///< One for each of them.
  SendRequest transfer_{*this};
  RecvRequest recv_{*this};
  std::uint64_t expected_ = 0;  ///< Pull bytes that must land before the buffers are quiet.
  BulkMark bulk_;
  pushmesh_reply reply_{};
};

}  // namespace pushmesh::exchange

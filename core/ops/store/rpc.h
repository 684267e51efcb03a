// Messages of any size between two nodes, in order. The messages, with numbers as varints:
//
//   carried  Head, the payload.
//   placed   Head, size. The payload is written to the place that the receiver last gave.
//   dropped  Head. The receiver had no room for the payload.
//   ask      size. The sender gives back a place that is too small.
//   place    a Region, which may be empty. It answers each `placed` and each `ask`.
//
// So the sender usually holds a place already, and a large message needs no extra trip. An `ask` is
// answered at once, if only with a refusal: were it to wait for memory, synchronous pushes that
// workers make in different orders could wait for each other.
#pragma once

#include <functional>
#include <list>
#include <memory>
#include <optional>

#include "engine/context.h"
#include "ops/store/payload.h"

namespace pushmesh::store {

class MessageStream final : Task, Immovable {
 public:
  using Deliver = std::function<void(Message)>;

  /// A place of up to `largest_offer` bytes is kept ready for the peer's next payload.
  MessageStream(Context& context, Peer& peer, std::uint64_t largest_offer, Deliver deliver);

  /// Does nothing if the peer is gone.
  void send(const Head& head, Payload payload, std::int32_t priority);

  void on_message(std::uint8_t type, Reader& body);
  void on_departure();

 private:
  enum class Type : std::uint8_t { eager, placed, dropped, ask, place };

  struct Outgoing {
    Head head;
    Payload payload;
    std::int32_t priority;
    std::unique_ptr<SendRequest> transfer;
  };

  struct Place {
    explicit Place(Task& owner) : recv(owner) {}
    RecvRequest recv;
    Block block;
    Charge charge;
  };

  struct Incoming {
    Message message;
    std::unique_ptr<Place> place;  ///< Null unless the payload was placed.
    std::uint64_t size = 0;
  };

  void advance() override;
  void send_eager(const Head& head, const Payload& payload);
  void send_waiting();
  void on_placed(const Head& head, std::uint64_t size);
  void give_place(std::uint64_t capacity);
  void mark_bulk();

  Context& context_;
  Peer& peer_;
  std::uint64_t largest_offer_;
  Deliver deliver_;
  BulkMark bulk_;

  std::list<Outgoing> waiting_;
  std::list<Outgoing> sending_;
  std::optional<Region> target_ = Region{};  ///< Empty while an answer is due.
  bool asked_ = false;

  std::list<Incoming> arriving_;
  std::unique_ptr<Place> offered_;
  Status refusal_;
  int small_uses_ = 0;  ///< How many payloads in a row have filled little of their places.
};

/// A worker's lines to its servers, or a server's to its workers.
class Rpc : public Protocol {
 public:
  void on_message(Peer& from, std::uint8_t type, Reader& body) final;
  void on_departure(Peer& peer) final;
  void on_arrival(Peer& peer) final;

  [[nodiscard]] Context& context() const { return context_; }
  [[nodiscard]] Budget& budget() const { return context_.memory().budget(); }
  [[nodiscard]] std::int32_t peers() const { return static_cast<std::int32_t>(streams_.size()); }
  [[nodiscard]] Peer& peer(std::int32_t rank) const { return context_.peer({peer_role_, rank}); }

  /// These throw out_of_memory.
  Payload allocate(std::uint64_t size) { return {size, context_.memory().heap(), budget()}; }
  Payload copy_of(Bytes bytes);

  void send(std::int32_t rank, const Head& head, Payload payload, std::int32_t priority = 0) {
    streams_[rank]->send(head, std::move(payload), priority);
  }
  /// For a message that the peer cannot do without.
  void send_or_disconnect(std::int32_t rank, const Head& head, Bytes payload);

  /// `head` with the code and the culprit of `status`, whose message is then the payload.
  [[nodiscard]] Head head_of(const Status& status, Head head) const;
  /// The reverse, for a failure.
  [[nodiscard]] Status status_of(const Message& message) const;

 protected:
  /// `context` has assembled.
  explicit Rpc(Context& context);

  virtual void on_delivery(std::int32_t rank, Message message) = 0;
  virtual void on_gone(std::int32_t rank) = 0;
  virtual void on_newcomer(std::int32_t rank) = 0;

  /// The number of a worker's first change. Counts never go back when a worker is replaced.
  [[nodiscard]] std::uint64_t first_change(std::int32_t worker) const {
    return std::uint64_t{context_.member({Role::worker, worker}).arrival} << 40;
  }

 private:
  std::unique_ptr<MessageStream> make_stream(std::int32_t rank);

  Context& context_;
  Role peer_role_;
  std::vector<std::unique_ptr<MessageStream>> streams_;
};

}  // namespace pushmesh::store

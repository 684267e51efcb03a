// Messages of any size between two nodes, in order. Each is a Head, and then:
//
//   eager      the payload.
//   announced  its size and an Announcement, as varints.
//
// The receiver keeps a buffer pre-posted for the next payload, so a large message usually needs no
// extra trip. An announcement is answered at once, if only with a refusal: were it to wait for
// memory, synchronous pushes that workers make in different orders could wait for each other.
#pragma once

#include <functional>
#include <list>
#include <memory>

#include "engine/context.h"
#include "ops/store/payload.h"

namespace pushmesh::store {

class MessageStream final : Task, Immovable {
 public:
  using Deliver = std::function<void(Message)>;

  MessageStream(Context& context, Peer& peer, Deliver deliver)
      : context_(context), peer_(peer), deliver_(std::move(deliver)) {}

  /// Does nothing if the peer is gone.
  void send(const Head& head, Payload payload, std::int32_t priority);
  void on_message(std::uint8_t type, Reader& body);
  void on_departure();

 private:
  enum class Type : std::uint8_t { eager, announced };

  struct Outgoing final : Task {
    Outgoing(MessageStream& owner, Payload bytes) : stream(owner), payload(std::move(bytes)) {}
    void advance() override;

    MessageStream& stream;
    Payload payload;
    SendRequest request{*this};
    std::list<Outgoing>::iterator place;
  };
  struct Incoming {
    Incoming(Task& owner, const Head& head) : message{head}, request(owner) {}

    Message message;
    RecvRequest request;
    std::uint64_t size = 0;  ///< 0 unless the payload is to come by `request`.
  };

  /// Delivers the messages that have arrived whole.
  void advance() override;
  void on_announced(Incoming& incoming, std::uint64_t size, Announcement announcement);
  void mark_bulk() { bulk_.set(context_.activity(), !sending_.empty() || !arriving_.empty()); }

  Context& context_;
  Peer& peer_;
  Deliver deliver_;
  BulkMark bulk_;
  std::list<Outgoing> sending_;
  std::list<Incoming> arriving_;
};

/// A worker's streams to its servers, or a server's to its workers.
class Rpc : public Protocol {
 public:
  void on_message(Peer& from, std::uint8_t type, Reader body) final;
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
    return std::uint64_t{context_.members().member({Role::worker, worker}).arrival} << 40;
  }

 private:
  std::unique_ptr<MessageStream> make_stream(std::int32_t rank);

  Context& context_;
  Role peer_role_;
  std::vector<std::unique_ptr<MessageStream>> streams_;
};

}  // namespace pushmesh::store

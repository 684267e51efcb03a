// Messages of any size between two nodes, in order. Each is a Head, and then:
//
//   eager      the payload.
//   announced  its size and an Announcement, as varints.
//
// The receiver keeps a buffer pre-posted for the next payload, so a large message usually needs no
// extra trip. An announcement is answered at once, if only with a refusal: were it to wait for
// memory, synchronous pushes that workers make in different orders could wait for each other.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "engine/context.h"
#include "memory/budget.h"
#include "memory/heap.h"
#include "ops/store/messages.h"
#include "wire/codec.h"

namespace pushmesh::store {

/// Bytes of the library's own, aligned for any element.
class Payload {
 public:
  /// So many travel inside a message. More lie in the heap, where links can reach them.
  static constexpr std::uint64_t max_eager = 8192;

  Payload() = default;

  /// The contents are undefined. Throws out_of_memory.
  Payload(std::uint64_t size, Heap& heap, Budget& budget) : size_(size) {
    if (size <= max_eager) {
      small_.resize(size);
    } else {
      charge_ = Charge(budget, size);
      block_ = heap.allocate(size);
    }
  }

  /// The first `size` bytes of `block`.
  Payload(Block block, std::uint64_t size, Charge charge)
      : block_(std::move(block)), charge_(std::move(charge)), size_(size) {}

  /// A copy of at most max_eager bytes.
  explicit Payload(Bytes bytes) : small_(bytes.begin(), bytes.end()), size_(bytes.size()) {}

  /// As much of `text` as can be carried.
  static Payload of_text(std::string_view text) {
    return Payload(as_bytes(text.substr(0, max_eager)));
  }

  [[nodiscard]] std::uint64_t size() const { return size_; }
  [[nodiscard]] std::byte* data() { return block_ ? block_.buffer().data : small_.data(); }
  [[nodiscard]] Bytes bytes() const {
    return {block_ ? block_.buffer().data : small_.data(), size_};
  }
  [[nodiscard]] std::string text() const {
    return {reinterpret_cast<const char*>(bytes().data()), size_};
  }

  /// For one that is too large to be carried.
  [[nodiscard]] Buffer buffer() const { return block_.buffer().slice(0, size_); }

 private:
  std::vector<std::byte> small_;
  Block block_;
  Charge charge_;
  std::uint64_t size_ = 0;
};

struct Message {
  Head head;
  Payload payload;
  Status refusal;  ///< Why the receiver had no room for the payload, which is then missing.
};

/// What `fill(Writer&)` writes, which is `bound` bytes at most.
template <typename Fill>
std::vector<std::byte> encode(std::size_t bound, const Fill& fill) {
  std::vector<std::byte> bytes(bound);
  Writer out(bytes);
  fill(out);
  bytes.resize(out.size());
  return bytes;
}

class MessageStream final : Task, Immovable {
 public:
  using Deliver = std::function<void(Message)>;

  MessageStream(Context& context, Peer& peer, Deliver deliver)
      : context_(context), peer_(peer), deliver_(std::move(deliver)) {}

  /// Does nothing if the peer is gone.
  void send(const Head& head, Payload payload, std::int32_t priority);
  void on_message(std::uint8_t type, Reader& body);
  /// Sends what has waited for the link.
  void on_link();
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

  struct Unsent {
    Message message;
    std::int32_t priority;
  };

  /// Delivers the messages that have arrived whole.
  void advance() override;
  void on_announced(Incoming& incoming, std::uint64_t size, Announcement announcement);
  void mark_bulk() { bulk_.set(context_.activity(), !sending_.empty() || !arriving_.empty()); }

  Context& context_;
  Peer& peer_;
  Deliver deliver_;
  BulkMark bulk_;
  std::list<Unsent> unsent_;
  std::list<Outgoing> sending_;
  std::list<Incoming> arriving_;
};

/// A worker's streams to its servers, or a server's to its workers.
class Rpc : public Protocol {
 public:
  void on_message(Peer& from, std::uint8_t type, Reader body) final;
  void on_departure(Peer& peer) final;
  void on_arrival(Peer& peer) final;
  void on_room(Peer& peer) final;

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

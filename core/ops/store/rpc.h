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
#include "ops/store/cohort.h"
#include "ops/store/keys.h"
#include "ops/store/messages.h"
#include "wire/codec.h"

namespace pushmesh::store {

/// Bytes of the library's own, aligned for any element. Copies of a large one share its bytes.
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
      Charge charge(budget, size);
      large_ = std::make_shared<Large>(heap.allocate(size), std::move(charge));
    }
  }

  /// The first `size` bytes of `block`.
  Payload(Block block, std::uint64_t size, Charge charge)
      : large_(std::make_shared<Large>(std::move(block), std::move(charge))), size_(size) {}

  /// A copy of at most max_eager bytes.
  explicit Payload(Bytes bytes) : small_(bytes.begin(), bytes.end()), size_(bytes.size()) {}

  /// As much of `text` as can be carried.
  static Payload of_text(std::string_view text) {
    return Payload(as_bytes(text.substr(0, max_eager)));
  }

  [[nodiscard]] std::uint64_t size() const { return size_; }
  [[nodiscard]] std::byte* data() { return large_ ? buffer().data : small_.data(); }
  [[nodiscard]] Bytes bytes() const { return {large_ ? buffer().data : small_.data(), size_}; }
  [[nodiscard]] std::string text() const {
    return {reinterpret_cast<const char*>(bytes().data()), size_};
  }

  /// For one that is too large to be carried.
  [[nodiscard]] Buffer buffer() const { return large_->first.buffer().slice(0, size_); }

 private:
  using Large = std::pair<Block, Charge>;

  std::vector<std::byte> small_;
  std::shared_ptr<const Large> large_;
  std::uint64_t size_ = 0;
};

struct Message {
  /// Whether it is a request with the size that its head implies. The next two need that.
  [[nodiscard]] bool fits(const RowLayout& layout) const {
    return (head.same_keys == 0 || head.pushed == head.pulled) &&
           payload.size() == head.payload_size(layout.value_bytes);
  }
  [[nodiscard]] Batch batch() const {
    return {keys().first(head.pushed), payload.bytes().data() + keys().size_bytes()};
  }
  [[nodiscard]] Keys keys() const {
    return {reinterpret_cast<const Key*>(payload.bytes().data()), head.key_count()};
  }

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
  void send(const Head& head, const Payload& payload, std::int32_t priority);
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

/// A node's streams: a worker's to the servers that have tables, and such a server's to the workers
/// and to the servers that it shares parts with.
class Rpc : public Protocol {
 public:
  void on_message(Peer& from, std::uint8_t type, Reader body) final;
  void on_departure(Peer& peer) final;
  void on_arrival(Peer& peer) final;
  void on_room(Peer& peer) final;

  [[nodiscard]] Context& context() const { return context_; }
  [[nodiscard]] Budget& budget() const { return context_.memory().budget(); }
  [[nodiscard]] Peer& worker(std::int32_t rank) const {
    return context_.peer({Role::worker, rank});
  }
  [[nodiscard]] Peer& server(std::int32_t rank) const {
    return context_.peer({Role::server, rank});
  }
  /// These two are of whoever has the rank now.
  [[nodiscard]] std::uint32_t arrival(NodeId id) const {
    return context_.members().member(id).arrival;
  }
  [[nodiscard]] WorkerId worker_id(std::int32_t rank) const {
    return {rank, arrival({Role::worker, rank})};
  }

  // A part is on the server of its number, and on the one that is half of all servers further on.
  // Ranks are numbered host by host, so that is on another host unless one has most of them.
  [[nodiscard]] std::int32_t parts() const { return parts_; }
  [[nodiscard]] std::int32_t other_holder(std::int32_t part, std::int32_t server) const {
    return server == part ? (part + parts_ / 2) % parts_ : part;
  }
  [[nodiscard]] std::vector<std::int32_t> holders(std::int32_t part) const;
  [[nodiscard]] std::vector<std::int32_t> parts_of(std::int32_t server) const;

  /// These throw out_of_memory.
  Payload allocate(std::uint64_t size) { return {size, context_.memory().heap(), budget()}; }
  Payload copy_of(Bytes bytes);

  /// Does nothing if the peer is gone, whoever has its rank now.
  void send(Peer& to, const Head& head, const Payload& payload, std::int32_t priority = 0) {
    if (!to.gone()) {
      stream_of(to).send(head, payload, priority);
    }
  }
  /// For a message that the peer cannot do without.
  void send_or_disconnect(Peer& to, const Head& head, Bytes payload);
  /// Such a message could not be sent.
  static void give_up(Peer& peer, const Status& why);

  /// `head` with the code and the culprit of `status`, whose message is then the payload.
  [[nodiscard]] Head head_of(const Status& status, Head head) const;
  /// The reverse, for a failure.
  [[nodiscard]] Status status_of(const Message& message) const;

 protected:
  /// `context` has assembled.
  explicit Rpc(Context& context);

  /// The head's part exists, and a server that has sent it is one of that part's two.
  virtual void on_delivery(Peer& from, Message message) = 0;
  virtual void on_gone(Peer& peer) = 0;
  virtual void on_newcomer(Peer& peer) = 0;

 private:
  [[nodiscard]] bool deals_with(const Peer& peer) const;
  std::unique_ptr<MessageStream>& slot_of(const Peer& peer) {
    return streams_[context_.members().index_of(peer.id())];
  }
  MessageStream& stream_of(Peer& peer);

  Context& context_;
  std::int32_t parts_;
  std::vector<std::unique_ptr<MessageStream>> streams_;  ///< By index. Each is made on demand.
};

}  // namespace pushmesh::store

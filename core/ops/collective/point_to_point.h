// Send and recv: an envelope, a match, and for a large tensor a plan of one transfer.
#pragma once

#include <compare>
#include <map>
#include <memory>
#include <unordered_map>
#include <vector>

#include "ops/collective/group_op.h"

namespace pushmesh::collective {

/// Orders the envelopes, or the recvs, that wait: those that match alike are together, oldest
/// first.
struct MatchKey {
  std::uint64_t group = 0;
  std::uint64_t tag = 0;
  std::int32_t source = 0;  ///< For a recv it may be PUSHMESH_ANY_RANK.
  std::uint64_t serial = 0;

  friend std::strong_ordering operator<=>(const MatchKey&, const MatchKey&) = default;
};

/// A send that has reached its destination.
struct Envelope {
  template <typename Visit>
  void for_each_ticket(const Visit& visit) const {
    visit(from->id().rank, ticket);
  }

  PeerRef from;
  MatchKey key;
  Ticket ticket = 0;
  std::int32_t priority = 0;
  Description description;
  bool eager = false;  ///< Its bytes have come with it, and there is no plan.
  Bytes payload;
  std::vector<std::byte> kept;  ///< For the payload, once the message is gone.
  IndexEntry index_entry;
};

/// A send or a recv.
class PointToPoint final : public GroupOp {
 public:
  explicit PointToPoint(Collectives& collectives) : GroupOp(collectives) {}

  /// Throws if an argument is bad.
  void check(const Arguments& call, const Submission& submission);
  /// Whether a send is eager depends on those that are pending.
  [[nodiscard]] static bool stays_checked(const Arguments& /*call*/) { return false; }
  /// Follows check().
  void submit(const Submission& submission);

  void receive(const Envelope& envelope);

  void on_done(const Peer& from) override;
  void recycle() noexcept override;

 private:
  [[nodiscard]] bool sends() const { return description_.kind == Kind::send; }
  void transfer(const Peer& peer, std::uint64_t size, Ticket theirs, std::int32_t priority);
  void refund();
  /// Fails it if an absent member is one that it waits for.
  void check_peers();

  void announce() override;
  void withdraw(const Status& cause) override;
  [[nodiscard]] std::string awaited_while_waiting() const override;
  [[nodiscard]] std::vector<NodeId> nodes_while_waiting() const override;
  void on_absence_while_waiting(const Peer& /*peer*/) override { check_peers(); }

  std::shared_ptr<const Group> group_;
  std::int32_t peer_ = 0;
  std::uint64_t tag_ = 0;
  bool allow_short_ = false;
  MatchKey key_;               ///< Of a recv.
  Ticket senders_ticket_ = 0;  ///< Once a recv has taken an envelope.
  Description description_;
  std::int32_t priority_ = 0;
  bool eager_ = false;
  std::shared_ptr<Plan> plan_;  ///< Null until a transfer needs one.
  std::int64_t rows_ = 0;
  std::uint64_t posted_ = 0;  ///< Its part of TagMatcher::posted_to().
};

/// Matches envelopes with recvs, each in their order.
class TagMatcher {
 public:
  void on_envelope(Peer& from, Reader& body);
  /// Gives `recv` the first envelope that it takes, or else has it wait, and sets the serial of
  /// `key`.
  void add(PointToPoint& recv, MatchKey& key);
  void remove(const MatchKey& recv);
  /// Drops the envelope with this ticket, and returns whether there was one.
  bool drop(const Peer& from, Ticket ticket);
  void drop_all(const Peer& from);
  /// These fail the send whose envelope is in `body`, and those whose envelopes are waiting.
  void refuse(Peer& from, Reader& body, const Status& cause);
  void refuse_all(const Status& cause);

  /// The bytes that this worker's pending sends carry to worker `rank`.
  std::uint64_t& posted_to(std::int32_t rank) { return posted_[rank]; }

 private:
  using Envelopes = std::map<MatchKey, Envelope>;
  using Recvs = std::map<MatchKey, PointToPoint*>;

  struct Unread {
    std::size_t envelopes = 0;
    std::uint64_t bytes = 0;
  };

  Envelopes::node_type read(Peer& from, Reader& body);
  Recvs::iterator find_recv(const MatchKey& envelope);
  Envelopes::iterator find_envelope(const MatchKey& recv);
  void keep(Envelopes::node_type node);
  Envelopes::node_type take_out(Envelopes::iterator envelope);

  std::unordered_map<std::int32_t, std::uint64_t> posted_;
  std::unordered_map<std::int32_t, Unread> unread_;  ///< What `envelopes_` holds of each sender.
  std::uint64_t serial_ = 0;
  Envelopes envelopes_;
  Recvs recvs_;
  TicketIndex<Envelope> index_;
  NodePool<Envelopes> spare_envelopes_;
  NodePool<Recvs> spare_recvs_;
};

}  // namespace pushmesh::collective

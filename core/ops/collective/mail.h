// Send and recv: a post, a match, and for a large tensor a plan of one transfer.
#pragma once

#include <compare>
#include <map>
#include <memory>
#include <unordered_map>
#include <vector>

#include "ops/collective/job.h"

namespace pushmesh::collective {

/// Orders the posts, or the recvs, that wait: those that match alike are together, oldest first.
struct MatchKey {
  std::uint64_t group = 0;
  std::uint64_t tag = 0;
  std::int32_t source = 0;  ///< For a recv it may be PUSHMESH_ANY_RANK.
  std::uint64_t serial = 0;

  friend std::strong_ordering operator<=>(const MatchKey&, const MatchKey&) = default;
};

/// A send that has reached its destination.
struct Post {
  template <typename Visit>
  void for_each_ticket(const Visit& visit) const {
    visit(from->id(), description.ticket);
  }

  ChannelRef from;
  MatchKey key;
  Description description;
  IndexEntry index_entry;
};

/// A send or a recv.
class Letter final : public Job {
 public:
  explicit Letter(Collectives& collectives) : Job(collectives) {}

  /// Throws if an argument is bad.
  void check(const Call& call, const Submission& submission);
  /// Follows check().
  void submit(const Submission& submission);

  void receive(const Post& post);

  void on_done(const Channel& from, Bytes contents) override;
  void recycle() noexcept override;

 private:
  [[nodiscard]] bool sends() const { return description_.kind == Kind::send; }
  void transfer(const Channel& peer, const Description& sent);
  void refund();
  /// Fails it if an absent member is one that it waits for.
  void check_peers();

  void announce() override;
  void withdraw(const Status& cause) override;
  [[nodiscard]] std::string awaited_while_waiting() const override;
  [[nodiscard]] std::vector<NodeId> nodes_while_waiting() const override;
  void on_absence_while_waiting(const Channel& /*peer*/) override { check_peers(); }

  std::shared_ptr<const Group> group_;
  std::int32_t peer_ = 0;
  std::uint64_t tag_ = 0;
  bool allow_short_ = false;
  MatchKey key_;  ///< Of a recv.
  Description description_;
  std::int64_t rows_ = 0;
  std::uint64_t posted_ = 0;  ///< Its part of Mailbox::posted_to().
};

/// Matches posts with recvs, each in their order.
class Mailbox {
 public:
  void on_post(Channel& from, Reader& body);
  /// Gives `recv` the first post that it takes, or else has it wait, and sets the serial of `key`.
  void add(Letter& recv, MatchKey& key);
  void remove(const MatchKey& recv);
  /// Drops the post with this ticket, and returns whether there was one.
  bool drop(const Channel& from, Ticket ticket);
  void drop_all(const Channel& from);
  /// These fail the send whose post is in `body`, and those whose posts are waiting.
  void refuse(Channel& from, Reader& body, const Status& cause);
  void refuse_all(const Status& cause);

  /// The bytes that this worker's pending sends carry to worker `rank`.
  std::uint64_t& posted_to(std::int32_t rank) { return posted_[rank]; }

 private:
  using Posts = std::map<MatchKey, Post>;
  using Recvs = std::map<MatchKey, Letter*>;

  struct Unread {
    std::size_t posts = 0;
    std::uint64_t bytes = 0;
  };

  Posts::node_type read(Channel& from, Reader& body);
  Recvs::iterator find_recv(const MatchKey& post);
  Posts::iterator find_post(const MatchKey& recv);
  void keep(Posts::node_type node);
  Posts::node_type take_out(Posts::iterator post);

  std::unordered_map<std::int32_t, std::uint64_t> posted_;
  std::unordered_map<std::int32_t, Unread> unread_;  ///< What `posts_` holds of each sender.
  std::uint64_t serial_ = 0;
  Posts posts_;
  Recvs recvs_;
  TicketIndex<Post> index_;
  SpareNodes<Posts> spare_posts_;
  SpareNodes<Recvs> spare_recvs_;
};

}  // namespace pushmesh::collective

// Send and recv: a post, a match, and for a large tensor a plan of one transfer.
#pragma once

#include <memory>
#include <unordered_map>
#include <vector>

#include "ops/collective/job.h"

namespace pushmesh::collective {

/// A send that has reached its destination.
struct Post {
  Channel* from = nullptr;
  std::uint64_t group = 0;
  std::uint64_t tag = 0;
  Description description;
};

/// A send or a recv.
class Letter final : public Job {
 public:
  explicit Letter(Collectives& collectives) : Job(collectives) {}

  /// `peer` is a rank, or for a recv PUSHMESH_ANY_RANK. Throws if an argument is bad.
  void submit(Kind kind, const Tensor& tensor, std::int32_t peer,
              std::shared_ptr<const Group> group, const Submission& submission);

  [[nodiscard]] bool takes(const Post& post) const;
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
  Description description_;
  std::int64_t rows_ = 0;
  std::uint64_t posted_ = 0;  ///< Its part of Mailbox::posted_to().
};

/// Matches posts with recvs, each in their order.
class Mailbox {
 public:
  void on_post(Channel& from, Reader& body);
  /// Gives `recv` the first post that it takes, or else has it wait.
  void add(Letter& recv);
  void remove(Letter& recv) { std::erase(recvs_, &recv); }
  /// Drops the post with this ticket, or with 0 all of the sender's. Returns whether there was one.
  bool drop(const Channel& from, Ticket ticket);
  /// These fail the send whose post is in `body`, and those whose posts are waiting.
  void refuse(Channel& from, Reader& body, const Status& cause);
  void refuse_all(const Status& cause);

  /// The bytes that this worker's pending sends carry to worker `rank`.
  std::uint64_t& posted_to(std::int32_t rank) { return posted_[rank]; }

 private:
  std::unique_ptr<Post> read(Channel& from, Reader& body);

  struct Unread {
    std::size_t posts = 0;
    std::uint64_t bytes = 0;
  };

  void keep(std::unique_ptr<Post> post);
  void forget(const Post& post);

  std::unordered_map<std::int32_t, std::uint64_t> posted_;
  std::unordered_map<const Channel*, Unread> unread_;  ///< What `posts_` holds of each sender.
  std::vector<std::unique_ptr<Post>> posts_;
  std::vector<Letter*> recvs_;
  Spares<Post> spares_;
};

}  // namespace pushmesh::collective

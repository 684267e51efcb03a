// The barriers of a Scope, which match only each other and are withdrawn if they fail.
//
// Members count the barriers that they have entered. The least count in each subtree goes up a
// tree, and goes down again if a barrier is withdrawn; the root releases as many as all have
// entered. A release that crosses a withdrawal is kept for the member's next barrier, which keeps
// all in step. Each message starts with a Topic (u8):
//
//   entered   up    the least count in the sender's subtree.
//   released  down  how many barriers all have passed.
//   broken    both  why no more can be (a status).
//   presence  up    how many were released, a member, whether it waits in the next (u8). A member
//                   sends one only if it has to wait for a tick, and its parents pass it on.
//   missing   down  how many were released, the members that the next waits for.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ops/collective/butterfly.h"
#include "ops/collective/group_op.h"

namespace pushmesh::collective {

class BarrierTree;

/// One call.
class Barrier final : public GroupOp {
 public:
  explicit Barrier(Collectives& collectives) : GroupOp(collectives) {}

  void submit(std::shared_ptr<BarrierTree> tree, const Submission& submission);
  void pass() { succeed(); }

  [[nodiscard]] bool ordered() const override { return false; }
  /// The root speaks for all.
  [[nodiscard]] bool logs_stall() const override { return !waiting(); }
  void recycle() noexcept override;

 private:
  void announce() override;
  void withdraw(const Status& cause) override;
  [[nodiscard]] std::string awaited_while_waiting() const override;
  [[nodiscard]] std::vector<NodeId> nodes_while_waiting() const override;

  std::shared_ptr<BarrierTree> tree_;
};

/// This node's part in the barriers of one Scope; for that of workers, in one epoch.
class BarrierTree {
 public:
  /// Throws invalid_argument if this node is not in the scope.
  BarrierTree(Context& context, Scope scope);

  void enter(Barrier& barrier);
  void withdraw(const Barrier& barrier);
  /// Whom the next barrier waits for; empty if that is not known.
  [[nodiscard]] std::vector<NodeId> missing() const;
  [[nodiscard]] std::vector<NodeId> awaited() const;

  void on_message(const Peer& from, Reader& body);
  /// Some node has gone, or is regrouping.
  void on_absence();
  void on_tick();

 private:
  enum class Topic : std::uint8_t { entered, released, broken, presence, missing };

  struct Child {
    Butterfly::Edge edge;
    std::uint64_t entered = 0;
    bool told = false;  ///< That it is broken.
  };

  [[nodiscard]] bool is_root() const { return parent_ < 0; }
  [[nodiscard]] Peer& peer(int member) const { return members_.at(group_->ranks[member]); }
  [[nodiscard]] Status loss_of(int member) const;
  template <typename Fill>
  void send(int member, Topic topic, std::size_t bound, const Fill& fill);

  void on_child(Child& child, Topic topic, Reader& body);
  void on_parent(Topic topic, Reader& body);
  void note_arrival(int member);
  void count();
  void release(std::uint64_t released);
  void break_off(const Status& cause);
  void tell_broken(int member);
  void note_presence(int member, bool waits);
  void tell_presence();
  void tell_missing();
  [[nodiscard]] std::vector<int> find_missing() const;

  Context& context_;
  const Membership& members_;
  Scope scope_;
  std::uint32_t epoch_;
  std::shared_ptr<const Group> group_;
  int self_ = 0;
  int parent_ = -1;
  std::vector<Child> children_;

  std::map<Ticket, Barrier*, IssuedBefore> waiting_;
  NodePool<decltype(waiting_)> spare_entries_;
  std::uint64_t passed_ =
      0;  ///< By this node's calls. It is less than `released_` after a crossing.
  std::uint64_t released_ = 0;
  std::uint64_t reported_ = 0;
  Status broken_;

  // Of the next barrier.
  std::optional<Time> since_;
  Time next_warning_;
  int ticks_ = 0;
  bool said_present_ = false;
  std::vector<bool> present_;  ///< By member, at the root.
  std::vector<int> missing_;   ///< As the root last said.
};

}  // namespace pushmesh::collective

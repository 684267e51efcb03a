#pragma once

#include <array>
#include <deque>
#include <memory>
#include <utility>
#include <vector>

#include "base/id_table.h"
#include "ops/collective/collective.h"
#include "ops/collective/coordinator.h"
#include "ops/collective/epochs.h"
#include "ops/collective/group_op.h"
#include "ops/collective/point_to_point.h"

namespace pushmesh::collective {

/// A server's part in one allreduce. Nobody waits for it, and it has no tensors: only scratch.
class ServerReduce final : public GroupOp {
 public:
  explicit ServerReduce(Collectives& collectives) : GroupOp(collectives) {}

  void start(const Agreement& agreement) {
    take_tensors(nullptr, nullptr, Operand::Reach::host);
    // The workers keep the time, and say when they give up.
    open(Kind::allreduce, {.timeout = forever});
    launch();
    execute(agreement);
  }

  void on_removed() noexcept override;
  /// Collectives owns it.
  void recycle() noexcept override {}

 private:
  void announce() override {}
  void withdraw(const Status& /*cause*/) override {}
  [[nodiscard]] std::string awaited_while_waiting() const override { return "the workers"; }
};

/// A node's collectives, barriers, sends and recvs, and a server's summation: routes messages to
/// operations.
class Collectives final : public Protocol, Coordinator::Outcomes {
 public:
  /// `context` has assembled.
  Collectives(Context& context, Epochs::Ask ask);

  // The caller recycles the operation once it has ended.
  GroupOp& submit(const Arguments& call, const Submission& submission);
  /// The same checks, after which Operation::prepared starts it.
  GroupOp& prepare(const Arguments& call, const Submission& submission);
  GroupOp& barrier(Scope scope, const Submission& submission);
  Epochs& epochs() { return epochs_; }

  void on_message(Peer& from, std::uint8_t type, Reader body) override;
  void on_departure(Peer& peer) override;
  void on_arrival(Peer& peer) override;
  void on_room(Peer& peer) override;
  void on_tick() override;

  // For epochs.

  /// Fails all operations, and the sends that wait for a recv here.
  void end_epoch();
  void begin_epoch();
  void on_absence(std::int32_t rank);

  // For operations.

  [[nodiscard]] Context& context() const { return context_; }
  Executor& executor() { return executor_; }
  Coordinator& coordinator() { return coordinator_; }
  TagMatcher& matcher() { return matcher_; }
  [[nodiscard]] const std::shared_ptr<const Group>& everyone() const { return groups_[0]; }
  [[nodiscard]] const Membership& members() const { return members_; }

  [[nodiscard]] bool idle() const { return ops_.size() == 0; }
  Ticket add_pending(GroupOp& op) { return ops_.insert(&op); }
  void remove_pending(GroupOp& op) {
    ops_.erase(op.ticket());
    op.on_removed();
    if (idle()) {
      epochs_.on_idle();
    }
  }
  /// For a join, how many collectives the group has had from this node; else the same for all
  /// groups.
  std::uint64_t next_stamp(const Group& group, Kind kind);
  void describe_host(Description& description);
  /// Launches operations in the order of submission, as their inputs reach host memory.
  void launch_loaded();
  /// Operations are launched in order, so one that must end takes those that block it along.
  void clear_way_for(const GroupOp& op);
  void dispatch_to_servers(const Agreement& agreement, const Plan& plan);
  /// An operation is about to tell others that it has failed.
  void note_abort(Ticket ticket, const Status& cause);
  /// Answers a grant for an operation that has ended.
  void refuse(const Grant& grant);
  void take_back(std::unique_ptr<Collective> op, bool bulky) noexcept {
    spare_collectives_.give(std::move(op), bulky);
  }
  void take_back(std::unique_ptr<PointToPoint> op) noexcept { spare_p2p_.give(std::move(op)); }
  void take_back(ServerReduce& share) noexcept { idle_reduces_.push_back(&share); }

 private:
  template <typename Op>
  class PreparedCall;

  template <typename Op>
  GroupOp& submit(std::unique_ptr<Op> op, const Arguments& call, const Submission& submission);
  template <typename Op>
  GroupOp& prepare(std::unique_ptr<Op> op, const Arguments& call, const Submission& submission);
  void check_startable(const Group* group) const;
  GroupOp& launch(GroupOp& op);
  GroupOp* find(Ticket ticket);
  Collective* find_waiting(Ticket ticket);
  [[nodiscard]] Status given_up(Ticket ticket) const;
  void on_done(const Peer& from, Reader& body);
  void pass_on(const Group& group);
  void on_relayed_agreement(Peer& from, Reader& body);
  void on_dispatch(Reader& body);
  void on_abort(Peer& from, const Abort& abort);
  void on_agreed(const Group& group, const Descriptions& calls) override;
  void on_refused(const Group& group, std::int32_t rank, Ticket ticket,
                  const Status& cause) override;
  void refuse_round(const Group& group, const Descriptions& calls, const Status& trouble);
  void relay(const Group& group, const Descriptions& calls);

  Context& context_;
  const Membership& members_;
  StandingGroups groups_;
  Epochs epochs_;
  Executor executor_;
  Coordinator coordinator_;
  TagMatcher matcher_;
  IdTable<GroupOp*> ops_;
  std::deque<GroupOp*> loading_;
  /// By ticket, the latest operations that a loss has failed, for the grants that come after their
  /// end.
  std::array<std::pair<Ticket, Status>, 256> losses_;
  std::uint64_t stamp_ = 0;
  std::vector<std::vector<std::byte>> early_dispatches_;
  bool fully_linked_ = false;
  std::int32_t host_ = -1;
  std::vector<std::int32_t> barred_servers_;
  Descriptions relayed_;
  std::vector<std::byte> reduced_;
  std::vector<std::unique_ptr<ServerReduce>> reduces_;
  std::vector<ServerReduce*> idle_reduces_;  ///< Has room for all.
  ObjectPool<Collective> spare_collectives_;
  ObjectPool<PointToPoint> spare_p2p_;
};

}  // namespace pushmesh::collective

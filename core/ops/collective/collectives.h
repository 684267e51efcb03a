#pragma once

#include <array>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "base/id_table.h"
#include "ops/collective/barrier.h"
#include "ops/collective/collective.h"
#include "ops/collective/epochs.h"
#include "ops/collective/group_op.h"
#include "ops/collective/negotiator.h"
#include "ops/collective/planner.h"
#include "ops/collective/point_to_point.h"

namespace pushmesh::collective {

/// A server's part in one allreduce. Nobody waits for it, and it has no tensors: only scratch.
class ServerReduce final : public GroupOp {
 public:
  /// The worker that has sent the agreement.
  struct Dispatcher {
    std::int32_t rank = 0;
    Ticket ticket = 0;
  };

  explicit ServerReduce(Collectives& collectives) : GroupOp(collectives) {}

  void start(const Agreement& agreement, const Summary& total, std::uint32_t epoch,
             const Dispatcher& dispatcher) {
    take_tensors(nullptr, nullptr, Operand::Reach::host);
    dispatcher_ = dispatcher;
    // The workers keep the time, and say when they give up.
    open(Kind::allreduce, {.timeout = forever});
    launch();
    execute(agreement, total, epoch, agreement.size() + context().self().rank);
  }

  void on_removed() noexcept override;
  /// Collectives owns it.
  void recycle() noexcept override {}

 private:
  void announce() override {}
  void withdraw(const Status& cause) override {
    send_abort(members().at(dispatcher_.rank), {ticket(), dispatcher_.ticket, cause});
  }
  [[nodiscard]] std::string awaited_while_waiting() const override { return "the workers"; }

  Dispatcher dispatcher_;
};

/// A node's collectives, barriers, sends and recvs, and a server's summation: routes messages to
/// operations.
class Collectives final : public Protocol {
 public:
  /// `context` has assembled.
  Collectives(Context& context, Epochs::Ask ask);

  /// What a call needs of its device, for Arguments::reservation. `tensor` is its
  /// Demand::Call's. Throws if the call cannot be started.
  Demand demand_of(const Arguments& call, const Tensor& tensor);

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
  void on_draining(Peer& /*server*/) override { server_weights_.clear(); }
  [[nodiscard]] bool busy_with(const Peer& peer) const override;
  void on_contact() override;
  void on_tick() override;

  // For epochs.

  /// Fails all operations, and the sends that wait for a recv here.
  void end_epoch();
  void begin_epoch();
  void on_absence(std::int32_t rank);

  // For operations.

  [[nodiscard]] Context& context() const { return context_; }
  Executor& executor() { return executor_; }
  Negotiator& negotiator() { return negotiator_; }
  Planner& planner() { return planner_; }
  /// For whichever operation is reading one.
  Agreement& agreement() { return agreement_; }
  TagMatcher& matcher() { return matcher_; }
  [[nodiscard]] const std::shared_ptr<const Group>& everyone() const { return everyone_; }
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
  /// Agreement::servers, as far as this worker is concerned.
  Bytes server_weights();
  /// Launches operations in the order of submission, as their inputs reach host memory.
  void launch_loaded();
  /// Operations are launched in order, so one that must end takes those that block it along.
  void clear_way_for(const GroupOp& op);
  void dispatch(const Group& group, const Summary& total, std::span<const std::int32_t> servers,
                Ticket ticket);
  /// An operation is about to tell others that it has failed.
  void note_abort(Ticket ticket, const Status& cause);
  /// Answers a grant for an operation that has ended.
  void refuse(const Grant& grant, const Status& cause);
  /// Why one has, as far as that is remembered.
  [[nodiscard]] Status given_up(Ticket ticket) const;
  void take_back(std::unique_ptr<Collective> op, bool bulky) noexcept {
    spare_collectives_.give(std::move(op), bulky);
  }
  void take_back(std::unique_ptr<PointToPoint> op) noexcept { spare_p2p_.give(std::move(op)); }
  void take_back(std::unique_ptr<Barrier> op) noexcept { spare_barriers_.give(std::move(op)); }
  void take_back(ServerReduce& share) noexcept { idle_reduces_.push_back(&share); }

 private:
  template <typename Op>
  class PreparedCall;

  /// Holds the buffer of a term that nobody wants, until its sender has let go of it.
  struct Unwanted final : Task {
    void advance() override {}
    RecvRequest request{*this};
  };

  template <typename Op>
  GroupOp& submit(std::unique_ptr<Op> op, const Arguments& call, const Submission& submission);
  template <typename Op>
  GroupOp& prepare(std::unique_ptr<Op> op, const Arguments& call, const Submission& submission);
  void check_startable(const Group* group) const;
  void check_room() const;
  GroupOp& launch(GroupOp& op);
  GroupOp* find(Ticket ticket);
  const std::shared_ptr<BarrierTree>& barriers_of(Scope scope);
  template <typename Visit>
  void for_each_scope(const Visit& visit);
  void on_barrier(const Peer& from, Reader& body);
  void on_addressed(Peer& from, Message type, Reader& body);
  void on_dispatch(std::int32_t from, Reader& body);
  void retry_dispatches();
  void on_abort(Peer& from, const Abort& abort);

  Context& context_;
  const Membership& members_;
  std::shared_ptr<const Group> everyone_;
  /// How many unnamed starts graphs have captured in this epoch, by a group's id and ranks.
  std::map<std::pair<std::uint64_t, std::vector<std::int32_t>>, std::uint64_t> captures_;
  Epochs epochs_;
  Executor executor_;
  Negotiator negotiator_;
  Planner planner_;
  Agreement agreement_;
  TagMatcher matcher_;
  std::array<std::shared_ptr<BarrierTree>, 3> barriers_;  ///< By Scope, from its first use on.
  IdTable<GroupOp*> ops_;
  std::deque<GroupOp*> loading_;
  /// By ticket, the latest operations that have failed, for the grants that come after their end.
  std::array<std::pair<Ticket, Status>, 256> failures_;
  std::list<Unwanted> unwanted_;
  std::uint64_t stamp_ = 0;
  /// Those that name a newcomer which this server has yet to hear of, with their senders.
  std::vector<std::pair<std::int32_t, std::vector<std::byte>>> early_dispatches_;
  std::vector<std::byte> server_weights_;  ///< Empty if they are to be worked out again.
  std::vector<std::unique_ptr<ServerReduce>> reduces_;
  std::vector<ServerReduce*> idle_reduces_;  ///< Has room for all.
  ObjectPool<Collective> spare_collectives_;
  ObjectPool<PointToPoint> spare_p2p_;
  ObjectPool<Barrier> spare_barriers_;
};

}  // namespace pushmesh::collective

#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "base/recycling.h"
#include "engine/context.h"
#include "engine/journal.h"
#include "kernels/reduce_pool.h"
#include "ops/collective/admission.h"
#include "ops/collective/messages.h"
#include "ops/collective/plan.h"
#include "ops/collective/reservation.h"
#include "ops/collective/summary.h"
#include "ops/collective/tensor_segments.h"
#include "ops/collective/ticket_index.h"

namespace pushmesh::collective {

/// What a node's executions share.
struct Executor {
  Context& context;
  const Membership& members;
  Admission admission;
  ReducePool reduce_pool;
  std::vector<Term> terms;
  SumClock clock;  ///< Runs only at a server.
  TicketIndex<Execution> running;
  /// Those that wait for a link, by the peer that it is to.
  std::set<std::pair<const Peer*, Execution*>> linking;
};

/// Carries out one plan.
class Execution final : Task, Immovable {
 public:
  class Owner {
   public:
    /// It has finished, or has been aborted, and no buffer is in use any more.
    virtual void on_quiet() = 0;
    /// It cannot go on; the owner aborts it.
    virtual void on_trouble(const Status& cause) = 0;

   protected:
    ~Owner() = default;
  };

  Execution(Executor& executor, Owner& owner)
      : executor_(executor), context_(executor.context), owner_(owner) {}

  struct Work {
    std::shared_ptr<const Plan> plan;
    PriorityKey priority_key;
    /// By party, as far as they are known. That of any other comes with its first grant.
    std::span<const Entry> tickets;
  };

  struct Buffers {
    Buffer input;
    Buffer output;
    DeviceMemory* device = nullptr;  ///< Where they are, and where it then works; null is the host.
    Reservation* reservation = nullptr;
    /// If this is not 0, the output is to be allocated, and put in `result`.
    std::uint64_t result_size = 0;
    Block* result = nullptr;
  };

  /// If this throws, nothing has begun; otherwise start() follows.
  void prepare(Ticket ticket, const Work& work, const Buffers& buffers);
  void start();
  /// Stops, tells the other parties, and waits for what they have already written.
  void abort(const Status& cause);

  /// Those that it still has transfers with.
  [[nodiscard]] std::vector<NodeId> awaited() const;

  /// The union of pushmesh_path since the last call.
  std::uint32_t take_paths() { return std::exchange(paths_, 0); }

  void on_grant(const Grant& grant);
  /// A partner has no such operation, which is fine if it has got as far as to grant.
  void on_unknown(const Peer& peer, const Status& cause);
  void on_link(const Peer& peer);
  void on_departure(const Peer& peer);
  /// How many steps it keeps memory for.
  [[nodiscard]] std::size_t capacity() const { return steps_.size(); }

  // For Executor::running.

  [[nodiscard]] Ticket ticket() const { return ticket_; }
  template <typename Visit>
  void for_each_ticket(const Visit& visit) const {
    for (const Party& party : parties_) {
      visit(executor_.members.index_of(party.peer->id()), party.ticket);
    }
  }
  IndexEntry index_entry;

  // For Admission.

  bool still_paced = false;  ///< It is paced, and has units left at the level of the job.
  [[nodiscard]] const PriorityKey& priority_key() const { return priority_key_; }
  [[nodiscard]] bool paced() const { return plan_->paced; }
  [[nodiscard]] std::uint64_t round_size() const { return plan_->round_size; }
  [[nodiscard]] std::uint64_t progress() const { return progress_; }
  [[nodiscard]] std::uint64_t outstanding() const { return plan_->total_progress - progress_; }
  /// Whether it has units left. The next may have to wait for those that it holds.
  bool wants(Level level);
  const Plan::Unit* next_unit(Level level);
  /// A device adds so much faster that it needs more parts at hand, and may have them.
  [[nodiscard]] std::uint64_t cost_of(const Plan::Unit& unit) const {
    return (unit.size + unit.in_flight) / (device_ != nullptr ? device_factor : 1);
  }
  void admit(Level level);
  /// Takes the steps that are ready.
  void work();
  /// Whether a server has yet to show that it was dispatched. No worker can have finished then.
  [[nodiscard]] bool undispatched() const;

 private:
  struct Step final : Task {
    enum class State : std::uint8_t { waiting, moving, done };

    void advance() override { execution->on_step_moved(*this); }

    Execution* execution = nullptr;
    int index = 0;
    std::uint32_t waits = 0;
    State state = State::waiting;
    std::optional<Region> grant;               ///< Set once the other side has gone first.
    std::optional<Announcement> announcement;  ///< For a receive, until it is taken up.
    SendRequest send{*this};
    RecvRequest recv{*this};
    DeviceWork work;
  };

  struct Party {
    const Plan::Partner* planned = nullptr;
    PeerRef peer;
    Ticket ticket = 0;
    bool heard = false;  ///< It has sent a grant or an announcement.
    bool open = false;   ///< It can be sent one.
  };

  void prepare_steps(std::span<const Entry> tickets);
  /// These two return false while a device's heap has no room, and are then called again.
  bool allocate_spaces();
  bool allocate_scratch(int unit);
  void open(Party& party);
  [[nodiscard]] Buffer locate(const Location& place, std::uint64_t size) const;
  void satisfy(int step);
  void take(int index);
  DeviceWork compute(const Plan::Step& step);
  /// Looks at the steps that wait for the device or its memory, or takes up the next loan.
  void advance() override;
  /// Returns whether that is over. It sets `trouble` instead of throwing.
  bool settle(int index, Status& trouble);
  [[nodiscard]] std::span<const Plan::Input> inputs_of(const Plan::Step& step) const {
    return std::span(plan_->inputs).subspan(step.first_input, step.input_count);
  }
  void complete(int index);
  void free_unit(int unit);
  void set_straggling(int unit, bool straggling);
  void on_step_moved(Step& step);
  Rendezvous& rendezvous_of(int step) {
    return parties_[plan_->steps[step].partner].peer->rendezvous();
  }
  void start_send(int index);
  void post_receive(int index);
  void accept(int index);
  const std::byte* find_term(const Plan::Input& input, std::uint64_t size);
  [[nodiscard]] Status lender_lost(int step) const;
  void return_loans(std::span<const Plan::Input> inputs);
  void tell_of_abort(const Party& party);
  void cancel_transfer(Step& step);
  void cancel_transfers(const Party& party);
  [[nodiscard]] bool still_needs(const Party& party) const;
  [[nodiscard]] bool may_be_touched_by(const Party& party) const;
  void end();

  Executor& executor_;
  Context& context_;
  Owner& owner_;
  std::shared_ptr<const Plan> plan_;
  Ticket ticket_ = 0;
  PriorityKey priority_key_;
  bool active_ = false;
  bool working_ = false;
  Status cause_;          ///< Why it was aborted.
  std::size_t told_ = 0;  ///< How many parties have heard of that.
  DeviceMemory* device_ = nullptr;
  Buffers buffers_;
  bool allocating_ = false;  ///< It takes no step until allocate_spaces() has succeeded.
  std::shared_ptr<void> expectation_;
  std::vector<int> unsettled_;  ///< Steps for advance().
  std::uint32_t paths_ = 0;
  std::array<Buffer, 3> spaces_;
  Block staging_;
  TensorSegments segments_;
  std::deque<Step> steps_;
  ReusedVector<Party> parties_;
  std::vector<std::pair<Block, Charge>> scratch_;  ///< By unit.
  std::vector<bool> charged_;
  std::deque<bool> straggling_;  ///< By unit, at a server: it has some of its terms, but not all.
  std::array<std::size_t, 2> next_unit_{};
  std::array<int, 2> held_units_{};
  std::vector<int> ready_;
  std::size_t taken_ = 0;
  std::size_t unfinished_ = 0;
  std::uint64_t progress_ = 0;
  bool credit_moved_ = false;
};

}  // namespace pushmesh::collective

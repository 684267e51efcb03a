#pragma once

#include <poll.h>

#include <array>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "base/log.h"
#include "base/settings.h"
#include "cluster/roster.h"
#include "engine/activity.h"
#include "engine/blame.h"
#include "engine/journal.h"
#include "engine/operation.h"
#include "engine/peer.h"
#include "engine/protocol.h"
#include "memory/memory.h"

namespace pushmesh {

/// One node's peers, protocols, pending operations and timers. It has no thread and never
/// blocks: an Engine drives it in a real node, and a simulation can drive thousands in one loop.
class Context : Immovable {
 public:
  using ClockSource = std::function<Time()>;

  Context(Settings settings, Memory memory, ClockSource clock = Clock::now);
  ~Context();

  [[nodiscard]] const Settings& settings() const { return settings_; }
  [[nodiscard]] const Memory& memory() const { return memory_; }
  [[nodiscard]] const Log& log() const { return log_; }
  Activity& activity() { return activity_; }
  Journal& journal() { return journal_; }
  /// What this node gives as its reason if it closes, regroups or cancels a collective.
  [[nodiscard]] const Status& first_loss() const { return first_loss_.cause(); }
  /// For a failure that the application is given other than by an operation.
  void note_loss(const Status& failure) noexcept { first_loss_.note(failure, self_, now_); }

  /// Learns the team. Peers exist from here on, and are unlinked at first.
  void assemble(Roster roster, NodeId self);
  [[nodiscard]] const Roster& roster() const { return roster_; }
  [[nodiscard]] NodeId self() const { return self_; }
  [[nodiscard]] bool is_member(NodeId id) const {
    return id.rank >= 0 && ((id.role == Role::worker && id.rank < roster_.workers) ||
                            (id.role == Role::server && id.rank < roster_.servers));
  }
  /// `peer` is a member.
  [[nodiscard]] const Member& member(NodeId peer) const { return roster_.members[index_of(peer)]; }
  Peer& peer(NodeId peer);

  /// `protocol` must outlive all polling.
  void serve(Service service, Protocol& protocol);

  /// Returns false, and drops `link`, if the peer has a link already or is gone.
  bool attach(NodeId peer, std::unique_ptr<Link> link);

  /// Gives a rank to `newcomer`, breaking the link to its predecessor if that still stands. `link`
  /// is null for a node that needs none to this one, or for one that `failure` kept it from.
  void admit(const Member& newcomer, std::unique_ptr<Link> link, const Status& failure = {});
  /// Gives up the holder of a rank. admit() waits for a link that has not gone by then.
  void evict(NodeId id);
  void announce_regrouping(const Status& why);
  void announce_epoch(const EpochMembers& epoch_members);
  /// Whether newcomers may yet come.
  [[nodiscard]] bool admits() const { return roster_.elastic && !cut_off_; }
  /// The scheduler is gone.
  void cut_off() {
    cut_off_ = true;
    ++activity_.events;
  }

  /// Does what can be done without waiting. Returns whether anything moved.
  bool poll();

  /// Advances `task` once at the next poll, for waits that nothing signals, such as device copies.
  void revisit(Task& task);

  /// Fires the timers that are due, and returns the time.
  Time run_timers();
  /// When the timers last ran.
  [[nodiscard]] Time now() const { return now_; }
  /// The same, but exact while the journal is timing.
  [[nodiscard]] Time moment() const { return journal_.timing() ? clock_() : now_; }
  [[nodiscard]] Time next_timer() const { return std::min(next_tick_, next_deadline_); }

  /// Prepares to sleep, and appends what to poll() for. Returns false if there is work already.
  /// disarm() follows in either case. Nothing wakes the sleeper for what Activity::watching means.
  bool arm(std::vector<pollfd>& interests);
  /// `results` starts with what arm() appended, after poll(), or is empty.
  void disarm(std::span<const pollfd> results);

  std::shared_ptr<CompletionQueue> create_queue();

  monitor::Report report(const monitor::Query& query);

  // Closing is these three steps, with polling after each until its condition holds.

  /// Refuses new work, and cancels pending operations. Then wait for quiet().
  void begin_close();
  [[nodiscard]] bool quiet() const { return pending_.empty() && revisits_.empty(); }
  /// Then wait a bounded time for unlinked().
  void say_goodbye();
  [[nodiscard]] bool unlinked() const { return linked_.empty(); }
  /// Breaks the links that are left. Then wait for quiet() again.
  void end_close();

  [[nodiscard]] bool closed() const { return closed_; }
  void check_open() const {
    if (closed_) {
      fail(Code::closed, "this node is closed");
    }
  }

  // For peers.

  Protocol& protocol(Service service);
  /// Tells the protocols from the `told`th on, and counts those that do not throw.
  void announce_departure(Peer& peer, std::size_t& told);
  void note_unlinked(const Peer& peer) noexcept;
  void announce_room(Peer& peer);
  /// Has Peer::flush() called before the end of the next poll.
  void flush_soon(Peer& peer);
  void tick_often_enough_for(Duration patience);
  /// Appends `words` to the errors of operations that have failed and wait for their buffers.
  void amend_failures(std::string_view words);

  // For operations.

  /// The time at which `delay` will have passed. Timers will run then.
  Time schedule(Duration delay);
  void add_pending(Operation& operation);
  void remove_pending(Operation& operation);
  /// Gives up every peer. `why` is as for Peer::disconnect().
  void disconnect_all(const std::string& why);

 private:
  [[nodiscard]] std::size_t index_of(NodeId id) const {
    return static_cast<std::size_t>(id.role == Role::worker ? id.rank : roster_.workers + id.rank);
  }
  void connect(Peer& target, std::unique_ptr<Link> link);
  bool poll_by_descriptor();
  void forget_unlinked();
  void watch_devices();
  void free_former();
  void tick();
  void log_stalls();
  void expire_operations();

  Settings settings_;
  Memory memory_;
  Log log_;
  ClockSource clock_;
  Activity activity_;
  Roster roster_;
  NodeId self_;
  bool closed_ = false;
  bool cut_off_ = false;
  FirstLoss first_loss_;

  std::vector<std::shared_ptr<Peer>> peers_;   ///< Parallel to the roster; made on demand.
  std::vector<std::shared_ptr<Peer>> former_;  ///< Those of peers that have been replaced.
  std::vector<Peer*> linked_;
  std::vector<Peer*> armed_;
  std::vector<Peer*> unflushed_;
  std::size_t descriptor_driven_ = 0;
  std::vector<pollfd> readiness_;
  std::array<Protocol*, static_cast<std::size_t>(Service::count)> protocols_{};
  std::vector<Task*> revisits_;
  std::vector<Task*> revisiting_;
  std::vector<Operation*> pending_;
  std::vector<Operation*> gated_;  ///< Those of them that may be gated, oldest first.
  std::vector<Operation*> checking_;
  std::vector<std::weak_ptr<CompletionQueue>> queues_;

  Time now_;
  Duration tick_interval_;
  Time last_tick_;
  Time next_tick_;
  Time next_deadline_ = never;
  Journal journal_{settings_};
};

}  // namespace pushmesh

#pragma once

#include <poll.h>

#include <array>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "base/log.h"
#include "base/settings.h"
#include "engine/journal.h"
#include "engine/membership.h"
#include "engine/operation_table.h"
#include "engine/poller.h"
#include "engine/replays.h"
#include "memory/memory.h"

namespace pushmesh {

/// One operation's logic at one node. It does no I/O and reads no clock: the context tells it what
/// happened, and it acts on peers. If a handler throws, that peer is treated as lost.
class Protocol : Immovable {
 public:
  virtual ~Protocol() = default;

  virtual void on_message(Peer& from, std::uint8_t type, Reader body) = 0;
  /// The peer has gone. Its link is closed, and its transfers have ended. If this runs out of
  /// memory, it is called again at the next poll, and must then do just what is left.
  virtual void on_departure(Peer& peer) = 0;
  /// A newcomer has the rank of a peer that has gone, or a spare one. Nothing that was meant for
  /// its predecessor may reach it.
  virtual void on_arrival(Peer& /*peer*/) {}
  /// The link has come, the peer has greeted, the frames that had to wait have been sent, or an
  /// offer has been released.
  virtual void on_room(Peer& /*peer*/) {}
  /// On a worker: a server has become Peer::draining().
  virtual void on_draining(Peer& /*server*/) {}
  /// Whether it has work under way with `peer` that would fail if the server of the two closed.
  [[nodiscard]] virtual bool busy_with(const Peer& /*peer*/) const { return false; }
  /// On a server: what would be lost if it left now.
  [[nodiscard]] virtual Status objection_to_drain() const { return {}; }
  /// Membership::contact() has changed, or this node has caught up with a scheduler.
  virtual void on_contact() {}
  /// Called a few times a second.
  virtual void on_tick() {}
  /// Adds to the `pending` and `waits` of `report` what is no operation.
  virtual void add_waits(Time /*now*/, monitor::Report& /*report*/) const {}
};

/// Makes one node's progress: polls its links, runs its timers, and tells its protocols. It has no
/// thread and never blocks: an Engine drives it in a real node, and a simulation can drive
/// thousands in one loop.
class Context : Immovable {
 public:
  using ClockSource = std::function<Time()>;
  /// Starts to make a link to a member. It does not wait, and attach() or fail_dial() follows.
  using Dialer = std::function<void(const Member&)>;

  static constexpr Duration longest_tick = std::chrono::milliseconds(250);
  /// How long a failed dial waits for the scheduler to say what became of the peer.
  static constexpr Duration scheduler_lag = std::chrono::seconds(2);

  Context(Settings settings, Memory memory, ClockSource clock = Clock::now);

  [[nodiscard]] const Settings& settings() const { return settings_; }
  [[nodiscard]] const Memory& memory() const { return memory_; }
  [[nodiscard]] const Log& log() const { return log_; }
  Activity& activity() { return activity_; }
  Journal& journal() { return journal_; }
  OperationTable& operations() { return operations_; }
  Replays& replays() { return replays_; }
  Membership& members() { return members_; }
  [[nodiscard]] const Membership& members() const { return members_; }
  // Short for those of members().
  [[nodiscard]] NodeId self() const { return members_.self(); }
  [[nodiscard]] const Roster& roster() const { return members_.roster(); }
  [[nodiscard]] Peer& peer(NodeId id) const { return members_.peer(id); }

  /// `protocol` must outlive all polling.
  void serve(Service service, Protocol& protocol);
  void set_dialer(Dialer dialer) { dialer_ = std::move(dialer); }
  /// Drops the dialer, and gives up the peers that it was asked for.
  void stop_dialling();
  /// Returns false, and drops `link`, if the peer has a link already or has been given up.
  bool attach(Peer& peer, std::unique_ptr<Link> link);
  bool attach(NodeId id, std::unique_ptr<Link> link) { return attach(peer(id), std::move(link)); }
  /// Says goodbye to one peer, which then closes the link.
  void part(Peer& peer);
  /// Gives up a peer that could not be dialled, unless the scheduler soon gives a better reason.
  void fail_dial(NodeId id, const Status& why);
  /// The scheduler's word, where `why` is ok for a node that left cleanly, and names another for
  /// one that left because that was lost. A link tells more, and
  /// sooner, so this counts only for a peer without one.
  void note_departure(NodeId id, const Status& why);
  /// Whether some peer is being dialled, or is linked and has yet to greet.
  [[nodiscard]] bool links_pending() const;
  /// Gives the rank of `newcomer` to it, without a link. That gives up the present holder, and
  /// returns false until polling has closed its link.
  bool admit(const Member& newcomer);
  /// A node that is expelled gives up every peer, and stays so.
  void note_contact(Contact contact, const Status& why);
  /// As SchedulerClient::Events::caught_up.
  void note_caught_up(std::uint32_t arrivals);
  /// `handler` is called when this node is expelled. It may be empty.
  void set_expulsion_handler(std::function<void()> handler) { on_expulsion_ = std::move(handler); }
  void note_draining(Peer& server);
  // These ask every protocol.
  [[nodiscard]] bool busy_with(const Peer& peer) const;
  [[nodiscard]] Status objection_to_drain() const;
  /// Gives up every peer, and makes no more links. `why` is as for Channel::disconnect().
  void disconnect_all(const std::string& why);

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
  [[nodiscard]] Time read_clock() const { return clock_(); }
  [[nodiscard]] Time next_timer() const {
    return std::min(next_tick_, operations_.next_deadline());
  }

  /// Prepares to sleep, and appends what to poll() for. Returns false if there is work already.
  /// disarm() follows in either case. Nothing wakes the sleeper for what Activity::watching means.
  bool arm(std::vector<pollfd>& interests) {
    return !activity_.work_pending && poller_.arm(interests);
  }
  /// `results` starts with what arm() appended, after poll(), or is empty.
  void disarm(std::span<const pollfd> results) { poller_.disarm(results); }

  /// For a wait that is overdue. A device that has long left its work untouched fails.
  void give_up_stalled_devices();

  monitor::Report report(const monitor::Query& query);

  // Closing is these four steps, with polling after each until its condition holds.
  /// Refuses new work, and cancels pending operations. Then wait for quiet(), and a bounded time
  /// until it is not dialling().
  void begin_close();
  [[nodiscard]] bool quiet() const { return operations_.empty() && revisits_.empty(); }
  [[nodiscard]] bool dialling() const { return !dials_.empty(); }
  /// Has peers close this node's device memory, and closes theirs. Then wait a bounded time for
  /// unshared().
  void stop_sharing();
  [[nodiscard]] bool unshared() const;
  /// It also answers links that come later. Then wait a bounded time for unlinked().
  void say_goodbye();
  [[nodiscard]] bool unlinked() const { return poller_.peers().empty(); }
  /// Breaks the links that are left. Then wait for quiet() again.
  void end_close();
  [[nodiscard]] bool closed() const { return closed_; }
  void check_open() const {
    if (closed_) {
      fail(Code::closed, "this node is closed");
    }
  }

 private:
  friend class Peer;

  /// A link that is being made.
  struct Dial {
    Peer* peer;
    Status failure;
    Time expiry = never;  ///< Of the wait for the scheduler, once it has failed.
  };

  Protocol& protocol(Service service);
  template <typename Call>
  void tell_protocols(const Call& call);
  /// Tells the protocols from the `told`th on, and counts those that do not throw.
  void announce_departure(Peer& peer, std::size_t& told);
  void announce_room(Peer& peer);
  void note_unlinked(const Peer& peer) noexcept;
  void tick_often_enough_for(Duration patience);

  void dial(Peer& peer);
  void forget_dial(const Peer& peer) noexcept;
  void expire_dials();
  void end_abandoned();

  void forget_unlinked();
  void watch_devices();
  void tick();

  Settings settings_;
  Memory memory_;
  Log log_;
  ClockSource clock_;
  Activity activity_;
  bool closed_ = false;
  bool said_goodbye_ = false;
  std::string isolation_;  ///< Why it makes no more links. Empty while it does.
  Dialer dialer_;
  std::function<void()> on_expulsion_;
  std::vector<Dial> dials_;
  bool unlinking_ = false;  ///< Some of the poller's peers have lost their links.
  Poller poller_{activity_};
  std::array<Protocol*, static_cast<std::size_t>(Service::count)> protocols_{};
  std::vector<Task*> revisits_;
  std::vector<Task*> revisiting_;
  Time now_;
  Duration tick_interval_ = longest_tick;
  Time last_tick_;
  Time next_tick_;
  Membership members_{*this};
  OperationTable operations_{*this};
  Replays replays_{*this};
  Journal journal_{settings_};
};

}  // namespace pushmesh

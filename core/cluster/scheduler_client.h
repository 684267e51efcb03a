#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "base/immovable.h"
#include "base/settings.h"
#include "base/status.h"
#include "cluster/messages.h"
#include "cluster/roster.h"
#include "monitor/report.h"

namespace pushmesh {

/// A worker's or server's connection to its scheduler, on a thread of its own.
class SchedulerClient : Immovable {
 public:
  /// Called on that thread, which also answers heartbeats, so they must not wait for long. Exactly
  /// one of the first two is called, once, unless the membership is destroyed before.
  struct Events {
    std::function<void(Roster roster, NodeId self)> assembled;
    /// The node was refused (mismatch), or the team was incomplete or the scheduler absent at the
    /// join time-out (peer_lost).
    std::function<void(Status why)> failed;
    /// After assembly, a member left (`why` is ok), was lost (it names the member), or left
    /// because of a loss (it names the node that was lost, and has no text).
    std::function<void(NodeId member, Status why)> departed;
    /// A newcomer has taken a vacant rank, and knows of this node already.
    std::function<void(Member member)> arrived;
    std::function<void(const EpochMembers& epoch_members)> regrouped;
    /// After assembly. `why` is ok for `kept`, and no event follows `ended` or `expelled`.
    std::function<void(Contact contact, const Status& why)> contact_changed;
    /// Somebody is watching the job. It may be empty.
    std::function<monitor::Report(const monitor::Query& query)> asked;
    /// Another worker has left `epoch` and waits for the next. `loss` is ok, or the peer_lost that
    /// made it do so. It may be repeated, but never comes after `regrouped`
    /// has ended that epoch; the worker may have departed since. It may be empty.
    std::function<void(std::int32_t rank, std::uint32_t epoch, const Status& loss)> regrouping;
    /// The peers that this node has seen go, which a restarted scheduler need not wait for. It may
    /// be empty.
    std::function<std::vector<NodeId>()> lost;
    /// After a time without a scheduler, all newcomers up to this Member::arrival have been
    /// reported, or have come and gone meanwhile. It may be empty.
    std::function<void(std::uint32_t arrivals)> caught_up;
  };

  /// Asks to join as `self`, whose incarnation is random and whose rank is -1 if the scheduler is
  /// to choose. It does not block. The join time-out counts from `began`.
  SchedulerClient(const Settings& settings, Member self, Events events, Time began = Clock::now());

  /// Tells the scheduler that this node leaves, waits briefly for that to arrive, and stops.
  ~SchedulerClient();

  /// The node whose loss this one gives as its reason for leaving.
  void blame(NodeId culprit);

  /// Asks for the next epoch, and does not block. The request lasts until `regrouped` answers it.
  void regroup(const control::Regroup& request);

  /// Stops without a goodbye, so that the scheduler counts this node as lost. It does not block.
  void hang_up();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace pushmesh

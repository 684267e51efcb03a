#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "base/id_table.h"
#include "engine/context.h"
#include "pushmesh/node.h"

namespace pushmesh {

enum class Scope : std::uint8_t {
  workers = PUSHMESH_SCOPE_WORKERS,
  servers = PUSHMESH_SCOPE_SERVERS,
  all = PUSHMESH_SCOPE_ALL,
};

/// Barriers, over data links so that they need no scheduler. Each scope's lowest member is its
/// coordinator: members send it tickets, and it answers one ticket of each when it has one from
/// all. A barrier of workers is among those of the epoch, and the others are among the nodes that
/// assembled the team.
class Barriers final : public Protocol {
 public:
  /// `context` has assembled.
  explicit Barriers(Context& context);

  /// The coordinator when the team assembles. Every member must be linked to it.
  static NodeId coordinator_of(Scope scope) {
    return {scope == Scope::servers ? Role::server : Role::worker, 0};
  }

  /// The caller recycles the operation once it has ended. For a barrier of workers it has checked
  /// that this worker is not between two epochs.
  Operation& enter(Scope scope, const Submission& submission);

  void on_message(Peer& from, std::uint8_t type, Reader& body) override;
  void on_departure(Peer& peer) override;
  void on_regrouping(const Status& why) override;
  void on_epoch(const EpochMembers& epoch_members) override;
  void on_tick() override;

 private:
  class Entry;
  using Ticket = std::uint32_t;
  enum class Type : std::uint8_t { arrive, withdraw, release, refuse, report };

  /// One message. `report` tells a member whom the coordinator is waiting for, for its time-out's
  /// sake.
  struct Note {
    Type type{};
    Scope scope = Scope::all;
    std::uint32_t epoch = 0;  ///< Gathering::epoch at the member.
    Ticket ticket = 0;
    NodeId culprit;
    std::string text;
  };

  /// One scope. Only its coordinator knows who has arrived.
  struct Gathering {
    std::uint32_t epoch = 0;      ///< Changes only for the scope of workers.
    std::vector<NodeId> members;  ///< Ascending. A newcomer has none until it has regrouped.
    NodeId coordinator;
    std::map<NodeId, std::deque<Ticket>> arrived;  ///< No queue is empty.
    Status broken;  ///< At the coordinator, a member is gone or has regrouped; elsewhere, the
                    ///< coordinator is gone.
    bool reported = false;
    Time since;  ///< When the first came to the oldest barrier.
    /// Releases that crossed a withdrawal. The others have passed, so a retry does too.
    std::size_t passes = 0;
  };

  [[nodiscard]] std::vector<NodeId> missing(Scope scope);
  Gathering& gathering(Scope scope) { return gatherings_[static_cast<std::size_t>(scope) - 1]; }
  void post(NodeId to, const Note& note);
  void route(NodeId from, const Note& note);
  void handle_at_coordinator(NodeId from, const Note& note);
  void handle_at_member(const Note& note);
  void pass_on(Scope scope);
  void settle(Scope scope);
  void break_up(Scope scope, const Status& why);
  void end_entries(Scope scope, const Status& why);

  Context& context_;
  std::array<Gathering, 3> gatherings_;
  IdTable<Entry*> entries_;
  Status regrouping_;  ///< Why a worker last left its epoch.
  /// From workers that have entered the next epoch before this one, which is to be their
  /// coordinator.
  std::vector<std::pair<NodeId, Note>> early_;
};

}  // namespace pushmesh

#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <vector>

#include "ops/store/cohort.h"
#include "ops/store/rpc.h"

namespace pushmesh::store {

/// Carries a worker's messages to and from the primary of each part, and finds the next primary
/// when one is lost. Requests for tables with two copies are kept until they are answered, and are
/// sent again to that one.
class Router : Immovable {
 public:
  class Listener {
   public:
    /// A reply, a note or a list of losses, from the part's primary.
    virtual void on_answer(std::int32_t part, const Message& message) = 0;
    /// `restored` or `dropped`.
    virtual void on_notice(Peer& from, const Message& message) = 0;
    /// The requests to `part` that are not kept will get no reply.
    virtual void on_interrupted(std::int32_t part, const Status& why) = 0;
    /// Nor will those that are.
    virtual void on_unreachable(std::int32_t part, const Status& why) = 0;
    virtual void on_new_primary(std::int32_t part) = 0;
    /// ready() may have become true.
    virtual void on_located() = 0;

   protected:
    ~Listener() = default;
  };

  Router(Rpc& rpc, Listener& listener);

  /// Whether each part has a primary or is known to have none. If not, it is finding out.
  bool ready();
  /// Why some part has none, or ok.
  [[nodiscard]] Status loss() const;
  /// Has ready() look again for the primaries that it could not find.
  void doubt_losses();

  /// The last that the part was known to have.
  [[nodiscard]] Peer& primary(std::int32_t part) const { return *routes_[part].primary; }
  [[nodiscard]] Term term(std::int32_t part) const { return routes_[part].term; }
  /// The other server of the part.
  [[nodiscard]] Peer& backup(std::int32_t part) const;
  /// Whether a request that is sent now can get a reply.
  [[nodiscard]] bool reaches(std::int32_t part, bool kept) const {
    return routes_[part].loss.ok() && (kept || !primary(part).gone());
  }
  /// The servers that have yet to say whether they are primaries.
  [[nodiscard]] std::vector<NodeId> awaited() const;

  /// Fills in the head's part, term and change. Throws if it has given up the primary instead.
  void send(std::int32_t part, Head head, Payload payload, std::int32_t priority, bool kept);
  /// For a message that is part of no operation.
  void post(std::int32_t part, Head head, Bytes payload);
  /// A change has gone to every part.
  void count_change() { ++next_change_; }
  [[nodiscard]] std::uint64_t next_change() const { return next_change_; }

  /// That of the requests that are sent now.
  [[nodiscard]] const std::shared_ptr<const Cohort>& cohort() const { return cohort_; }
  /// Tells the parts at once, since others may be waiting for this worker's push. It makes no new
  /// links for that unless the worker `has_tables`.
  void enter(std::shared_ptr<const Cohort> cohort, bool has_tables);

  void on_delivery(Peer& from, Message message);
  /// `in_use` if the worker has operations under way.
  void on_gone(const Peer& server, bool in_use);
  void on_newcomer(const Peer& server);

 private:
  struct Kept {
    Head head;
    Payload payload;
    std::int32_t priority;
    std::shared_ptr<const Cohort> cohort;
  };
  struct Held {
    PeerRef from;
    Message message;
  };
  /// One round of probes.
  struct Search {
    std::uint32_t id;
    std::vector<std::int32_t> silent;  ///< Servers.
    bool forced;
    PeerRef best;
    Term term;
  };
  struct Route {
    PeerRef primary;
    Term term;
    Status loss;
    bool doubtful = false;  ///< A search is due, or another after this one.
    std::optional<Search> search;
    /// A backup that the primary has lost. It must learn that before any more replies count.
    PeerRef fencing;
    std::vector<Held> held;  ///< Until the search ends.
    std::list<Kept> kept;
    std::uint32_t cohort = 0;  ///< The last that the primary was told.
  };

  void search(std::int32_t part, bool forced = false);
  void on_standing(const Peer& from, const Head& head);
  void on_alone(const Peer& from, const Head& head);
  void conclude(std::int32_t part);
  void follow(std::int32_t part, Peer& primary, Term term);
  void give_up(std::int32_t part);
  void transmit(std::int32_t part, Head head, const Payload& payload, std::int32_t priority,
                const Cohort& cohort);
  void resume(std::int32_t part, std::uint64_t change, const Cohort& cohort);
  void pass_on(Peer& from, const Message& message);

  Rpc& rpc_;
  Listener& listener_;
  std::vector<Route> routes_;  ///< By part.
  std::shared_ptr<const Cohort> cohort_;
  std::uint64_t next_change_;
  std::uint32_t searches_ = 0;
};

}  // namespace pushmesh::store

#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "base/recycling.h"
#include "engine/context.h"
#include "ops/collective/description.h"
#include "ops/collective/group.h"
#include "ops/collective/ticket_index.h"

namespace pushmesh::collective {

/// Matches the members' calls, for the groups whose coordinator this node is.
///
/// A member's nth call of a name meets the others' nth. Links keep their order, so no message needs
/// a counter, and nothing is remembered of a name once all members have called it equally often.
///
/// A round that fails is dropped at once, and only the counts of its name remain, so that members
/// that call later fail too. They may never call, so at most max_abandoned names wait for one. The
/// member then skips the oldest, in order with its calls, which keeps all coordinators' counts
/// alike.
class Coordinator {
 public:
  /// What becomes of a round of calls.
  class Outcomes {
   public:
    virtual void on_agreed(const Group& group, const Descriptions& calls) = 0;
    /// For each member that has called, also later.
    virtual void on_refused(const Group& group, std::int32_t rank, Ticket ticket,
                            const Status& cause) = 0;

   protected:
    ~Outcomes() = default;
  };

  Coordinator(Context& context, Outcomes& outcomes, const StandingGroups& groups);

  /// This node's own call. Its payload stays valid while it waits. `cause` is ok unless the call
  /// is given up already.
  void announce(const std::shared_ptr<const Group>& group, std::string_view name,
                const Description& call, const Status& cause);
  void on_announce(const Peer& from, Reader& body);

  /// Fails the round that holds a call, or takes a barrier of a Scope out of it. Returns whether
  /// there was one. Here a `rank` is as in Group::ranks.
  bool poison(std::int32_t rank, Ticket ticket, const Status& cause);
  [[nodiscard]] bool holds(std::int32_t rank, Ticket ticket) {
    return find(rank, ticket) != nullptr;
  }

  /// Whom the round that holds a call waits for, and what else is pending; empty if there is none.
  [[nodiscard]] std::string awaited_by(std::int32_t rank, Ticket ticket);
  [[nodiscard]] std::vector<NodeId> absent_from(std::int32_t rank, Ticket ticket);

  /// A member has gone, or is regrouping.
  void on_absence(std::int32_t rank);
  /// Membership::disruption() may have changed.
  void on_disruption();
  /// Forgets the calls of the last epoch.
  void clear();
  void on_tick();

 private:
  struct Round;
  struct Series;
  struct Table;

  /// How many joins the callers had called before, whether these calls are joins, and the name.
  using Key = std::tuple<std::uint64_t, bool, std::string>;
  using KeyView = std::tuple<std::uint64_t, bool, std::string_view>;
  using SeriesMap = std::map<Key, Series, std::less<>>;
  using Tickets = std::set<Ticket, IssuedBefore>;

  /// Where a series is.
  struct SeriesRef;
  using Abandoned = std::list<SeriesRef>;

  /// The calls of one name. Its rounds are numbered; one that has been opened, and is neither
  /// pending nor called by all, has failed.
  struct Series {
    struct Caller {
      std::uint64_t calls = 0;
      Round* next = nullptr;  ///< The first pending round that it has yet to call.
    };

    [[nodiscard]] const Status& failure_of(std::uint64_t round) const;
    void set_aside_failure();

    std::vector<Caller> callers;  ///< By member.
    std::uint64_t opened = 0;
    Round* last = nullptr;  ///< The newest pending round.
    Status failure;         ///< That of the round that failed last.
    std::uint64_t failed_round = 0;
    /// By round, a few causes from before `failure`, for members that have yet to call those.
    std::vector<std::pair<std::uint64_t, Status>> earlier_failures;
    std::optional<Abandoned::iterator> listed;
  };

  struct SeriesRef {
    Table* table = nullptr;
    SeriesMap::iterator entry;

    [[nodiscard]] Series& series() const { return entry->second; }
    [[nodiscard]] std::uint64_t generation() const { return std::get<0>(entry->first); }
    [[nodiscard]] bool join() const { return std::get<1>(entry->first); }
    [[nodiscard]] const std::string& name() const { return std::get<2>(entry->first); }
  };

  /// Calls that wait for the rest.
  struct Round {
    template <typename Visit>
    void for_each_ticket(const Visit& visit) const {
      for (std::size_t member = 0; member < calls.size(); ++member) {
        visit(of.table->group->ranks[member], calls[member].ticket);
      }
    }

    SeriesRef of;
    std::uint64_t number = 0;
    Round* earlier = nullptr;  ///< Its pending neighbours in the series.
    Round* later = nullptr;
    std::list<Round>::iterator place;
    IndexEntry index_entry;
    Descriptions calls;
    Time since;
    Time next_warning;
    bool reported = false;
  };

  struct Table {
    std::shared_ptr<const Group> group;
    std::vector<std::uint64_t> joins;  ///< By member.
    std::vector<Tickets> barriers;     ///< By member of a Scope; its rounds hold them in any order.
    SeriesMap series;
    std::list<Round> rounds;  ///< Oldest first.
    bool depleted = false;    ///< Some member is absent.
  };

  Table& table_of(const std::shared_ptr<const Group>& group);
  SeriesRef series_of(Table& table, const KeyView& key) {
    return recent_.table == &table && recent_.entry->first == key ? recent_ : look_up(table, key);
  }
  SeriesRef look_up(Table& table, const KeyView& key);
  void drop_recent();
  Round* place_call(const SeriesRef& of, int member);
  void open_round(const SeriesRef& of);
  bool on_call(SeriesRef of, Round* round, int member, Ticket ticket, const Status& cause);
  void on_join(Table& table, int member);
  bool settle(Round& round);
  void settle_all(Table& table);
  void end_round(Round& round, const Status& outcome);
  void note_failure(const SeriesRef& of, std::uint64_t round, const Status& cause);
  bool forget_if_in_step(const SeriesRef& of);
  void review(const SeriesRef& of) {
    if (!of.series().failure.ok()) {
      review_failed(of);
    } else if (!is_recent(of)) {
      forget_if_in_step(of);
    }
  }
  void review_failed(const SeriesRef& of);
  [[nodiscard]] bool is_recent(const SeriesRef& of) const {
    return of.table == recent_.table && of.entry == recent_.entry;
  }
  void withdraw(Round& round, int member);
  void put_in_order(Round& round, int member);
  void set_ticket(Round& round, int member, Ticket ticket);
  void unlink(Round& round);
  void skip_oldest();
  void skip(const SeriesRef& of, int member, std::uint64_t count);
  [[nodiscard]] static Status check_joins(const Round& round);
  [[nodiscard]] Status check_members(const Round& round) const;
  Round* find(std::int32_t rank, Ticket ticket) { return index_.find(rank, ticket); }
  [[nodiscard]] bool absent(const Table& table, int member) const {
    return table.depleted && members_.absent(table.group->ranks[member]);
  }
  [[nodiscard]] static bool expected(const Round& round, int member) {
    return !round.calls[member].present() && round.of.table->joins[member] <= round.of.generation();
  }

  // In coordinator_report.cc.
  [[nodiscard]] std::vector<NodeId> members(const Round& round, bool called) const;
  [[nodiscard]] static std::string title(const Round& round);
  [[nodiscard]] std::vector<std::string> lately_abandoned(const Round& round) const;
  [[nodiscard]] std::string others_pending(const Round& round) const;
  [[nodiscard]] std::string awaited(const Round& round) const;
  void report_stalls();

  Context& context_;
  Outcomes& outcomes_;
  const Membership& members_;
  const StandingGroups& groups_;
  std::map<std::uint64_t, Table> tables_;
  /// The series of the last call, if it has a table. It stays even if it is in step, for the next.
  SeriesRef recent_;
  TicketIndex<Round> index_;
  Abandoned
      abandoned_;  ///< Series with a failed round that a member has yet to call, oldest first.
  Status brief_failure_;  ///< Shared by series, once there are many.
  Description late_call_;
  std::list<Round> spare_rounds_;
  NodePool<SeriesMap> spare_series_;
  NodePool<Tickets> spare_tickets_;
};

}  // namespace pushmesh::collective

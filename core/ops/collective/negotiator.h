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
#include "ops/collective/butterfly.h"
#include "ops/collective/summary.h"
#include "ops/collective/ticket_index.h"

namespace pushmesh::collective {

/// Matches this worker's collectives with those of the other members.
///
/// A member's nth call of a name meets the others' nth in a *round*, which merges their summaries
/// along a Butterfly. Each edge carries one message for each round, in order, so none needs a
/// counter, and nothing is remembered of a name once all edges and this worker are in step. A
/// worker that has called join() takes part in the others' rounds with an empty summary.
///
/// A round that fails is dropped at once, and the failure passed on along all edges, also by
/// workers that have yet to call. Those keep the counts of its name, so that their calls fail too.
/// They may never call, so they skip a name once max_abandoned later calls of the group have
/// failed, which all members see alike; or if they have that many names of all groups together.
class Negotiator final : Task, Immovable {
  struct Round;

 public:
  /// A round that all members have called or joined. It is valid during Call::on_agreed().
  struct Outcome {
    const Summary& total;
    const Summary& near;  ///< That of this worker's host, with the pieces that it relays.
    Merger::Parts payloads;
    int self;
  };

  class Call {
   public:
    virtual void on_agreed(const Outcome& outcome) = 0;
    virtual void on_refused(const Status& cause) = 0;

   protected:
    ~Call() = default;

   private:
    friend class Negotiator;
    Round* round_ = nullptr;
  };

  struct Announcement {
    const std::shared_ptr<const Group>& group;
    std::string_view name;
    Kind kind;
    const Summary& summary;  ///< What it points to stays valid while the call waits.
    bool at_once;            ///< No other call is about to follow, and to share its frames.
  };

  /// `everyone` is the epoch's workers, and changes with it.
  Negotiator(Context& context, const std::shared_ptr<const Group>& everyone);

  /// Valid until the next tick or epoch.
  const Butterfly& butterfly_of(const std::shared_ptr<const Group>& group) {
    return table_of(group).butterfly;
  }
  Merger& merger() { return merger_; }

  /// `given_up` is ok unless the call has failed already, and only keeps its place.
  void announce(Call& call, const Announcement& announcement, const Status& given_up);
  /// Fails the call's round, if it is still in one.
  void withdraw(Call& call, const Status& cause);

  /// Whom a call waits for, and what else is pending.
  [[nodiscard]] std::string awaited_by(const Call& call) const;
  [[nodiscard]] std::vector<NodeId> absent_from(const Call& call) const;

  /// A summary, a failure or a roll.
  void on_message(const Peer& from, Message type, Reader& body);
  /// A member has gone, or is regrouping.
  void on_absence(std::int32_t rank);
  /// Forgets the calls of the last epoch.
  void clear();
  void on_tick();

 private:
  struct Series;
  struct Table;

  /// How many joins the callers had called before, whether these calls are joins, and the name.
  using Key = std::tuple<std::uint64_t, bool, std::string>;
  using KeyView = std::tuple<std::uint64_t, bool, std::string_view>;
  using SeriesMap = std::map<Key, Series, std::less<>>;

  /// Where a series is.
  struct SeriesRef;
  using Abandoned = std::list<SeriesRef>;

  /// How far this worker's calls, or an edge's messages, have come in a series.
  struct Cursor {
    std::uint64_t count = 0;
    Round* next = nullptr;  ///< The first pending round that it has yet to pass.
  };

  /// The calls of one name. Its rounds are numbered; one that has been opened, and is neither
  /// pending nor passed by all cursors, has failed.
  struct Series {
    [[nodiscard]] const Status& failure_of(std::uint64_t round) const;
    void set_aside_failure();
    /// The number of the first round from `cursor` on that has not failed.
    [[nodiscard]] std::uint64_t end_of_failures(const Cursor& cursor) const;

    /// This worker's, then those of the inbound edges, then those of the outbound ones.
    std::vector<Cursor> cursors;
    std::int32_t serial = 0;
    std::uint64_t opened = 0;
    Round* last = nullptr;  ///< The newest pending round.
    Status failure;         ///< That of the round that failed last.
    std::uint64_t failed_round = 0;
    /// By round, a few causes from before `failure`, for cursors that have yet to pass those.
    std::vector<std::pair<std::uint64_t, Status>> earlier_failures;
    std::uint64_t failed_at = 0;  ///< Table::failures, at its last.
    /// Its places among the abandoned ones of all groups, and of its own.
    std::optional<std::pair<Abandoned::iterator, Abandoned::iterator>> listed;
  };

  struct SeriesRef {
    Table* table = nullptr;
    SeriesMap::iterator entry;

    [[nodiscard]] Series& series() const { return entry->second; }
    [[nodiscard]] std::uint64_t generation() const { return std::get<0>(entry->first); }
    [[nodiscard]] bool join() const { return std::get<1>(entry->first); }
    [[nodiscard]] const std::string& name() const { return std::get<2>(entry->first); }
    [[nodiscard]] Cursor& outbound(int edge) const;
    /// Joins, and the unnamed calls of all workers, are never skipped: their series are few.
    [[nodiscard]] bool skippable() const;
  };

  /// Who has yet to call, among some members.
  struct Roll {
    std::vector<int> missing;
    std::vector<int> joined;
    bool complete = true;  ///< Nothing is known of some of them, if this is false.
  };

  struct Part {
    Summary summary;
    std::vector<std::byte> storage;
    bool here = false;
    std::optional<Roll> roll;  ///< Of the block that it is to come from.
  };

  struct Round {
    static Ticket ticket_of(std::uint64_t number) { return number % UINT32_MAX + 1; }
    template <typename Visit>
    void for_each_ticket(const Visit& visit) const {
      visit(of.series().serial, ticket_of(number));
    }

    SeriesRef of;
    std::uint64_t number = 0;
    Round* earlier = nullptr;  ///< Its pending neighbours in the series.
    Round* later = nullptr;
    std::list<Round>::iterator place;
    IndexEntry index_entry;
    Call* call = nullptr;
    ReusedVector<Part> parts;   ///< This worker's, then by inbound edge.
    ReusedVector<Part> merged;  ///< By step.
    std::size_t steps_sent = 0;
    std::size_t steps_merged = 0;
    std::optional<Kind> kind;
    bool at_once = false;
    /// This worker took part before it knew of an absent member, which may thus have finished.
    bool in_time = false;
    Time since;
    Time next_warning;
    bool rolling = false;  ///< It has waited long enough to find out for whom.
    bool changed = false;  ///< Since its rolls were last brought up to date.
    /// By step, how many members the last roll named as missing.
    std::vector<std::size_t> rolls_sent;
  };

  struct Table {
    Table(std::shared_ptr<const Group> members, const Membership& job, int self);

    std::shared_ptr<const Group> group;
    Butterfly butterfly;
    std::uint64_t joins = 0;         ///< This worker's.
    std::uint64_t failed_joins = 0;  ///< The generations below this ended with `join_failure`.
    Status join_failure;
    SeriesMap series;
    std::list<Round> rounds;     ///< Oldest first.
    std::uint64_t failures = 0;  ///< Of rounds that are skippable().
    Abandoned abandoned;
    /// The generations of this worker's joins that wait for its earlier calls to be agreed.
    std::set<std::uint64_t> held_joins;
    bool depleted = false;  ///< Some member is absent.
    int idle_ticks = 0;
  };

  Table& table_of(const std::shared_ptr<const Group>& group);
  Table& read_table(Reader& body);
  SeriesRef series_of(Table& table, const KeyView& key) {
    return recent_.table == &table && recent_.entry->first == key ? recent_ : look_up(table, key);
  }
  SeriesRef look_up(Table& table, const KeyView& key);
  void drop_recent();

  Round& open_round(const SeriesRef& of);
  Round* pass(const SeriesRef& of, Cursor& cursor);
  Round* find(const SeriesRef& of, std::uint64_t number);
  void unlink(Round& round);

  void on_summary(const SeriesRef& of, int edge, Reader& body);
  void stand_aside(const SeriesRef& of);
  bool advance(Round& round);
  static bool hold_join(const Round& join);
  /// Takes up the joins that were held.
  void advance() override;
  bool take_steps(Round& round);
  void send_summary(Round& round, int edge);
  void conclude(Round& round);
  void settle_all(Table& table);
  template <typename Fill>
  void send(const SeriesRef& of, int edge, Message type, std::size_t bound, bool at_once,
            const Fill& fill);

  // In negotiator_failures.cc.
  [[nodiscard]] Status check_members(const Round& round) const;
  void on_failure(const SeriesRef& of, int edge, Reader& body);
  void fail_round(Round& round, const Status& cause);
  void send_failure(const SeriesRef& of, int edge, std::uint64_t number, const Status& cause);
  void pass_failures(const SeriesRef& of, int edge);
  void note_failure(const SeriesRef& of, std::uint64_t round, const Status& cause);
  bool forget_if_in_step(const SeriesRef& of);
  void review(const SeriesRef& of) {
    if (!of.series().failure.ok()) {
      review_failed(of);
    } else if (of.table != recent_.table || of.entry != recent_.entry) {
      forget_if_in_step(of);
    }
  }
  void review_failed(const SeriesRef& of);
  void unlist(const SeriesRef& of);
  void skip_oldest(Table& table);

  // In negotiator_report.cc.
  void on_roll(const SeriesRef& of, int edge, Reader& body);
  void send_rolls(Round& round, bool updates);
  [[nodiscard]] static Roll roll_of(const Round& round, std::size_t steps);
  [[nodiscard]] static std::vector<NodeId> callers(const Round& round);
  [[nodiscard]] static std::string title(const Round& round);
  [[nodiscard]] std::string others_pending(const Round& round) const;
  [[nodiscard]] std::string awaited(const Round& round) const;
  void report_stalls();

  Context& context_;
  const Membership& members_;
  const std::shared_ptr<const Group>& everyone_;
  std::map<std::uint64_t, Table> tables_;
  /// The series of the last call, if it has a table. It stays even if it is in step, for the next.
  SeriesRef recent_;
  std::uint32_t serials_ = 0;
  TicketIndex<Round> index_;
  Abandoned abandoned_;   ///< Series with a failed round that this worker has yet to call.
  Status brief_failure_;  ///< Shared by series, once there are many.
  Merger merger_;
  std::vector<const Summary*> merging_;
  std::list<Round> spare_rounds_;
  NodePool<SeriesMap> spare_series_;
};

inline Negotiator::Cursor& Negotiator::SeriesRef::outbound(int edge) const {
  return series().cursors[1 + table->butterfly.inbound().size() + static_cast<std::size_t>(edge)];
}

/// A Subject is the group's id (u64), its runs (sized) unless it is standing, the name (sized), and
/// a number: 4 times the generation, plus 2 for a join, plus 1 on the edge that carries the total.
template <typename Fill>
void Negotiator::send(const SeriesRef& of, int edge, Message type, std::size_t bound, bool at_once,
                      const Fill& fill) {
  const Group& group = *of.table->group;
  const Butterfly::Edge& target = of.table->butterfly.outbound()[edge];
  const auto write = [&](Writer& out) {
    out.varint(members_.epoch());
    out.fixed(group.id);
    if (!group.standing()) {
      out.sized(group.runs);
    }
    out.sized(as_bytes(of.name()));
    out.varint(4 * of.generation() + (of.join() ? 2 : 0) + (target.total ? 1 : 0));
    fill(out);
  };
  bound += 5 * max_varint_size + group.runs.size() + of.name().size();
  Peer& to = members_.at(group.ranks[target.member]);
  if (at_once) {
    to.send(Service::collective, type, bound, write);
  } else {
    to.send_soon(Service::collective, type, bound, write);
  }
}

}  // namespace pushmesh::collective

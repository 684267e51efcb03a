#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/recycling.h"
#include "engine/mesh.h"
#include "ops/collective/company.h"
#include "ops/collective/description.h"
#include "ops/collective/group.h"

namespace pushmesh::collective {

/// Matches the members' calls, for the groups whose home this node is.
///
/// A member's nth call of a name meets the others' nth. Links keep their order, so that needs no
/// counter, and nothing is remembered of a name once its calls have met.
class Home {
 public:
  /// What becomes of a round of calls.
  class Verdicts {
   public:
    virtual void on_agreed(const Group& group, const Descriptions& calls) = 0;
    /// For each member that has called, also later.
    virtual void on_refused(const Group& group, std::int32_t rank, Ticket ticket,
                            const Status& cause) = 0;

   protected:
    ~Verdicts() = default;
  };

  Home(Mesh& mesh, Verdicts& verdicts, const Company& company);

  /// This node's own call. Its payload stays valid while it waits. `cause` is ok unless the call
  /// is given up already.
  void announce(const std::shared_ptr<const Group>& group, std::string_view name,
                const Description& call, const Status& cause);
  void on_announce(const Channel& from, Reader& body);

  /// Fails the round that holds a call, and returns whether there was one. The round stays, so that
  /// the members that call later fail too, and all remain in step.
  bool poison(std::int32_t rank, Ticket ticket, const Status& cause);

  /// Whom the round that holds a call waits for, and what else is pending; empty if there is none.
  [[nodiscard]] std::string awaited_by(std::int32_t rank, Ticket ticket) const;
  [[nodiscard]] std::vector<NodeId> absent_from(std::int32_t rank, Ticket ticket) const;

  /// A member has gone, or is regrouping.
  void on_absence(std::int32_t rank);
  /// Forgets the calls of the last epoch.
  void clear() { tables_.clear(); }
  void on_tick();

 private:
  struct Round {
    std::string name;
    bool join = false;
    std::uint64_t generation = 0;  ///< How many joins its members had called before.
    Descriptions calls;
    Status failure;
    Time since;
    Time next_warning;
    bool reported = false;
  };

  struct Table {
    std::shared_ptr<const Group> group;
    std::vector<std::uint64_t> joins;            ///< By member.
    std::vector<std::unique_ptr<Round>> rounds;  ///< Oldest first.
    bool depleted = false;                       ///< Some member is absent.
  };

  Table& table_of(const std::shared_ptr<const Group>& group);
  Round& round_for(Table& table, int member, std::string_view name, bool join);
  bool on_call(Table& table, Round& round, int member, const Status& cause);
  bool settle(Table& table, Round& round);
  void settle_all(Table& table);
  void fail_round(const Table& table, Round& round, const Status& cause);
  void check_joins(const Table& table, Round& round);
  void check_members(const Table& table, Round& round);
  [[nodiscard]] bool absent(const Table& table, int member) const {
    return company_.absent(table.group->ranks[member]);
  }
  [[nodiscard]] static bool expected(const Table& table, const Round& round, int member);
  /// Nulls if no round holds the call.
  [[nodiscard]] std::pair<const Table*, const Round*> find(std::int32_t rank, Ticket ticket) const;
  [[nodiscard]] static std::vector<NodeId> members(const Table& table, const Round& round,
                                                   bool called);
  [[nodiscard]] static std::string who(const Table& table, const Round& round, bool called);
  [[nodiscard]] static std::string title(const Round& round);
  [[nodiscard]] static std::string others_pending(const Table& table, const Round& round);
  [[nodiscard]] static std::string awaited(const Table& table, const Round& round);

  Mesh& mesh_;
  Verdicts& verdicts_;
  const Company& company_;
  std::map<std::uint64_t, Table> tables_;
  Spares<Round> spares_;
};

}  // namespace pushmesh::collective

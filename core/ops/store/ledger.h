#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <vector>

#include "base/status.h"
#include "ops/store/cohort.h"
#include "ops/store/messages.h"

namespace pushmesh::store {

/// What a part of a table has made of each worker's changes. Both copies keep one, so that a backup
/// that takes over can tell the changes that workers send again from those that are new to it.
class Ledger {
 public:
  explicit Ledger(std::size_t workers) : accounts_(workers) {}

  /// The change numbered `change`, which is of a member of `cohort`, has been made or refused.
  void enter(std::int32_t rank, Kind kind, std::uint64_t change, std::uint32_t cohort, bool made);
  /// Remembers why a change was refused, for as long as its worker may send it again.
  void keep_refusal(std::int32_t rank, std::uint64_t change, Status why);

  /// The number after that of the worker's last change.
  [[nodiscard]] std::uint64_t next(std::int32_t rank) const { return accounts_[rank].next; }
  /// Of a change before that.
  [[nodiscard]] Status outcome(std::int32_t rank, std::uint64_t change) const;

  [[nodiscard]] std::uint64_t pushes(std::int32_t rank, std::uint32_t cohort) const {
    return accounts_[rank].cohort == cohort ? accounts_[rank].pushes : 0;
  }
  void forget_pushes();

  [[nodiscard]] const std::set<WorkerId>& left() const { return left_; }
  void add_left(const std::set<WorkerId>& workers) { left_.insert(workers.begin(), workers.end()); }

  /// These leave out the refusals, and those that have left, who are part of a table's Listing.
  [[nodiscard]] std::size_t bound() const { return 3 * max_varint_size * accounts_.size(); }
  void write(Writer& out) const;
  void read(Reader& in);

 private:
  struct Account {
    std::uint64_t next = 0;
    std::uint32_t cohort = 0;
    std::uint64_t pushes = 0;  ///< In that cohort.
    std::map<std::uint64_t, Status> refusals;
  };

  std::vector<Account> accounts_;  ///< By rank.
  std::set<WorkerId> left_;
};

}  // namespace pushmesh::store

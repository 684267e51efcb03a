#include "ops/store/ledger.h"

#include <algorithm>

namespace pushmesh::store {

void Ledger::enter(std::int32_t rank, Kind kind, std::uint64_t change, std::uint32_t cohort,
                   bool made) {
  Account& account = accounts_[rank];
  account.next = std::max(account.next, change + 1);
  if (kind == Kind::push) {
    account.pushes = pushes(rank, cohort) + 1;
    account.cohort = cohort;
  } else if (kind == Kind::leave && made) {
    left_.insert(WorkerId::of_change(rank, change));
  }
}

void Ledger::keep_refusal(std::int32_t rank, std::uint64_t change, Status why) {
  std::map<std::uint64_t, Status>& refusals = accounts_[rank].refusals;
  refusals.emplace(change, std::move(why));
  if (refusals.size() > max_unanswered) {
    refusals.erase(refusals.begin());
  }
}

Status Ledger::outcome(std::int32_t rank, std::uint64_t change) const {
  const auto found = accounts_[rank].refusals.find(change);
  return found == accounts_[rank].refusals.end() ? Status() : found->second;
}

void Ledger::forget_pushes() {
  for (Account& account : accounts_) {
    account.pushes = 0;
  }
}

void Ledger::write(Writer& out) const {
  for (const Account& account : accounts_) {
    out.varint(account.next);
    out.varint(account.cohort);
    out.varint(account.pushes);
  }
}

void Ledger::read(Reader& in) {
  for (Account& account : accounts_) {
    account.next = in.varint();
    account.cohort = static_cast<std::uint32_t>(in.varint(UINT32_MAX));
    account.pushes = in.varint();
  }
}

}  // namespace pushmesh::store

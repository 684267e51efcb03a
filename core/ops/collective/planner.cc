#include "ops/collective/planner.h"

#include <algorithm>

namespace pushmesh::collective {
namespace {

/// About 20 MB, or the plans of 4 GB of sums.
constexpr std::size_t most_weight = std::size_t{1} << 17;

/// Where a small allreduce has one term for a worker on another host, waiting for the grant would
/// be a third of the plan's time. The sender of a term waits for its sum, so it cannot leave while
/// the term lies unclaimed.
void announce_small_terms(const Planning& planning) {
  constexpr std::uint64_t largest = std::uint64_t{64} << 10;
  const Agreement& agreement = planning.agreement;
  Plan& plan = planning.plan;
  if (agreement.call.kind != Kind::allreduce || agreement.on_device ||
      plan.self >= agreement.size()) {
    return;
  }
  const auto is_term = [&](int step) { return plan.steps[step].term; };
  for (const Plan::Partner& partner : plan.partners) {
    if (partner.party < agreement.size() &&
        planning.hosts.host_of(partner.party) != planning.hosts.host_of(plan.self)) {
      for (const std::vector<int>* steps : {&partner.sends, &partner.receives}) {
        if (std::ranges::count_if(*steps, is_term) == 1) {
          Plan::Step& term = plan.steps[*std::ranges::find_if(*steps, is_term)];
          term.announced = term.size <= largest;
        }
      }
    }
  }
}

/// Whether this node starts no transfer with `partner`.
bool is_silent(const Plan& plan, const Plan::Partner& partner) {
  const auto announced = [&](int step) { return plan.steps[step].announced; };
  return std::ranges::all_of(partner.receives, announced) &&
         std::ranges::none_of(partner.sends, announced);
}

/// A member may fail in the agreement while others succeed in it. Those that grant to it then hear
/// of that, and the rest ask.
void add_queries(Plan& plan, int members) {
  for (Plan::Partner& partner : plan.partners) {
    partner.queried = is_silent(plan, partner) && partner.party < members;
  }
}

/// The leader dispatches the first server, and one member of each host some of the others. If such
/// a member fails in the agreement, the first server hears of that when it grants. The leader's own
/// failure goes down a tree of them, each of which can tell that it has yet to hear from a server.
void share_dispatches(const Planning& planning) {
  Plan& plan = planning.plan;
  std::vector<int> tree{planning.agreement.leader};
  for (int host = 0; host < planning.hosts.count(); ++host) {
    if (const int member = planning.hosts.on_rail(host, plan.server_rail); member != tree.front()) {
      tree.push_back(member);
    }
  }
  const auto own = static_cast<std::size_t>(std::ranges::find(tree, plan.self) - tree.begin());
  const std::vector<std::int32_t> servers = std::exchange(plan.servers, {});
  if (own == tree.size()) {
    return;
  }
  for (std::size_t index = own; index < servers.size(); index += tree.size()) {
    // One that cannot start tells this node, or loses its link to it.
    plan.add_partner(planning.agreement.size() + plan.servers.emplace_back(servers[index]));
  }
  if (own != 0) {
    Plan::Partner& parent = plan.partners[plan.add_partner(tree[(own - 1) / 2])];
    parent.queried = is_silent(plan, parent);
  }
  for (std::size_t child = 2 * own + 1; child <= 2 * own + 2 && child < tree.size(); ++child) {
    plan.partners[plan.add_partner(tree[child])].listener = true;
  }
}

std::shared_ptr<const Plan> make_plan(const Agreement& agreement, int self,
                                      const Membership& members) {
  std::vector<int> callers;
  for (const Entry& entry : agreement.entries) {
    if (entry.ticket != 0) {
      callers.push_back(entry.member);
    }
  }
  if (agreement.call.kind >= Kind::barrier || callers.empty() ||
      std::ssize(agreement.servers) > members.roster().servers ||
      (self < agreement.size() ? agreement.entries[self].ticket == 0
                               : agreement.call.kind != Kind::allreduce)) {
    fail_malformed("an agreement has no plan for this node");
  }
  const Hosts hosts(*agreement.group, callers, members);
  auto plan = std::make_shared<Plan>();
  plan->reset(self, agreement.size() + members.roster().servers);
  const Planning planning{agreement, callers, hosts, *plan};
  if (reduces(agreement.call.kind)) {
    plan_reduction(planning);
  } else {
    plan_movement(planning);
  }
  announce_small_terms(planning);
  add_queries(*plan, agreement.size());
  if (!plan->servers.empty()) {
    share_dispatches(planning);
  }
  plan->name_partners(agreement.group->ranks);
  return plan;
}

}  // namespace

void Planner::find_key(const Agreement& agreement, Bytes digest, std::uint32_t epoch) {
  key_.assign({agreement.group->id, epoch, agreement.on_device ? 1U : 0U, digest.size(),
               agreement.servers.size()});
  for (const std::byte byte : digest) {
    key_.push_back(static_cast<std::uint64_t>(byte));
  }
  key_.insert(key_.end(), agreement.servers.begin(), agreement.servers.end());
  for (const Entry& entry : agreement.entries) {
    key_.push_back(entry.ticket == 0 ? UINT64_MAX : entry.input);
    key_.push_back(entry.output.value_or(0));
  }
  for (const Piece& piece : agreement.pieces) {
    key_.push_back(static_cast<std::uint64_t>(piece.from) << 32 |
                   static_cast<std::uint32_t>(piece.to));
    key_.push_back(piece.rows);
  }
}

std::shared_ptr<const Plan> Planner::plan(const Agreement& agreement, Bytes digest,
                                          std::uint32_t epoch, int self,
                                          const Membership& members) {
  find_key(agreement, digest, epoch);
  if (const auto found = plans_.find(key_); found != plans_.end()) {
    return found->second;
  }
  std::shared_ptr<const Plan> plan = make_plan(agreement, self, members);
  ++made_;
  const std::size_t weight = plan->steps.size() + key_.size() / 8 + 16;
  if (weight <= most_weight) {
    if (std::exchange(epoch_, epoch) != epoch || weight_ + weight > most_weight) {
      plans_.clear();
      weight_ = 0;
    }
    plans_.emplace(key_, plan);
    weight_ += weight;
  }
  return plan;
}

}  // namespace pushmesh::collective

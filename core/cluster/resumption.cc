// The part of SchedulerProtocol that takes members back: after a broken connection, or after the
// scheduler was started again.
//
// A scheduler stores nothing. Each member knows its own place and the team's counters, so a team
// with no members here is rebuilt from those that resume. Newcomers and regroups wait until the
// Recovery is over. A team that does have members here has been told of every departure, so it
// takes back only a member that it still counts.
#include "cluster/keys.h"
#include "cluster/scheduler_protocol.h"

namespace pushmesh::control {
namespace {

constexpr const char* other_job = "it belongs to an earlier job at this address";

}  // namespace

void SchedulerProtocol::resume(const Connection& from, const Resume& resume, Time now) {
  const Join& join = resume.join;
  if (join.nonce != derive(secret_, "nonce", from)) {
    return;
  }
  const auto placed = incarnations_.find(join.member.incarnation);
  const bool counted = placed != incarnations_.end();
  if (counted ? sessions_.at(placed->second).attempt > join.attempt ||
                    sessions_.at(placed->second).team != join.team ||
                    (sessions_.contains(from) && placed->second != from)
              : sessions_.contains(from)) {
    return;
  }
  if (const std::string problem = make_way(resume); !problem.empty()) {
    refuse(from, join.member, problem);
    return;
  }
  TeamState& state = teams_.at(join.team);
  if (counted) {
    tell_news(state, now);
    unseat(Connection(placed->second));
  } else if (state.team.empty() && !state.recovery) {
    log_(LogLevel::info, "learning team \"{}\" from its members", join.team);
    state.learnt = state.learnt || !state.team.assembled();
    state.team.restore(resume.roster);
    state.recovery.emplace(resume.roster, awake_, settings_.peer_timeout);
  }
  if ((!counted && !state.recovery) || !take_rank(state, join.member)) {
    refuse_member(from, join.member);
    return;
  }
  state.contenders.erase(from);
  open_session(from, join);
  state.team.readmit(from, resume);
  if (state.recovery) {
    state.recovery->hear(resume);
  } else {
    state.team.settle_epoch();
    send(from, state.team.resumed());
  }
}

/// Makes sure that the member's team exists and is no other job's, or says why it cannot.
std::string SchedulerProtocol::make_way(const Resume& resume) {
  const auto known = teams_.find(resume.join.team);
  if (known != teams_.end() && known->second.team.assembled()) {
    return known->second.team.is(resume.roster) ? "" : other_job;
  }
  const Roster& shape = resume.roster;
  if (!may_be_successor_ || !abandoned_.ok() ||
      settings_.workers.value_or(shape.founders()) != shape.founders() ||
      settings_.servers.value_or(shape.founding_servers()) != shape.founding_servers()) {
    return other_job;
  }
  if (std::string problem = make_room(resume.join); !problem.empty()) {
    return problem;
  }
  Team& team = teams_.at(resume.join.team).team;
  if (!team.empty() && !(shape.elastic && (team.takes_newcomers() || shape.service()))) {
    return other_job;
  }
  for (const Connection& connection : team.connections()) {
    challenge(connection);  // It asks again, and is then a newcomer.
    unseat(connection);
  }
  return {};
}

/// A node that joins a learnt team which takes no newcomers shows that this scheduler was started
/// for another job. The old one goes on without a scheduler.
void SchedulerProtocol::dismiss_leftovers(const std::string& name) {
  const auto found = teams_.find(name);
  if (found == teams_.end() || !found->second.learnt || found->second.team.takes_newcomers() ||
      outcome_ || last_run_ >= join_deadline_) {
    return;
  }
  const Team& team = found->second.team;
  for (const Connection& connection : team.connections()) {
    refuse(connection, team.member(connection), other_job);
    unseat(connection);
  }
  std::erase_if(failures_, [&](const Failure& failure) { return failure.team == name; });
  teams_.erase(found);
}

/// Of two that claim a rank, the later arrival has replaced the other.
bool SchedulerProtocol::take_rank(TeamState& state, const Member& member) {
  const Connection* const holder = state.team.holder(member.id);
  if (holder == nullptr) {
    return true;
  }
  const Connection rival = *holder;
  if (state.team.member(rival).arrival >= member.arrival) {
    return false;
  }
  refuse_member(rival, state.team.member(rival));
  unseat(rival);
  return true;
}

void SchedulerProtocol::refuse_member(const Connection& to, const Member& member) {
  log_(LogLevel::info, "{} came back too late", to_string(member));
  send(to, Refusal{Code::peer_lost,
                   "the scheduler gave this node up when it was frozen or cut off (peer_timeout); "
                   "close it, and open another"});
}

void SchedulerProtocol::end_recovery(const std::string& name, TeamState& state) {
  const Recovery recovery = *std::exchange(state.recovery, std::nullopt);
  Team& team = state.team;
  if (const std::vector<NodeId> missing = recovery.missing(team); !missing.empty()) {
    log_(LogLevel::warning, "{} did not come back to the scheduler", to_string(missing));
  }
  for (const Connection& connection : team.connections()) {
    const Member& member = team.member(connection);
    if (recovery.given_up(member) || team.left_out(connection)) {
      refuse_member(connection, member);
      unseat(connection);
    }
  }
  std::erase_if(failures_, [&](const Failure& failure) {
    return failure.team == name && team.holder(failure.status.peer()) != nullptr;
  });
  log_(LogLevel::info, "team \"{}\" has come back with {} workers and {} servers", name,
       team.count(Role::worker), team.count(Role::server));
  team.settle_epoch();
  state.departures.clear();
  deliveries_.push_back({team.connections(), team.resumed()});
  await_workers(team);
  decide(name, state);
}

}  // namespace pushmesh::control

// The part of SchedulerProtocol that mends an assembled team.
#include <algorithm>

#include "cluster/scheduler_protocol.h"

namespace pushmesh::control {

/// The others hear first of the predecessor's departure, and the newcomer never does.
void SchedulerProtocol::admit(TeamState& state, const Connection& from, const Join& join) {
  tell_news(state, last_run_);
  std::vector<Connection> elders = state.team.connections();
  const Member& member = state.team.admit(from, join);
  log_(LogLevel::info, "{} joined the running job", to_string(member));
  std::erase_if(failures_, [&](const Failure& failure) {
    return failure.team == join.team && failure.status.peer() == member.id;
  });
  deliveries_.push_back({std::move(elders), Arrival{member}});
  send(from, state.team.roster());
}

void SchedulerProtocol::on_regroup(const Connection& from, const Regroup& request) {
  const auto session = sessions_.find(from);
  if (session == sessions_.end()) {
    send(from, Refusal{Code::peer_lost,
                       "the scheduler gave this node up when it did not answer within the "
                       "peer_timeout; close it, and open another"});
    return;
  }
  TeamState& state = teams_.at(session->second.team);
  state.team.request(from, request);
  state.regroup_due = true;
}

/// A worker sees a peer die before the scheduler does, and must not be left out in its place.
bool SchedulerProtocol::all_heard(TeamState& state) {
  const std::vector<Connection> candidates = state.team.candidates();
  if (!state.hearing) {
    state.hearing = awake_;
    deliveries_.push_back({candidates, Heartbeat{}});
  }
  return std::ranges::all_of(candidates, [&](const Connection& connection) {
    return sessions_.at(connection).heard > *state.hearing;
  });
}

void SchedulerProtocol::regroup(const std::string& name, TeamState& state) {
  const std::vector<Team::Rejection> outcasts = state.team.outcasts();
  if (!outcasts.empty() && !all_heard(state)) {
    return;
  }
  state.hearing.reset();
  for (const auto& [connection, reason] : outcasts) {
    send(connection, Refusal{Code::peer_lost, fmt::format("this worker {}; close it, and open "
                                                          "another",
                                                          reason)});
    depart(connection, reason);
  }
  state.regroup_due = false;
  if (auto decision = state.team.regroup()) {
    log_(LogLevel::info, "team \"{}\" goes on with {} workers", name, decision->members.size());
    std::erase_if(failures_, [&](const Failure& failure) {
      return failure.team == name && failure.status.peer().role == Role::worker;
    });
    deliveries_.push_back({std::move(decision->members), std::move(decision->epoch_members)});
  }
}

}  // namespace pushmesh::control

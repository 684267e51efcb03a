#include "cluster/scheduler_protocol.h"

#include <algorithm>
#include <iterator>

namespace pushmesh::control {
namespace {

using std::chrono::milliseconds;

/// Only a send shows that a connection is gone, so this bounds the time to notice a kill.
constexpr Duration longest_heartbeat_interval = milliseconds(500);
constexpr Duration shortest_heartbeat_interval = milliseconds(5);

/// The first news is told at once and the rest in batches, or n nodes that end or regroup together
/// would cost n^2 messages.
constexpr Duration news_interval = milliseconds(100);

/// Longer than the pauses between the dials of a member that has lost its scheduler.
constexpr Duration resume_time = std::chrono::milliseconds(750);

}  // namespace

SchedulerProtocol::SchedulerProtocol(Settings settings, const Digest& secret, std::int64_t capacity,
                                     Time now)
    : settings_(std::move(settings)),
      log_(settings_.log_level),
      secret_(secret),
      capacity_(capacity),
      most_nodes_(Size{settings_.workers, settings_.servers}.nodes() * settings_.teams),
      team_count_(settings_.teams),
      heartbeat_interval_(std::clamp(settings_.peer_timeout / 8, shortest_heartbeat_interval,
                                     longest_heartbeat_interval)),
      may_be_successor_(!settings_.host_scheduler && !settings_.scheduler.ends_with(":0")),
      members_due_(may_be_successor_ ? now + resume_time : Time::min()),
      join_deadline_(after(now, settings_.join_timeout)),
      next_heartbeat_(now),
      last_run_(now) {
  const std::string problem = shortage({settings_.workers, settings_.servers}, settings_.teams);
  if (!problem.empty()) {
    fail(Code::unavailable, "{}", problem);
  }
}

void SchedulerProtocol::receive(const Connection& from, const Message& message, Time now) {
  advance(now);
  const auto session = sessions_.find(from);
  if (session != sessions_.end()) {
    session->second.heard = awake_;
  }
  if (const auto* const leave = std::get_if<Leave>(&message)) {
    depart(from, "", leave->culprit);
    send(from, Farewell{});
  } else if (closing_) {
    return;  // A newcomer keeps dialling, and may find the next job's scheduler here.
  } else if (const auto* const hello = std::get_if<Hello>(&message)) {
    greet(from, *hello);
  } else if (const auto* const request = std::get_if<Join>(&message)) {
    join(from, *request, now);
  } else if (const auto* const claim = std::get_if<Resume>(&message)) {
    resume(from, *claim, now);
  } else if (session == sessions_.end()) {
    if (std::holds_alternative<Heartbeat>(message) || std::holds_alternative<Regroup>(message)) {
      challenge(from);  // It lost its slot while it was frozen, and may ask again.
    }
  } else if (const auto* const wish = std::get_if<Regroup>(&message)) {
    on_regroup(from, *wish);
  }
}

void SchedulerProtocol::unreachable(const Connection& connection) {
  depart(connection, "went without closing: it was killed, crashed or lost its connection");
}

void SchedulerProtocol::tick(Time now) {
  advance(now);
  if (now >= next_heartbeat_) {
    beat(now);
  }
  for (auto& [name, state] : teams_) {
    if (state.recovery && !closing_ && state.recovery->over(state.team, awake_)) {
      end_recovery(name, state);
    }
    if (now >= state.roll_call_ends) {
      decide(name, state);
    }
    if (state.team.complete() && now >= earliest_assembly(state.team)) {
      call_roll(state, now);
    }
    if (state.regroup_due && !closing_ && !state.recovery) {
      regroup(name, state);
    }
    if (now >= state.next_news) {
      tell_news(state, now);
    }
  }
  if (now >= join_deadline_ && assembling()) {
    failures_.push_back({.status = abandon_assembly(fmt::format(
                             "the job did not assemble within the scheduler's join_timeout of {} s",
                             to_seconds(settings_.join_timeout)))});
  }
  if (!outcome_ && sessions_.empty() && !assembling() && now >= rejoin_deadline_) {
    outcome_ = failures_.empty() ? Status() : failures_.front().status;
  }
}

void SchedulerProtocol::close(Time now) {
  if (closing_) {
    return;
  }
  for (auto& [name, state] : teams_) {
    decide(name, state);
    tell_news(state, now);
  }
  rejoin_deadline_ = Time::min();
  tick(now);
  if (assembling()) {
    abandon_assembly("the scheduler was closed before the job assembled");
  }
  for (const auto& [name, state] : teams_) {
    deliveries_.push_back({state.team.connections(), Farewell{!outlasts_scheduler(state)}});
  }
  if (!outcome_) {
    outcome_ = Status(Code::closed, "the scheduler was closed");
  }
  closing_ = true;
  heartbeat_interval_ = shortest_heartbeat_interval;
  next_heartbeat_ = now + heartbeat_interval_;
}

Time SchedulerProtocol::next_tick() const {
  const bool beats = !sessions_.empty() || std::ranges::any_of(teams_, [](const auto& entry) {
    return entry.second.recovery.has_value();
  });
  Time next = std::min(beats ? next_heartbeat_ : never, assembling() ? join_deadline_ : never);
  if (sessions_.empty() && rejoin_deadline_ > last_run_) {
    next = std::min(next, rejoin_deadline_);
  }
  for (const auto& [name, state] : teams_) {
    next = std::min({next, state.roll_call_ends, state.has_news() ? state.next_news : never});
    if (state.team.complete() && earliest_assembly(state.team) > last_run_) {
      next = std::min(next, earliest_assembly(state.team));
    }
  }
  return next;
}

std::optional<monitor::NodeInfo> SchedulerProtocol::sight(const Connection& connection) const {
  const auto session = sessions_.find(connection);
  if (session == sessions_.end()) {
    return std::nullopt;
  }
  const std::string& team = session->second.team;
  const Member& member = teams_.at(team).team.member(connection);
  return monitor::NodeInfo{team, member.id, member.incarnation, member.host, member.pid};
}

std::string SchedulerProtocol::missing_from(const std::string& team) const {
  const TeamState& state = teams_.at(team);
  if (!state.team.assembled()) {
    return state.team.missing().text;
  }
  if (!state.recovery) {
    return {};
  }
  const std::vector<NodeId> awaited = state.recovery->missing(state.team);
  return fmt::format("waits for {} to come back",
                     awaited.empty() ? "any other members" : to_string(awaited));
}

/// Nodes speak only when spoken to, so their silence counts only while the scheduler runs.
void SchedulerProtocol::advance(Time now) {
  awake_ += std::min(now - last_run_, 2 * heartbeat_interval_);
  last_run_ = now;
}

void SchedulerProtocol::send(Connection to, Message message) {
  deliveries_.push_back({{std::move(to)}, std::move(message)});
}

void SchedulerProtocol::unseat(const Connection& connection) {
  Team& team = teams_.at(sessions_.at(connection).team).team;
  incarnations_.erase(team.member(connection).incarnation);
  team.remove(connection);
  sessions_.erase(connection);
}

void SchedulerProtocol::depart(const Connection& connection, std::string_view how_lost,
                               NodeId culprit) {
  const auto session = sessions_.find(connection);
  if (session == sessions_.end()) {
    for (auto& [name, state] : teams_) {
      state.contenders.erase(connection);
    }
    return;
  }
  TeamState& state = teams_.at(session->second.team);
  if (!closing_) {
    const Member& member = state.team.member(connection);
    const std::string& team = session->second.team;
    const std::string story =
        fmt::format("{}{} {}", to_string(member), team.empty() ? "" : " of team \"" + team + '"',
                    how_lost.empty() ? "left" : how_lost);
    log_(how_lost.empty() ? LogLevel::info : LogLevel::warning, "{}", story);
    if (state.team.assembled()) {
      state.departures.push_back({member.id, how_lost.empty() ? "" : story, culprit});
      state.disbanding = state.disbanding || how_lost.empty();
      if (state.recovery) {
        state.recovery->excuse(member.id);
      }
      if (!how_lost.empty()) {
        failures_.push_back({team, {Code::peer_lost, story, member.id}});
      }
      if (member.id.role == Role::worker) {
        state.regroup_due = true;
        await_workers(state.team);
      }
    }
  }
  unseat(connection);
}

void SchedulerProtocol::beat(Time now) {
  next_heartbeat_ = now + heartbeat_interval_;
  // The next round would be too late for a node that is nearly at the limit.
  const Duration limit =
      std::max(settings_.peer_timeout - heartbeat_interval_, 4 * heartbeat_interval_);
  std::vector<Connection> alive;
  std::vector<Connection> silent;
  for (const auto& [connection, session] : sessions_) {
    (awake_ - session.heard > limit ? silent : alive).push_back(connection);
  }
  // If nobody is heard, it may be the scheduler that is cut off. All go together then, so that none
  // is told of the others' loss, and all can resume.
  if (!silent.empty() && std::ranges::all_of(alive, [&](const Connection& connection) {
        return awake_ - sessions_.at(connection).heard > limit / 2;
      })) {
    std::ranges::move(std::exchange(alive, {}), std::back_inserter(silent));
  }
  for (const Connection& connection : silent) {
    depart(connection,
           fmt::format("did not answer within the peer_timeout of {} s: it is frozen or cut off",
                       to_seconds(settings_.peer_timeout)));
  }
  if (!alive.empty()) {
    deliveries_.push_back({std::move(alive), Heartbeat{}});
  }
}

void SchedulerProtocol::tell_news(TeamState& state, Time now) {
  if (state.has_news()) {
    state.next_news = now + news_interval;
  }
  if (!state.departures.empty()) {
    deliveries_.push_back(
        {state.team.connections(), Departures{std::exchange(state.departures, {})}});
  }
  if (!state.regrouping.causes.empty()) {
    deliveries_.push_back({state.team.connections(), std::exchange(state.regrouping, {})});
  }
}

bool SchedulerProtocol::assembling() const {
  return abandoned_.ok() && std::ranges::count_if(teams_, [](const auto& entry) {
                              return entry.second.team.assembled();
                            }) < team_count_;
}

/// A job that is ending must not wait for a scheduler, nor meet that of the next job.
bool SchedulerProtocol::outlasts_scheduler(const TeamState& state) const {
  const Team& team = state.team;
  return !settings_.host_scheduler &&
         (team.service() || state.recovery ||
          (team.count(Role::worker) > 0 && (team.takes_newcomers() || !state.disbanding)));
}

// The part of SchedulerProtocol that mends an assembled team.

void SchedulerProtocol::await_workers(const Team& team) {
  if (team.takes_newcomers()) {
    rejoin_deadline_ =
        std::max(rejoin_deadline_, after(last_run_, settings_.rejoin_time(team.service())));
  }
}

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
  TeamState& state = teams_.at(sessions_.at(from).team);
  // Only a send shows that they are gone, and the next heartbeat may be half a second away.
  for (const std::uint64_t incarnation : request.lost) {
    if (const auto lost = incarnations_.find(incarnation); lost != incarnations_.end()) {
      send(lost->second, Heartbeat{});
    }
  }
  if (state.team.request(from, request)) {
    auto& causes = state.regrouping.causes;
    auto cause = std::ranges::find(causes, request.loss, &Regrouping::Cause::loss);
    if (cause == causes.end()) {
      cause = causes.insert(cause, {.loss = request.loss});
    }
    cause->ranks.push_back(state.team.member(from).id.rank);
    state.regrouping.epoch = request.epoch;
  }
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
    state.regrouping = {};
    log_(LogLevel::info, "team \"{}\" goes on with {} workers", name, decision->members.size());
    std::erase_if(failures_, [&](const Failure& failure) {
      return failure.team == name && failure.status.peer().role == Role::worker;
    });
    deliveries_.push_back({std::move(decision->members), std::move(decision->epoch_members)});
  }
}

}  // namespace pushmesh::control

// The half of SchedulerProtocol that takes nodes from Hello to their roster or refusal.
#include <algorithm>

#include "base/launchers.h"
#include "base/text.h"
#include "cluster/keys.h"
#include "cluster/scheduler_protocol.h"

namespace pushmesh::control {
namespace {

/// Time for the driver to find that a connection is gone. No answer is awaited.
constexpr Duration roll_call_time = std::chrono::milliseconds(2);

constexpr const char* late_for_node = "the job did not assemble within this node's join_timeout";

std::string missing_in(const std::string& name, const Team& team) {
  const std::string text = team.missing().text;
  return name.empty() ? text : fmt::format("in team \"{}\", {}", name, text);
}

Unassembled unassembled(std::string_view cause, const std::string& name, const Team& team) {
  return {fmt::format("{}: {}", cause, missing_in(name, team)), team.missing().first};
}

std::string of_another_job(const Join& join, const std::string& job_name) {
  return fmt::format(
      "it belongs to the job \"{}\", but this is the scheduler of \"{}\"; give each job a "
      "scheduler "
      "of its own, or all nodes of one job the same job_name",
      join.job_name, job_name);
}

}  // namespace

void SchedulerProtocol::greet(const Connection& from, const Hello& hello) {
  if (hello.version == protocol_version) {
    challenge(from);
    return;
  }
  send(from,
       Refusal{Code::mismatch,
               fmt::format(
                   "the scheduler refused this node: it speaks protocol version {}, but the job "
                   "speaks version {}; install the same release of Pushmesh everywhere",
                   hello.version, protocol_version)});
}

/// The nonce follows from the connection, so one that has not joined costs no state.
void SchedulerProtocol::challenge(const Connection& to) {
  send(to, Challenge{derive(secret_, "nonce", to), id()});
}

std::uint64_t SchedulerProtocol::id() const { return to_id(derive(secret_, "scheduler", "")); }

void SchedulerProtocol::join(const Connection& from, const Join& join, Time now) {
  if (join.nonce != derive(secret_, "nonce", from)) {
    return;
  }
  if (sessions_.contains(from)) {
    if (join.last_call) {
      give_up(from);
    }
    return;
  }
  if (!supersede(join)) {
    return;
  }
  dismiss_leftovers(join.team);
  if (const std::string problem = make_room(join); !problem.empty()) {
    refuse(from, join.member, problem);
    return;
  }
  TeamState& state = teams_.at(join.team);
  if (settings_.host_scheduler && !state.team.takes_newcomers() &&
      state.team.has_vacancy_for(join.member.id) && !join.last_call) {
    return;  // A program that closed its node and opened another is ahead of worker 0, which will
             // too.
  }
  if (state.recovery || state.team.expect_later(join)) {
    state.contenders.insert_or_assign(from, join);
    evict_misfits(state.team);
    if (join.last_call || !abandoned_.ok()) {
      decide(join.team, state);
    }
  } else if (!state.team.assembled() && state.team.objection(join).empty()) {
    slot(from, join);
  } else {
    state.contenders.insert_or_assign(from, join);
    call_roll(state, now);
  }
  if (join.last_call && sessions_.contains(from)) {
    give_up(from);
  }
}

/// A node that dials again has given up its earlier connection, whatever the kernel knows of that.
/// Returns false if `join` is itself the earlier one, and was overtaken.
bool SchedulerProtocol::supersede(const Join& join) {
  const auto placed = incarnations_.find(join.member.incarnation);
  if (placed == incarnations_.end()) {
    return true;
  }
  const Connection connection = placed->second;
  if (sessions_.at(connection).attempt >= join.attempt) {
    return false;
  }
  unreachable(connection);
  return true;
}

std::string SchedulerProtocol::shortage(Size size, std::int32_t teams) const {
  const std::int64_t nodes = size.nodes() * teams;
  if (nodes <= capacity_) {
    return {};
  }
  return fmt::format(
      "the scheduler needs a file descriptor for each of {} nodes, and has {} to spare; "
      "raise its `ulimit -n` by at least {}",
      nodes, capacity_, nodes - capacity_);
}

/// Makes sure that the node's team exists, or says why it cannot. A count of 1 is the default, and
/// so gives way to any other.
std::string SchedulerProtocol::make_room(const Join& join) {
  const auto unused = [](const auto& entry) {
    const TeamState& state = entry.second;
    return state.team.empty() && !state.team.assembled() && state.contenders.empty();
  };
  if (std::ranges::all_of(teams_, unused)) {
    team_count_ = settings_.teams;
    job_name_ = settings_.job_name;
  }
  if (!same_job(join.job_name, job_name_)) {
    return of_another_job(join, job_name_);
  }
  if (join.teams > 1 && team_count_ > 1 && join.teams != team_count_) {
    return fmt::format("it has teams={}, but the job has teams={}", join.teams, team_count_);
  }
  const std::int32_t count = outcome_ ? team_count_ : std::max(team_count_, join.teams);
  if (!teams_.contains(join.team) && std::ssize(teams_) >= count) {
    std::erase_if(teams_, unused);
    if (std::ssize(teams_) >= count) {
      std::string names;
      for (const auto& [name, state] : teams_) {
        append_item(names, '"' + name + '"');
      }
      return fmt::format("it has team=\"{}\", but the job has teams={}, named {}", join.team, count,
                         names);
    }
  }
  team_count_ = count;
  teams_.try_emplace(
      join.team, TeamState{Team({settings_.workers, settings_.servers}, Elasticity::of(settings_),
                                settings_.host_scheduler)});
  return {};
}

void SchedulerProtocol::slot(const Connection& from, const Join& join) {
  TeamState& state = teams_.at(join.team);
  if (!abandoned_.ok() && !state.team.assembled()) {
    send(from, Unassembled::of(abandoned_));
    return;
  }
  if (const std::string problem = shortage(join.size, team_count_); !problem.empty()) {
    refuse(from, join.member, problem, Code::unavailable);
    return;
  }
  state.contenders.erase(from);
  open_session(from, join);
  if (state.team.assembled()) {
    admit(state, from, join);
    return;
  }
  state.team.add(from, join);
  log_(LogLevel::info, "{} joined", to_string(join.member));
  evict_misfits(state.team);
}

void SchedulerProtocol::open_session(const Connection& from, const Join& join) {
  if (join.job_name.size() > job_name_.size()) {
    job_name_ = join.job_name;
  }
  sessions_[from] = {join.team, join.attempt, awake_};
  incarnations_[join.member.incarnation] = from;
  most_nodes_ = std::max({most_nodes_, join.size.nodes() * team_count_, std::ssize(sessions_)});
}

void SchedulerProtocol::evict_misfits(Team& team) {
  for (const auto& [connection, reason] : team.misfits()) {
    if (team.fits_later(connection)) {
      team.note_elasticity_of(connection);
      challenge(connection);  // It asks again, and is then a newcomer.
    } else {
      refuse(connection, team.member(connection), reason);
    }
    unseat(connection);
  }
}

/// Newcomers that waited for a restarted scheduler look like the founders of a job. They must not
/// start a second one before the members of the first have dialled.
Time SchedulerProtocol::earliest_assembly(const Team& team) const {
  return members_due_ > last_run_ && team.takes_newcomers() ? members_due_ : Time::min();
}

/// A node that died since the last heartbeat should neither be put in a roster nor keep its
/// replacement from its rank, so both decisions follow a send to everyone.
void SchedulerProtocol::call_roll(TeamState& state, Time now) {
  if (state.roll_call_ends == never) {
    if (!state.team.assembled() || state.team.takes_newcomers()) {
      deliveries_.push_back({state.team.connections(), Heartbeat{}});
    }
    state.roll_call_ends = now + roll_call_time;
  }
}

void SchedulerProtocol::decide(const std::string& name, TeamState& state) {
  state.roll_call_ends = never;
  hear_contenders(name, state);
  evict_misfits(state.team);
  if (state.team.complete() && state.team.misfits().empty() &&
      last_run_ >= earliest_assembly(state.team)) {
    Roster roster = state.team.assemble(to_id(derive(secret_, "job", name)));
    log_(LogLevel::info, "team \"{}\" assembled with workers={} and servers={}", name,
         roster.founders(), roster.founding_servers());
    deliveries_.push_back({state.team.connections(), std::move(roster)});
    if (state.team.service()) {
      await_workers(state.team);
    }
    hear_contenders(name, state);
  }
}

void SchedulerProtocol::hear_contenders(const std::string& name, TeamState& state) {
  for (const auto& [connection, join] : std::exchange(state.contenders, {})) {
    if (!supersede(join)) {
      continue;
    }
    if (!same_job(join.job_name, job_name_)) {
      refuse(connection, join.member, of_another_job(join, job_name_));
    } else if (!state.recovery && !state.team.expect_later(join)) {
      const std::string problem = state.team.objection(join);
      problem.empty() ? slot(connection, join) : refuse(connection, join.member, problem);
    } else if (!state.recovery && !abandoned_.ok()) {
      send(connection, Unassembled::of(abandoned_));
    } else if (!join.last_call || state.team.complete()) {
      state.contenders.emplace(connection, join);
    } else if (state.recovery) {
      send(connection, Refusal{Code::peer_lost,
                               "this node's join_timeout passed while the scheduler was "
                               "learning the running job from its members"});
    } else {
      send(connection, unassembled(late_for_node, name, state.team));
    }
  }
}

void SchedulerProtocol::refuse(const Connection& to, const Member& member,
                               const std::string& reason, Code code) {
  std::string story = fmt::format("the scheduler refused {}: {}", to_string(member), reason);
  log_(LogLevel::warning, "{}", story);
  send(to, Refusal{code, std::move(story)});
}

void SchedulerProtocol::give_up(const Connection& connection) {
  const std::string name = sessions_.at(connection).team;
  Team& team = teams_.at(name).team;
  if (team.complete()) {
    members_due_ = Time::min();  // It has all its nodes, so it is not failed.
    decide(name, teams_.at(name));
  }
  if (!team.assembled() && sessions_.contains(connection)) {
    send(connection, unassembled(late_for_node, name, team));
    team.excuse(connection);
    unseat(connection);
  }
}

/// Refuses all nodes that still wait, and returns what is missing after `cause`.
Status SchedulerProtocol::abandon_assembly(const std::string& cause) {
  std::string missing;
  NodeId first;
  members_due_ = Time::min();
  for (auto& [name, state] : teams_) {
    decide(name, state);
    if (!state.team.assembled()) {
      Unassembled news = unassembled(cause, name, state.team);
      append_item(missing, missing_in(name, state.team), "; ");
      first = news.missing;
      std::vector<Connection> waiting = state.team.connections();
      for (const Connection& connection : waiting) {
        unseat(connection);
      }
      for (const auto& [connection, join] : std::exchange(state.contenders, {})) {
        waiting.push_back(connection);
      }
      deliveries_.push_back({std::move(waiting), std::move(news)});
    }
  }
  if (const auto absent = team_count_ - std::ssize(teams_); absent > 0) {
    append_item(missing,
                team_count_ == 1
                    ? Team({settings_.workers, settings_.servers}).missing().text
                    : fmt::format("nobody came of {} of the {} teams", absent, team_count_),
                "; ");
  }
  abandoned_ = {Code::peer_lost, fmt::format("{}: {}", cause, missing),
                team_count_ == 1 ? first : NodeId{}};
  return abandoned_;
}

}  // namespace pushmesh::control

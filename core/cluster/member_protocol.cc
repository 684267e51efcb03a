#include "cluster/member_protocol.h"

#include <algorithm>

namespace pushmesh::control {
namespace {

/// How long a scheduler has to say who is missing, and to confirm a goodbye.
constexpr Duration last_call_time = std::chrono::seconds(1);
constexpr Duration leave_time = std::chrono::milliseconds(500);

/// Several of the scheduler's heartbeats, whatever its own peer_timeout.
constexpr Duration shortest_silence = std::chrono::seconds(2);

}  // namespace

Status silent_scheduler(std::string_view how, std::string_view address, Duration join_timeout) {
  return {Code::peer_lost,
          fmt::format("the scheduler {} at {} within the join_timeout of {} s; check that it runs, "
                      "and that this host can reach that address",
                      how, address, to_seconds(join_timeout)),
          {Role::scheduler, 0}};
}

MemberProtocol::MemberProtocol(const Settings& settings, Member self,
                               SchedulerClient::Events events, Time now)
    : scheduler_(settings.scheduler),
      join_timeout_(settings.join_timeout),
      peer_timeout_(settings.peer_timeout),
      events_(std::move(events)),
      join_{.member = std::move(self),
            .team = settings.team,
            .teams = settings.teams,
            .size = {settings.workers, settings.servers},
            .elasticity = Elasticity::of(settings),
            .job_name = settings.job_name},
      deadline_(after(now, settings.join_timeout)) {
  // The scheduler would drop it as junk, and the node would wait for its time-out. The nonce is
  // still zeros, which encode shorter.
  const std::string bytes = encode(join_);
  if (bytes.size() + (2 * sizeof(Digest)) > max_node_message || !decode(bytes)) {
    fail(Code::invalid_argument,
         "{} cannot join: its role, rank, job size or addresses are out of range",
         to_string(join_.member));
  }
}

void MemberProtocol::dial() {
  ++join_.attempt;
  answered_ = false;
  messages_ = {Hello{protocol_version}};
}

void MemberProtocol::disconnected() {
  answered_ = false;
  // A member never dials again: whoever listens there next belongs to another job.
  if (phase_ != Phase::joining) {
    lose_scheduler("has gone");
  }
}

void MemberProtocol::receive(Message message) {
  heard_ = true;
  if (std::holds_alternative<Heartbeat>(message) && !finished()) {
    messages_.emplace_back(Heartbeat{});
  } else if (phase_ == Phase::joining) {
    if (const auto* const challenge = std::get_if<Challenge>(&message)) {
      answered_ = ever_answered_ = true;
      join_.nonce = challenge->nonce;
      scheduler_id_ = challenge->scheduler_id;
      messages_.emplace_back(join_);
    } else if (const auto* const refusal = std::get_if<Refusal>(&message)) {
      abort({refusal->code, refusal->reason});
    } else if (auto* const roster = std::get_if<Roster>(&message)) {
      accept(std::move(*roster));
    }
  } else if (std::holds_alternative<Farewell>(message)) {
    lose_scheduler("was closed");
  } else if (phase_ == Phase::member) {
    follow(message);
  }
}

void MemberProtocol::follow(const Message& message) {
  if (const auto* const departures = std::get_if<Departures>(&message)) {
    report(*departures);
  } else if (const auto* const news = std::get_if<Regrouping>(&message)) {
    report(*news);
  } else if (const auto* const arrival = std::get_if<Arrival>(&message)) {
    const Member& member = arrival->member;
    if (is_peer(member.id) && member.placement.local_rank < size_.of(member.id.role)) {
      events_.arrived(member);
    }
  } else if (const auto* const epoch_members = std::get_if<EpochMembers>(&message)) {
    if (epoch_members->ranks.back() < size_.workers &&
        std::ranges::binary_search(epoch_members->ranks, join_.member.id.rank)) {
      deadline_ = never;
      events_.regrouped(*epoch_members);
    }
  } else if (const auto* const refusal = std::get_if<Refusal>(&message)) {
    abort({refusal->code, refusal->reason, {Role::scheduler, 0}});
  } else if (std::holds_alternative<Challenge>(message)) {
    // It takes this node for a stranger, and will tell it of no more departures.
    abort({Code::peer_lost, given_up_for_silence, {Role::scheduler, 0}});
  }
}

/// The scheduler's silence matters only to a member that is waiting for it.
void MemberProtocol::regroup(const Regroup& request, Time now) {
  if (phase_ == Phase::member) {
    messages_.emplace_back(request);
    deadline_ = after(now, std::max(peer_timeout_, shortest_silence));
  }
}

void MemberProtocol::tick(Time now) {
  if (std::exchange(heard_, false) && phase_ == Phase::member && deadline_ != never) {
    deadline_ = after(now, std::max(peer_timeout_, shortest_silence));
  }
  if (now < deadline_) {
    return;
  }
  if (phase_ != Phase::joining) {
    lose_scheduler("has stopped answering");
    return;
  }
  if (answered_ && !join_.last_call) {
    join_.last_call = true;
    messages_.emplace_back(join_);
    deadline_ = now + last_call_time;
    return;
  }
  abort(silent_scheduler(ever_answered_ ? "stopped answering" : "never answered", scheduler_,
                         join_timeout_));
}

void MemberProtocol::leave(Time now, NodeId culprit) {
  if (!answered_) {
    finish();
  } else if (phase_ == Phase::joining || phase_ == Phase::member) {
    phase_ = Phase::leaving;
    deadline_ = now + leave_time;
    messages_.emplace_back(Leave{culprit});
  }
}

void MemberProtocol::abort(const Status& why) {
  const Phase before = phase_;
  finish();
  if (before == Phase::joining) {
    events_.failed(why);
  } else if (before == Phase::member) {
    events_.cut_off(why);
  }
}

void MemberProtocol::lose_scheduler(std::string_view how) {
  abort({Code::peer_lost,
         fmt::format("the scheduler at {} {}, and membership cannot change without it", scheduler_,
                     how),
         {Role::scheduler, 0}});
}

void MemberProtocol::accept(Roster roster) {
  const auto self =
      std::ranges::find(roster.members, join_.member.incarnation, &Member::incarnation);
  if (self != roster.members.end()) {
    const NodeId id = join_.member.id = self->id;
    phase_ = Phase::member;
    deadline_ = never;
    size_ = {roster.workers, roster.servers};
    events_.assembled(std::move(roster), id);
  }
}

void MemberProtocol::report(const Departures& departures) {
  for (const auto& [id, loss, culprit] : departures.members) {
    if (is_peer(id)) {
      events_.departed(id, !loss.empty() ? Status(Code::peer_lost, loss, id)
                           : is_peer(culprit) && culprit != id
                               ? Status(Code::peer_lost, "", culprit)
                               : Status());
    }
  }
}

void MemberProtocol::report(const Regrouping& news) {
  if (!events_.regrouping) {
    return;
  }
  for (const auto& [loss, ranks] : news.causes) {
    const bool known = is_member(loss.culprit) || loss.culprit == NodeId{Role::scheduler, 0};
    const Status why = loss.text.empty()
                           ? Status()
                           : Status(Code::peer_lost, loss.text, known ? loss.culprit : NodeId{});
    for (const std::int32_t rank : ranks) {
      if (is_peer({Role::worker, rank})) {
        events_.regrouping(rank, news.epoch, why);
      }
    }
  }
}

bool MemberProtocol::is_member(NodeId id) const {
  return (id.role == Role::worker || id.role == Role::server) && id.rank >= 0 &&
         id.rank < size_.of(id.role);
}

bool MemberProtocol::is_peer(NodeId id) const { return is_member(id) && id != join_.member.id; }

void MemberProtocol::finish() {
  phase_ = Phase::finished;
  deadline_ = never;
}

}  // namespace pushmesh::control

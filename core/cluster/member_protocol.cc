#include "cluster/member_protocol.h"

#include <algorithm>

namespace pushmesh::control {
namespace {

/// How long a scheduler has to say who is missing, and to confirm a goodbye.
constexpr Duration last_call_time = std::chrono::seconds(1);
constexpr Duration leave_time = std::chrono::milliseconds(500);

/// Several of the scheduler's heartbeats, whatever its own peer_timeout.
constexpr Duration shortest_silence = std::chrono::seconds(2);

/// It leaves room for the sets of ranks in a Resume.
constexpr std::size_t max_join = max_node_message - (5 * max_nodes / 8) - 1024;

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
      patience_(std::max(settings.peer_timeout, shortest_silence)),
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
  if (bytes.size() + (2 * sizeof(Digest)) > max_join || !decode(bytes)) {
    fail(Code::invalid_argument,
         "{} cannot join: its role, rank, job size or addresses are out of range",
         to_string(join_.member));
  }
}

void MemberProtocol::dial() {
  ++join_.attempt;
  answered_ = dismissed_ = false;
  messages_ = {Hello{protocol_version}};
}

void MemberProtocol::disconnected() {
  answered_ = false;
  if (phase_ != Phase::joining) {
    lose_scheduler("has gone", false);
  }
}

void MemberProtocol::dial_failed(const Status& why) {
  if (phase_ == Phase::joining || why.code() == Code::mismatch) {
    abort(why);
  } else {
    disconnected();
  }
}

void MemberProtocol::receive(Message message) {
  heard_ = true;
  if (std::holds_alternative<Heartbeat>(message) && !finished()) {
    messages_.emplace_back(Heartbeat{});
  } else if (const auto* const challenge = std::get_if<Challenge>(&message)) {
    on_challenge(*challenge);
  } else if (const auto* const refusal = std::get_if<Refusal>(&message)) {
    on_refusal(*refusal);
  } else if (phase_ == Phase::joining) {
    if (auto* const roster = std::get_if<Roster>(&message)) {
      accept(std::move(*roster));
    } else if (const auto* const news = std::get_if<Unassembled>(&message)) {
      abort({Code::peer_lost, news->reason, news->missing});
    }
  } else if (const auto* const farewell = std::get_if<Farewell>(&message)) {
    dismissed_ = true;
    lose_scheduler("was closed", farewell->final);
  } else if (phase_ == Phase::member) {
    follow(message);
  } else if (const auto* const resumed = std::get_if<Resumed>(&message);
             resumed != nullptr && phase_ == Phase::resuming) {
    catch_up(*resumed);
  }
}

/// A scheduler challenges a member that it does not know: it is new, or has given the member up.
void MemberProtocol::on_challenge(const Challenge& challenge) {
  if (phase_ == Phase::leaving || finished()) {
    return;
  }
  answered_ = ever_answered_ = true;
  join_.nonce = challenge.nonce;
  scheduler_id_ = challenge.scheduler_id;
  if (phase_ == Phase::joining) {
    messages_.emplace_back(join_);
  } else {
    phase_ = Phase::resuming;
    deadline_ = never;
    set_contact(Contact::interrupted, absence("has given this node up"));
    messages_.emplace_back(make_resume());
  }
}

/// Where a newcomer may be given its rank, a member that the scheduler has given up cannot stay.
void MemberProtocol::on_refusal(const Refusal& refusal) {
  if (phase_ == Phase::joining) {
    abort({refusal.code, refusal.reason});
  } else if (phase_ != Phase::leaving) {
    abort({Code::peer_lost, refusal.reason, {Role::scheduler, 0}},
          refusal.code == Code::peer_lost && shape_.elastic ? Contact::expelled : Contact::ended);
  }
}

void MemberProtocol::follow(const Message& message) {
  if (const auto* const departures = std::get_if<Departures>(&message)) {
    report(*departures);
  } else if (const auto* const news = std::get_if<Regrouping>(&message)) {
    report(*news);
  } else if (const auto* const arrival = std::get_if<Arrival>(&message)) {
    report(arrival->member);
  } else if (const auto* const epoch_members = std::get_if<EpochMembers>(&message)) {
    report(*epoch_members, arrivals_);
  }
}

void MemberProtocol::regroup(const Regroup& request) {
  request_ = request;
  if (phase_ == Phase::member) {
    messages_.emplace_back(request);
  }
}

void MemberProtocol::tick(Time now) {
  if (phase_ == Phase::member) {
    watch_silence(now);
  } else if (now < deadline_) {
    return;
  } else if (phase_ == Phase::leaving) {
    finish();
  } else if (answered_ && !join_.last_call) {
    join_.last_call = true;
    messages_.emplace_back(join_);
    deadline_ = now + last_call_time;
  } else {
    abort(silent_scheduler(ever_answered_ ? "stopped answering" : "never answered", scheduler_,
                           join_timeout_));
  }
}

/// The connection is kept, since a scheduler that is only paused would take its end for a death.
/// But only a send shows that the host at its other end has been started again.
void MemberProtocol::watch_silence(Time now) {
  if (std::exchange(heard_, false)) {
    heard_at_ = now;
    set_contact(Contact::kept, {});
  } else if (now < deadline_) {
    return;
  } else {
    // Time for which this process was itself stopped is not held against the scheduler.
    heard_at_ += now - deadline_;
    messages_.emplace_back(Heartbeat{});
    if (now - heard_at_ >= patience_) {
      set_contact(Contact::interrupted, absence("has stopped answering"));
    }
  }
  deadline_ = now + shortest_silence;
}

void MemberProtocol::leave(Time now, NodeId culprit) {
  if (!answered_) {
    finish();
  } else if (phase_ < Phase::leaving) {
    phase_ = Phase::leaving;
    deadline_ = now + leave_time;
    messages_.emplace_back(Leave{culprit});
  }
}

void MemberProtocol::abort(const Status& why, Contact contact) {
  const Phase before = phase_;
  finish();
  if (before == Phase::joining) {
    events_.failed(why);
  } else if (before < Phase::leaving) {
    set_contact(contact, why);
  }
}

/// Whoever listens where worker 0 had its scheduler belongs to another job.
void MemberProtocol::lose_scheduler(std::string_view how, bool final) {
  if (final || shape_.hosted || phase_ >= Phase::leaving) {
    abort(absence(how));
  } else {
    phase_ = Phase::resuming;
    deadline_ = never;
    set_contact(Contact::interrupted, absence(how));
  }
}

Status MemberProtocol::absence(std::string_view how) const {
  return {Code::peer_lost,
          fmt::format("the scheduler at {} {}, and membership cannot change without it", scheduler_,
                      how),
          {Role::scheduler, 0}};
}

void MemberProtocol::set_contact(Contact contact, const Status& why) {
  if (std::exchange(contact_, contact) != contact) {
    events_.contact_changed(contact, why);
  }
}

void MemberProtocol::accept(Roster roster) {
  const auto self =
      std::ranges::find(roster.members, join_.member.incarnation, &Member::incarnation);
  if (self == roster.members.end()) {
    return;
  }
  join_.member = *self;
  phase_ = Phase::member;
  for (const Member& member : roster.members) {
    holders_.push_back(member.vacant ? 0 : member.incarnation);
    arrivals_ = std::max(arrivals_, member.arrival);
  }
  std::vector<Member> members = std::exchange(roster.members, {});
  shape_ = roster;
  roster.members = std::move(members);
  if (join_.member.id.role == Role::worker && !join_.member.newcomer()) {
    epoch_ = {.epoch = first_epoch_ = roster.epoch, .ranks = std::vector(roster.founders(), true)};
    epoch_.ranks.resize(roster.workers);
  }
  events_.assembled(std::move(roster), join_.member.id);
}

Resume MemberProtocol::make_resume() const {
  Resume resume{.join = join_,
                .roster = shape_,
                .arrivals = arrivals_,
                .lost = std::vector<bool>(holders_.size()),
                .epoch = epoch_,
                .first_epoch = first_epoch_};
  for (const std::uint64_t holder : holders_) {
    resume.present.push_back(holder != 0);
  }
  for (const NodeId id : events_.lost ? events_.lost() : std::vector<NodeId>()) {
    if (is_peer(id)) {
      resume.lost[shape_.index_of(id)] = true;
    }
  }
  return resume;
}

/// Reports what it has missed in the order in which it happened, as far as that matters: an epoch
/// comes after the arrivals of its members, and before those of their replacements.
void MemberProtocol::catch_up(const Resumed& resumed) {
  const Roster& roster = resumed.roster;
  if (roster.workers != shape_.workers || roster.servers != shape_.servers) {
    return;
  }
  phase_ = Phase::member;
  set_contact(Contact::kept, {});
  Departures departures;
  std::vector<Member> newcomers;
  for (const Member& member : roster.members) {
    if ((member.vacant ? 0 : member.incarnation) == holders_[roster.index_of(member.id)]) {
      continue;
    }
    departures.members.push_back(
        {member.id, to_string(member.id) + " went while this node had no scheduler"});
    if (!member.vacant) {
      newcomers.push_back(member);
    }
  }
  report(departures);
  std::ranges::sort(newcomers, {}, &Member::arrival);
  const auto later =
      std::ranges::upper_bound(newcomers, resumed.epoch.arrivals, {}, &Member::arrival);
  std::for_each(newcomers.begin(), later, [this](const Member& member) { report(member); });
  if (resumed.epoch.epoch > epoch_.epoch && resumed.epoch.includes(join_.member)) {
    report(resumed.epoch.members(), resumed.epoch.arrivals);
  }
  std::for_each(later, newcomers.end(), [this](const Member& member) { report(member); });
  arrivals_ = std::max(arrivals_, resumed.arrivals);
  if (events_.caught_up) {
    events_.caught_up(arrivals_);
  }
  if (request_) {
    messages_.emplace_back(*request_);
  }
}

void MemberProtocol::report(const Departures& departures) {
  for (const auto& [id, loss, culprit] : departures.members) {
    if (is_peer(id) && std::exchange(holders_[shape_.index_of(id)], 0) != 0) {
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
    const bool known = shape_.has_rank(loss.culprit) || loss.culprit == NodeId{Role::scheduler, 0};
    const Status why = loss.text.empty()
                           ? Status()
                           : Status(Code::peer_lost, loss.text, known ? loss.culprit : NodeId{},
                                    shape_.has_rank(loss.witness) ? loss.witness : NodeId{});
    for (const std::int32_t rank : ranks) {
      if (is_peer({Role::worker, rank})) {
        events_.regrouping(rank, news.epoch, why);
      }
    }
  }
}

void MemberProtocol::report(const Member& newcomer) {
  if (is_peer(newcomer.id) && shape_.has_rank({newcomer.id.role, newcomer.placement.local_rank})) {
    holders_[shape_.index_of(newcomer.id)] = newcomer.incarnation;
    arrivals_ = std::max(arrivals_, newcomer.arrival);
    events_.arrived(newcomer);
  }
}

void MemberProtocol::report(const EpochMembers& epoch_members, std::uint32_t arrivals) {
  if (epoch_members.ranks.back() < shape_.workers &&
      std::ranges::binary_search(epoch_members.ranks, join_.member.id.rank)) {
    epoch_ = EpochRecord::of(epoch_members, shape_.workers, arrivals);
    first_epoch_ = std::min(first_epoch_, epoch_.epoch);
    request_.reset();
    events_.regrouped(epoch_members);
  }
}

bool MemberProtocol::is_peer(NodeId id) const {
  return shape_.has_rank(id) && id != join_.member.id;
}

void MemberProtocol::finish() {
  phase_ = Phase::finished;
  deadline_ = never;
}

}  // namespace pushmesh::control

#include "ops/collective/collectives.h"

#include <algorithm>

#include "base/threads.h"
#include "engine/prepared.h"
#include "ops/collective/judge.h"

namespace pushmesh::collective {
namespace {

/// A worker's cores are its application's. A server leaves some to the network stack.
int summing_threads(Role role) {
  return role == Role::server ? std::clamp(usable_cores() / 2, 1, 8) : 1;
}

/// Tickets count up, and wrap.
bool issued_after(Ticket first, Ticket second) {
  return static_cast<std::int32_t>(first - second) > 0;
}

}  // namespace

Collectives::Collectives(Mesh& mesh, Epochs::Ask ask)
    : mesh_(mesh),
      company_(mesh),
      epochs_(mesh, *this, company_, std::move(ask)),
      workshop_{mesh, company_, Admission(mesh.settings().sum_window),
                Crew(summing_threads(mesh.self().role), mesh.settings().cores)},
      home_(mesh, *this, company_) {
  mesh.serve(Service::collective, *this);
}

void Collectives::check_startable(const Group* group) const {
  mesh_.check_open();
  epochs_.check_settled();
  if (group != nullptr && company_.everyone()->size() != mesh_.roster().workers) {
    for (const std::int32_t rank : group->ranks) {
      if (!company_.includes(rank)) {
        fail(Code::invalid_argument,
             "the group has worker {}, which is not among the members since the last regroup()",
             rank);
      }
    }
  }
  if (jobs_.size() >= max_pending) {
    fail(Code::invalid_argument,
         "{} collectives, sends and recvs are pending already; wait for one", max_pending);
  }
}

template <typename Op>
class Collectives::Arguments final : public Prepared {
 public:
  Arguments(Collectives& collectives, Op& job, const Call& call, const Submission& submission)
      : Prepared(submission), collectives_(collectives), job_(job), call_(call) {
    if (call.input != nullptr) {
      call_.input = keep({call.input, 1});
    }
    if (call.output != nullptr) {
      call_.output = call.output == call.input ? call_.input : keep({call.output, 1});
    }
    call_.splits = keep_splits(call.splits);
  }

 private:
  void launch(bool /*changed*/) override {
    collectives_.check_startable(call_.group.get());
    job_.check(call_, submission());
    job_.submit(submission());
    collectives_.launch(job_);
  }

  Collectives& collectives_;
  Op& job_;
  Call call_;
};

template <typename Op>
Job& Collectives::submit(std::unique_ptr<Op> job, const Call& call, const Submission& submission) {
  job->check(call, submission);
  job->submit(submission);
  return launch(*job.release());
}

template <typename Op>
Job& Collectives::prepare(std::unique_ptr<Op> job, const Call& call, const Submission& submission) {
  job->check(call, submission);
  job->set_aside();
  job->prepared = std::make_unique<Arguments<Op>>(*this, *job, call, submission);
  return *job.release();
}

Job& Collectives::submit(const Call& call, const Submission& submission) {
  check_startable(call.group.get());
  return call.kind >= Kind::send ? submit(spare_letters_.take(*this), call, submission)
                                 : submit(spare_collectives_.take(*this), call, submission);
}

Job& Collectives::prepare(const Call& call, const Submission& submission) {
  check_startable(call.group.get());
  return call.kind >= Kind::send ? prepare(spare_letters_.take(*this), call, submission)
                                 : prepare(spare_collectives_.take(*this), call, submission);
}

Job& Collectives::launch(Job& job) {
  if (loading_.empty() && job.loaded()) {
    job.shielded([&] { job.launch(); });
  } else if (!job.shielded([&] { loading_.push_back(&job); })) {
    job.launch();  // To end it. Its place in the order no longer matters.
  }
  return job;
}

void Collectives::launch_loaded() {
  while (!loading_.empty() && loading_.front()->loaded()) {
    Job& job = *loading_.front();
    loading_.pop_front();
    job.shielded([&] { job.launch(); });
  }
}

void Collectives::clear_way_for(const Job& job) {
  for (Job* earlier : loading_) {
    if (earlier == &job) {
      return;
    }
    earlier->cancel(
        Code::cancelled,
        fmt::format("its CUDA stream held up a later {}, which had been given up", job.title()));
  }
}

std::uint64_t Collectives::next_stamp(const Group& group, Kind kind) {
  if (std::exchange(group.epoch, company_.epoch()) != company_.epoch()) {
    group.calls = 0;
  }
  if (kind == Kind::join) {
    return std::exchange(group.calls, 0);
  }
  ++group.calls;
  return ++stamp_;
}

void Collectives::describe_host(Description& description) {
  if (host_ < 0) {
    host_ = mesh_.self().rank;
    for (const std::int32_t rank : everyone()->ranks) {
      host_ = company_.worker(rank).capabilities().same_host ? std::min(host_, rank) : host_;
    }
    // A lost server is passed over only once the application has said that it expects losses.
    const bool forgiving = mesh_.roster().elastic || company_.epoch() > 1;
    barred_servers_.clear();
    for (std::int32_t rank = 0; rank < mesh_.roster().servers; ++rank) {
      const Channel& server = mesh_.channel({Role::server, rank});
      if (server.capabilities().same_host || (forgiving && server.gone())) {
        barred_servers_.push_back(rank);
      }
    }
  }
  description.host = host_;
  description.barred_servers = barred_servers_;
}

Job* Collectives::find(Ticket ticket) {
  Job* const* job = jobs_.find(ticket);
  return job == nullptr ? nullptr : *job;
}

Collective* Collectives::find_waiting(Ticket ticket) {
  Job* job = find(ticket);
  return job != nullptr && job->waiting() ? job->as_collective() : nullptr;
}

void Collectives::on_message(Channel& from, std::uint8_t type, Reader& body) {
  const auto message = static_cast<Message>(type);
  const bool from_worker = from.id().role == Role::worker;
  const bool between_workers = from_worker && mesh_.self().role == Role::worker;
  if (between_workers && !epochs_.admits(from, message, body)) {
    return;
  }
  if (message == Message::grant) {
    const Grant grant = read_grant(from, body);
    if (Job* job = find(grant.ours)) {
      job->on_grant(grant);
    } else {
      refuse(grant);
    }
  } else if (message == Message::loan || message == Message::returned) {
    const Grant loan = read_grant(from, body);
    if (Job* job = find(loan.ours); job != nullptr && job->involves(from, loan.theirs)) {
      job->on_loan(message, loan);
    }
  } else if (message == Message::abort) {
    on_abort(from, read_abort(body));
  } else if (between_workers) {
    on_worker_message(from, message, body);
  } else if (from_worker && message == Message::summon) {
    on_summons(body);
  } else {
    fail_malformed("a collective's message is out of place");
  }
}

void Collectives::on_worker_message(Channel& from, Message type, Reader& body) {
  switch (type) {
    case Message::announce:
      return home_.on_announce(from, body);
    case Message::agreed:
      return on_relayed_agreement(from, body);
    case Message::post:
      return mailbox_.on_post(from, body);
    case Message::done:
      if (Job* job = find(read_ticket(body)); job != nullptr && job->waiting()) {
        job->on_done(from, body.sized());
      }
      return;
    case Message::report:
      if (Collective* job = find_waiting(read_ticket(body))) {
        job->on_report(body.text());
      }
      return;
    default:
      fail_malformed("a worker was sent a server's message");
  }
}

void Collectives::on_agreed(const Group& group, const Descriptions& calls) {
  if (group.has_one_home()) {
    if (const Status trouble = attempt([&] { relay(group, calls); }); !trouble.ok()) {
      return refuse_round(group, calls, trouble);
    }
  }
  if (Collective* own = find_waiting(calls[group.index_of(mesh_.self().rank)].ticket)) {
    own->on_agreed(calls);
  }
}

/// Some members may have had the agreement, and wait for this one's part.
void Collectives::refuse_round(const Group& group, const Descriptions& calls,
                               const Status& trouble) {
  const Status cause(Code::remote_error,
                     fmt::format("{} could not pass it on: {}",
                                 to_string(mesh_.member(mesh_.self())), trouble.message()),
                     mesh_.self());
  for (int member = 1; member < group.size(); ++member) {
    if (calls[member].present()) {
      send_abort(company_.worker(group.ranks[member]),
                 {calls[0].ticket, calls[member].ticket, 0, cause});
    }
  }
  if (Job* own = find(calls[0].ticket)) {
    own->fail(trouble);
  }
}

void Collectives::relay(const Group& group, const Descriptions& calls) {
  const Description& first = calls[first_present(calls)];
  if (first.carried) {
    reduced_.resize(first.payload.size());
    reduce_carried(calls, reduced_.data(), workshop_.terms);
  }
  const std::size_t bound = max_varint_size + group.bound() + bound_of(calls);
  for (int member = 1; member < group.size(); ++member) {
    Channel& to = company_.worker(group.ranks[member]);
    const Ticket ticket = calls[member].ticket;
    if (ticket != 0 && first.carried) {
      send_note(to, Message::done, ticket, reduced_);
    } else if (ticket != 0) {
      to.send_soon(Service::collective, Message::agreed, bound, [&](Writer& out) {
        out.varint(ticket);
        group.write_ranks(out);
        write_descriptions(out, calls);
      });
    }
  }
}

void Collectives::on_relayed_agreement(Channel& from, Reader& body) {
  const Ticket ticket = read_ticket(body);
  const auto group = Group::read(body, 1, mesh_.roster().workers);
  read_descriptions(body, group->size(), relayed_);
  if (Collective* job = find_waiting(ticket)) {
    if (job->group().ranks != group->ranks || from.id().rank != group->ranks[0] ||
        !job->is_described_in(relayed_) || !judge(*group, relayed_).ok()) {
      fail_malformed("an agreement is not for its call");
    }
    job->on_agreed(relayed_);
    return;
  }
  // It was given up after the home had decided, and the others are about to wait for it.
  for (int member = 0; member < group->size(); ++member) {
    const NodeId peer{Role::worker, group->ranks[member]};
    if (relayed_[member].present() && peer != mesh_.self()) {
      send_abort(company_.channel(peer), {ticket, relayed_[member].ticket, 0, given_up(ticket)});
    }
  }
}

void Collectives::on_refused(const Group& group, std::int32_t rank, Ticket ticket,
                             const Status& cause) {
  if (rank != mesh_.self().rank) {
    if (group.has_one_home()) {
      send_abort(company_.worker(rank), {0, ticket, 0, cause});
    }
  } else if (Job* job = find(ticket)) {
    job->fail(cause);
  }
}

void Collectives::summon_servers(const Agreement& agreement, const Plan& plan) {
  for (const Plan::Party& party : plan.parties) {
    if (party.node.role == Role::server) {
      mesh_.channel(party.node)
          .send_soon(Service::collective, Message::summon,
                     max_varint_size + agreement.group.bound() + bound_of(agreement.calls),
                     [&](Writer& out) {
                       out.varint(company_.last_arrival());
                       agreement.group.write_ranks(out);
                       write_descriptions(out, agreement.calls);
                     });
    }
  }
}

/// A worker may be ready, and have called, a moment before this side has its link.
void Collectives::on_room(Channel& /*peer*/) {
  if (fully_linked_ || mesh_.self().role != Role::server) {
    return;
  }
  fully_linked_ = std::ranges::all_of(mesh_.roster().members, [&](const Member& member) {
    return member.id.role != Role::worker || mesh_.channel(member.id).linked() ||
           mesh_.channel(member.id).gone();
  });
  for (const auto& message : std::exchange(early_summonses_, {})) {
    Reader body(message);
    on_summons(body);
  }
}

void Collectives::on_summons(Reader& body) {
  if (!fully_linked_) {
    const Bytes message = body.raw(body.left());
    early_summonses_.emplace_back(message.begin(), message.end());
    return;
  }
  const std::uint64_t last_arrival = body.varint();
  const auto group = Group::read(body, 1, mesh_.roster().workers);
  read_descriptions(body, group->size(), relayed_);
  if (!judge(*group, relayed_).ok()) {
    fail_malformed("a server was summoned to calls that disagree");
  }
  if (mesh_.closed()) {
    return;  // The workers will see it leave.
  }
  for (int member = 0; member < group->size(); ++member) {
    if (relayed_[member].present() &&
        mesh_.member({Role::worker, group->ranks[member]}).arrival > last_arrival) {
      return;  // A party has been replaced since, and the others will see that it is gone.
    }
  }
  if (idle_shares_.empty()) {
    if (idle_shares_.capacity() <= shares_.size()) {
      idle_shares_.reserve(2 * shares_.size() + 1);
    }
    take_back(*shares_.emplace_back(std::make_unique<Share>(*this)));
  }
  Share& share = *idle_shares_.back();
  idle_shares_.pop_back();
  share.start({*group, relayed_, mesh_.roster().servers});
}

void Share::on_discharged() noexcept { collectives_.take_back(*this); }

void Collectives::note_abort(Ticket ticket, const Status& cause) {
  if (cause.code() == Code::peer_lost) {
    auto& [latest, loss] = losses_[ticket % losses_.size()];
    if (loss.ok() || !issued_after(latest, ticket)) {
      latest = ticket;
      loss = cause;
    }
  }
}

Status Collectives::given_up(Ticket ticket) const {
  // If a later job has taken the place, its loss will do: one loss fails many jobs at once.
  if (const auto& [latest, loss] = losses_[ticket % losses_.size()];
      !loss.ok() && !issued_after(ticket, latest)) {
    return loss;
  }
  return {Code::remote_error, to_string(mesh_.member(mesh_.self())) + " has given it up",
          mesh_.self()};
}

void Collectives::refuse(const Grant& grant) {
  send_abort(*grant.from, {grant.ours, grant.theirs, 0, given_up(grant.ours)});
}

void Collectives::on_abort(Channel& from, const Abort& abort) {
  if (abort.sender != 0 && from.id().role == Role::worker &&
      (home_.poison(from.id().rank, abort.sender, abort.cause) ||
       mailbox_.drop(from, abort.sender))) {
    return;
  }
  if (abort.receiver != 0) {
    if (Job* job = find(abort.receiver)) {
      job->on_abort(from, abort);
    }
    return;
  }
  if (const Execution* execution = workshop_.running.find(from.id(), abort.sender)) {
    find(execution->ticket())->on_abort(from, abort);
  }
}

void Collectives::on_departure(Channel& peer) {
  try {
    const auto [role, rank] = peer.id();
    if (role == Role::worker && company_.includes(rank) && &company_.worker(rank) == &peer) {
      mailbox_.drop_all(peer);
      on_absence(rank);
    } else if (role == Role::server && mesh_.roster().elastic) {
      host_ = -1;
    }
    for (Job* job : jobs_.values()) {
      job->on_departure(peer);
    }
    on_room(peer);
  } catch (const std::bad_alloc&) {
    // Some members may have had a verdict or an abort, and the others would wait for theirs.
    try {
      mesh_.sever_all("this node left its job when it ran out of memory");
    } catch (const std::bad_alloc&) {
      mesh_.sever_all("out of memory");  // Short enough to need none.
    }
    throw;
  }
}

void Collectives::on_absence(std::int32_t rank) {
  company_.note_absence(rank);
  home_.on_absence(rank);
  for (Job* job : jobs_.values()) {
    job->on_absence(company_.worker(rank));
  }
}

void Collectives::on_arrival(Channel& peer) {
  if (peer.id().role == Role::worker) {
    epochs_.on_arrival(peer.id().rank);
  } else {
    host_ = -1;
  }
}

void Collectives::end_epoch() {
  const Status cause = company_.own_excuse();
  for (Job* job : jobs_.values()) {
    job->fail(cause);
  }
  mailbox_.refuse_all(cause);
}

void Collectives::on_epoch(const Lineup& /*lineup*/) {
  home_.clear();
  host_ = -1;
  stamp_ = 0;
}

void Collectives::on_tick() {
  home_.on_tick();
  if (idle()) {
    constexpr std::size_t few = 4;
    shares_.resize(std::min(shares_.size(), few));
    idle_shares_.clear();
    for (const auto& share : shares_) {
      take_back(*share);
    }
  }
}

}  // namespace pushmesh::collective

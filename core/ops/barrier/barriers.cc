#include "ops/barrier/barriers.h"

#include <algorithm>
#include <memory>

namespace pushmesh {
namespace {

constexpr std::array scopes{Scope::workers, Scope::servers, Scope::all};

/// Bounds what a member can make its coordinator remember.
constexpr std::size_t max_pending = 4096;

bool includes(Scope scope, Role role) {
  return scope == Scope::all || (scope == Scope::workers) == (role == Role::worker);
}

}  // namespace

class Barriers::Entry final : public Operation {
 public:
  Entry(Barriers& barriers, Scope scope, const Submission& submission)
      : Operation(barriers.context_, "barrier"), barriers_(barriers), scope_(scope) {
    begin(submission);
  }

  [[nodiscard]] Scope scope() const { return scope_; }
  [[nodiscard]] Ticket ticket() const { return ticket_; }
  void set_awaited(std::string members) { awaited_ = std::move(members); }

  void end(const Status& outcome) {
    if (!outcome.ok()) {
      note_failure(outcome);
    }
    barriers_.entries_.erase(ticket_);
    finish();
  }

  [[nodiscard]] std::string awaited() const override {
    if (context().self() == state().coordinator) {
      return to_string(barriers_.missing(scope_));
    }
    return awaited_.empty() ? "the other members" : awaited_;
  }

  [[nodiscard]] std::vector<NodeId> awaited_nodes() const override {
    const NodeId coordinator = state().coordinator;
    return context().self() == coordinator ? barriers_.missing(scope_) : std::vector{coordinator};
  }

  void recycle() noexcept override { delete this; }

  void arrive_unless_gated() {
    ticket_ = barriers_.entries_.insert(this);
    if (!gated()) {
      proceed();
    }
  }

 private:
  [[nodiscard]] Gathering& state() const { return barriers_.gathering(scope_); }

  void proceed() override {
    if (state().passes > 0) {
      --state().passes;
      end({});
    } else if (!state().broken.ok()) {
      end(state().broken);
    } else {
      arrived_ = true;
      barriers_.post(state().coordinator, {Type::arrive, scope_, state().epoch, ticket_});
    }
  }

  void abort() override {
    if (arrived_) {
      barriers_.post(state().coordinator, {Type::withdraw, scope_, state().epoch, ticket_});
    }
    end({});
  }

  Barriers& barriers_;
  Scope scope_;
  Ticket ticket_ = 0;
  bool arrived_ = false;
  std::string awaited_;
};

Barriers::Barriers(Context& context) : context_(context) {
  const Roster& roster = context.roster();
  if (!context.member(context.self()).newcomer()) {
    for (const Scope scope : scopes) {
      Gathering& state = gathering(scope);
      state.epoch = roster.epoch;
      state.coordinator = coordinator_of(scope);
      for (const Member& member : roster.members) {
        if (includes(scope, member.id.role) &&
            (member.id.role == Role::server || member.id.rank < roster.founders())) {
          state.members.push_back(member.id);
        }
      }
    }
  }
  context.serve(Service::barrier, *this);
}

Operation& Barriers::enter(Scope scope, const Submission& submission) {
  context_.check_open();
  if (!includes(scope, context_.self().role)) {
    fail(Code::invalid_argument, "a {} cannot enter a barrier of {}",
         role_name(context_.self().role), scope == Scope::workers ? "workers" : "servers");
  }
  if (gathering(scope).members.empty()) {
    fail(Code::invalid_argument, "a barrier with servers is only for nodes that started the job");
  }
  if (entries_.size() >= max_pending) {
    fail(Code::invalid_argument, "{} barriers are pending already; wait for one", max_pending);
  }
  Entry& entry = *std::make_unique<Entry>(*this, scope, submission).release();
  entry.shielded([&] { entry.arrive_unless_gated(); });
  return entry;
}

std::vector<NodeId> Barriers::missing(Scope scope) {
  const Gathering& state = gathering(scope);
  std::vector<NodeId> members = state.members;
  std::erase_if(members, [&](NodeId member) { return state.arrived.contains(member); });
  return members;
}

void Barriers::post(NodeId to, const Note& note) {
  if (to != context_.self()) {
    context_.peer(to).send(Service::barrier, note.type, 6 * max_varint_size + note.text.size(),
                           [&](Writer& out) {
                             out.varint(static_cast<std::uint8_t>(note.scope));
                             out.varint(note.epoch);
                             out.fixed(note.ticket);
                             out.varint(static_cast<std::uint8_t>(note.culprit.role));
                             out.fixed(note.culprit.rank);
                             out.sized(as_bytes(note.text));
                           });
  } else if (note.type <= Type::withdraw) {
    handle_at_coordinator(to, note);
  } else {
    handle_at_member(note);
  }
}

void Barriers::on_message(Peer& from, std::uint8_t type, Reader& body) {
  const Note note{
      static_cast<Type>(type),
      static_cast<Scope>(body.varint(PUSHMESH_SCOPE_ALL)),
      static_cast<std::uint32_t>(body.varint(UINT32_MAX)),
      body.fixed<Ticket>(),
      {static_cast<Role>(body.varint(PUSHMESH_ROLE_SERVER)), body.fixed<std::int32_t>()},
      std::string(body.text())};
  if (note.scope < Scope::workers || note.type > Type::report ||
      !includes(note.scope, from.id().role) || !includes(note.scope, context_.self().role)) {
    fail_malformed("a barrier message is out of place");
  }
  route(from.id(), note);
}

void Barriers::route(NodeId from, const Note& note) {
  const Gathering& state = gathering(note.scope);
  const bool for_coordinator = note.type <= Type::withdraw;
  if (note.scope == Scope::workers && note.epoch < state.epoch) {
    if (note.type == Type::arrive) {
      post(from, {Type::refuse, note.scope, note.epoch, note.ticket, regrouping_.peer(),
                  regrouping_.message()});
    }
  } else if (note.scope == Scope::workers && note.epoch > state.epoch && for_coordinator) {
    if (note.type == Type::withdraw) {
      std::erase_if(early_, [&](const auto& early) {
        return early.first == from && early.second.ticket == note.ticket;
      });
    } else if (early_.size() < max_pending * static_cast<std::size_t>(context_.roster().workers)) {
      early_.emplace_back(from, Note{note.type, note.scope, note.epoch, note.ticket});
    } else {
      fail_malformed("too many barriers are pending");
    }
  } else if (note.epoch != state.epoch ||
             state.coordinator != (for_coordinator ? context_.self() : from) ||
             !std::ranges::binary_search(state.members, from)) {
    fail_malformed("a barrier message is out of place");
  } else if (for_coordinator) {
    handle_at_coordinator(from, note);
  } else {
    handle_at_member(note);
  }
}

void Barriers::handle_at_coordinator(NodeId from, const Note& note) {
  Gathering& state = gathering(note.scope);
  if (state.arrived.empty()) {
    state.since = context_.moment();
  }
  std::deque<Ticket>& tickets = state.arrived[from];
  if (context_.journal().timing() && note.type == Type::arrive && tickets.empty()) {
    context_.journal().note_arrival(from, state.since, context_.moment());
  }
  if (note.type == Type::withdraw) {
    std::erase(tickets, note.ticket);
  } else if (tickets.size() < max_pending) {
    tickets.push_back(note.ticket);
  } else {
    fail_malformed("too many barriers are pending");
  }
  if (tickets.empty()) {
    state.arrived.erase(from);
  }
  state.reported = false;
  settle(note.scope);
}

void Barriers::handle_at_member(const Note& note) {
  Entry* const* found = entries_.find(note.ticket);
  if (found == nullptr) {
    if (note.type == Type::release) {
      pass_on(note.scope);
    }
    return;
  }
  Entry& entry = **found;
  if (note.type == Type::report) {
    entry.set_awaited(note.text);
  } else {
    entry.end(note.type == Type::release ? Status()
                                         : Status(Code::peer_lost, note.text, note.culprit));
  }
}

/// Gives the release of a withdrawn entry to the next one, which keeps this member in step.
void Barriers::pass_on(Scope scope) {
  Entry* next = nullptr;
  for (Entry* entry : entries_.values()) {
    if (entry->scope() == scope && (next == nullptr || entry->ticket() < next->ticket())) {
      next = entry;
    }
  }
  Gathering& state = gathering(scope);
  if (next == nullptr) {
    ++state.passes;
    return;
  }
  post(state.coordinator, {Type::withdraw, scope, state.epoch, next->ticket()});
  next->end({});
}

void Barriers::settle(Scope scope) {
  Gathering& state = gathering(scope);
  const Status& broken = state.broken;
  while (broken.ok() ? state.arrived.size() == state.members.size() : !state.arrived.empty()) {
    for (auto member = state.arrived.begin(); member != state.arrived.end();) {
      auto& [id, tickets] = *member;
      post(id, {broken.ok() ? Type::release : Type::refuse, scope, state.epoch, tickets.front(),
                broken.peer(), broken.message()});
      tickets.pop_front();
      member = tickets.empty() ? state.arrived.erase(member) : std::next(member);
    }
    state.since = context_.moment();
  }
}

/// Only the coordinator fails a barrier for another member's sake: that member may have been
/// released.
void Barriers::break_up(Scope scope, const Status& why) {
  if (Gathering& state = gathering(scope); state.coordinator == context_.self()) {
    state.broken = state.broken.ok() ? why : state.broken;
    settle(scope);
  }
}

void Barriers::end_entries(Scope scope, const Status& why) {
  for (Entry* entry : entries_.values()) {
    if (entry->scope() == scope) {
      entry->end(why);
    }
  }
}

void Barriers::on_regrouping(const Status& why) {
  regrouping_ = why;
  break_up(Scope::workers, why);
  break_up(Scope::all, why);
}

void Barriers::on_epoch(const EpochMembers& epoch_members) {
  end_entries(Scope::workers, regrouping_);
  Gathering& state = gathering(Scope::workers);
  state = {.epoch = epoch_members.epoch,
           .coordinator = {Role::worker, epoch_members.ranks.front()}};
  for (const std::int32_t rank : epoch_members.ranks) {
    state.members.push_back({Role::worker, rank});
  }
  for (const NodeId member : state.members) {
    if (member != context_.self() && state.broken.ok() &&
        (state.coordinator == context_.self() || state.coordinator == member)) {
      state.broken = context_.peer(member).close_status();
    }
  }
  for (const auto& early : std::exchange(early_, {})) {
    if (const Status fault = attempt([&] { route(early.first, early.second); }); !fault.ok()) {
      context_.peer(early.first).disconnect(fault.message());
    }
  }
}

void Barriers::on_departure(Peer& peer) {
  std::erase_if(early_, [&](const auto& early) { return early.first == peer.id(); });
  for (const Scope scope : scopes) {
    Gathering& state = gathering(scope);
    if (state.coordinator == peer.id() && state.broken.ok()) {
      end_entries(scope, peer.close_status());
      state.broken = peer.close_status();
    } else if (std::ranges::binary_search(state.members, peer.id())) {
      break_up(scope, peer.close_status());
    }
  }
}

void Barriers::on_tick() {
  for (const Scope scope : scopes) {
    Gathering& state = gathering(scope);
    if (!state.arrived.empty() && !std::exchange(state.reported, true)) {
      const std::string absent = to_string(missing(scope));
      for (const auto& [id, tickets] : state.arrived) {
        post(id, {Type::report, scope, state.epoch, tickets.front(), {}, absent});
      }
    }
  }
}

}  // namespace pushmesh

#include "ops/store/router.h"

#include <algorithm>
#include <utility>

namespace pushmesh::store {

Router::Router(Rpc& rpc, Listener& listener)
    : rpc_(rpc),
      listener_(listener),
      routes_(rpc.parts()),
      cohort_(std::make_shared<Cohort>(Cohort::founders(rpc.context().roster().founders()))),
      next_change_(rpc.worker_id(rpc.context().self().rank).first_change()) {
  for (std::int32_t part = 0; part < rpc.parts(); ++part) {
    routes_[part].primary = &rpc.server(part);
    routes_[part].doubtful = rpc.arrival(rpc.context().self()) != 0;
  }
}

bool Router::ready() {
  bool known = true;
  for (std::int32_t part = 0; part < rpc_.parts(); ++part) {
    if (routes_[part].doubtful && !routes_[part].search) {
      search(part);
    }
    known = known && !routes_[part].search;
  }
  return known;
}

Status Router::loss() const {
  const auto lost =
      std::ranges::find_if(routes_, [](const Route& each) { return !each.loss.ok(); });
  return lost == routes_.end() ? Status() : lost->loss;
}

void Router::doubt_losses() {
  for (Route& route : routes_) {
    route.doubtful = route.doubtful || !route.loss.ok();
  }
}

Peer& Router::backup(std::int32_t part) const {
  return rpc_.server(rpc_.other_holder(part, primary(part).id().rank));
}

std::vector<NodeId> Router::awaited() const {
  std::vector<NodeId> servers;
  for (const Route& route : routes_) {
    if (route.search) {
      for (const std::int32_t server : route.search->silent) {
        servers.push_back({Role::server, server});
      }
    }
  }
  return servers;
}

void Router::send(std::int32_t part, Head head, Payload payload, std::int32_t priority, bool kept) {
  Route& route = routes_[part];
  head.change = next_change_;
  try {
    transmit(part, head, payload, priority, *cohort_);
    if (kept) {
      route.kept.push_back({head, std::move(payload), priority, cohort_});
    }
  } catch (const std::exception&) {
    // Other parts may have their shares of a step, so this one must not go on without its own.
    Rpc::give_up(*route.primary, current_failure());
    throw;
  }
}

void Router::post(std::int32_t part, Head head, Bytes payload) {
  head.part = part;
  head.term = term(part).takeovers;
  rpc_.send_or_disconnect(primary(part), head, payload);
}

void Router::transmit(std::int32_t part, Head head, const Payload& payload, std::int32_t priority,
                      const Cohort& cohort) {
  const Route& route = routes_[part];
  if (route.cohort != cohort.id) {
    resume(part, head.change, cohort);
  }
  head.part = part;
  head.term = route.term.takeovers;
  rpc_.send(*route.primary, head, payload, priority);
}

void Router::resume(std::int32_t part, std::uint64_t change, const Cohort& cohort) {
  routes_[part].cohort = cohort.id;
  const std::size_t bound =
      max_varint_size + status_bound(cohort.cause) + cohort.members.size() * worker_id_bound;
  post(part, {.kind = Kind::resume, .change = change}, encode(bound, [&](Writer& out) {
         out.varint(cohort.id);
         write_status(out, cohort.cause);
         for (const WorkerId worker : cohort.members) {
           write_worker_id(out, worker);
         }
       }));
}

void Router::enter(std::shared_ptr<const Cohort> cohort, bool has_tables) {
  cohort_ = std::move(cohort);
  for (std::int32_t part = 0; part < rpc_.parts(); ++part) {
    if (has_tables || primary(part).linked()) {
      resume(part, next_change_, *cohort_);
    }
  }
  if (has_tables) {
    std::ignore = ready();
  }
}

void Router::on_delivery(Peer& from, Message message) {
  const Head& head = message.head;
  Route& route = routes_[head.part];
  const bool notice = head.kind == Kind::restored || head.kind == Kind::dropped;
  const bool current = &from == route.primary && head.term == route.term.takeovers;
  if (head.kind == Kind::standing) {
    on_standing(from, head);
  } else if (head.kind == Kind::moved) {
    route.doubtful = true;
    std::ignore = ready();
  } else if (head.kind == Kind::alone) {
    if (current) {
      on_alone(from, head);
    }
  } else if (current ? route.fencing != nullptr : notice) {
    // What is kept must reach a new primary before its notice is acknowledged.
    const std::int32_t part = head.part;
    route.held.push_back({&from, std::move(message)});
    if (!route.search) {
      search(part);
    }
  } else if (current) {
    pass_on(from, message);
  }
}

void Router::pass_on(Peer& from, const Message& message) {
  const Head& head = message.head;
  Route& route = routes_[head.part];
  if (head.kind == Kind::restored || head.kind == Kind::dropped) {
    listener_.on_notice(from, message);
    return;
  }
  if (&from != route.primary || head.term != route.term.takeovers || !route.loss.ok()) {
    return;
  }
  if (head.kind == Kind::reply) {
    const auto answered =
        std::ranges::find(route.kept, head.id, [](const Kept& each) { return each.head.id; });
    if (answered != route.kept.end()) {
      route.kept.erase(answered);
    }
  }
  listener_.on_answer(head.part, message);
}

// If only the link between the two servers is cut, the backup does not know that it is behind.
void Router::on_alone(const Peer& from, const Head& head) {
  Peer& other = rpc_.server(rpc_.other_holder(head.part, from.id().rank));
  if (!other.gone() && rpc_.arrival(other.id()) == head.change) {
    routes_[head.part].fencing = &other;
    search(head.part);
  }
}

void Router::search(std::int32_t part, bool forced) {
  Route& route = routes_[part];
  route.doubtful = false;
  route.search = Search{.id = ++searches_, .forced = forced};
  for (const std::int32_t rank : rpc_.holders(part)) {
    Peer& server = rpc_.server(rank);
    if (server.gone()) {
      continue;
    }
    const Peer& other = rpc_.server(rpc_.other_holder(part, rank));
    const Member& holder = rpc_.context().members().member(other.id());
    Head probe{.id = searches_, .kind = Kind::probe, .part = part};
    probe.change = holder.vacant ? rpc_.arrival(rpc_.context().self())
                                 : holder.arrival + (other.gone() || forced ? 1 : 0);
    if (route.fencing == &server) {
      probe.kind = Kind::fence;
      probe.term = route.term.takeovers;
    }
    route.search->silent.push_back(rank);
    rpc_.send_or_disconnect(server, probe, {});
  }
  if (route.search->silent.empty()) {
    conclude(part);
  }
}

void Router::on_standing(const Peer& from, const Head& head) {
  std::optional<Search>& search = routes_[head.part].search;
  if (!search || search->id != head.id || std::erase(search->silent, from.id().rank) == 0) {
    return;
  }
  if (head.applied != 0 && (search->best == nullptr || head.term > search->term.takeovers)) {
    search->best = &rpc_.server(from.id().rank);
    search->term = {static_cast<std::uint32_t>(head.change), head.term};
  }
  if (search->silent.empty()) {
    conclude(head.part);
    listener_.on_located();
  }
}

void Router::conclude(std::int32_t part) {
  Route& route = routes_[part];
  const Search found = *std::exchange(route.search, std::nullopt);
  const auto lives = [&](std::int32_t rank) { return !rpc_.server(rank).gone(); };
  if (route.doubtful) {
    return search(part);
  }
  if (found.best == nullptr && !found.forced && std::ranges::all_of(rpc_.holders(part), lives)) {
    return search(part, true);
  }
  route.fencing = nullptr;
  // A primary that was cut off may not know that it has been succeeded.
  const bool outdated =
      found.term.origin == route.term.origin && found.term.takeovers < route.term.takeovers;
  if (found.best == nullptr || outdated) {
    give_up(part);
  } else if (found.best != route.primary || found.term != route.term || !route.loss.ok()) {
    follow(part, *found.best, found.term);
  }
  for (const auto& [from, message] : std::exchange(route.held, {})) {
    pass_on(*from, message);
  }
}

void Router::follow(std::int32_t part, Peer& primary, Term term) {
  Route& route = routes_[part];
  const PeerRef former = std::exchange(route.primary, &primary);
  route.term = term;
  route.loss = {};
  route.cohort = 0;
  const Status resent = attempt([&] {
    for (const Kept& request : route.kept) {
      transmit(part, request.head, request.payload, request.priority, *request.cohort);
    }
    resume(part, next_change_, *cohort_);
  });
  if (!resent.ok()) {
    Rpc::give_up(primary, resent);
  }
  listener_.on_new_primary(part);
  listener_.on_interrupted(
      part, {Code::peer_lost,
             former->name() + " has given up its rows, since a worker lost its link to it",
             former->id()});
}

void Router::give_up(std::int32_t part) {
  Route& route = routes_[part];
  route.loss = {Code::peer_lost,
                fmt::format("no server has an up-to-date copy of the rows of server {}", part),
                {Role::server, part}};
  for (const std::int32_t rank : rpc_.holders(part)) {
    if (rpc_.server(rank).gone()) {
      route.loss = rpc_.server(rank).close_status();
      break;
    }
  }
  route.kept.clear();
  const Status why = route.loss;
  listener_.on_interrupted(part, why);
  listener_.on_unreachable(part, why);
}

void Router::on_gone(const Peer& server, bool in_use) {
  const std::vector<std::int32_t> parts = rpc_.parts_of(server.id().rank);
  for (const std::int32_t part : parts) {
    if (Route& route = routes_[part]; route.primary == &server) {
      route.doubtful = true;
      route.fencing = nullptr;
      std::erase_if(route.held, [&](const Held& each) { return each.from == &server; });
    }
  }
  for (const std::int32_t part : parts) {
    const Route& route = routes_[part];
    if (route.primary == &server) {
      listener_.on_interrupted(part, server.close_status());
    }
    // A worker that is not using the store need not link to the backup.
    if (route.search || (route.doubtful && (in_use || !route.kept.empty()))) {
      search(part);
    }
  }
  listener_.on_located();
}

void Router::on_newcomer(const Peer& server) {
  for (const std::int32_t part : rpc_.parts_of(server.id().rank)) {
    Route& route = routes_[part];
    route.doubtful = route.doubtful || route.search || !route.loss.ok();
  }
}

}  // namespace pushmesh::store

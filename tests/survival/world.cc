#include "survival/world.h"

#include <algorithm>

namespace pushmesh {

World::World(std::uint32_t seed, Settings settings, std::int32_t small)
    : settings_(std::move(settings)), small_(small), control_(seed), network_(seed) {
  control_.start_scheduler(settings_);
}

World::~World() {
  for (Process& process : processes_) {
    kill(process);
  }
}

World::Process& World::start(Role role) {
  Process& process = processes_.emplace_back();
  process.member = &control_.start(role, settings_);
  process.member->listener = {
      .assembled = [this, &process](const Roster& roster,
                                    NodeId self) { assemble(process, roster, self); },
      .departed =
          [&process](NodeId id, const Status& why) {
            tell(process, [&process, id, why] { process.actor->context.note_departure(id, why); });
          },
      .arrived = [&process](const Member& member) { welcome(process, member); },
      .regrouped =
          [&process](const EpochMembers& epoch_members) {
            tell(process, [&process, epoch_members] {
              process.actor->collectives->epochs().on_epoch_members(epoch_members);
            });
          },
      .contact_changed =
          [&process](Contact contact, const Status& why) {
            tell(process,
                 [&process, contact, why] { process.actor->context.note_contact(contact, why); });
          },
      .regrouping =
          [&process](std::int32_t rank, std::uint32_t epoch, const Status& loss) {
            tell(process, [&process, rank, epoch, loss] {
              process.actor->collectives->epochs().on_regrouping(rank, epoch, loss);
            });
          },
      .lost = [&process] { return process.actor->context.members().departed(); },
      .caught_up =
          [&process](std::uint32_t arrivals) {
            tell(process,
                 [&process, arrivals] { process.actor->context.note_caught_up(arrivals); });
          }};
  return process;
}

void World::assemble(Process& process, const Roster& roster, NodeId self) {
  process.actor = std::make_unique<Actor>(
      settings_, roster, self, [this] { return control_.now(); },
      [this, &process](const control::Regroup& request) {
        control_.regroup(*process.member, request);
      });
  Context& context = process.actor->context;
  context.set_expulsion_handler([&process] { process.expelled = true; });
  context.set_dialer([this, &process](const Member& member) {
    dials_.push_back({{&process, find(member)}, after(control_.now(), settings_.peer_timeout)});
  });
  process.initial_peers = initial_peers(roster, self, small_);
  for (const NodeId id : process.initial_peers) {
    if (dials_first(context.members().member(self), id)) {
      context.peer(id).connect();
    }
  }
}

void World::tell(Process& process, std::function<void()> event) {
  if (process.news.empty()) {
    event();
  } else {
    process.news.emplace_back([event = std::move(event)] {
      event();
      return true;
    });
  }
}

void World::welcome(Process& process, const Member& newcomer) {
  process.news.emplace_back(
      [&process, newcomer] { return process.actor->context.admit(newcomer); });
}

void World::kill(Process& process) {
  if (!std::exchange(process.dead, true)) {
    control_.kill(*process.member);
    if (process.actor) {
      Team::kill(*process.actor);
    }
  }
}

void World::freeze(Process& process, bool frozen) {
  process.actor->frozen = frozen;
  control_.stop(*process.member, frozen);
}

World::Process* World::find(const Member& member) {
  const auto found = std::ranges::find_if(processes_, [&](const Process& process) {
    return process.member->incarnation == member.incarnation;
  });
  return found == processes_.end() ? nullptr : &*found;
}

bool World::knows(const Process& process, const Process& other) {
  return process.actor && other.member->roster &&
         process.actor->context.members().member(other.member->id).incarnation ==
             other.member->incarnation;
}

bool World::call(Dial& dial) {
  auto [from, to] = dial.ends;
  Context& context = from->actor->context;
  const auto& members = context.roster().members;
  const auto target = std::ranges::find(members, to->member->incarnation, &Member::incarnation);
  if (from->dead || target == members.end() || !context.peer(target->id).awaits_link()) {
    return true;
  }
  const bool crossed = std::ranges::any_of(dials_, [&](const Dial& other) {
    return other.answered && other.ends[0] == dial.ends[1] && other.ends[1] == dial.ends[0];
  });
  if (from->actor->frozen || crossed) {
    return false;
  }
  if (to->dead) {
    context.fail_dial(target->id, {Code::unavailable, "the connection was refused"});
    return true;
  }
  if (knows(*to, *from) && !to->actor->frozen) {
    std::tie(dial.links[0], dial.links[1]) = network_.connect();
    dial.answered = true;
  } else if (control_.now() >= dial.deadline) {
    context.fail_dial(target->id, {Code::timeout, "no answer in time"});
    return true;
  }
  return false;
}

bool World::attach(Dial& dial) {
  const std::size_t end = draw(2);
  const Process& process = *dial.ends[end];
  const Process& other = *dial.ends[1 - end];
  if (process.dead || !knows(process, other)) {
    dial.links[end].reset();
  } else if (dial.links[end] && !process.actor->frozen) {
    process.actor->context.attach(other.member->id, std::move(dial.links[end]));
  }
  return !dial.links[0] && !dial.links[1];
}

void World::step(Duration time) {
  for (Process& process : processes_) {
    if (process.dead || !process.actor || process.actor->frozen || draw(4) == 0) {
      continue;
    }
    Context& context = process.actor->context;
    const Member& self = context.members().member(context.self());
    process.ready = process.ready || std::ranges::all_of(process.initial_peers, [&](NodeId id) {
                      const Peer& peer = context.peer(id);
                      return peer.gone() || (self.newcomer() ? peer.greeted() : peer.linked()) ||
                             context.members().member(id).arrival > self.arrival;
                    });
    if (!process.news.empty() && draw(8) == 0) {
      while (!process.news.empty() && process.news.front()()) {
        process.news.pop_front();
      }
    }
    if (std::exchange(process.expelled, false)) {
      control_.kill(*process.member);
    }
    context.poll();
    context.run_timers();
  }
  for (auto dial = dials_.begin(); dial != dials_.end();) {
    const bool over = draw(4) != 0 && (dial->answered ? attach(*dial) : call(*dial));
    dial = over ? dials_.erase(dial) : std::next(dial);
  }
  for (std::uint32_t moves = draw(400); moves > 0 && network_.step();) {
    --moves;
  }
  control_.run(time);
}

}  // namespace pushmesh

#include "survival/world.h"

#include <algorithm>

#include "node/startup.h"

namespace pushmesh {

World::World(std::uint32_t seed, Settings settings)
    : settings_(std::move(settings)), control_(seed), network_(seed) {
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
      .departed = [&process](
                      NodeId id,
                      const Status& why) { note_departure(process.actor->context, id, why); },
      .arrived = [&process](const Member& member) { process.newcomers.push_back(member); },
      .regrouped =
          [&process](const EpochMembers& epoch_members) {
            process.actor->collectives->epochs().on_epoch_members(epoch_members);
          },
      .cut_off =
          [&process](const Status& why) { process.actor->collectives->epochs().on_cut_off(why); }};
  return process;
}

void World::assemble(Process& process, const Roster& roster, NodeId self) {
  process.actor = std::make_unique<Actor>(
      settings_, roster, self, [this] { return control_.now(); },
      [this, &process](const control::Regroup& request) {
        control_.regroup(*process.member, request);
      });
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

void World::link(Process& process) {
  Context& context = process.actor->context;
  const bool newcomer = context.members().member(context.self()).newcomer();
  process.ready = true;
  for (const Member& member : context.roster().members) {
    const Peer& peer = context.peer(member.id);
    if (!linked_from_start(context.self(), member.id) || peer.gone() || peer.greeted()) {
      continue;
    }
    process.ready = process.ready && !newcomer && peer.linked();
    if (Process* other = find(member); !newcomer && !peer.linked() && other->actor) {
      auto [ours, theirs] = network_.connect();
      context.attach(member.id, std::move(ours));
      other->actor->context.attach(context.self(), std::move(theirs));
    }
  }
}

void World::welcome(Process& process) {
  Context& context = process.actor->context;
  const Member& newcomer = process.newcomers.front();
  const Process& peer = *find(newcomer);
  if (!context.evict(newcomer.id)) {
    return;
  }
  if (!linked_from_start(context.self(), newcomer.id)) {
    context.admit(newcomer, nullptr);
  } else if (peer.dead) {
    context.admit(newcomer, nullptr, {Code::unavailable, "the connection was refused"});
  } else if (peer.actor && !peer.actor->frozen) {
    auto [ours, theirs] = network_.connect();
    Context& other = peer.actor->context;
    if (other.members().member(context.self()).incarnation == process.member->incarnation) {
      other.attach(context.self(), std::move(theirs));
    }
    context.admit(newcomer, std::move(ours));
  } else {
    return;
  }
  process.newcomers.pop_front();
}

void World::step(Duration time) {
  for (Process& process : processes_) {
    if (process.dead || !process.actor || process.actor->frozen || draw(4) == 0) {
      continue;
    }
    if (!process.ready) {
      link(process);
    } else if (!process.newcomers.empty() && draw(8) == 0) {
      welcome(process);
    }
    process.actor->context.poll();
    process.actor->context.run_timers();
  }
  for (std::uint32_t moves = draw(400); moves > 0 && network_.step();) {
    --moves;
  }
  control_.run(time);
}

}  // namespace pushmesh

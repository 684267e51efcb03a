#include "support/team.h"

#include <algorithm>

#include "node/startup.h"
#include "support/opaque_memory.h"

namespace pushmesh {

using namespace std::chrono_literals;

Actor::Actor(const Settings& settings, const Roster& roster, NodeId id, Context::ClockSource clock,
             collective::Epochs::Ask ask)
    : context(settings, Memory(std::make_shared<OpaqueMemory>()), std::move(clock)) {
  context.members().assemble(roster, id);
  collectives = std::make_unique<collective::Collectives>(context, std::move(ask));
  if (id.role == Role::worker) {
    client = std::make_unique<exchange::Client>(context);
  } else {
    server = std::make_unique<exchange::Server>(context);
  }
}

Team::Team(int workers, int servers, const Connect& connect, const Settings& settings)
    : workers_(workers) {
  Roster roster{.job = 1, .epoch = 1, .workers = workers, .servers = servers};
  for (int index = 0; index < workers + servers; ++index) {
    const NodeId id =
        index < workers ? NodeId{Role::worker, index} : NodeId{Role::server, index - workers};
    roster.members.push_back({.id = id, .host = "host", .pid = 100 + index});
  }
  for (const Member& member : roster.members) {
    auto actor = std::make_unique<Actor>(
        settings, roster, member.id, [this] { return now_; }, [](const control::Regroup&) {});
    for (const auto& earlier : actors_) {
      if (linked_from_start(member.id, earlier->context.self())) {
        LinkPair pair = connect(member.id, earlier->context.self());
        actor->context.attach(earlier->context.self(), std::move(pair.first));
        earlier->context.attach(member.id, std::move(pair.second));
        networks_.push_back(std::move(pair.step));
      }
    }
    actors_.push_back(std::move(actor));
  }
}

Team::~Team() {
  for (const auto& actor : actors_) {
    kill(*actor);
  }
  for (exchange::Request* request : requests_) {
    request->server.release(*request);
  }
  for (Operation* operation : operations_) {
    operation->recycle();
  }
}

void Team::kill(Actor& actor) {
  actor.context.end_close();
  while (!actor.context.unlinked()) {
    actor.context.poll();
  }
  actor.context.begin_close();
  while (!actor.context.quiet()) {
    actor.context.poll();
  }
}

void Team::close(Actor& actor) {
  actor.context.begin_close();
  run_until([&] { return actor.context.quiet(); });
  actor.context.say_goodbye();
  run_until([&] { return actor.context.unlinked(); });
}

bool Team::step() {
  bool moved = false;
  for (const auto& actor : actors_) {
    if (!actor->frozen) {
      moved = actor->context.poll() || actor->context.activity().work_pending || moved;
      actor->context.run_timers();
    }
  }
  for (const auto& network : networks_) {
    moved = network() || moved;
  }
  return moved;
}

void Team::run_until(const std::function<bool()>& done) {
  const Time deadline = deadline_in(60s);
  while (!done()) {
    if (!step() && Clock::now() > deadline) {
      fail(Code::timeout, "the team is stuck");
    }
  }
}

void Team::settle() {
  for (int still = 0; still < 20;) {
    still = step() ? 0 : still + 1;
  }
}

void Team::pass(Duration time) {
  for (const Time end = now_ + time; now_ < end;) {
    now_ = std::min<Time>(end, now_ + 250ms);
    settle();
  }
}

exchange::PushPull& Team::push_pull(const Tensors& tensors, const Submission& submission, int from,
                                    int to) {
  const pushmesh_exchange exchange{
      .server = to,
      .push = tensors.push.data(),
      .push_keys = tensors.push_keys.empty() ? nullptr : tensors.push_keys.data(),
      .push_count = tensors.push.size(),
      .pull = tensors.pull.data(),
      .pull_count = tensors.pull.size()};
  return keep(worker(from).client->submit({&exchange, 1}, submission, false));
}

exchange::Request& Team::receive(const exchange::Selection& selection, int at) {
  exchange::Request* request = nullptr;
  run_until([&] { return (request = server(at).server->try_receive(selection)) != nullptr; });
  return keep_request(*request);
}

Operation& Team::respond(exchange::Request& request, const std::vector<Tensor>& tensors,
                         const Submission& submission) {
  return keep(request.server.respond(request, tensors, {}, submission));
}

void Team::release(exchange::Request& request) {
  std::erase(requests_, &request);
  request.server.release(request);
}

const Status& Team::wait(Operation& operation) {
  run_until([&] { return operation.done(); });
  return operation.status();
}

}  // namespace pushmesh

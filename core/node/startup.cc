#include "node/startup.h"

#include <unistd.h>

#include "base/launchers.h"
#include "base/network.h"
#include "base/text.h"
#include "base/threads.h"
#include "cluster/bootstrap.h"
#include "cluster/control_socket.h"
#include "cluster/keys.h"
#include "cluster/locator.h"
#include "cluster/member_protocol.h"
#include "node/initial_links.h"

namespace pushmesh {
namespace {

Identity identity(const Roster& roster, const Member& member) {
  return {roster.job, member.id, member.incarnation};
}

/// Throws what would keep a node from starting here, so that it is not said only after a long wait
/// for the scheduler.
void check_host(Settings settings) {
  control::require_descriptors();
  const std::string host =
      settings.interface.empty() ? "127.0.0.1" : interface_address(settings.interface);
  const bool named_devices =
      !settings.rdma_devices.empty() && normalize(settings.rdma_devices) != "none";
  if (settings.transport == "rdma" || named_devices) {
    settings.log_level = LogLevel::off;
    const Connector trial(settings, host);
  }
}

}  // namespace

Startup::Startup(Engine& engine, Role role, Events events)
    : engine_(engine),
      settings_(engine.context().settings()),
      role_(role),
      events_(std::move(events)) {
  if (settings_.scheduler == posted_through_mpirun) {
    environment_ = process_environment();
  } else if (settings_.host_scheduler) {
    scheduler_ = std::make_unique<Scheduler>(settings_);
  }
  thread_ = start_thread("pushmesh-start", [this] { run(); });
}

Startup::~Startup() { stop(); }

void Startup::stop() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  stop_.raise();
  {
    const Engine::Lock lock(engine_);
    ++engine_.context().activity().events;
  }
  if (thread_.joinable()) {
    thread_.join();
  }
  connector_.reset();
}

void Startup::run() {
  Status outcome;
  try {
    join_job();
  } catch (const std::exception&) {
    outcome = current_failure();
  }
  {
    const Engine::Lock lock(engine_);
    events_.ended(outcome);
    ++engine_.context().activity().events;
  }
  if (outcome.ok() && engine_.context().roster().elastic) {
    welcome_newcomers();
  }
}

void Startup::regroup(const control::Regroup& request) {
  if (scheduler_client_) {
    scheduler_client_->regroup(request);
  } else {
    events_.regrouped({.epoch = request.epoch + 1, .ranks = {0}});
  }
}

void Startup::join_job() {
  Member self{.id = {role_, settings_.rank.value_or(-1)},
              .incarnation = control::random_id(),
              .host = host_name(),
              .pid = getpid()};
  if (settings_.scheduler.empty()) {
    self.id.rank = 0;
    const Engine::Lock lock(engine_);
    engine_.context().members().assemble(
        {.job = control::random_id(), .epoch = 1, .workers = 1, .members = {self}}, self.id);
    events_.assembled();
    return;
  }
  if (settings_.scheduler == posted_through_mpirun) {
    scheduler_ = meet_through_mpirun(environment_, settings_, stop_);
  }
  if (scheduler_) {
    settings_.scheduler = scheduler_->address();
    settings_.beacon = false;
  }
  const Time began = Clock::now();
  open_connector(after(began, settings_.join_timeout));
  self.addresses = connector_->addresses();
  const Verdict verdict = await_verdict(std::move(self), began);
  const Time deadline = deadline_in(settings_.join_timeout);
  link_peers(verdict.roster, verdict.self, deadline);
  await_links(verdict.self, deadline);
  if (exposed_ && !verdict.roster.elastic) {
    connector_->stop_listening();
  }
}

/// Listens only once the scheduler does, or the system might pick that one's port for this node.
void Startup::open_connector(Time deadline) {
  check_host(settings_);
  const auto route = control::find_scheduler(settings_, deadline, stop_);
  if (!route) {
    throw Error(
        control::silent_scheduler("never answered", settings_.scheduler, settings_.join_timeout));
  }
  const std::vector<std::string> hosts = advertised_addresses(settings_, route->source);
  exposed_ = !is_loopback(hosts.front());
  connector_ = std::make_unique<Connector>(settings_, hosts, route->scheduler.host);
}

Startup::Verdict Startup::await_verdict(Member self, Time began) {
  const auto announce = [this](Verdict verdict) {
    const std::scoped_lock lock(mutex_);
    verdict_ = std::move(verdict);
    changed_.notify_all();
  };
  scheduler_client_ = std::make_unique<SchedulerClient>(
      settings_, std::move(self),
      SchedulerClient::Events{
          .assembled =
              [this, announce](Roster roster, NodeId id) {
                {
                  // Here rather than on our own thread, so that it comes before any departure.
                  const Engine::Lock lock(engine_);
                  engine_.context().members().assemble(roster, id);
                  events_.assembled();
                }
                announce({.roster = std::move(roster), .self = id});
              },
          .failed = [announce](Status why) { announce({.status = std::move(why)}); },
          .departed =
              [this](NodeId member, const Status& why) {
                const Engine::Lock lock(engine_);
                engine_.context().note_departure(member, why);
              },
          .arrived =
              [this](Member member) {
                const std::scoped_lock lock(mutex_);
                newcomers_.push_back(std::move(member));
                changed_.notify_all();
              },
          .regrouped =
              [this](const EpochMembers& epoch_members) {
                const Engine::Lock lock(engine_);
                events_.regrouped(epoch_members);
              },
          .cut_off =
              [this](const Status& why) {
                const Engine::Lock lock(engine_);
                engine_.context().members().note_cut_off();
                events_.cut_off(why);
              },
          .asked =
              [this](const monitor::Query& query) {
                const Engine::Lock lock(engine_);
                return engine_.context().report(query);
              },
      },
      began);
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return verdict_ || stopping_; });
  if (!verdict_) {
    fail(Code::closed, "this node was closed before its job had assembled");
  }
  if (!verdict_->status.ok()) {
    throw Error(verdict_->status);
  }
  return std::move(*verdict_);
}

void Startup::link_peers(const Roster& roster, NodeId self, Time deadline) {
  Context& context = engine_.context();
  const Identity own = identity(roster, context.members().member(self));
  connector_->accept(own, [this, &context](const Identity& peer, std::unique_ptr<Link> link) {
    const Engine::Lock lock(engine_);
    if (context.members().is_member(peer.node) && peer.node != context.self() &&
        context.members().member(peer.node).incarnation == peer.incarnation) {
      context.attach(peer.node, std::move(link));
    }
  });
  if (context.members().member(self).newcomer()) {
    return;
  }
  // Each node starts at a different peer, so that no listener has them all at once.
  const std::size_t count = roster.members.size();
  for (std::size_t turn = 0; turn < count; ++turn) {
    const Member& peer = roster.members[(turn + static_cast<std::size_t>(self.rank)) % count];
    if (peer.vacant || !linked_in_small_job(self, peer.id) || !dials_first(self, peer.id)) {
      continue;
    }
    try {
      auto link = connector_->dial(own, identity(roster, peer), peer.addresses, deadline, stop_);
      const Engine::Lock lock(engine_);
      context.attach(peer.id, std::move(link));
    } catch (const Error& error) {
      if (roster.elastic && is_given_up(peer)) {
        continue;
      }
      throw Error({error.status().code(),
                   fmt::format("cannot link to {}: {}", to_string(peer), error.what()), peer.id});
    }
  }
}

/// Whether the scheduler reports, soon enough, that a peer that cannot be reached has gone.
bool Startup::is_given_up(const Member& member) {
  constexpr Duration scheduler_lag = std::chrono::seconds(2);
  const Engine::Lock lock(engine_);
  const Peer& peer = engine_.context().peer(member.id);
  engine_.wait(scheduler_lag, [&] { return peer.gone() || stop_.raised(); });
  return peer.gone();
}

/// A newcomer waits to hear from each peer, so that all know of it before it asks to regroup.
void Startup::await_links(NodeId self, Time deadline) {
  Context& context = engine_.context();
  const auto ready = context.members().member(self).newcomer() ? &Peer::greeted : &Peer::linked;
  std::vector<NodeId> missing;
  const Engine::Lock lock(engine_);
  const Duration left = deadline == never ? forever : std::max(deadline - Clock::now(), Duration{});
  engine_.wait(left, [&] {
    missing.clear();
    for (const Member& peer : context.roster().members) {
      if (linked_in_small_job(self, peer.id) && !(context.peer(peer.id).*ready)() &&
          !context.peer(peer.id).gone()) {
        missing.push_back(peer.id);
      }
    }
    return missing.empty() || stop_.raised();
  });
  if (!missing.empty()) {
    throw Error(
        {Code::peer_lost,
         fmt::format("{} joined the job but did not connect to {} within {:g} s "
                     "(join_timeout); check `interface` and any firewall",
                     to_string(missing), to_string(self), to_seconds(settings_.join_timeout)),
         missing.front()});
  }
}

void Startup::welcome_newcomers() {
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !newcomers_.empty() || stopping_; });
    if (stopping_) {
      return;
    }
    const Member newcomer = std::move(newcomers_.front());
    newcomers_.pop_front();
    lock.unlock();
    if (const Status outcome = attempt([&] { welcome(newcomer); }); !outcome.ok()) {
      engine_.context().log()(LogLevel::error, "cannot admit {}: {}", to_string(newcomer),
                              outcome.message());
    }
  }
}

void Startup::welcome(const Member& newcomer) {
  Context& context = engine_.context();
  const NodeId self = context.self();
  std::unique_ptr<Link> link;
  Status failure;
  if (linked_in_small_job(self, newcomer.id)) {
    failure = attempt([&] {
      link = connector_->dial(identity(context.roster(), context.members().member(self)),
                              identity(context.roster(), newcomer), newcomer.addresses,
                              deadline_in(settings_.peer_timeout), stop_);
    });
  }
  if (!failure.ok() && failure.code() != Code::closed) {
    context.log()(LogLevel::warning, "{} cannot link to the newcomer {}: {}", to_string(self),
                  to_string(newcomer), failure.message());
  }
  const Engine::Lock lock(engine_);
  engine_.wait(forever, [&] { return context.admit(newcomer); });
  if (link) {
    context.attach(newcomer.id, std::move(link));
  } else if (!failure.ok()) {
    context.note_departure(newcomer.id, failure);
  }
}

}  // namespace pushmesh

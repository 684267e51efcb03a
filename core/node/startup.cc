#include "node/startup.h"

#include <unistd.h>

#include <algorithm>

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

/// Whether `peer` is the present holder of a rank other than this node's.
bool holds_rank(const Context& context, const Identity& peer) {
  return context.members().is_member(peer.node) && peer.node != context.self() &&
         context.members().member(peer.node).incarnation == peer.incarnation;
}

Placement placement_of(const Connector& connector) {
  const Cards cards = connector.cards();
  return {.host = connector.host(),
          .card = cards.first,
          .cards = std::max(cards.count, 1),
          .megabits = cards.megabits,
          .card_choices = cards.choices};
}

/// The scheduler counts only the nodes that offer shared memory, so others go by the host's name.
int local_rank_of(const Roster& roster, NodeId id) {
  const Member& self = *std::ranges::find(roster.members, id, &Member::id);
  if (self.placement.host != 0) {
    return self.placement.local_rank;
  }
  return static_cast<int>(std::ranges::count_if(roster.members, [&](const Member& other) {
    return other.id.role == id.role && other.id.rank < id.rank && other.host == self.host;
  }));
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
  {
    const Engine::Lock lock(engine_);
    engine_.context().set_dialer([this](const Member& member) { dial(member); });
  }
  thread_ = start_thread("pushmesh-start", [this] { run(); });
}

Startup::~Startup() {
  stop();
  stop_linking();
  if (scheduler_client_) {
    const Engine::Lock lock(engine_);
    engine_.context().set_expulsion_handler({});
    scheduler_client_->blame(engine_.context().members().first_loss().peer());
  }
}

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
  if (!ready_) {
    stop_linking();  // It has sent nothing that a dial would have to deliver.
  }
}

void Startup::stop_linking() {
  {
    const Engine::Lock lock(engine_);
    engine_.context().stop_dialling();
  }
  if (connector_) {
    connector_->stop(ready_ ? deadline_in(settings_.cancel_timeout) : Time::min());
    connector_.reset();
  }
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
    ready_ = outcome.ok();
    for (const FailedDial& failed : std::exchange(failed_dials_, {})) {
      engine_.context().fail_dial(failed.peer, failed.why);
    }
    events_.ended(outcome);
    ++engine_.context().activity().events;
  }
  if (outcome.ok() && engine_.context().roster().elastic) {
    follow_arrivals();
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
  self.placement = placement_of(*connector_);
  const auto [status, roster, id] = await_verdict(std::move(self), began);
  const std::vector<NodeId> peers = initial_peers(roster, id);
  connector_->set_local_rank(local_rank_of(roster, id));
  accept_links();
  await_links(peers);
  if (exposed_ && !roster.elastic && peers.size() + 1 == roster.members.size()) {
    connector_->stop(Time::min());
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
                in_order([this, member, why] { engine_.context().note_departure(member, why); });
              },
          .arrived = [this](const Member& member) { on_arrival(member); },
          .regrouped =
              [this](const EpochMembers& epoch_members) {
                in_order([this, epoch_members] { events_.regrouped(epoch_members); });
              },
          .contact_changed =
              [this](Contact contact, const Status& why) {
                in_order([this, contact, why] { engine_.context().note_contact(contact, why); });
              },
          .asked =
              [this](const monitor::Query& query) {
                const Engine::Lock lock(engine_);
                return engine_.context().report(query);
              },
          .regrouping =
              [this](std::int32_t rank, std::uint32_t epoch, const Status& loss) {
                in_order([this, rank, epoch, loss] { events_.regrouping(rank, epoch, loss); });
              },
          .lost =
              [this] {
                const Engine::Lock lock(engine_);
                return engine_.context().members().departed();
              },
          .caught_up =
              [this](std::uint32_t arrivals) {
                in_order([this, arrivals] { engine_.context().note_caught_up(arrivals); });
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

void Startup::accept_links() {
  Context& context = engine_.context();
  const Engine::Lock lock(engine_);
  context.set_expulsion_handler([this] { scheduler_client_->hang_up(); });
  connector_->accept(
      identity(context.roster(), context.members().member(context.self())),
      [this, &context](const Identity& peer, std::unique_ptr<Link> link) {
        const Engine::Lock held(engine_);
        if (holds_rank(context, peer)) {
          context.attach(peer.node, std::move(link));
        }
      },
      // A newcomer may dial before the scheduler's word of it has come. One that has been given up
      // gets its link, and sees it break at once.
      [this, &context](const Identity& peer) {
        const Engine::Lock held(engine_);
        return holds_rank(context, peer) && !context.peer(peer.node).linked();
      });
}

void Startup::dial(const Member& member) {
  const Context& context = engine_.context();
  const Member& self = context.members().member(context.self());
  const Identity peer = identity(context.roster(), member);
  const bool assembling = !ready_ && !self.newcomer();
  connector_->start_dial(
      {.peer = peer,
       .addresses = member.addresses,
       .remote = member.placement.host != self.placement.host,
       .deadline = deadline_in(assembling ? settings_.join_timeout : settings_.peer_timeout)},
      [this, peer](const Status& why) {
        const Engine::Lock lock(engine_);
        if (holds_rank(engine_.context(), peer)) {
          on_dial_failure(peer.node, why);
        }
      });
}

void Startup::on_dial_failure(NodeId peer, const Status& why) {
  Context& context = engine_.context();
  if (ready_) {
    context.fail_dial(peer, why);
  } else {
    failed_dials_.push_back(
        {peer, why, deadline_in(context.roster().elastic ? Context::scheduler_lag : Duration{})});
    ++context.activity().events;
  }
}

/// A newcomer waits to hear from each peer, so that these have their links before it regroups.
void Startup::await_links(std::vector<NodeId> missing) {
  Context& context = engine_.context();
  const Engine::Lock lock(engine_);
  const Member self = context.members().member(context.self());
  const auto settled = [&](NodeId id) {
    const Peer& peer = context.peer(id);
    return peer.gone() || (self.newcomer() ? peer.greeted() : peer.linked()) ||
           context.members().member(id).arrival > self.arrival;
  };
  for (const NodeId id : missing) {
    if (dials_first(self, id)) {
      context.peer(id).connect();
    }
  }
  // A little later than the dials', whose failures say more.
  const Time deadline = after(deadline_in(settings_.join_timeout), Context::longest_tick);
  while (true) {
    catch_up();
    std::erase_if(missing, settled);
    if (missing.empty()) {
      return;
    }
    const Time now = Clock::now();
    Time wake = deadline;
    for (const auto& [id, why, fatal_at] : failed_dials_) {
      if (settled(id)) {
        continue;
      }
      if (now >= fatal_at) {
        throw Error({why.code(),
                     fmt::format("cannot link to {}: {}", context.peer(id).name(), why.message()),
                     id});
      }
      wake = std::min(wake, fatal_at);
    }
    if (stop_.raised()) {
      fail(Code::closed, "this node was closed before it had linked to {}", to_string(missing));
    }
    if (now >= deadline) {
      throw Error(
          {Code::peer_lost,
           fmt::format("{} joined the job but did not connect to {} within {:g} s "
                       "(join_timeout); check `interface` and any firewall",
                       to_string(missing), to_string(self.id), to_seconds(settings_.join_timeout)),
           missing.front()});
    }
    engine_.wait(wake == never ? forever : wake - now, [&, seen = context.activity().events] {
      return context.activity().events != seen;
    });
  }
}

void Startup::in_order(std::function<void()> event) {
  const Engine::Lock lock(engine_);
  if (news_.empty()) {
    event();
    return;
  }
  news_.emplace_back([event = std::move(event)] {
    event();
    return true;
  });
}

void Startup::on_arrival(const Member& newcomer) {
  {
    const Engine::Lock lock(engine_);
    news_.emplace_back([&context = engine_.context(), newcomer] {
      return context.closed() || context.admit(newcomer);
    });
    if (catch_up()) {
      return;
    }
  }
  const std::scoped_lock lock(mutex_);
  behind_ = true;
  changed_.notify_all();
}

bool Startup::catch_up() {
  for (; !news_.empty(); news_.pop_front()) {
    bool done = true;
    if (const Status outcome = attempt([&] { done = news_.front()(); }); !outcome.ok()) {
      engine_.context().log()(LogLevel::error, "{} has missed a change of membership: {}",
                              to_string(engine_.context().self()), outcome.message());
    }
    if (!done) {
      return false;
    }
  }
  return true;
}

void Startup::follow_arrivals() {
  while (true) {
    {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return behind_ || stopping_; });
      if (!std::exchange(behind_, false)) {
        return;
      }
    }
    const Engine::Lock lock(engine_);
    engine_.wait(forever, [&] { return catch_up(); });
  }
}

}  // namespace pushmesh

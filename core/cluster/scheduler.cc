#include "cluster/scheduler.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "base/network.h"
#include "base/threads.h"
#include "cluster/advertisement.h"
#include "cluster/control_socket.h"
#include "cluster/job_monitor.h"
#include "cluster/locator.h"
#include "cluster/scheduler_protocol.h"

namespace pushmesh {
namespace {

/// How long close() waits for nodes to read their rosters and hang up.
constexpr Duration flush_time = std::chrono::seconds(1);

/// A flood must not hold up heartbeats.
constexpr Duration receive_time = std::chrono::milliseconds(100);

/// A host that is known by several addresses must answer at each. To listen_at(), any name says so.
std::string listening_host(const Settings& settings) {
  return settings.scheduler_aliases.empty() ? parse_endpoint(settings.scheduler).host
                                            : "any-interface";
}

control::Listener open_listener(const Settings& settings) {
  const HostPort named = parse_endpoint(settings.scheduler);
  HostPort wanted{listening_host(settings), named.port};
  // Nodes can have such an address only from this scheduler, so none will dial another interface.
  if (wanted.host == "0.0.0.0" && wanted.port == 0 && !settings.interface.empty()) {
    wanted.host = interface_address(settings.interface);
  }
  std::optional<control::Listener> listener;
  if (settings.beacon) {
    listener = control::listen_if_free(wanted);
    wanted.port = 0;
  }
  control::Listener result = listener ? std::move(*listener) : control::listen_at(wanted);
  if (!settings.scheduler_aliases.empty()) {
    result.endpoint.host = named.host;
  }
  return result;
}

}  // namespace

struct Scheduler::State {
  State(const Settings& settings, control::Listener listener)
      : address(to_string(listener.endpoint)),
        beacon(settings.beacon
                   ? std::make_unique<control::Beacon>(listening_host(settings), settings.job_name,
                                                       listener.endpoint.port)
                   : nullptr),
        protocol(settings, random_digest(), control::connection_capacity(), Clock::now()),
        job_monitor(settings, protocol, wake),
        channel(std::make_unique<control::ControlSocket>(std::move(listener), settings.token,
                                                         Log(settings.log_level))),
        advertisement(control::advertise(settings, address, protocol.id())) {}

  void run() noexcept {
    try {
      while (!stopping.load()) {
        step(never, &wake);
      }
      beacon.reset();
      drain_timeline();
      receive();
      protocol.close(Clock::now());
      send();
      for (const Time deadline = deadline_in(flush_time);
           !protocol.finished() && Clock::now() < deadline;) {
        step(deadline, nullptr);
      }
    } catch (...) {
      publish(current_failure());
    }
    advertisement.reset();
    beacon.reset();
    job_monitor.close();
    channel.reset();
  }

  void drain_timeline() {
    job_monitor.status_poller().drain(Clock::now());
    send();
    for (const Time deadline = deadline_in(flush_time);
         !job_monitor.status_poller().drained() && Clock::now() < deadline;) {
      step(deadline, nullptr);
    }
  }

  void step(Time deadline, const Signal* interrupt) {
    if (protocol.most_nodes() > provided_for) {
      provided_for = protocol.most_nodes();
      raise_descriptor_limit(provided_for);
    }
    deadline = std::min({deadline, protocol.next_tick(), job_monitor.status_poller().next_tick()});
    channel->wait(unreachable.empty() ? deadline : Time::min(), interrupt);
    wake.clear();
    // A send can fail while the node's goodbye is still unread, so input comes first.
    receive();
    for (const control::Connection& connection : std::exchange(unreachable, {})) {
      protocol.unreachable(connection);
    }
    protocol.tick(Clock::now());
    job_monitor.tick(Clock::now());
    send();
  }

  void receive() {
    for (const Time deadline = deadline_in(receive_time); Clock::now() < deadline;) {
      const auto received = channel->receive();
      if (!received) {
        return;
      }
      if (received->message) {
        job_monitor.status_poller().receive(received->from, *received->message, Clock::now());
        protocol.receive(received->from, *received->message, Clock::now());
      }
    }
  }

  void send() {
    for (const auto& [to, message] : protocol.take_deliveries()) {
      if (std::holds_alternative<Roster>(message) ||
          std::holds_alternative<control::Resumed>(message)) {
        // First, so that the timeline has the nodes' very first operations.
        job_monitor.status_poller().fetch_spans(to, Clock::now());
        send_for_observers();
      }
      channel->send(to, message, unreachable);
    }
    send_for_observers();
    if (const auto& ended = protocol.outcome()) {
      publish(*ended);
    }
  }

  void send_for_observers() {
    for (const auto& [to, message] : job_monitor.status_poller().take_deliveries()) {
      channel->send(to, message, unreachable);
    }
  }

  void publish(const Status& status) {
    const std::scoped_lock lock(mutex);
    if (!outcome) {
      outcome = status;
      changed.notify_all();
    }
  }

  std::string address;
  std::unique_ptr<control::Beacon> beacon;
  Signal wake;
  std::atomic<bool> stopping{false};

  // Only the thread uses these.
  control::SchedulerProtocol protocol;
  control::JobMonitor job_monitor;
  std::unique_ptr<control::ControlSocket> channel;
  Descriptor advertisement;
  std::vector<control::Connection> unreachable;
  std::int64_t provided_for = 0;  ///< The nodes for which the limit on descriptors was last raised.

  std::mutex mutex;
  std::condition_variable changed;
  std::optional<Status> outcome;

  std::once_flag joined;
  std::thread thread;
};

Scheduler::Scheduler(const Settings& settings)
    : state_(std::make_unique<State>(settings, open_listener(settings))) {
  if (settings.token.empty() && !is_loopback(parse_endpoint(settings.scheduler).host)) {
    const Log log(settings.log_level);
    log(LogLevel::warning,
        "this job has no secret token (insecure is set), so anyone who can reach {} can join it",
        address());
  }
  state_->thread = start_thread("pushmesh-sched", [state = state_.get()] { state->run(); });
}

Scheduler::~Scheduler() { close(); }

const std::string& Scheduler::address() const { return state_->address; }

std::optional<Status> Scheduler::wait(Time deadline) {
  std::unique_lock lock(state_->mutex);
  state_->changed.wait_until(lock, deadline, [this] { return state_->outcome.has_value(); });
  return state_->outcome;
}

void Scheduler::close() noexcept {
  std::call_once(state_->joined, [this] {
    state_->stopping.store(true);
    state_->wake.raise();
    state_->thread.join();
  });
}

}  // namespace pushmesh

#include "cluster/scheduler_client.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <thread>

#include "base/network.h"
#include "base/threads.h"
#include "cluster/advertisement.h"
#include "cluster/control_socket.h"
#include "cluster/locator.h"
#include "cluster/member_protocol.h"
#include "cluster/status_poller.h"

namespace pushmesh {
namespace {

/// After this long without an answer the scheduler is looked for again, as it may have moved.
constexpr Duration redial_interval = std::chrono::seconds(5);
constexpr Duration pause_after_hangup = std::chrono::milliseconds(100);

}  // namespace

struct SchedulerClient::State {
  Settings settings;
  Log log;
  decltype(Events::asked) asked;
  control::MemberProtocol protocol;
  std::optional<monitor::Query> timeline;  ///< What the scheduler last asked for its own.
  Signal stop;
  Signal wake;  ///< Raised with `stop`, and for a request.
  std::mutex mutex;
  std::optional<control::Regroup> request;
  NodeId culprit;
  std::atomic<bool> without_goodbye{false};
  std::thread thread;

  void run() noexcept {
    for (std::size_t attempt = 0; !protocol.finished() && !stop.raised(); ++attempt) {
      try {
        if (const auto route =
                control::find_scheduler(settings, protocol.next_tick(), stop, attempt)) {
          converse(route->scheduler);
        } else {
          protocol.tick(Clock::now());
        }
      } catch (...) {
        if (!stop.raised()) {
          const Status why = current_failure();
          log(LogLevel::info, "cannot reach the scheduler: {}", why.message());
          protocol.dial_failed(why);
        }
        if (!protocol.finished()) {
          stop.wait(deadline_in(pause_after_hangup));
        }
      }
    }
  }

  /// One connection, from dialling to its end.
  void converse(const HostPort& address) {
    control::ControlSocket channel(address, settings.token, settings.token_file,
                                   protocol.patience());
    Descriptor advertisement;
    const Time redial = deadline_in(redial_interval);
    bool advertised = false;
    bool leaving = false;
    protocol.dial();
    while (!protocol.finished() && !protocol.dismissed() && !channel.broken() &&
           (protocol.answered() || Clock::now() < redial)) {
      for (const control::Message& message : protocol.take_messages()) {
        channel.send(message);
      }
      channel.wait(std::min(protocol.next_tick(), protocol.answered() ? never : redial), &wake);
      if (wake.raised()) {
        wake.clear();
        const std::scoped_lock lock(mutex);
        if (request) {
          protocol.regroup(*std::exchange(request, std::nullopt));
        }
      }
      if (!leaving && stop.raised()) {
        if (without_goodbye) {
          return;
        }
        leaving = true;
        if (timeline) {
          answer(channel, {.query = *timeline});
        }
        const std::scoped_lock lock(mutex);
        protocol.leave(Clock::now(), culprit);
      }
      receive(channel);
      if (protocol.answered() && !std::exchange(advertised, true)) {
        advertisement = control::advertise(settings, to_string(address), protocol.scheduler_id());
      }
      protocol.tick(Clock::now());
    }
    // A member whose connection was only reset must be back before the scheduler misses it.
    const bool urgent = protocol.in_touch();
    protocol.disconnected();
    if (!protocol.finished() && !urgent) {
      stop.wait(deadline_in(pause_after_hangup));
      protocol.tick(Clock::now());
    }
  }

  void receive(control::ControlSocket& channel) {
    // A flood must not keep the thread from its deadlines, but a broken connection has an end.
    constexpr int batch = 256;
    for (int count = 0; count < batch || channel.broken(); ++count) {
      auto received = channel.receive();
      if (!received) {
        return;
      }
      if (!received->message) {
        continue;
      }
      if (const auto* const roster = std::get_if<Roster>(&*received->message)) {
        raise_descriptor_limit(std::ssize(roster->members) * settings.descriptors_per_link());
      }
      if (const auto* const question = std::get_if<control::Question>(&*received->message)) {
        answer(channel, *question);
      } else {
        protocol.receive(std::move(*received->message));
      }
    }
  }

  void answer(control::ControlSocket& channel, const control::Question& question) {
    const Time received = Clock::now();
    if (question.query.reader == control::timeline_reader) {
      timeline = question.query;
    }
    try {
      const monitor::Report report = asked ? asked(question.query) : monitor::Report{};
      for (control::Answer& part : control::answer(question, received, report)) {
        channel.send(std::move(part));
      }
    } catch (const std::exception& error) {
      log(LogLevel::warning, "cannot answer an observer: {}", error.what());
    }
  }
};

SchedulerClient::SchedulerClient(const Settings& settings, Member self, Events events, Time began)
    : state_(new State{settings,
                       Log(settings.log_level),
                       std::exchange(events.asked, {}),
                       {settings, std::move(self), std::move(events), began}}) {
  state_->thread = start_thread("pushmesh-member", [state = state_.get()] { state->run(); });
}

void SchedulerClient::regroup(const control::Regroup& request) {
  const std::scoped_lock lock(state_->mutex);
  state_->request = request;
  state_->wake.raise();
}

void SchedulerClient::blame(NodeId culprit) {
  const std::scoped_lock lock(state_->mutex);
  state_->culprit = culprit;
}

void SchedulerClient::hang_up() {
  state_->without_goodbye = true;
  state_->stop.raise();
  state_->wake.raise();
}

SchedulerClient::~SchedulerClient() {
  state_->stop.raise();
  state_->wake.raise();
  state_->thread.join();
}

}  // namespace pushmesh

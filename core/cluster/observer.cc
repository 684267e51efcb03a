#include "cluster/observer.h"

#include <thread>

#include "base/launchers.h"
#include "base/network.h"
#include "cluster/control_socket.h"
#include "cluster/keys.h"
#include "cluster/locator.h"
#include "monitor/timeline.h"

namespace pushmesh {
namespace {

/// For each of the scheduler's answers.
constexpr Duration observer_patience = std::chrono::seconds(5);

/// Nodes are asked at least this often, so that they stop timing soon after an observer has gone.
constexpr Duration asking_interval = std::chrono::seconds(2);
constexpr std::uint32_t observer_watch_ms = 5000;

class Observer {
 public:
  explicit Observer(const Settings& settings)
      : address_(settings.scheduler),
        control_socket_(located(settings), settings.token, settings.token_file) {
    control_socket_.send(control::Hello{protocol_version});
    await<control::Challenge>();
    greeted_ = true;
  }

  monitor::Survey ask(const monitor::Query& query) {
    control_socket_.send(control::Inquiry{query});
    auto survey = monitor::decode_survey(await<control::Findings>().survey);
    if (!survey) {
      fail(Code::mismatch, "the answer of the scheduler at {} is malformed", address_);
    }
    return std::move(*survey);
  }

 private:
  [[nodiscard]] HostPort located(const Settings& settings) const {
    const auto route = control::find_scheduler(settings, deadline_in(observer_patience), Signal());
    if (!route) {
      give_up_waiting();
    }
    return route->scheduler;
  }

  template <typename Wanted>
  Wanted await() {
    const Time deadline = deadline_in(observer_patience);
    while (Clock::now() < deadline) {
      auto received = control_socket_.receive();
      if (!received && control_socket_.broken()) {
        give_up(greeted_ ? "hung up: the job has ended, or goes on without it" : "hung up");
      }
      if (!received) {
        control_socket_.wait(deadline, nullptr);
      } else if (!received->message) {
        continue;
      } else if (auto* const wanted = std::get_if<Wanted>(&*received->message)) {
        return std::move(*wanted);
      } else if (const auto* const refusal = std::get_if<control::Refusal>(&*received->message)) {
        throw Error({refusal->code, refusal->reason});
      }
    }
    give_up_waiting();
  }

  [[noreturn]] void give_up_waiting() const {
    give_up(fmt::format(
        "did not answer within {:g} s; check that it runs, and that this host can reach it",
        to_seconds(observer_patience)));
  }

  [[noreturn]] void give_up(std::string_view why) const {
    throw Error({Code::peer_lost,
                 fmt::format("the scheduler at {} {}", address_, why),
                 {Role::scheduler, 0}});
  }

  std::string address_;
  control::ControlSocket control_socket_;
  bool greeted_ = false;
};

}  // namespace

monitor::Overview observe_job(const Settings& settings, Duration duration,
                              const std::string& timeline) {
  if (settings.scheduler.empty() || settings.scheduler == posted_through_mpirun) {
    fail(Code::invalid_argument,
         "no job is named: set PUSHMESH_SCHEDULER, or the option scheduler, to its host:port");
  }
  Observer observer(settings);
  monitor::Query query{.watch_ms = duration > Duration{} ? observer_watch_ms : 0};
  std::optional<monitor::Timeline> file;
  if (!timeline.empty()) {
    file.emplace(timeline);
    query.reader = std::max(control::random_id(), control::timeline_reader + 1);
  }
  const auto ask = [&] {
    monitor::Survey survey = observer.ask(query);
    for (const monitor::NodeInfo& node : survey.nodes) {
      if (file) {
        file->add(node, survey.time);
      }
    }
    return survey;
  };

  const Time end = deadline_in(duration);
  const monitor::Survey first = ask();
  if (duration == Duration{}) {
    return monitor::compare(first, first);
  }
  while (true) {
    const Time next = deadline_in(file ? monitor::timeline_interval : asking_interval);
    std::this_thread::sleep_until(std::min(next, end));
    const monitor::Survey latest = ask();
    if (next >= end) {
      return monitor::compare(first, latest);
    }
  }
}

}  // namespace pushmesh

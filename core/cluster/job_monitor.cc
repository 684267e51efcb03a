#include "cluster/job_monitor.h"

#include <utility>

#include "cluster/listener.h"
#include "monitor/overview.h"

namespace pushmesh::control {
namespace {

Listener listen_for_scrapes(const std::string& address) {
  try {
    return listen_at(parse_endpoint(address));
  } catch (const Error& error) {
    fail(error.status().code(), "option metrics: {}", error.what());
  }
}

}  // namespace

JobMonitor::JobMonitor(const Settings& settings, const SchedulerProtocol& protocol,
                       const Signal& wake)
    : wake_(wake), log_(settings.log_level) {
  Listener listener = settings.metrics.empty() ? Listener{} : listen_for_scrapes(settings.metrics);
  StatusPoller::Recorder recorder;
  if (!settings.timeline.empty()) {
    timeline_.emplace(settings.timeline);
    recorder = [this](const monitor::NodeInfo& node, Time now) { return record(node, now); };
  }
  status_poller_.emplace(protocol, listener.socket ? to_string(listener.endpoint) : "",
                         std::move(recorder));
  if (listener.socket) {
    responder_.emplace(std::move(listener.socket), [this] { return render_metrics(); }, log_);
  }
}

void JobMonitor::tick(Time now) {
  if (responder_) {
    const std::scoped_lock lock(mutex_);
    if (scrape_ && !std::exchange(surveying_, true)) {
      status_poller_->survey({}, now, [this](const monitor::Survey& survey) {
        const std::scoped_lock answering(mutex_);
        surveying_ = false;
        if (auto scrape = std::exchange(scrape_, {})) {
          scrape->set_value(survey);
        }
      });
    }
  }
  status_poller_->tick(now);
}

void JobMonitor::close() {
  {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
    if (auto scrape = std::exchange(scrape_, {})) {
      scrape->set_value(std::nullopt);
    }
  }
  responder_.reset();
}

/// The job is worth more than its timeline, and goes on without it.
bool JobMonitor::record(const monitor::NodeInfo& node, Time now) {
  try {
    timeline_->add(node, monitor::nanoseconds(now));
    return true;
  } catch (const Error& error) {
    log_(LogLevel::error, "{}", error.what());
    return false;
  }
}

/// On the responder's thread.
std::string JobMonitor::render_metrics() {
  std::future<std::optional<monitor::Survey>> future;
  if (const std::scoped_lock lock(mutex_); !closed_) {
    future = scrape_.emplace().get_future();
    wake_.raise();
  }
  const auto survey = future.valid() ? future.get() : std::nullopt;
  if (!survey) {
    fail(Code::closed, "the scheduler has closed");
  }
  return monitor::as_metrics(monitor::compare(*survey, *survey));
}

}  // namespace pushmesh::control

#pragma once

#include <future>
#include <mutex>
#include <optional>
#include <string>

#include "base/descriptor.h"
#include "base/log.h"
#include "cluster/status_poller.h"
#include "monitor/responder.h"
#include "monitor/timeline.h"

namespace pushmesh::control {

/// A scheduler's status poller, with the timeline and the metrics that its options ask for. Only
/// the scheduler's thread calls it.
class JobMonitor : Immovable {
 public:
  /// Raises `wake` when tick() has work. Throws if the file or the port cannot be opened.
  JobMonitor(const Settings& settings, const SchedulerProtocol& protocol, const Signal& wake);
  ~JobMonitor() { close(); }

  StatusPoller& status_poller() { return *status_poller_; }
  void tick(Time now);

  /// Stops serving metrics.
  void close();

 private:
  bool record(const monitor::NodeInfo& node, Time now);
  std::string render_metrics();

  const Signal& wake_;
  Log log_;
  std::optional<monitor::Timeline> timeline_;
  std::optional<StatusPoller> status_poller_;

  std::mutex mutex_;
  /// The responder's thread waits for this.
  std::optional<std::promise<std::optional<monitor::Survey>>> scrape_;
  bool surveying_ = false;
  bool closed_ = false;
  std::optional<monitor::Responder> responder_;
};

}  // namespace pushmesh::control

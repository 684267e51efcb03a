// The part of Context that describes it to an observer.
#include <algorithm>

#include "base/text.h"
#include "engine/context.h"

namespace pushmesh {

monitor::Report Context::report(const monitor::Query& query) {
  const Time now = clock_();
  monitor::Report report;
  journal_.answer(query, now, report);

  for (const auto& peer : peers_) {
    if (peer && *peer->capabilities().transport != '\0' &&
        report.links.size() < monitor::max_peers) {
      report.links.push_back(peer->traffic());
    }
  }

  // Saying what an operation waits for can take a look at all the others.
  std::vector<Operation*> oldest(std::min(pending_.size(), monitor::max_waits));
  std::partial_sort_copy(
      pending_.begin(), pending_.end(), oldest.begin(), oldest.end(),
      [](const Operation* left, const Operation* right) { return left->began_ < right->began_; });
  report.pending = pending_.size();
  for (const Operation* operation : oldest) {
    report.waits.push_back(
        {operation->verb_, operation->name_,
         monitor::excess(monitor::nanoseconds(now), monitor::nanoseconds(operation->began_)),
         operation->delay(),
         operation->gated() ? std::vector<NodeId>() : operation->awaited_nodes()});
  }
  for (const Protocol* protocol : protocols_) {
    if (protocol != nullptr) {
      protocol->add_waits(now, report);
    }
  }

  std::multimap<monitor::Nanoseconds, monitor::Wait, std::greater<>> by_age;
  for (monitor::Wait& wait : std::exchange(report.waits, {})) {
    by_age.emplace(wait.age, std::move(wait));
  }
  for (auto& [age, wait] : by_age) {
    if (report.waits.size() < monitor::max_waits) {
      wait.name = std::string(clip(wait.name, monitor::max_label));
      wait.reason = std::string(clip(wait.reason, monitor::max_sentence));
      wait.nodes.resize(std::min(wait.nodes.size(), monitor::max_peers));
      report.waits.push_back(std::move(wait));
    }
  }
  return report;
}

monitor::Traffic Peer::traffic() const {
  using State = monitor::Traffic::State;
  monitor::Traffic traffic{.peer = id_,
                           .transport = capabilities_.transport,
                           .sent = message_bytes_sent_ + outbox_.written(),
                           .received = message_bytes_received_ + landed_};
  if (gone()) {
    traffic.state = left_cleanly_ ? State::closed : State::lost;
    traffic.fate = left_cleanly_ ? "" : clip(close_status_.message(), monitor::max_sentence);
  }
  return traffic;
}

}  // namespace pushmesh

#include "engine/context.h"

#include <algorithm>
#include <exception>
#include <map>

#include "base/text.h"

namespace pushmesh {
namespace {

/// A launch can be late by this much on a busy host, however short `cancel_timeout` is.
constexpr Duration shortest_stall = std::chrono::seconds(1);

constexpr Duration shortest_tick = std::chrono::milliseconds(5);
/// Unused segments are kept this long, since faulting fresh pages in costs more than filling them.
constexpr Duration segment_patience = std::chrono::seconds(30);
constexpr const char* rank_taken = "another node has taken its rank";
constexpr const char* node_closed = "this node was closed";

}  // namespace

Context::Context(Settings settings, Memory memory, ClockSource clock)
    : settings_(std::move(settings)),
      memory_(std::move(memory)),
      log_(settings_.log_level),
      clock_(std::move(clock)),
      now_(clock_()),
      last_tick_(now_),
      next_tick_(now_) {
  tick_often_enough_for(settings_.peer_timeout);
}

void Context::serve(Service service, Protocol& protocol) {
  protocols_[static_cast<std::size_t>(service)] = &protocol;
}

Protocol& Context::protocol(Service service) {
  if (service >= Service::count || protocols_[static_cast<std::size_t>(service)] == nullptr) {
    fail_malformed("a message is for a service that this node does not have");
  }
  return *protocols_[static_cast<std::size_t>(service)];
}

template <typename Call>
void Context::tell_protocols(const Call& call) {
  for (Protocol* protocol : protocols_) {
    if (protocol != nullptr) {
      call(*protocol);
    }
  }
}

void Context::dial(Peer& peer) {
  if (!isolation_.empty()) {
    peer.disconnect(isolation_);
  } else if (said_goodbye_) {
    peer.disconnect(node_closed);
  } else if (dialer_) {
    dials_.push_back({&peer});
    try {
      dialer_(members_.member(peer.id()));
    } catch (const std::exception&) {
      dials_.pop_back();
      throw;
    }
  }
}

void Context::stop_dialling() {
  dialer_ = {};
  for (const Dial& dial : dials_) {
    dial.peer->disconnect(node_closed);
  }
}

void Context::forget_dial(const Peer& peer) noexcept {
  std::erase_if(dials_, [&](const Dial& dial) { return dial.peer == &peer; });
}

bool Context::attach(Peer& peer, std::unique_ptr<Link> link) {
  if (!isolation_.empty() || !peer.awaits_link()) {
    return false;
  }
  poller_.add(peer, std::move(link));
  forget_dial(peer);
  ++activity_.events;
  log_(LogLevel::info, "{}: linked to {} by {}", to_string(self()), peer.name(),
       peer.capabilities().transport);
  if (said_goodbye_) {
    peer.say_goodbye();
  } else {
    announce_room(peer);
  }
  return true;
}

void Context::part(Peer& peer) {
  if (!peer.connected()) {
    peer.disconnect("this node closed the connection");
  } else if (!peer.silenced_) {
    peer.say_goodbye();
  }
}

void Context::fail_dial(NodeId id, const Status& why) {
  const auto dial = std::ranges::find(dials_, &peer(id), &Dial::peer);
  if (dial != dials_.end()) {
    const bool final = why.code() == Code::timeout || members_.cut_off();
    dial->failure = why;
    dial->expiry = final ? Time::min() : clock_() + scheduler_lag;
    expire_dials();
  }
}

void Context::expire_dials() {
  for (const Dial& dial : dials_) {
    if (now_ >= dial.expiry && dial.peer->awaits_link()) {
      dial.peer->disconnect(fmt::format("cannot link to it: {}", dial.failure.message()));
      // A job whose first worker hosts the scheduler ends like this, and has lost nobody.
      dial.peer->left_cleanly_ = members_.cut_off() && dial.failure.code() != Code::timeout;
    }
  }
}

void Context::note_departure(NodeId id, const Status& why) {
  if (members_.is_member(id) && peer(id).awaits_link()) {
    if (const NodeId culprit = why.peer(); culprit == id || !members_.is_member(culprit)) {
      peer(id).abandon(why);
    } else {
      const Peer& lost = peer(culprit);
      peer(id).abandon({}, lost.gone() && !lost.left_by_choice()
                               ? lost.close_status()
                               : Status(Code::peer_lost, lost.name() + " was lost", culprit));
    }
    end_abandoned();
  }
}

bool Context::links_pending() const {
  return dialling() || std::ranges::any_of(poller_.peers(), [](const Peer* peer) {
           return peer->linked() && !peer->greeted();
         });
}

/// If memory runs out in the middle of this, the next poll goes on from there.
[[gnu::noinline]] void Context::end_abandoned() {
  try {
    while (std::exchange(activity_.abandoned, false)) {
      members_.for_each_known([](Peer& peer) { peer.end_if_abandoned(); });
    }
  } catch (const std::bad_alloc&) {
    activity_.abandoned = activity_.work_pending = true;
    ++activity_.events;  // Some operations may have ended.
  }
}

bool Context::admit(const Member& newcomer) {
  if (members_.contact() == Contact::expelled) {
    return true;
  }
  Peer& predecessor = peer(newcomer.id);
  predecessor.disconnect(rank_taken);
  end_abandoned();
  if (!predecessor.ended_) {
    return false;
  }
  flush_batches(activity_);  // These lists must not outlast the predecessor.
  forget_unlinked();
  Peer& arrived = members_.replace(newcomer);
  tell_protocols([&](Protocol& protocol) { protocol.on_arrival(arrived); });
  ++activity_.events;
  return true;
}

void Context::note_contact(Contact contact, const Status& why) {
  if (members_.contact() == Contact::expelled) {
    return;
  }
  members_.note_contact(contact, why);
  ++activity_.events;
  if (contact == Contact::expelled) {
    log_(closed_ ? LogLevel::debug : LogLevel::warning, "{} is out of its job: {}",
         to_string(self()), why.message());
    isolation_ = why.message();
    for (const Member& member : roster().members) {
      peer(member.id).disconnect(isolation_);
    }
    if (on_expulsion_) {
      on_expulsion_();
    }
  }
  tell_protocols([](Protocol& protocol) { protocol.on_contact(); });
}

void Context::note_caught_up(std::uint32_t arrivals) {
  members_.note_arrivals(arrivals);
  tell_protocols([](Protocol& protocol) { protocol.on_contact(); });
}

void Context::note_draining(Peer& server) {
  server.draining_ = true;
  tell_protocols([&](Protocol& protocol) { protocol.on_draining(server); });
}

bool Context::busy_with(const Peer& peer) const {
  return std::ranges::any_of(protocols_, [&](const Protocol* protocol) {
    return protocol != nullptr && protocol->busy_with(peer);
  });
}

Status Context::objection_to_drain() const {
  for (const Protocol* protocol : protocols_) {
    if (Status objection = protocol == nullptr ? Status() : protocol->objection_to_drain();
        !objection.ok()) {
      return objection;
    }
  }
  return {};
}

void Context::disconnect_all(const std::string& why) {
  isolation_ = why;
  members_.for_each_known([&](Peer& peer) {
    // Nothing of a closed node waits for a peer that it has not tried to reach.
    if (!closed_ || peer.linked() || peer.dialled_) {
      peer.disconnect(why);
    }
  });
}

void Context::announce_departure(Peer& peer, std::size_t& told) {
  if (told == 0) {
    log_(peer.left_cleanly() || closed_ ? LogLevel::debug : LogLevel::info, "{}: {}",
         to_string(self()), peer.close_status().message());
  }
  for (; told < protocols_.size(); ++told) {
    if (protocols_[told] != nullptr) {
      protocols_[told]->on_departure(peer);
    }
  }
}

void Context::note_unlinked(const Peer& peer) noexcept {
  unlinking_ = true;
  forget_dial(peer);
  if (!peer.left_cleanly() && !closed_) {
    journal_.log_last(self(), Code::peer_lost, now_);
  }
  ++activity_.events;
}

void Context::announce_room(Peer& peer) {
  tell_protocols([&](Protocol& protocol) { protocol.on_room(peer); });
}

bool Context::poll() {
  activity_.work_pending = activity_.watching = false;
  bool moved = false;
  try {
    moved = poller_.poll();
  } catch (const std::exception&) {
    forget_unlinked();
    throw;
  }
  if (activity_.abandoned) {
    end_abandoned();
  }
  if (unlinking_) {
    forget_unlinked();
  }
  if (!revisits_.empty() || operations_.gated() != 0) {
    watch_devices();
  }
  if (!activity_.unflushed.empty()) {
    flush_batches(activity_);
  }
  return moved;
}

[[gnu::noinline]] void Context::forget_unlinked() {
  unlinking_ = false;
  poller_.forget_unlinked();
}

[[gnu::noinline]] void Context::watch_devices() {
  for (DeviceMemory* device : memory_.devices()) {
    if (device->report_failure()) {
      operations_.cancel_all(device->failure().code(), device->failure().message());
    }
  }
  const std::size_t before = operations_.gated() + revisits_.size();
  operations_.check_gates();
  revisiting_.swap(revisits_);
  // A task that runs out of memory must not cost the others their turn, or give any a second one.
  std::exception_ptr failure;
  for (Task* task : revisiting_) {
    task->revisit_due_ = false;
    try {
      task->advance();
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
  }
  revisiting_.clear();
  const std::size_t left = operations_.gated() + revisits_.size();
  activity_.watching = activity_.watching || left != 0;
  if (left != before) {
    ++activity_.traffic;
    ++activity_.events;
  }
  if (failure) {
    std::rethrow_exception(failure);
  }
}

void Context::revisit(Task& task) {
  if (!task.revisit_due_) {
    revisits_.push_back(&task);
    task.revisit_due_ = true;
    if (revisiting_.empty()) {
      ++activity_.traffic;
      activity_.work_pending = true;
    }
  }
}

Time Context::run_timers() {
  now_ = clock_();
  if (now_ >= next_tick_) {
    tick();
  }
  if (now_ >= operations_.next_deadline()) {
    operations_.expire();
  }
  return now_;
}

[[gnu::noinline]] void Context::tick() {
  const Duration elapsed = std::min(now_ - last_tick_, 2 * tick_interval_);
  next_tick_ = now_ + tick_interval_;
  poller_.tick(elapsed);
  last_tick_ = now_;
  expire_dials();
  tell_protocols([](Protocol& protocol) { protocol.on_tick(); });
  operations_.link_awaited();
  operations_.log_stalls();
  journal_.tick(now_);
  if (closed_ || operations_.any_overdue()) {
    give_up_stalled_devices();
  }
  if (self().role == Role::endpoint) {
    flush_batches(activity_);  // These lists must not outlast the peers.
    forget_unlinked();
    members_.forget_unranked();
  }
  memory_.trim(static_cast<unsigned>(segment_patience / tick_interval_));
}

void Context::give_up_stalled_devices() {
  for (DeviceMemory* device : memory_.devices()) {
    device->give_up_if_stalled(std::max<Duration>(settings_.cancel_timeout, shortest_stall));
  }
}

void Context::tick_often_enough_for(Duration patience) {
  tick_interval_ = std::clamp(patience / 16, shortest_tick, tick_interval_);
  next_tick_ = std::min(next_tick_, now_ + tick_interval_);
}

monitor::Report Context::report(const monitor::Query& query) {
  const Time now = clock_();
  monitor::Report report;
  journal_.answer(query, now, report);
  members_.for_each_known([&](const Peer& peer) {
    if (*peer.capabilities().transport != '\0' && report.links.size() < monitor::max_peers) {
      report.links.push_back(peer.traffic());
    }
  });
  operations_.describe(now, report);
  tell_protocols([&](const Protocol& protocol) { protocol.add_waits(now, report); });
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

void Context::begin_close() {
  closed_ = true;
  ++activity_.events;
  operations_.cancel_all(Code::closed, node_closed);
}

void Context::stop_sharing() {
  for (Peer* peer : poller_.peers()) {
    if (peer->rendezvous_) {
      peer->rendezvous_->stop_sharing();
    }
  }
}

bool Context::unshared() const {
  return std::ranges::all_of(poller_.peers(), [](const Peer* peer) {
    return !peer->rendezvous_ || peer->rendezvous_->unshared();
  });
}

void Context::say_goodbye() {
  said_goodbye_ = true;
  for (Peer* peer : poller_.peers()) {
    peer->say_goodbye();
  }
}

void Context::end_close() {
  disconnect_all(node_closed);
  operations_.close_queues();
}

}  // namespace pushmesh

#include "engine/context.h"

#include <algorithm>
#include <exception>
#include <utility>

#include "memory/capacity.h"

namespace pushmesh {
namespace {

using namespace std::chrono_literals;

constexpr Duration longest_tick = 250ms;
constexpr Duration shortest_tick = 5ms;

/// Unused segments are kept this long, since faulting fresh pages in costs more than filling them.
constexpr Duration segment_patience = 30s;

constexpr const char* rank_taken = "another node has taken its rank";

}  // namespace

Context::Context(Settings settings, Memory memory, ClockSource clock)
    : settings_(std::move(settings)),
      memory_(std::move(memory)),
      log_(settings_.log_level),
      clock_(std::move(clock)),
      now_(clock_()),
      tick_interval_(longest_tick),
      last_tick_(now_),
      next_tick_(now_) {
  tick_often_enough_for(settings_.peer_timeout);
}

Context::~Context() = default;

void Context::assemble(Roster roster, NodeId self) {
  roster_ = std::move(roster);
  self_ = self;
  peers_.resize(roster_.members.size());
  if (self.role == Role::server) {
    const auto neighbours = std::ranges::count(std::span(roster_.members).last(roster_.servers),
                                               member(self).host, &Member::host);
    memory_.budget().set_limit(server_budget(settings_.memory_limit, neighbours));
  }
}

Peer& Context::peer(NodeId id) {
  std::shared_ptr<Peer>& entry = peers_[index_of(id)];
  if (!entry) {
    entry = std::make_shared<Peer>(*this, member(id));
  }
  return *entry;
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

bool Context::attach(NodeId id, std::unique_ptr<Link> link) {
  Peer& target = peer(id);
  if (closed_ || target.linked() || target.gone()) {
    return false;
  }
  connect(target, std::move(link));
  announce_room(target);
  ++activity_.events;
  return true;
}

void Context::connect(Peer& target, std::unique_ptr<Link> link) {
  target.attach(std::move(link));
  linked_.push_back(&target);
  descriptor_driven_ += target.capabilities().descriptor_driven ? 1 : 0;
  log_(LogLevel::info, "{}: linked to {} by {}", to_string(self_), target.name(),
       target.capabilities().transport);
}

void Context::evict(NodeId id) { peer(id).disconnect(rank_taken); }

void Context::admit(const Member& newcomer, std::unique_ptr<Link> link, const Status& failure) {
  if (closed_) {
    return;
  }
  const std::size_t index = index_of(newcomer.id);
  Peer& predecessor = peer(newcomer.id);
  if (predecessor.linked()) {
    predecessor.close_now(rank_taken);
    std::erase(linked_, &predecessor);
  } else if (!predecessor.gone()) {
    predecessor.abandon({Code::peer_lost, rank_taken});
  }
  free_former();
  former_.push_back(std::move(peers_[index]));
  roster_.members[index] = newcomer;
  Peer& peer = this->peer(newcomer.id);
  if (link) {
    connect(peer, std::move(link));
  }
  for (Protocol* protocol : protocols_) {
    if (protocol != nullptr) {
      protocol->on_arrival(peer);
    }
  }
  if (!failure.ok()) {
    peer.abandon(failure);
  }
  announce_room(peer);
  ++activity_.events;
}

void Context::announce_departure(Peer& peer, std::size_t& told) {
  if (told == 0) {
    log_(peer.left_cleanly() || closed_ ? LogLevel::debug : LogLevel::info, "{}: {}",
         to_string(self_), peer.close_status().message());
  }
  for (; told < protocols_.size(); ++told) {
    if (protocols_[told] != nullptr) {
      protocols_[told]->on_departure(peer);
    }
  }
}

void Context::note_unlinked(const Peer& peer) noexcept {
  descriptor_driven_ -= peer.capabilities().descriptor_driven ? 1 : 0;
  if (!peer.left_cleanly() && !closed_) {
    journal_.log_last(self_, Code::peer_lost, now_);
  }
  ++activity_.events;
}

void Context::announce_regrouping(const Status& why) {
  for (Protocol* protocol : protocols_) {
    if (protocol != nullptr) {
      protocol->on_regrouping(why);
    }
  }
}

void Context::announce_epoch(const EpochMembers& epoch_members) {
  first_loss_.clear();
  for (Protocol* protocol : protocols_) {
    if (protocol != nullptr) {
      protocol->on_epoch(epoch_members);
    }
  }
}

void Context::announce_room(Peer& peer) {
  for (Protocol* protocol : protocols_) {
    if (protocol != nullptr) {
      protocol->on_room(peer);
    }
  }
}

bool Context::poll() {
  activity_.work_pending = activity_.watching = false;
  bool moved = false;
  try {
    // For a few sockets, trying each is quicker than asking first which are ready.
    if (descriptor_driven_ > 2) {
      moved = poll_by_descriptor();
    } else {
      for (Peer* peer : linked_) {
        moved = peer->poll(true) || moved;
      }
    }
  } catch (const std::exception&) {
    forget_unlinked();
    throw;
  }
  if (moved) {
    forget_unlinked();
  }
  if (!revisits_.empty() || !gated_.empty()) {
    watch_devices();
  }
  for (Peer* peer : unflushed_) {
    peer->flush();
  }
  unflushed_.clear();
  return moved;
}

void Context::forget_unlinked() {
  std::erase_if(linked_, [](const Peer* peer) { return !peer->linked(); });
}

void Context::watch_devices() {
  for (DeviceMemory* device : memory_.devices()) {
    if (device->report_failure()) {
      for (Operation* operation : std::vector(pending_)) {
        operation->cancel(device->failure().code(), device->failure().message());
      }
    }
  }
  const std::size_t before = gated_.size() + revisits_.size();
  checking_ = gated_;
  for (Operation* operation : checking_) {
    if (operation->gated()) {
      operation->check_gate();
    }
  }
  std::erase_if(gated_, [](const Operation* operation) { return !operation->gated(); });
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
  const std::size_t left = gated_.size() + revisits_.size();
  activity_.watching = activity_.watching || left != 0;
  if (left != before) {
    ++activity_.traffic;
    ++activity_.events;
  }
  if (failure) {
    std::rethrow_exception(failure);
  }
}

void Context::flush_soon(Peer& peer) {
  unflushed_.push_back(&peer);
  activity_.work_pending = true;
}

bool Context::poll_by_descriptor() {
  readiness_.clear();
  for (const Peer* peer : linked_) {
    readiness_.push_back(peer->capabilities().descriptor_driven ? peer->interest()
                                                                : pollfd{.fd = -1});
  }
  const bool known = ::poll(readiness_.data(), readiness_.size(), 0) >= 0;
  bool moved = false;
  for (std::size_t index = 0; index < linked_.size(); ++index) {
    const pollfd& entry = readiness_[index];
    moved = linked_[index]->poll(!known || entry.fd < 0 || entry.revents != 0) || moved;
  }
  return moved;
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

bool Context::arm(std::vector<pollfd>& interests) {
  if (activity_.work_pending) {
    return false;
  }
  for (Peer* peer : linked_) {
    armed_.push_back(peer);
    if (!peer->arm()) {
      return false;
    }
    interests.push_back(peer->interest());
  }
  return true;
}

void Context::disarm(std::span<const pollfd> results) {
  for (std::size_t index = 0; index < armed_.size(); ++index) {
    armed_[index]->disarm(index < results.size() && results[index].revents != 0);
  }
  armed_.clear();
}

Time Context::run_timers() {
  now_ = clock_();
  if (now_ >= next_tick_) {
    tick();
  }
  if (now_ >= next_deadline_) {
    expire_operations();
  }
  return now_;
}

void Context::free_former() {
  std::erase_if(former_, [&](const std::shared_ptr<Peer>& peer) {
    return peer.use_count() == 1 && std::ranges::count(armed_, peer.get()) == 0 &&
           std::ranges::count(unflushed_, peer.get()) == 0;
  });
}

void Context::tick() {
  const Duration elapsed = std::min(now_ - last_tick_, 2 * tick_interval_);
  last_tick_ = now_;
  next_tick_ = now_ + tick_interval_;
  for (Peer* peer : linked_) {
    peer->tick(elapsed);
  }
  for (Protocol* protocol : protocols_) {
    if (protocol != nullptr) {
      protocol->on_tick();
    }
  }
  free_former();
  log_stalls();
  journal_.tick(now_);
  memory_.trim(static_cast<unsigned>(segment_patience / tick_interval_));
}

/// Each once, and only a few of a crowd that stalls together.
void Context::log_stalls() {
  int budget = 4;
  for (Operation* operation : pending_) {
    if (operation->stalled_at_ <= now_) {
      operation->stalled_at_ = never;
      if (operation->logs_stall() && budget-- > 0) {
        log_(LogLevel::warning, "{} of {} has waited {:g} s for {}", operation->title(),
             to_string(self_), to_seconds(stall_warning), operation->delay());
      }
    }
  }
}

void Context::tick_often_enough_for(Duration patience) {
  tick_interval_ = std::clamp(patience / 16, shortest_tick, tick_interval_);
  next_tick_ = std::min(next_tick_, now_ + tick_interval_);
}

Time Context::schedule(Duration delay) {
  // The time of the last tick is good enough for long delays, and saves reading the clock.
  const Time deadline = after(delay >= 5min ? now_ + longest_tick : clock_(), delay);
  if (deadline < next_deadline_) {
    next_deadline_ = deadline;
    activity_.work_pending = true;
  }
  return deadline;
}

void Context::expire_operations() {
  next_deadline_ = never;
  // A copy, since operations leave the list as they end. None is recycled meanwhile.
  for (Operation* operation : std::vector(pending_)) {
    if (!operation->done() && operation->deadline_ <= now_) {
      operation->on_deadline();
    }
  }
  for (const Operation* operation : pending_) {
    next_deadline_ = std::min(next_deadline_, operation->deadline_);
  }
  // Each look takes in all operations, so with thousands pending, time-outs end in batches.
  next_deadline_ = std::max<Time>(next_deadline_, now_ + std::ssize(pending_) * 2us);
}

void Context::amend_failures(std::string_view words) {
  for (Operation* operation : pending_) {
    operation->amend_failure(words);
  }
}

void Context::disconnect_all(const std::string& why) {
  for (Peer* peer : linked_) {
    peer->disconnect(why);
  }
}

void Context::add_pending(Operation& operation) {
  if (operation.gated() && gated_.size() == gated_.capacity()) {
    gated_.reserve(2 * gated_.size() + 1);  // So that it is in both lists or in neither.
  }
  operation.position_ = pending_.size();
  pending_.push_back(&operation);
  if (operation.gated()) {
    gated_.push_back(&operation);
    ++activity_.traffic;
    activity_.work_pending = true;
  }
}

void Context::remove_pending(Operation& operation) {
  pending_.back()->position_ = operation.position_;
  pending_[operation.position_] = pending_.back();
  pending_.pop_back();
  if (!gated_.empty()) {
    std::erase(gated_, &operation);
  }
  if (!operation.failed()) {
    first_loss_.note_success(operation.began_);
  }
  ++activity_.events;
}

std::shared_ptr<CompletionQueue> Context::create_queue() {
  check_open();
  auto queue = std::make_shared<CompletionQueue>(activity_);
  std::erase_if(queues_, [](const auto& entry) { return entry.expired(); });
  queues_.push_back(queue);
  return queue;
}

void Context::begin_close() {
  closed_ = true;
  ++activity_.events;
  for (Operation* operation : std::vector(pending_)) {
    operation->cancel(Code::closed, "this node was closed");
  }
}

void Context::say_goodbye() {
  for (Peer* peer : linked_) {
    peer->say_goodbye();
  }
}

void Context::end_close() {
  disconnect_all("this node was closed");
  for (const auto& entry : std::exchange(queues_, {})) {
    if (const auto queue = entry.lock()) {
      queue->close();
    }
  }
}

}  // namespace pushmesh

#include "transport/rdma/hub.h"

#include <sys/epoll.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "base/status.h"
#include "transport/rdma/device.h"

namespace pushmesh::rdma {
namespace {

/// A receive queue cannot be enlarged on most cards, and the number of peers is not known yet. So
/// queues start small, and further ones are added, each this much larger than the last.
constexpr std::uint32_t first_capacity = 16;
constexpr std::uint32_t growth = 4;

}  // namespace

Hub::Hub(Settings settings, const std::vector<Rail>& rails)
    : settings_(std::move(settings)),
      poller_(epoll_create1(EPOLL_CLOEXEC), "cannot create an epoll descriptor"),
      rails_(rails.size()) {
  for (std::size_t index = 0; index < rails.size(); ++index) {
    RailState& rail = rails_[index];
    rail.device = std::make_shared<Device>(rails[index]);
    rail.channel = create_channel(rail.device->context());
    if (!rail.channel) {
      rail.device->fail_to("create a completion channel");
    }
    add_to_poller(rail.channel->fd, nullptr);
  }
}

Hub::LinkEntry Hub::create_pair(std::size_t rail, const Notifier& notifier) {
  const std::scoped_lock seating(entries_mutex_);
  auto& [device, channel, queues] = rails_[rail];
  auto found = std::ranges::find(queues, false, &SharedQueues::full);
  if (found == queues.end()) {
    std::list<SharedQueues> added;
    added.emplace_back(*device, channel.get(),
                       queues.empty() ? first_capacity : growth * queues.back().capacity());
    found = added.begin();
    const std::scoped_lock lock(mutex_);
    queues.splice(queues.end(), added);
    armed_ = false;
  }
  LinkEntry link_entry{.queues = &*found};
  link_entry.pair = found->create_pair(notifier, link_entry.max_inline);
  return link_entry;
}

void Hub::add_to_poller(int fd, void* tag) {
  epoll_event event{.events = EPOLLIN, .data = {.ptr = tag}};
  if (epoll_ctl(poller_.get(), EPOLL_CTL_ADD, fd, &event) != 0) {
    fail_system("cannot watch a descriptor with epoll", errno);
  }
}

void Hub::watch(int socket, Notifier& notifier) {
  const std::scoped_lock lock(mutex_);
  add_to_poller(socket, &notifier);
}

void Hub::unwatch(int socket) noexcept {
  const std::scoped_lock lock(mutex_);
  epoll_ctl(poller_.get(), EPOLL_CTL_DEL, socket, nullptr);
}

void Hub::drain() {
  const std::scoped_lock lock(mutex_);
  for (RailState& rail : rails_) {
    for (SharedQueues& queues : rail.queues) {
      queues.drain();
    }
  }
}

void Hub::maintain() {
  std::array<epoll_event, 64> events;
  const std::scoped_lock lock(mutex_);
  const int count = epoll_wait(poller_.get(), events.data(), events.size(), 0);
  for (int index = 0; index < count; ++index) {
    if (auto* notifier = static_cast<Notifier*>(events[index].data.ptr)) {
      notifier->ended = true;
      notifier->notify();
    }
  }
}

void Hub::arm() {
  const std::scoped_lock lock(mutex_);
  if (armed_.exchange(true)) {
    return;
  }
  for (RailState& rail : rails_) {
    // Events are taken only here, just before a poll, so none is ever taken from a sleeper.
    ibv_cq* woken = nullptr;
    void* context = nullptr;
    while (!rail.queues.empty() &&
           verbs().get_cq_event(rail.channel.get(), &woken, &context) == 0) {
      verbs().ack_cq_events(woken, 1);
    }
    for (SharedQueues& queues : rail.queues) {
      queues.arm();
    }
  }
}

void Hub::disarm(bool ready) {
  if (armed_.exchange(false) && ready) {
    maintain();
  }
}

void Hub::note_ring_refusal(const char* why) {
  if (!warned_.exchange(true)) {
    Log(settings_.log_level)(LogLevel::warning,
                             "a busy link keeps its small buffers, which is slower: {}", why);
  }
}

void Hub::note_gpu_refusal(const Device& device, int cause) {
  if (!warned_of_gpu_.exchange(true)) {
    Log(settings_.log_level)(LogLevel::warning,
                             "cannot register GPU memory with {} ({}), so it is staged, which is "
                             "slower; GPUDirect RDMA needs dma-buf or the nvidia-peermem module",
                             device.name(), std::generic_category().message(cause));
  }
}

void Hub::note_refusal(const Device& device, std::uint64_t size, int cause) {
  if (!warned_.exchange(true)) {
    Log(settings_.log_level)(LogLevel::warning,
                             "cannot register {} bytes with {}, so tensors are copied, which is "
                             "slower: {}",
                             size, device.name(), explain_pinning(cause, size));
  }
}

}  // namespace pushmesh::rdma

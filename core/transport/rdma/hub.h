#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "base/descriptor.h"
#include "transport/rdma/shared_queues.h"

namespace pushmesh::rdma {

/// What one node's links share: its devices, their queues, and one descriptor to sleep on. Links
/// keep it alive. Thread-safe, since links are set up and dropped while others are in use.
class Hub final : public CompletionSource {
 public:
  Hub(Settings settings, const std::vector<Rail>& rails);

  [[nodiscard]] const Settings& settings() const { return settings_; }
  [[nodiscard]] std::size_t rail_count() const { return rails_.size(); }
  [[nodiscard]] Device& device(std::size_t rail) const { return *rails_[rail].device; }

  struct LinkEntry {
    SharedQueues* queues = nullptr;
    ibv_qp* pair = nullptr;
    std::uint32_t max_inline = 0;
  };
  /// Makes a queue pair, which goes back through SharedQueues::destroy_pair().
  LinkEntry create_pair(std::size_t rail, const Notifier& notifier);

  /// Has maintain() end the link once `socket` is readable, until unwatch().
  void watch(int socket, Notifier& notifier);
  void unwatch(int socket) noexcept;
  void maintain() override;

  void drain() override;

  /// Readable when a socket has ended, and after arm() when anything completes.
  [[nodiscard]] int descriptor() const override { return poller_.get(); }

  /// Links that nobody watches each pass these on, so only the first call of a run does anything.
  void arm() override;
  void disarm(bool ready) override;

  /// Says, once, that memory is being copied since registering `size` bytes failed with `cause`.
  void note_refusal(const Device& device, std::uint64_t size, int cause);
  void note_ring_refusal(const char* why);
  void note_gpu_refusal(const Device& device, int cause);

 private:
  struct RailState {
    std::shared_ptr<Device> device;
    Handle<ibv_comp_channel> channel;
    std::list<SharedQueues> queues;
  };

  void add_to_poller(int fd, void* tag);

  Settings settings_;
  Descriptor poller_;
  std::vector<RailState> rails_;
  std::mutex entries_mutex_;  ///< Held over slow calls, so the thread that polls never takes it.
  std::mutex mutex_;          ///< For the lists of queues, and the sockets' flags.
  std::atomic<bool> armed_ = false;
  std::atomic<bool> warned_ = false;
  std::atomic<bool> warned_of_gpu_ = false;
};

}  // namespace pushmesh::rdma

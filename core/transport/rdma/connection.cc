#include "transport/rdma/connection.h"

#include <sys/mman.h>

#include <cerrno>

#include "base/status.h"

namespace pushmesh::rdma {

Rings::Rings(Device& device) {
  // Shared pages stay where they are when the process forks.
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) {
    fail_system("cannot allocate a link's buffers", errno);
  }
  memory_.reset(static_cast<std::byte*>(memory));
  inbox_ = device.register_memory(memory_.get(), ring_memory, Access::destination);
  if (inbox_) {
    stage_ = device.register_memory(stage(), ring_memory, Access::source);
  }
  if (!stage_) {
    device.fail_to("register a link's buffers", inbox_ ? ring_memory : size);
  }
}

RemoteMemory Rings::inbox_for_peer() const {
  return {reinterpret_cast<std::uintptr_t>(inbox()), {inbox_->rkey}};
}

ibv_sge Rings::staged(std::size_t offset, std::size_t length) const {
  return {reinterpret_cast<std::uintptr_t>(stage() + offset), static_cast<std::uint32_t>(length),
          stage_->lkey};
}

void Rings::Unmap::operator()(std::byte* memory) const { munmap(memory, size); }

}  // namespace pushmesh::rdma

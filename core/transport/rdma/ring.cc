#include "transport/rdma/ring.h"

#include <sys/mman.h>

#include <cerrno>

#include "base/status.h"

namespace pushmesh::rdma {

Ring::Ring(Device& device, RingShape shape, Access access) : memory_(nullptr, {shape.memory}) {
  // Shared pages stay where they are when the process forks.
  void* memory =
      mmap(nullptr, shape.memory, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) {
    fail_system("cannot allocate a link's buffers", errno);
  }
  memory_.reset(static_cast<std::byte*>(memory));
  registration_ = device.register_memory(data(), shape.memory, access);
  if (!registration_) {
    device.fail_to("register a link's buffers", shape.memory);
  }
}

RemoteMemory Ring::for_peer() const {
  return {reinterpret_cast<std::uintptr_t>(data()), {registration_->rkey}};
}

ibv_sge Ring::part(std::size_t offset, std::size_t length) const {
  return {reinterpret_cast<std::uintptr_t>(data() + offset), static_cast<std::uint32_t>(length),
          registration_->lkey};
}

void Ring::Unmap::operator()(std::byte* memory) const { munmap(memory, size); }

}  // namespace pushmesh::rdma

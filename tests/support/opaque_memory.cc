#include "support/opaque_memory.h"

#include <sys/mman.h>

#include <cerrno>
#include <cstring>
#include <vector>

#include "kernels/combine.h"
#include "kernels/pack.h"
#include "memory/budget.h"

namespace pushmesh {
namespace {

/// A segment's bytes are this far above its forbidden addresses.
constexpr std::uint64_t capacity = std::uint64_t{1} << 28;

std::shared_ptr<Segment> create(std::uint64_t size) {
  void* base = mmap(nullptr, capacity + size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  auto* data = static_cast<std::byte*>(base);
  if (base == MAP_FAILED || mprotect(data + capacity, size, PROT_READ | PROT_WRITE) != 0) {
    fail_system("mmap", errno);
  }
  const std::shared_ptr<Segment> segment = Segment::borrow(data, size);
  return {segment.get(), [segment, base, size](Segment*) { munmap(base, capacity + size); }};
}

std::byte* bytes_of(const Buffer& buffer) {
  return buffer.device != nullptr ? OpaqueMemory::peek(buffer.data) : buffer.data;
}

Tensor visible(Tensor tensor) {
  tensor.data = OpaqueMemory::peek(static_cast<std::byte*>(tensor.data));
  return tensor;
}

}  // namespace

OpaqueMemory::OpaqueMemory()
    : DeviceMemory(name,
                   {[this](std::uint64_t size) {
                      if (full) {
                        fail(Code::out_of_memory, "the test's device is full");
                      }
                      return create(size);
                    },
                    capacity, "the test's device"},
                   {Segment::create, memory_capacity()}) {}

std::byte* OpaqueMemory::peek(const std::byte* device) {
  return const_cast<std::byte*>(device) + capacity;
}

DeviceWork OpaqueMemory::copy(const Buffer& to, const Buffer& from) {
  return defer([=] { std::memcpy(bytes_of(to), bytes_of(from), from.size); });
}

DeviceWork OpaqueMemory::zero(const Buffer& buffer) {
  return defer([=] { std::memset(bytes_of(buffer), 0, buffer.size); });
}

DeviceWork OpaqueMemory::pack(const Tensor& tensor, std::byte* packed) {
  return defer([=] { pushmesh::pack(visible(tensor), peek(packed)); });
}

DeviceWork OpaqueMemory::unpack(const std::byte* packed, const Tensor& tensor, std::uint64_t rows) {
  return defer([=] { pushmesh::unpack(peek(packed), visible(tensor), rows); });
}

DeviceWork OpaqueMemory::combine(const Combination& work) {
  if (work.terms.size() > max_terms) {
    fail(Code::internal, "a kernel cannot take {} terms", work.terms.size());
  }
  ++combinations;
  return defer([seen = work, terms = std::vector(work.terms.begin(), work.terms.end())]() mutable {
    for (Term& term : terms) {
      term.data = peek(term.data);
    }
    seen.terms = terms;
    seen.output = peek(seen.output);
    pushmesh::combine(seen);
  });
}

DeviceWork OpaqueMemory::defer(std::function<void()> work) {
  pending_[++last_] = std::move(work);
  return {*this, last_};
}

bool OpaqueMemory::collect(Ticket ticket) {
  constexpr unsigned delay = 7;
  if (++questions_ % delay != 0) {
    return false;
  }
  const auto work = pending_.extract(ticket);
  if (faulty) {
    set_failure({Code::unavailable, "the test's device has a fault"});
  } else {
    work.mapped()();
  }
  return true;
}

}  // namespace pushmesh

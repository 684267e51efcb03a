// The part of Heap that gives a forked child a copy of it.
//
// Segments are shared mappings, which fork does not copy. Mapping them privately in the child would
// not do, since it would still see what the parent writes later. So the blocks in use are copied to
// private memory just before the fork, and the child moves that over the segments.
#include <pthread.h>
#include <sys/mman.h>

#include <cstring>

#include "base/process.h"
#include "base/status.h"
#include "memory/heap.h"

namespace pushmesh {

struct Heap::ForkHandlers {
  static ForkHandlers& instance() {
    // Never destroyed: our threads may outlive static destructors.
    static ForkHandlers* const handlers = [] {
      // Handlers prepare in reverse order, and a heap that grows takes the lock of ForkGuard's.
      const ForkGuard installed_first;
      auto created = std::make_unique<ForkHandlers>();
      if (pthread_atfork(prepare, in_parent, in_child) != 0) {
        fail(Code::out_of_memory, "cannot install the handlers for fork");
      }
      return created.release();
    }();
    return *handlers;
  }

  /// Null if there is no memory for it.
  static std::byte* private_copy(const Arena& arena) {
    const std::uint64_t size = arena.segment->size();
    void* mapping = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED) {
      return nullptr;
    }
    madvise(mapping, size, MADV_HUGEPAGE);  // Only a hint; page faults are most of the cost.
    auto* copy = static_cast<std::byte*>(mapping);
    std::uint64_t start = 0;
    for (const Extent& hole : arena.free) {
      std::memcpy(copy + start, arena.segment->data() + start, hole.offset - start);
      start = hole.offset + hole.size;
    }
    std::memcpy(copy + start, arena.segment->data() + start, size - start);
    return copy;
  }

  static void prepare() {
    instance().mutex.lock();
    for (Heap* heap : instance().heaps) {
      heap->mutex_.lock();
      for (Arena& arena : heap->arenas_) {
        arena.for_child = private_copy(arena);
      }
    }
  }

  static void in_parent() {
    for (Heap* heap : instance().heaps) {
      for (const Arena& arena : heap->arenas_) {
        if (arena.for_child != nullptr) {
          munmap(arena.for_child, arena.segment->size());
        }
      }
      heap->mutex_.unlock();
    }
    instance().mutex.unlock();
  }

  static void in_child() {
    for (Heap* heap : instance().heaps) {
      for (const Arena& arena : heap->arenas_) {
        std::byte* data = arena.segment->data();
        const std::uint64_t size = arena.segment->size();
        if (arena.for_child == nullptr ||
            mremap(arena.for_child, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, data) != data) {
          mprotect(data, size, PROT_NONE);  // A fault is better than a wrong value.
        }
      }
      heap->mutex_.unlock();
    }
    instance().heaps.clear();  // They are private memory now.
    instance().mutex.unlock();
  }

  std::mutex mutex;
  std::vector<Heap*> heaps;
};

void Heap::copy_on_fork() {
  ForkHandlers& handlers = ForkHandlers::instance();
  const std::scoped_lock lock(handlers.mutex);
  handlers.heaps.push_back(this);
  fork_handlers_ = &handlers;
}

Heap::~Heap() {
  if (fork_handlers_ != nullptr) {
    const std::scoped_lock lock(fork_handlers_->mutex);
    std::erase(fork_handlers_->heaps, this);
  }
}

}  // namespace pushmesh

#include "cuda/gpu.h"

#include <unistd.h>

#include <bit>
#include <random>

#include "cuda/deferred_free.h"
#include "kernels/combine.h"
#include "kernels/element.h"
#include "memory/budget.h"

namespace pushmesh::cuda {
namespace {

static_assert(CombineLaunch::max_terms == DeviceMemory::max_terms);
static_assert(RepackLaunch::max_axes == max_dimensions + 1);

/// Process ids repeat across containers.
std::uint64_t this_process() {
  static const std::uint64_t token = [] {
    std::random_device random;
    return (std::uint64_t{random()} << 32) | random();
  }();
  return token + static_cast<std::uint64_t>(getpid());
}

/// Another owner of `segment`. When the last such goes, `undo` is handed the segment to dispose of.
template <typename Undo>
std::shared_ptr<Segment> with_undo(const PrimaryContext& context, std::shared_ptr<Segment> segment,
                                   Undo undo) {
  Segment* same = segment.get();
  return {same, [&context, segment = std::move(segment), undo](Segment*) mutable {
            dispose(context,
                    [segment = std::move(segment), undo]() mutable { undo(std::move(segment)); });
          }};
}

std::shared_ptr<Segment> allocate(const PrimaryContext& context, std::uint64_t size) {
  const PrimaryContext::Scope scope(context);
  CUdeviceptr address = 0;
  check(driver().cuMemAlloc(&address, size),
        fmt::format("allocate {} bytes on CUDA device {}", size, context.index()));
  return with_undo(context, Segment::borrow(to_pointer(address), size),
                   [address](std::shared_ptr<Segment> segment) {
                     segment.reset();  // Network cards let go first.
                     driver().cuMemFree(address);
                   });
}

std::shared_ptr<Segment> try_to_pin(const PrimaryContext& context,
                                    const std::shared_ptr<Segment>& segment) {
  const PrimaryContext::Scope scope(context);
  constexpr unsigned flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
  if (driver().cuMemHostRegister(segment->data(), segment->size(), flags) != CUDA_SUCCESS) {
    return nullptr;
  }
  return with_undo(context, segment, [](const std::shared_ptr<Segment>& pinned) {
    driver().cuMemHostUnregister(pinned->data());
  });
}

Heap::Source own_memory(const PrimaryContext& context) {
  std::size_t capacity = 0;
  check(driver().cuDeviceTotalMem(&capacity, context.device()), "look at a CUDA device");
  RecordedUses& uses = RecordedUses::of_process();
  return {.create = [&context](std::uint64_t size) { return allocate(context, size); },
          .capacity = capacity,
          .owner = "the GPU",
          .in_use = [&uses](const Buffer& buffer) { return uses.pending(buffer); }};
}

/// Where pinning is forbidden, the driver copies through a buffer of its own.
Heap::Source pinned_memory(const PrimaryContext& context) {
  return {[&context](std::uint64_t size) {
            const std::shared_ptr<Segment> segment = Segment::create(size);
            const std::shared_ptr<Segment> pinned = try_to_pin(context, segment);
            return pinned ? pinned : segment;
          },
          memory_capacity()};
}

RepackLaunch plan_repack(const Tensor& tensor, const std::byte* packed, std::uint64_t rows,
                         bool unpack) {
  const std::uint64_t width = element_bits(tensor.dtype) / 8;
  const auto word = std::uint32_t{1} << std::countr_zero(width | address_of(first_byte(tensor)) |
                                                         address_of(packed) | 8);
  RepackLaunch launch{.strided = first_byte(tensor),
                      .packed = const_cast<std::byte*>(packed),
                      .count = bytes_of_rows(tensor, rows) / word,
                      .word = word,
                      .unpack = unpack};
  const auto add_axis = [&](std::uint64_t size, std::int64_t step) {
    if (size > 1) {
      launch.sizes[launch.axes] = size;
      launch.steps[launch.axes++] = step;
    }
  };
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    if (tensor.shape[axis] > 1) {
      add_axis(tensor.shape[axis], tensor.strides[axis] * static_cast<std::int64_t>(width));
    }
  }
  add_axis(width / word, word);
  return launch;
}

}  // namespace

Gpu::Gpu(PrimaryContext& context)
    : DeviceMemory({PUSHMESH_DEVICE_CUDA, context.index()}, own_memory(context),
                   pinned_memory(context)),
      context_(context),
      must_flush_(attribute(context.device(), CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING) <
                  CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER) {
  prepare_disposal();
  const PrimaryContext::Scope scope(context);
  int least = 0;
  int greatest = 0;
  driver().cuCtxGetStreamPriorityRange(&least, &greatest);
  // Not blocking, or they would wait for the default stream, which may be waiting for them.
  for (CUstream& stream : streams_) {
    check(driver().cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, greatest),
          "create a CUDA stream");
  }
}

Gpu::~Gpu() {
  dispose(context_, [streams = streams_] {
    for (CUstream stream : streams) {
      driver().cuStreamDestroy(stream);
    }
  });
}

Segment* Gpu::segment_of(const Allocation& allocation) {
  if (allocation.exportable == 0 || allocation.managed != 0) {
    return nullptr;
  }
  if (Segment* own = heap().find(to_pointer(allocation.start), 1)) {
    return own;
  }
  auto next = borrowed_.lower_bound(allocation.start + allocation.size);
  while (next != borrowed_.begin()) {
    const auto last = std::prev(next);
    const auto& [id, segment] = last->second;
    if (id == allocation.id) {
      return segment.get();
    }
    if (last->first + segment->size() <= allocation.start) {
      break;
    }
    borrowed_.erase(last);  // It was freed, and its address has been reused.
  }
  Borrowed fresh{allocation.id, Segment::borrow(to_pointer(allocation.start), allocation.size)};
  return borrowed_.emplace_hint(next, allocation.start, std::move(fresh))->second.segment.get();
}

void Gpu::maintain() {
  try {
    std::erase_if(borrowed_, [](const auto& entry) {
      return allocation_at(to_pointer(entry.first)).id != entry.second.id;
    });
  } catch (const Error& error) {
    set_failure(error.status());
  }
}

void Gpu::note(CUresult result) {
  if (result != CUDA_SUCCESS) {
    set_failure(status_of(result, fmt::format("use CUDA device {} any more", context_.index())));
  }
}

template <typename Enqueue>
DeviceWork Gpu::start(StreamKind kind, const Enqueue& enqueue) {
  const PrimaryContext::Scope scope(context_);
  CUstream stream = streams_[static_cast<std::size_t>(kind)];
  CUevent event = nullptr;
  const CUresult result = enqueue(stream);
  note(result == CUDA_SUCCESS ? context_.record(stream, event) : result);
  return {*this, std::bit_cast<Ticket>(event)};
}

bool Gpu::collect(Ticket ticket) {
  auto* event = std::bit_cast<CUevent>(ticket);
  if (event == nullptr) {
    return true;
  }
  const PrimaryContext::Scope scope(context_);
  const CUresult result = driver().cuEventQuery(event);
  if (result == CUDA_ERROR_NOT_READY) {
    return false;
  }
  note(result);
  context_.give_back(event);
  return true;
}

DeviceWork Gpu::copy(const Buffer& to, const Buffer& from) {
  const StreamKind kind = to.device == nullptr     ? StreamKind::to_host
                          : from.device == nullptr ? StreamKind::from_host
                                                   : StreamKind::between_devices;
  return start(kind, [&](CUstream stream) {
    return driver().cuMemcpyAsync(address_of(to.data), address_of(from.data), from.size, stream);
  });
}

DeviceWork Gpu::zero(const Buffer& buffer) {
  return start(StreamKind::kernels, [&](CUstream stream) {
    return driver().cuMemsetD8Async(address_of(buffer.data), 0, buffer.size, stream);
  });
}

DeviceWork Gpu::pack(const Tensor& tensor, std::byte* packed) {
  RepackLaunch launch = plan_repack(tensor, packed, row_count(tensor), false);
  return start(StreamKind::kernels, [&](CUstream stream) {
    return context_.launch(Kernel::repack, stream, &launch, launch.count);
  });
}

DeviceWork Gpu::unpack(const std::byte* packed, const Tensor& tensor, std::uint64_t rows) {
  RepackLaunch launch = plan_repack(tensor, packed, rows, true);
  return start(StreamKind::kernels, [&](CUstream stream) {
    return context_.launch(Kernel::repack, stream, &launch, launch.count);
  });
}

DeviceWork Gpu::combine(const Combination& work) {
  CombineLaunch launch{.output = work.output,
                       .count = work.count,
                       .scale = work.scale,
                       .divisor = work.divisor,
                       .reduction = work.reduction,
                       .element = *kernels::element_of(work.dtype)};
  for (const Term& term : work.terms) {
    launch.terms[launch.term_count++] = {term.data, term.scale, *kernels::element_of(term.dtype)};
  }
  return start(StreamKind::kernels, [&](CUstream stream) {
    return context_.launch(Kernel::combine, stream, &launch, launch.count);
  });
}

std::optional<DeviceHandle> Gpu::share(const Segment& segment) {
  const PrimaryContext::Scope scope(context_);
  CUipcMemHandle handle{};
  if (driver().cuIpcGetMemHandle(&handle, address_of(segment.data())) != CUDA_SUCCESS) {
    return {};
  }
  return DeviceHandle{std::bit_cast<decltype(DeviceHandle::opaque)>(handle), this_process(),
                      address_of(segment.data()), segment.size()};
}

std::shared_ptr<std::byte> Gpu::open(const DeviceHandle& handle) {
  // A process cannot open its own handles, and has no need to.
  if (handle.process == this_process()) {
    return {to_pointer(handle.address), [](std::byte*) {}};
  }
  const PrimaryContext::Scope scope(context_);
  CUdeviceptr address = 0;
  if (driver().cuIpcOpenMemHandle(&address, std::bit_cast<CUipcMemHandle>(handle.opaque),
                                  CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) != CUDA_SUCCESS) {
    return nullptr;
  }
  return {to_pointer(address), [&context = context_, address](std::byte*) {
            dispose(context, [address] { driver().cuIpcCloseMemHandle(address); });
          }};
}

std::shared_ptr<void> Gpu::pin(const std::shared_ptr<Segment>& segment) {
  return try_to_pin(context_, segment);
}

Descriptor Gpu::offer_to_card(const Segment& segment) {
  const PrimaryContext::Scope scope(context_);
  const CUdeviceptr address = address_of(segment.data());
  // Otherwise a synchronous copy of the application's may return before a card can see its bytes.
  const unsigned on = 1;
  driver().cuPointerSetAttribute(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, address);
  const auto page = static_cast<std::uint64_t>(sysconf(_SC_PAGESIZE));
  int file = -1;
  if (attribute(context_.device(), CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) == 0 ||
      (address | segment.size()) % page != 0 ||
      driver().cuMemGetHandleForAddressRange(
          &file, address, segment.size(), CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0) != CUDA_SUCCESS) {
    return {};
  }
  return {file, "export GPU memory"};
}

void Gpu::flush_card_writes() {
  if (must_flush_) {
    const PrimaryContext::Scope scope(context_);
    driver().cuFlushGPUDirectRDMAWrites(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
                                        CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER);
  }
}

}  // namespace pushmesh::cuda

// Streams, events and graphs.
#include <array>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "gpu/double/double.h"

using Work = std::function<void()>;

struct CUgraph_st {
  std::vector<Work> nodes;
};

struct CUgraphExec_st : CUgraph_st {};

struct CUstream_st {
  CUcontext context = nullptr;
  std::deque<Work> queue;
  std::uint64_t queued = 0;
  std::uint64_t ended = 0;
  bool running = false;
  std::unique_ptr<CUgraph_st> capture;
};

struct CUevent_st {
  CUstream stream = nullptr;
  std::uint64_t position = 0;
};

namespace cuda_double {
namespace {

/// Long enough that whoever does not wait reads too early.
constexpr std::chrono::microseconds lateness(150);

constexpr std::size_t queue_depth = 1024;

struct Streams {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<CUstream_st> all{device_count};  ///< The default streams come first.
  std::deque<CUevent_st> events;
  int captures = 0;
  bool spoilt = false;
};

Streams& state() {
  static auto* const streams = new Streams;
  return *streams;
}

thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

bool is_default(CUstream stream) { return reinterpret_cast<std::uintptr_t>(stream) <= 2; }

/// Runs `body` on a stream of the current context, under the lock.
template <typename Body>
CUresult with_stream(CUstream stream, const Body& body) {
  if (readiness() != CUDA_SUCCESS) {
    return readiness();
  }
  std::unique_lock lock(state().mutex);
  if (!is_default(stream) && stream->context != current()) {
    return CUDA_ERROR_INVALID_HANDLE;
  }
  return body(is_default(stream) ? state().all.at(current()->device) : *stream, lock);
}

void run(CUstream_st& stream) {
  std::unique_lock lock(state().mutex);
  while (!stream.queue.empty()) {
    const Work work = std::move(stream.queue.front());
    stream.queue.pop_front();
    lock.unlock();
    std::this_thread::sleep_for(lateness);
    work();
    lock.lock();
    ++stream.ended;
    state().changed.notify_all();
  }
  stream.running = false;
}

void wait_until(const CUstream_st& stream, std::uint64_t position,
                std::unique_lock<std::mutex>& lock) {
  state().changed.wait(lock, [&] { return stream.ended >= position; });
}

void wait_for_room(const CUstream_st& stream, std::unique_lock<std::mutex>& lock) {
  state().changed.wait(lock, [&] { return stream.queued - stream.ended < queue_depth; });
}

}  // namespace

CUresult enqueue(CUstream stream, Work work) {
  return with_stream(stream, [&](CUstream_st& target, auto& lock) {
    if (target.capture) {
      target.capture->nodes.push_back(std::move(work));
      return CUDA_SUCCESS;
    }
    wait_for_room(target, lock);
    target.queue.push_back(std::move(work));
    ++target.queued;
    if (!std::exchange(target.running, true)) {
      std::thread(run, std::ref(target)).detach();
    }
    return CUDA_SUCCESS;
  });
}

void synchronize_device() {
  std::unique_lock lock(state().mutex);
  std::vector<std::pair<const CUstream_st*, std::uint64_t>> ends;
  for (const CUstream_st& stream : state().all) {
    ends.emplace_back(&stream, stream.queued);
  }
  for (const auto& [stream, position] : ends) {
    wait_until(*stream, position, lock);
  }
}

CUresult unsafe_during_capture() {
  const std::scoped_lock lock(state().mutex);
  if (state().captures != 0 && capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL) {
    state().spoilt = true;
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  }
  return readiness();
}

}  // namespace cuda_double

using namespace cuda_double;

CUresult cuStreamCreate(CUstream* stream, unsigned /*flags*/) {
  const std::scoped_lock lock(state().mutex);
  *stream = &state().all.emplace_back();
  (*stream)->context = current();
  return readiness();
}

/// The default stream would wait for any other kind, and the double does not imitate that.
CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int /*priority*/) {
  return flags == CU_STREAM_NON_BLOCKING ? cuStreamCreate(stream, flags) : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuStreamDestroy(CUstream stream) {
  return with_stream(stream, [](CUstream_st& target, auto& /*lock*/) {
    target.context = nullptr;
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  const std::scoped_lock lock(state().mutex);
  *context = is_default(stream) ? current() : stream->context;
  return *context != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuStreamQuery(CUstream stream) {
  return with_stream(stream, [](CUstream_st& target, auto& /*lock*/) {
    return target.ended == target.queued ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
  });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return with_stream(stream, [](CUstream_st& target, auto& lock) {
    wait_until(target, target.queued, lock);
    return readiness();
  });
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* data) {
  return enqueue(stream, [=] { function(data); });
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr address, cuuint32_t value,
                             unsigned flags) {
  auto* word = reinterpret_cast<std::uint32_t*>(resolve(address, sizeof value));
  if (flags != CU_STREAM_WAIT_VALUE_GEQ) {
    return CUDA_ERROR_NOT_SUPPORTED;
  }
  return enqueue(stream, [=] {
    while (static_cast<std::int32_t>(std::atomic_ref(*word).load() - value) < 0) {
      std::this_thread::sleep_for(lateness);
    }
  });
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  const std::scoped_lock lock(state().mutex);
  *event = &state().events.emplace_back();
  return readiness();
}

CUresult cuEventDestroy(CUevent /*event*/) { return readiness(); }

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return with_stream(stream, [&](CUstream_st& target, auto& lock) {
    wait_for_room(target, lock);
    *event = {&target, target.queued};
    return target.capture ? CUDA_ERROR_NOT_SUPPORTED : CUDA_SUCCESS;
  });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned /*flags*/) {
  return enqueue(stream, [awaited = *event] {
    std::unique_lock lock(state().mutex);
    wait_until(*awaited.stream, awaited.position, lock);
  });
}

CUresult cuEventQuery(CUevent event) {
  if (const CUresult problem = unsafe_during_capture(); problem != CUDA_SUCCESS) {
    return problem;
  }
  const std::scoped_lock lock(state().mutex);
  return event->stream->ended >= event->position ? readiness() : CUDA_ERROR_NOT_READY;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return with_stream(stream, [&](CUstream_st& target, auto& /*lock*/) {
    *status = target.capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode /*mode*/) {
  return with_stream(stream, [](CUstream_st& target, auto& /*lock*/) {
    target.capture = std::make_unique<CUgraph_st>();
    ++state().captures;
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return with_stream(stream, [&](CUstream_st& target, auto& /*lock*/) {
    *graph = target.capture.release();
    --state().captures;
    return std::exchange(state().spoilt, false) ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
                                                : CUDA_SUCCESS;
  });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* ready, CUgraph graph,
                                     unsigned long long /*flags*/) {
  *ready = new CUgraphExec_st{*graph};
  return readiness();
}

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
  for (const Work& node : graph->nodes) {
    enqueue(stream, node);
  }
  return readiness();
}

CUresult cuGraphDestroy(CUgraph graph) {
  delete graph;
  return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec graph) {
  delete graph;
  return CUDA_SUCCESS;
}

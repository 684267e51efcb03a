// A stand-in for libcuda.so.1, for machines without a GPU. It is as strict as the driver's manual:
//
// - The host faults if it touches device memory.
// - Each stream is a thread, which does its work late. A call that finds its queue full blocks.
// - Calls need a current context, and copies must stay inside their allocations.
// - Freeing waits for the whole device, and a process cannot open its own IPC handles.
// - A call that is unsafe during a capture spoils the capture.
//
// It has two devices, and runs the library's own kernels, compiled for the host.
// CUDA_DOUBLE_LACKS is a list of what does not work: devices, ipc, pinning.
// With CUDA_DOUBLE_PEERMEM=1 device memory can be touched, so that Soft-RoCE can register it.
#pragma once

#include <cuda.h>

#include <atomic>
#include <cstddef>
#include <functional>
#include <string_view>

struct CUctx_st {
  int device = 0;
  std::atomic<bool> active{false};
};

namespace cuda_double {

inline constexpr int device_count = 2;
inline constexpr std::size_t device_bytes = std::size_t{1} << 30;

bool lacks(std::string_view feature);
bool initialized();

/// The calling thread's context, or null.
CUcontext current();
/// What a call that needs a context fails with, if anything.
CUresult readiness();
/// Every later call fails, as after a fault in a kernel.
void break_device(CUresult cause);

/// Where the bytes of a range really are; null if it is partly device memory or has been freed.
std::byte* resolve(CUdeviceptr address, std::size_t size);

CUresult enqueue(CUstream stream, std::function<void()> work);
void synchronize_device();
/// For calls that are not allowed during a capture.
CUresult unsafe_during_capture();

}  // namespace cuda_double

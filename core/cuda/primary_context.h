#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "base/immovable.h"
#include "cuda/driver.h"
#include "cuda/launches.h"
#include "memory/segment.h"

namespace pushmesh::cuda {

/// A device's primary context, which is the one that the CUDA runtime and so the application uses,
/// and what all nodes share in it. It lasts as long as the process. Thread-safe.
class PrimaryContext : Immovable {
 public:
  /// Creates the primary context if the application has not. Throws if it cannot be had.
  static PrimaryContext& of(std::int32_t index);
  /// Throws rather than create one.
  static PrimaryContext& in_use(std::int32_t index);

  /// Makes the context current, and then leaves the thread as it was. Meanwhile our calls do not
  /// spoil a graph that is being captured, as they would in CUDA's default mode.
  class Scope : Immovable {
   public:
    explicit Scope(const PrimaryContext& context);
    ~Scope();

   private:
    bool pushed_;
    CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  };

  /// A word of pinned memory that a stream can wait for. It only ever counts up.
  struct Latch {
    std::uint32_t* host;
    CUdeviceptr device;
  };

  [[nodiscard]] std::int32_t index() const { return index_; }
  [[nodiscard]] CUdevice device() const { return device_; }
  [[nodiscard]] CUcontext handle() const { return handle_; }

  // These need a Scope, but for the two that give back.

  /// Records an event on `stream`. It may be given back before it has happened.
  CUresult record(CUstream stream, CUevent& event);
  void give_back(CUevent event) noexcept;
  Latch take_latch();
  void give_back(const Latch& latch) noexcept;

  /// With enough threads for `count` items.
  CUresult launch(Kernel kernel, CUstream stream, void* argument, std::uint64_t count) const;

 private:
  explicit PrimaryContext(std::int32_t index);

  std::int32_t index_;
  CUdevice device_;
  CUcontext handle_ = nullptr;
  std::uint64_t most_blocks_;
  std::array<CUfunction, 5> kernels_{};

  std::mutex mutex_;
  std::vector<CUevent> events_;  ///< Spare, with room for all.
  std::size_t event_count_ = 0;
  std::vector<Latch> latches_;  ///< Likewise.
  std::vector<std::shared_ptr<Segment>> latch_pages_;
};

}  // namespace pushmesh::cuda

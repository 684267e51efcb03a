#pragma once

#include <cstdint>
#include <thread>

#include "base/immovable.h"
#include "pushmesh/op.h"

namespace pushmesh::capi {

/// Has threads that share a CUDA stream submit their operations in the stream's order. One that
/// waits for another's hold would otherwise deadlock with it, if it were submitted first.
class StreamLock : Immovable {
 public:
  explicit StreamLock(const pushmesh_stream& stream);
  ~StreamLock();

 private:
  struct Key {
    std::uint64_t handle;
    std::int32_t device;
    std::thread::id thread;  ///< Only for the handle that means each thread's own stream.

    bool operator==(const Key&) const = default;
  };
  struct Table;

  static Table& table();

  Key key_;
};

}  // namespace pushmesh::capi

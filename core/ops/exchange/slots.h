#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <utility>

#include "memory/memory.h"

namespace pushmesh::exchange {

/// Where one worker's pushes of one key land.
struct Slot {
  Buffer buffer;
  Dtype dtype{};
  pushmesh_device device{};
  const std::byte* origin = nullptr;  ///< The first byte of the tensor that it was cut from.
  std::shared_ptr<Segment> borrowed;  ///< Lets links register an application's memory once.
  /// Requests that hold it: one, or two while an answer ends and the next push has already come.
  int holders = 0;
};

/// A server's registered receive buffers.
class Slots {
 public:
  /// Throws invalid_argument, and then changes nothing.
  void add(const Tensor& tensor, std::span<const std::int32_t> workers,
           std::span<const std::uint64_t> keys, const Memory& memory);
  /// Throws invalid_argument unless `tensor` is registered and no request holds a slot of it.
  /// Returns all that was registered.
  Buffer check_removable(const Tensor& tensor, const Memory& memory) const;
  void remove(const std::byte* origin);

  [[nodiscard]] bool empty() const { return slots_.empty(); }

  Slot* find(std::int32_t worker, std::uint64_t key) {
    const auto found = slots_.find({worker, key});
    return found == slots_.end() ? nullptr : &found->second;
  }

 private:
  std::map<std::pair<std::int32_t, std::uint64_t>, Slot> slots_;
};

}  // namespace pushmesh::exchange

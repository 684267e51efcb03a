#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "memory/budget.h"
#include "memory/heap.h"
#include "ops/store/messages.h"
#include "wire/codec.h"

namespace pushmesh::store {

/// Bytes of the library's own, aligned for any element.
class Payload {
 public:
  /// So many travel inside a message. More lie in the heap, where links can reach them.
  static constexpr std::uint64_t max_eager = 8192;

  Payload() = default;

  /// The contents are undefined. Throws out_of_memory.
  Payload(std::uint64_t size, Heap& heap, Budget& budget) : size_(size) {
    if (size <= max_eager) {
      small_.resize(size);
    } else {
      charge_ = Charge(budget, size);
      block_ = heap.allocate(size);
    }
  }

  /// The first `size` bytes of `block`.
  Payload(Block block, std::uint64_t size, Charge charge)
      : block_(std::move(block)), charge_(std::move(charge)), size_(size) {}

  /// A copy of at most max_eager bytes.
  explicit Payload(Bytes bytes) : small_(bytes.begin(), bytes.end()), size_(bytes.size()) {}

  /// As much of `text` as can be carried.
  static Payload of_text(std::string_view text) {
    return Payload(as_bytes(text.substr(0, max_eager)));
  }

  [[nodiscard]] std::uint64_t size() const { return size_; }
  [[nodiscard]] std::byte* data() { return block_ ? block_.buffer().data : small_.data(); }
  [[nodiscard]] Bytes bytes() const {
    return {block_ ? block_.buffer().data : small_.data(), size_};
  }
  [[nodiscard]] std::string text() const {
    return {reinterpret_cast<const char*>(bytes().data()), size_};
  }

  /// For one that is too large to be carried.
  [[nodiscard]] Buffer buffer() const { return block_.buffer().slice(0, size_); }

 private:
  std::vector<std::byte> small_;
  Block block_;
  Charge charge_;
  std::uint64_t size_ = 0;
};

struct Message {
  Head head;
  Payload payload;
  Status refusal;  ///< Why the receiver had no room for the payload, which is then missing.
};

/// What `fill(Writer&)` writes, which is `bound` bytes at most.
template <typename Fill>
std::vector<std::byte> encode(std::size_t bound, const Fill& fill) {
  std::vector<std::byte> bytes(bound);
  Writer out(bytes);
  fill(out);
  bytes.resize(out.size());
  return bytes;
}

}  // namespace pushmesh::store

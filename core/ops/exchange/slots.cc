#include "ops/exchange/slots.h"

#include "base/status.h"

namespace pushmesh::exchange {

void Slots::add(const Tensor& tensor, std::span<const std::int32_t> workers,
                std::span<const std::uint64_t> keys, const Memory& memory) {
  Buffer whole = memory.view(tensor);
  const std::size_t count = keys.size();
  if (!is_contiguous(tensor)) {
    fail(Code::invalid_argument, "a registered buffer must be contiguous");
  }
  if (count == 0 || whole.size == 0 || element_count(tensor) % count != 0 ||
      whole.size % count != 0) {
    fail(Code::invalid_argument, "{} cannot be cut into {} equal slots", describe(tensor), count);
  }
  std::shared_ptr<Segment> borrowed;
  if (whole.device == nullptr) {
    whole.segment = memory.find(whole.data, whole.size);
    if (whole.segment == nullptr) {
      borrowed = Segment::borrow(whole.data, whole.size);
      whole.segment = borrowed.get();
    }
  } else if (whole.segment != nullptr) {
    borrowed = whole.segment->shared_from_this();
  }
  const std::uint64_t size = whole.size / count;
  decltype(slots_) added;
  for (std::size_t index = 0; index < count; ++index) {
    const std::pair name(workers[index], keys[index]);
    const Slot slot{whole.slice(index * size, size), tensor.dtype, tensor.device, whole.data,
                    borrowed};
    if (slots_.contains(name) || !added.emplace(name, slot).second) {
      fail(Code::invalid_argument, "key {} of worker {} has a slot already", name.second,
           name.first);
    }
  }
  slots_.merge(added);
}

Buffer Slots::check_removable(const Tensor& tensor, const Memory& memory) const {
  Buffer whole{memory.view(tensor).data};
  const std::byte* origin = whole.data;
  for (const auto& [name, slot] : slots_) {
    whole.size += slot.origin == origin ? slot.buffer.size : 0;
    if (slot.origin == origin && slot.holders > 0) {
      fail(Code::invalid_argument,
           "the slot for key {} of worker {} holds a request; receive and answer it first",
           name.second, name.first);
    }
  }
  if (whole.size == 0) {
    fail(Code::invalid_argument, "{} is not a registered buffer", describe(tensor));
  }
  return whole;
}

void Slots::remove(const std::byte* origin) {
  std::erase_if(slots_, [&](const auto& entry) { return entry.second.origin == origin; });
}

}  // namespace pushmesh::exchange

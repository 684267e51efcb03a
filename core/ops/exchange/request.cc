#include "ops/exchange/request.h"

#include <limits>

#include "ops/exchange/messages.h"
#include "ops/exchange/server.h"

namespace pushmesh::exchange {
namespace {

/// Enough for any element type and any vector load.
constexpr std::size_t eager_alignment = 64;

/// Copies `bytes` to the next aligned place at or after `next`, which it moves on.
std::byte* keep(std::byte*& next, Bytes bytes) {
  std::byte* place = next + (0 - reinterpret_cast<std::uintptr_t>(next)) % eager_alignment;
  copy_bytes(place, bytes.data(), bytes.size());
  next = place + bytes.size();
  return place;
}

}  // namespace

[[gnu::flatten]] void Request::read(Peer& from, Reader body) {
  worker = &from;
  id = static_cast<std::uint32_t>(body.varint(std::numeric_limits<std::uint32_t>::max()));
  flags = body.fixed<std::uint8_t>();
  info.worker = from.id().rank;
  info.priority = static_cast<std::int32_t>(body.signed_varint());
  info.tag = body.varint();
  offer = body.varint();
  info.flags = (flags & flag_allow_short) != 0 ? PUSHMESH_OP_ALLOW_SHORT : 0;
  const std::uint64_t most = std::min<std::uint64_t>(max_tensors, body.left());
  pushes.resize(info.push_count = body.varint(most));
  pulls.resize(info.pull_count = body.varint(most));
  tensors.resize(pushes.size() + pulls.size());
  keys.resize(tensors.size());
  info.push = tensors.data();
  info.push_keys = keys.data();
  info.pull = tensors.data() + pushes.size();
  info.pull_keys = keys.data() + pushes.size();

  const std::size_t room = body.left() + eager_alignment * (pushes.size() + 1);
  if (storage.size() < room) {
    storage.resize(room);
  }
  std::byte* next = storage.data();
  const Bytes meta = body.sized();
  info.meta = keep(next, meta);
  info.meta_size = meta.size();

  expected = paths = 0;
  std::size_t index = 0;
  for (Push& push : pushes) {
    keys[index] = body.varint();
    Tensor& tensor = tensors[index++] = push.layout.read(body);
    push.place = {.size = push.layout.bytes()};
    push.copier = nullptr;
    push.eager = body.fixed<std::uint8_t>() != 0;
    if (push.eager) {
      tensor.data = push.place.data = keep(next, body.raw(push.place.size));
    } else if (push.place.size == 0) {
      fail_malformed("an empty push is not carried");
    } else {
      expected += push.place.size;
    }
  }
  granted = expected == 0;
  large = !granted;
  std::uint64_t eager_pulls = 0;
  for (Pull& pull : pulls) {
    keys[index] = body.varint();
    tensors[index++] = pull.layout.read(body);
    const std::uint64_t size = pull.layout.bytes();
    pull.region.reset();
    if (body.fixed<std::uint8_t>() != 0) {
      eager_pulls += size;
    } else if (pull.region.emplace(body.fixed<Region>()).size < size) {
      fail_malformed("a pull's region is too small");
    }
    large = large || pull.region;
  }
  if (eager_pulls > from.inline_limit()) {
    fail_malformed("too much is to be carried in a reply");
  }
  stage = Stage::arriving;
  demand = Demand::none;
  bound = abandoned = lent = replied = false;
}

bool Request::bulky() const {
  constexpr std::size_t modest = std::size_t{64} << 10;
  return storage.size() > modest;
}

bool Request::traced() const { return (flags & flag_traced) != 0; }

std::uint64_t Request::room_needed() const {
  std::uint64_t needed = 0;
  for (const Push& push : pushes) {
    needed += push.eager || push.slot != nullptr ? 0 : push.place.size;
  }
  return needed;
}

bool Request::copying() {
  for (Push& push : pushes) {
    if (push.copy.running()) {
      server.context().revisit(*this);
    }
  }
  return revisit_due();
}

void Request::advance() { server.advance(*this); }

}  // namespace pushmesh::exchange

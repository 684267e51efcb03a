#include "ops/exchange/intake.h"

#include <algorithm>
#include <span>

#include "ops/exchange/messages.h"

namespace pushmesh::exchange {
namespace {

bool share_a_key(const Request& a, const Request& b) {
  const std::span keys(a.info.push_keys, a.info.push_count);
  return std::ranges::find_first_of(keys, std::span(b.info.push_keys, b.info.push_count)) !=
         keys.end();
}

DeviceMemory* receive_device(const Mesh& mesh) {
  const std::optional<std::int32_t> index = mesh.settings().receive_device;
  return index ? mesh.memory().kind_of({PUSHMESH_DEVICE_CUDA, *index}) : nullptr;
}

}  // namespace

Intake::Intake(Mesh& mesh)
    : mesh_(mesh), device_(receive_device(mesh)), limit_(mesh.memory().budget().limit()) {}

void Intake::add(Request& request) {
  if (request.expected == 0 && slots_.empty() && device_ == nullptr) {
    make_ready(request);
    return;
  }
  request.stage = Request::Stage::arriving;
  request.bound = false;
  arriving_.insert(std::ranges::upper_bound(arriving_, &request, precedes), &request);
  stirred_ = true;
}

void Intake::adopt_blocks(const Request& request) {
  pooled_ += request.pooled;
  unread_ += request.pooled;
}

std::uint64_t Intake::room_for_offers() const {
  const std::uint64_t prefetch = mesh_.settings().prefetch;
  return std::min(prefetch - std::min(unread_, prefetch), limit_ - std::min(pooled_, limit_)) / 2;
}

bool Intake::waits_for_slots(const Channel& worker) const {
  return std::ranges::any_of(arriving_, [&](const Request* request) {
    return request->worker == &worker && !request->bound;
  });
}

void Intake::remove(Request& request) {
  std::erase(arriving_, &request);
  stir();
}

void Intake::run(std::vector<Refusal>& refusals) {
  stirred_ = false;
  unbound_.clear();
  for (Request* request : arriving_) {
    const bool landing = request->granted && request->landing.landed() < request->expected;
    try {
      if (!request->bound) {
        bind(*request);
      }
      if (request->bound && !request->granted) {
        grant(*request);
      }
      if (request->bound && device_ != nullptr) {
        house_carried(*request);
      }
    } catch (const Error& error) {
      // A worker that is writing has been promised the room, so it hears when it has finished.
      if (!landing) {
        refusals.push_back({request, error.status()});
      }
    }
    if (!request->bound) {
      unbound_.push_back(request);
    } else if (request->granted && request->landing.landed() >= request->expected) {
      place(*request);
    }
  }
  std::erase_if(arriving_,
                [](const Request* request) { return request->stage != Request::Stage::arriving; });
}

/// A request that took a slot ahead of one that must be delivered first would deadlock with it.
/// Only one that the application has asked for by its tag may pass others, and then not for their
/// slots.
bool Intake::must_queue_behind_others(const Request& request) const {
  return std::ranges::any_of(unbound_, [&](const Request* earlier) {
    return earlier->worker == request.worker && earlier->info.priority == request.info.priority &&
           (request.demand == Demand::none || share_a_key(*earlier, request));
  });
}

/// Takes all of the request's slots, or none.
void Intake::bind(Request& request) {
  wanted_.clear();
  bool free = true;
  for (std::size_t index = 0; !slots_.empty() && index < request.pushes.size(); ++index) {
    Request::Push& push = request.pushes[index];
    Slot* slot = slots_.find(request.info.worker, request.keys[index]);
    if (slot == nullptr) {
      continue;
    }
    const Tensor& tensor = request.tensors[index];
    if (!same_dtype(tensor.dtype, slot->dtype) || push.place.size > slot->buffer.size) {
      fail(Code::mismatch, "the push of key {} is {}, but its registered slot holds {} bytes of {}",
           request.keys[index], describe(tensor), slot->buffer.size, dtype_name(slot->dtype));
    }
    if (std::ranges::count(wanted_, slot, &Wanted::slot) != 0) {
      fail(Code::mismatch, "key {} is pushed twice in one request, but has one registered slot",
           request.keys[index]);
    }
    wanted_.push_back({&push, slot});
    free = free && (push.slot != nullptr ||
                    (slot->holders == 0 && !slot->offered && !must_queue_behind_others(request)));
  }
  for (const auto& [push, slot] : wanted_) {
    if (free && push->slot == nullptr) {
      push->slot = slot;
      ++slot->holders;
    }
  }
  request.bound = free;
  // A receive that is waiting can now insist on it.
  mesh_.pulse().news += free && request.demand != Demand::none ? 1 : 0;
}

void Intake::grant(Request& request) {
  std::uint64_t needed = 0;
  for (const Request::Push& push : request.pushes) {
    needed += push.carried || push.slot != nullptr ? 0 : push.place.size;
  }
  if (request.demand == Demand::required) {
    if (pooled_ - unread_ + needed > limit_) {
      fail(Code::out_of_memory,
           "its pushes need {} bytes and the application holds {} in other requests, but "
           "memory_limit is {}; release requests sooner, or raise it",
           needed, pooled_ - unread_, limit_);
    }
  } else if (needed != 0 &&
             (pooled_ + needed > limit_ ||
              (request.demand == Demand::none && unread_ + needed > mesh_.settings().prefetch))) {
    return;
  }
  for (Request::Push& push : request.pushes) {
    if (push.carried) {
      continue;
    }
    if (push.slot != nullptr) {
      push.place = push.slot->buffer.slice(0, push.place.size);
    } else {
      push.place = pool(request, push);
    }
  }
  for (const Request::Push& push : request.pushes) {
    if (!push.carried) {
      request.worker->expose(request.landing, push.place);
    }
  }
  const std::vector<Region>& regions = request.landing.regions();
  request.worker->send(Service::exchange, Message::grant,
                       fixed_bound + regions.size() * sizeof(Region), [&](Writer& out) {
                         out.varint(request.id);
                         out.raw(std::as_bytes(std::span(regions)));
                       });
  request.granted = true;
}

const Buffer& Intake::pool(Request& request, Request::Push& push) {
  push.block = heap().allocate(push.place.size);
  request.pooled += push.place.size;
  pooled_ += push.place.size;
  unread_ += push.place.size;
  return push.block.buffer();
}

/// Pushes that came in the message are to be on the device like any other.
void Intake::house_carried(Request& request) {
  for (Request::Push& push : request.pushes) {
    if (push.carried && push.place.size != 0 && push.slot == nullptr && !push.block) {
      pool(request, push);
    }
  }
}

/// Moves bytes that have landed elsewhere to their slots or blocks.
void Intake::place(Request& request) {
  request.paths |= request.landing.paths();
  request.worker->revoke(request.landing);
  request.expected = 0;
  for (std::size_t index = 0; index < request.pushes.size(); ++index) {
    Request::Push& push = request.pushes[index];
    const Buffer& home = push.slot != nullptr ? push.slot->buffer
                         : push.block         ? push.block.buffer()
                                              : push.place;
    if (push.place.data != home.data && !push.copy.running()) {
      const Buffer target = home.slice(0, push.place.size);
      if (target.size != 0 && (target.device != nullptr || push.place.device != nullptr)) {
        push.copy = start_copy(target, push.place);
        request.paths |= PUSHMESH_PATH_STAGED;
      } else {
        copy_bytes(target.data, push.place.data, target.size);
      }
      push.place = target;
    }
    request.tensors[index].data = push.place.data;
    request.tensors[index].device = push.slot != nullptr ? push.slot->device : device_of(device_);
  }
  if (!request.copying()) {
    make_ready(request);
  }
}

void Intake::make_ready(Request& request) {
  request.stage = Request::Stage::ready;
  if (request.traced()) {
    request.trace[0] = clock_ns();
  }
  ++mesh_.pulse().news;
}

void Intake::on_delivery(const Request& request) {
  if (request.pooled != 0) {
    unread_ -= request.pooled;
    stir();
  }
}

void Intake::free_slots(Request& request) {
  for (Request::Push& push : request.pushes) {
    if (push.slot != nullptr) {
      --std::exchange(push.slot, nullptr)->holders;
      stir();
    }
  }
}

void Intake::free_blocks(Request& request, bool delivered) {
  if (request.pooled == 0) {
    return;
  }
  for (Request::Push& push : request.pushes) {
    push.block.reset();
  }
  pooled_ -= request.pooled;
  unread_ -= delivered ? 0 : request.pooled;
  request.pooled = 0;
  stir();
}

}  // namespace pushmesh::exchange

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

DeviceMemory* receive_device(const Context& context) {
  const std::optional<std::int32_t> index = context.settings().receive_device;
  return index ? context.memory().kind_of({PUSHMESH_DEVICE_CUDA, *index}) : nullptr;
}

}  // namespace

Intake::Intake(Context& context)
    : context_(context), device_(receive_device(context)), budget_(context.memory().budget()) {}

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

void Intake::adopt_blocks(const Request& request) { unread_ += request.charge.bytes(); }

/// What has been fetched stays until it is received, so most of the room is kept for what is.
std::uint64_t Intake::prefetch_limit() const {
  return std::min(context_.settings().prefetch, (budget_.limit() - budget_.in_tables()) / 4);
}

std::uint64_t Intake::room_for_offers() const {
  if (short_of_room_ && !arriving_.empty()) {
    return 0;
  }
  const std::uint64_t prefetch = prefetch_limit();
  return std::min(prefetch - std::min(unread_, prefetch), budget_.room()) / 2;
}

bool Intake::waits_for_slots(const Peer& worker) const {
  return std::ranges::any_of(arriving_, [&](const Request* request) {
    return request->worker == &worker && !request->bound;
  });
}

void Intake::remove(Request& request) {
  std::erase(arriving_, &request);
  stir();
}

void Intake::run(std::vector<Refusal>& refusals) {
  unbound_.clear();
  unbound_.reserve(arriving_.size());
  refusals.reserve(arriving_.size());
  stirred_ = short_of_room_ = false;
  const auto forget_ready = [&] {
    std::erase_if(arriving_, [](const Request* request) {
      return request->stage != Request::Stage::arriving;
    });
  };
  try {
    for (Request* request : arriving_) {
      Status outcome = attempt([&] { advance(*request); });
      // A worker that is writing has been promised the room, so it hears when it has finished.
      const bool writing = request->granted && request->recv.landed() < request->expected;
      if (!outcome.ok() && !writing) {
        refusals.push_back({request, std::move(outcome)});
      }
      if (!request->bound) {
        unbound_.push_back(request);
      }
    }
  } catch (const std::exception&) {
    forget_ready();
    throw;
  }
  forget_ready();
}

void Intake::advance(Request& request) {
  if (!request.bound) {
    bind(request);
  }
  if (!request.bound) {
    return;
  }
  if (device_ != nullptr) {
    allocate_for_eager(request);
  }
  if (!request.granted) {
    grant(request);
  }
  if (request.granted && request.recv.landed() >= request.expected) {
    place(request);
  }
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
  context_.activity().events += free && request.demand != Demand::none ? 1 : 0;
}

void Intake::grant(Request& request) {
  const std::uint64_t needed = request.room_needed();
  const std::uint64_t room = budget_.room();
  if (request.demand == Demand::required) {
    if (needed > room) {
      const std::uint64_t tables = budget_.in_tables();
      fail(Code::out_of_memory,
           "its pushes need {} bytes while tables hold {} and other requests {}, but memory_limit "
           "is {}; release requests sooner, or raise it",
           needed, tables, std::max(budget_.used(), tables) - tables, budget_.limit());
    }
  } else if (needed != 0 &&
             (short_of_room_ || needed > room ||
              (request.demand == Demand::none && unread_ + needed > prefetch_limit()))) {
    short_of_room_ = short_of_room_ || needed + prefetch_limit() > room;
    return;
  }
  Charge charge(budget_, needed);
  try {
    send_grant(request);
  } catch (const std::exception&) {
    request.worker->revoke(request.recv);
    for (Request::Push& push : request.pushes) {
      if (!push.eager) {
        push.block.reset();
      }
    }
    throw;
  }
  request.charge = std::move(charge);
  unread_ += needed;
  request.granted = true;
}

void Intake::send_grant(Request& request) {
  for (Request::Push& push : request.pushes) {
    if (push.eager) {
      continue;
    }
    if (push.slot != nullptr) {
      push.place = push.slot->buffer.slice(0, push.place.size);
    } else {
      push.block = heap().allocate(push.place.size);
      push.place = push.block.buffer();
    }
  }
  for (const Request::Push& push : request.pushes) {
    if (!push.eager) {
      request.worker->expose(request.recv, push.place);
    }
  }
  const std::vector<Region>& regions = request.recv.regions();
  request.worker->send(Service::exchange, Message::grant,
                       fixed_bound + regions.size() * sizeof(Region), [&](Writer& out) {
                         out.varint(request.id);
                         out.raw(std::as_bytes(std::span(regions)));
                       });
}

/// Pushes that came in the message are to be on the device like any other.
void Intake::allocate_for_eager(Request& request) {
  for (Request::Push& push : request.pushes) {
    if (push.eager && push.place.size != 0 && push.slot == nullptr && !push.block) {
      push.block = heap().allocate(push.place.size);
    }
  }
}

/// Moves bytes that have landed elsewhere to their slots or blocks.
void Intake::place(Request& request) {
  request.paths |= request.recv.paths();
  request.worker->revoke(request.recv);
  request.expected = 0;
  for (std::size_t index = 0; index < request.pushes.size(); ++index) {
    Request::Push& push = request.pushes[index];
    const Buffer& final_place = push.slot != nullptr ? push.slot->buffer
                                : push.block         ? push.block.buffer()
                                                     : push.place;
    if (push.place.data != final_place.data && !push.copy.running()) {
      const Buffer target = final_place.slice(0, push.place.size);
      if (target.size != 0 && (target.device != nullptr || push.place.device != nullptr)) {
        push.copy = start_copy(target, push.place);
        push.copier = push.place.device != nullptr ? push.place.device : target.device;
        request.paths |= PUSHMESH_PATH_STAGED;
      } else {
        copy_bytes(target.data, push.place.data, target.size);
      }
      push.place = target;
    }
    request.tensors[index].data = push.place.data;
    request.tensors[index].device = push.slot != nullptr ? push.slot->device : device_of(device_);
  }
  if (request.copying()) {
    return;
  }
  for (const Request::Push& push : request.pushes) {
    if (push.copier != nullptr && !push.copier->failure().ok()) {
      throw Error(push.copier->failure());
    }
  }
  make_ready(request);
}

void Intake::make_ready(Request& request) {
  request.stage = Request::Stage::ready;
  if (request.traced()) {
    request.trace[0] = clock_ns();
  }
  ++context_.activity().events;
}

void Intake::on_delivery(const Request& request) {
  if (request.charge.bytes() != 0) {
    unread_ -= request.charge.bytes();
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
  if (request.charge.bytes() == 0 && device_ == nullptr) {
    return;
  }
  for (Request::Push& push : request.pushes) {
    push.block.reset();
  }
  unread_ -= delivered ? 0 : request.charge.bytes();
  request.charge = {};
  stir();
}

}  // namespace pushmesh::exchange

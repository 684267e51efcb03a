#include "ops/exchange/request.h"

#include <algorithm>

#include "base/status.h"
#include "ops/exchange/messages.h"
#include "ops/exchange/server.h"

namespace pushmesh::exchange {
namespace {

/// A worker may have described its call before it had the link.
std::size_t most_eager(const Peer& worker) {
  return std::max(worker.eager_limit(), Peer::unlinked_eager_limit);
}

}  // namespace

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

[[gnu::noinline]] Request::~Request() = default;

Announcement Request::read(Peer& from, Reader body, ReceivedSchemas& schemas) {
  const auto header = body.fixed<RequestHeader>();
  worker = &from;
  id = header.id;
  flags = header.flags;
  const bool labelled = (flags & flag_labelled) != 0;
  info.worker = from.id().rank;
  info.priority = labelled ? static_cast<std::int32_t>(body.signed_varint()) : 0;
  info.tag = labelled ? body.varint() : 0;
  info.flags = (flags & flag_allow_short) != 0 ? PUSHMESH_OP_ALLOW_SHORT : 0;
  stage = Stage::arriving;
  demand = Demand::none;
  bound = pressing = abandoned = lent = replied = offer_due = false;
  const bool changed = (flags & flag_defines) != 0 || schemas.recall(header.schema, schema);
  if (changed || !repeatable || (flags & flag_meta) != 0 || !body.skip(row_codes)) {
    return read_anew(body, schemas, header.schema);
  }
  for (const Push& push : pushes) {
    copy_bytes(push.place.data, body.raw(push.place.size).data(), push.place.size);
  }
  return 0;
}

[[gnu::noinline]] Announcement Request::read_anew(Reader body, ReceivedSchemas& schemas,
                                                  SchemaNumber number) {
  if ((flags & flag_defines) != 0) {
    schemas.define(number, body.sized(), max_tensors, schema);
  }
  pushes.resize(info.push_count = schema.first_count());
  pulls.resize(info.pull_count = schema.size() - pushes.size());
  info.push = schema.tensors();
  info.push_keys = schema.keys();
  info.pull = info.push + pushes.size();
  info.pull_keys = info.push_keys + pushes.size();

  const std::size_t room = body.left() + eager_alignment * (pushes.size() + 1);
  if (storage.size() < room) {
    storage.resize(room);
  }
  std::byte* next = storage.data();
  const Bytes meta = (flags & flag_meta) != 0 ? body.sized() : Bytes();
  info.meta = keep(next, meta);
  info.meta_size = meta.size();

  row_codes.resize(schema.size() * max_varint_size);
  Writer codes(row_codes);
  std::size_t index = 0;
  const auto read_size = [&](bool& eager) {
    const std::uint64_t code = body.varint();
    codes.varint(code);
    eager = code % 2 != 0;
    return schema.set_rows(index++, code / 2);
  };
  for (Push& push : pushes) {
    push.place = {.size = read_size(push.eager)};
  }
  for (Pull& pull : pulls) {
    pull.size = read_size(pull.eager);
  }
  row_codes.resize(codes.size());

  large_bytes = eager_pull_bytes = index = 0;
  for (Push& push : pushes) {
    if (push.eager) {
      push.place.data = keep(next, body.raw(push.place.size));
    } else if (push.place.size == 0) {
      fail_malformed("an empty push is not eager");
    } else {
      large_bytes += push.place.size;
    }
    schema.tensors()[index++].data = push.place.data;
  }
  pull_grant.clear();
  for (const Pull& pull : pulls) {
    if (pull.eager) {
      eager_pull_bytes += pull.size;
    } else if (pull_grant.emplace_back(body.fixed<Region>()).size < pull.size) {
      fail_malformed("a pull's region is too small");
    }
  }
  if (eager_pull_bytes > most_eager(*worker)) {
    fail_malformed("too much of a reply is to be eager");
  }
  large = large_bytes != 0 || !pull_grant.empty();
  repeatable = !large && meta.empty();
  return large ? body.varint() : 0;
}

bool Request::bulky() const {
  return storage.size() > std::size_t{64} << 10 || pulls.size() > 1024;
}

std::uint64_t Request::room_needed() const {
  std::uint64_t needed = 0;
  for (const Push& push : pushes) {
    needed += push.eager || push.slot != nullptr ? 0 : push.place.size;
  }
  return needed;
}

bool Request::overlaps_slots(const std::byte* data, std::uint64_t size) const {
  return std::ranges::any_of(pushes, [&](const Push& push) {
    return push.slot != nullptr && overlap(push.slot->buffer, data, size);
  });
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

Response::Response(Server& server) : Operation(server.context(), verb), server_(server) {}

void Response::submit(Request& request, std::span<const Tensor> tensors, Bytes meta,
                      const Submission& submission) {
  const std::uint64_t start = request.traced() ? clock_ns() : 0;
  tensors_.assign(tensors, Operand::Use::source, context().memory(), "reply");
  for (std::size_t index = 0; index < std::min(tensors_.size(), request.pulls.size()); ++index) {
    if (request.pulls[index].eager && tensors_[index].size() <= most_eager(*request.worker)) {
      tensors_[index].bring_to_host(tensors_[index].size());
    }
  }
  meta_.assign(meta.begin(), meta.end());
  begin(submission);
  request_ = &request;
  request.stage = Request::Stage::answering;
  request.response = this;
  request.trace[2] = start;
  priority_ = submission.priority != 0 ? submission.priority : request.info.priority;
  send_.clear();
  stage_ = Stage::loading;
  shielded([&] {
    if (const std::string problem = find_mismatch(); !problem.empty()) {
      note_failure({Code::mismatch,
                    fmt::format("{} asked for something else: {}", awaited(), problem),
                    request.worker->id()});
      give_up(Code::mismatch, "gave the wrong answer: " + problem);
    } else if (request.abandoned) {
      on_abandoned();
    } else if (!gated()) {
      proceed();
    }
  });
}

void Response::proceed() {
  if (stage_ == Stage::loading) {
    tensors_.load();
  }
  advance();
}

std::string Response::find_mismatch() {
  const pushmesh_request_info& info = request_->info;
  if (tensors_.size() != info.pull_count) {
    return fmt::format("the reply has {} tensors, but the request has {} pulls", tensors_.size(),
                       info.pull_count);
  }
  rows_.resize(tensors_.size());
  for (std::size_t index = 0; index < tensors_.size(); ++index) {
    const Tensor& given = tensors_[index].tensor();
    const Tensor& wanted = info.pull[index];
    const std::optional<std::uint64_t> rows = rows_filled(given, wanted);
    if (!rows || (*rows != row_count(wanted) && info.flags != PUSHMESH_OP_ALLOW_SHORT)) {
      return fmt::format("reply tensor {} is {}, but its pull buffer is {}{}", index,
                         describe(given), describe(wanted),
                         rows ? "; the worker can take fewer rows with allow_short" : "");
    }
    rows_[index] = *rows;
  }
  return {};
}

void Response::start_writing() {
  for (std::size_t index = 0; index < tensors_.size(); ++index) {
    if (!request_->pulls[index].eager) {
      send_.add(tensors_[index].buffer(context().memory()));
    }
  }
  request_->worker->rendezvous().send(send_, request_->pull_grant, priority_);
  request_->pull_grant.clear();
  bulk_.set(context().activity(), send_.sending());
}

void Response::advance() {
  if (tensors_.copying()) {
    context().revisit(*this);
  }
  // Even with nothing to send: the stream may be at work on a slot that would go to the next push.
  if (revisit_due() || gated()) {
    return;
  }
  if (stage_ == Stage::loading) {
    stage_ = Stage::writing;
    if (!request_->pull_grant.empty()) {
      start_writing();
    }
  }
  if (stage_ == Stage::writing && !send_.sending()) {
    stage_ = Stage::draining;
    send_answer();
  }
  if (!send_.pending()) {
    note_paths(request_->paths | send_.paths());
    for (const Operand& tensor : tensors_) {
      note_paths(tensor.paths());
    }
    tensors_.release();
    bulk_.set(context().activity(), false);
    request_->response = nullptr;
    finish();
    server_.conclude(*std::exchange(request_, nullptr));
  }
}

void Response::send_answer() {
  server_.send_answer(*request_, meta_, [&](std::size_t index) {
    return Server::Answer{{tensors_[index].data(), tensors_[index].size()}, rows_[index]};
  });
}

void Response::give_up(Code code, std::string_view why) {
  if (stage_ != Stage::draining) {
    stage_ = Stage::draining;
    request_->worker->rendezvous().cancel(send_);
    server_.send_failure(*request_, code, why);
  }
  advance();
}

void Response::on_abandoned() {
  const Peer& worker = *request_->worker;
  if (worker.gone() && !worker.left_cleanly()) {
    note_failure(worker.close_status());
  }
  give_up(Code::cancelled, "dropped the answer");
}

void Response::abort() {
  if (status().code() == Code::closed) {
    give_up(Code::peer_lost, "has closed before its answer was sent");
  } else {
    give_up(Code::remote_error, fmt::format("gave up its answer: {}", status().message()));
  }
}

void Response::force() { give_up_on(*request_->worker); }

std::string Response::awaited() const { return request_->worker->name(); }

void Response::recycle() noexcept {
  constexpr std::size_t modest = 4096;
  server_.take_back(std::unique_ptr<Response>(this),
                    meta_.capacity() > modest || tensors_.size() > modest);
}

}  // namespace pushmesh::exchange

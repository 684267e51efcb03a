#include "ops/exchange/call.h"

#include <algorithm>
#include <array>

#include "engine/context.h"
#include "ops/exchange/arguments.h"
#include "ops/exchange/client.h"
#include "ops/exchange/push_pull.h"
#include "wire/tensor_codec.h"

namespace pushmesh::exchange {
namespace {

/// Decides which of one side's tensors ride in the message. Ask it about each in turn.
class Allowance {
 public:
  explicit Allowance(const Peer& server) : room_(server.inline_limit()) {}

  bool carries(const Operand& tensor) {
    const bool fits = tensor.size() <= room_ && !tensor.on_device();
    room_ -= fits ? tensor.size() : 0;
    return fits;
  }

 private:
  std::size_t room_;
};

void copy_keys(std::vector<std::uint64_t>& copy, const std::uint64_t* keys, std::uint64_t count) {
  copy.clear();
  if (keys != nullptr) {
    copy.assign(keys, keys + count);
  }
}

void copy_meta(std::vector<std::byte>& copy, Bytes meta) {
  copy.clear();
  if (!meta.empty()) {
    copy.assign(meta.begin(), meta.end());
  }
}

}  // namespace

Call::Call(Client& client, PushPull& operation)
    : client_(client), operation_(operation), context_(client.context()) {}

void Call::prepare(const pushmesh_exchange& exchange, const Submission& submission, bool traced) {
  const NodeId server{Role::server, exchange.server};
  if (!context_.is_member(server)) {
    fail(Code::invalid_argument, "there is no server {}: the job has {} servers", exchange.server,
         context_.roster().servers);
  }
  if (exchange.reserved != 0) {
    fail(Code::invalid_argument, "pushmesh_exchange.reserved must be 0");
  }
  server_ = &context_.peer(server);
  push_.assign(checked_tensors(exchange.push, exchange.push_count, "push"), Operand::Use::source,
               context_.memory(), "push", Operand::Reach::anywhere);
  pull_.assign(checked_tensors(exchange.pull, exchange.pull_count, "pull"),
               Operand::Use::destination, context_.memory(), "pull", Operand::Reach::anywhere);
  copy_keys(push_keys_, exchange.push_keys, exchange.push_count);
  copy_keys(pull_keys_, exchange.pull_keys, exchange.pull_count);
  copy_meta(meta_, checked_meta(exchange.meta, exchange.meta_size));
  rows_.resize(pull_.size());
  flags_ = (submission.allow_short ? flag_allow_short : 0) |
           (traced || context_.journal().watched() ? flag_traced : 0);
  priority_ = submission.priority;
  tag_ = submission.tag;
  reply_ = {.server = exchange.server,
            .traced = traced ? 1 : 0,
            .rows = rows_.data(),
            .pull_count = rows_.size()};
  stamp(PUSHMESH_TRACE_REQUEST_START);
}

void Call::release() {
  push_.release();
  pull_.release();
}

bool Call::bulky() const {
  constexpr std::size_t modest = 4096;
  return meta_.capacity() > modest || push_.size() + pull_.size() > modest;
}

void Call::start(bool gated) {
  stage_ = Stage::queued;
  id_ = 0;
  expected_ = 0;
  awaiting_grant_ = abandoned_ = answered_ = false;
  gated_ = gated;
  transfer_.clear();
  if (!gated) {
    push_.load();
  }
  if (push_.copying()) {
    context_.revisit(*this);
  }
  client_.enqueue(*this);
}

void Call::proceed() {
  if (std::exchange(gated_, false) && stage_ == Stage::queued) {
    push_.load();
    advance();
  }
}

void Call::stamp(pushmesh_trace_point point) {
  if (timed() && reply_.trace[point] == 0) {
    reply_.trace[point] = clock_ns();
  }
}

void Call::end_trace(std::uint64_t now) {
  reply_.trace[PUSHMESH_TRACE_RESPONSE_DISPATCHED] = now;
  if (answered_ && reply_.trace[PUSHMESH_TRACE_RESPONSE_RECEIVED] != 0) {
    context_.journal().note_exchange(server_->id(), std::to_array(reply_.trace));
  }
  if (reply_.traced == 0) {
    std::ranges::fill(reply_.trace, 0);
  }
}

[[gnu::flatten]] std::size_t Call::send(std::uint32_t id, Offers& offers) {
  large_pushes_.clear();
  id_ = id;
  stage_ = Stage::sent;
  std::size_t bound = fixed_bound + meta_.size();
  Allowance pushed(*server_);
  Allowance pulled(*server_);
  for (std::size_t index = 0; index < push_.size(); ++index) {
    bound += max_varint_size + layout_bound(push_[index].tensor()) + 1;
    if (pushed.carries(push_[index])) {
      bound += push_[index].size();
    } else {
      large_pushes_.push_back({push_key(index), push_[index].size()});
    }
  }
  for (const Operand& pull : pull_) {
    bound += max_varint_size + layout_bound(pull.tensor()) + 1 + sizeof(Region);
    if (!pulled.carries(pull)) {
      server_->expose(recv_, pull.buffer(context_.memory()));
    }
  }
  const std::uint64_t offer = server_->capabilities().same_host ? 0 : use_offer(offers);
  const std::size_t size = server_->send(Service::exchange, Message::request, bound,
                                         [&](Writer& out) { write_request(out, offer); });
  bulk_.set(context_.activity(), !large_pushes_.empty() || !recv_.regions().empty());
  if (large_pushes_.empty()) {
    stamp(PUSHMESH_TRACE_REQUEST_SENT);
  } else if (offer != 0) {
    start_pushes();
  } else {
    awaiting_grant_ = true;
  }
  return size;
}

std::uint64_t Call::use_offer(Offers& offers) {
  const std::uint64_t offer = large_pushes_.empty() ? 0 : offers.take(large_pushes_, targets_);
  for (std::size_t index = 0; index < push_.size(); ++index) {
    offers.note_key(*server_, push_key(index));
  }
  offers.note_request();
  return offer;
}

void Call::write_request(Writer& out, std::uint64_t offer) const {
  out.varint(id_);
  out.fixed(flags_);
  out.signed_varint(priority_);
  out.varint(tag_);
  out.varint(offer);
  out.varint(push_.size());
  out.varint(pull_.size());
  out.sized(meta_);
  Allowance pushed(*server_);
  Allowance pulled(*server_);
  for (std::size_t index = 0; index < push_.size(); ++index) {
    const Operand& push = push_[index];
    out.varint(push_key(index));
    write_layout(out, push.tensor());
    const bool eager = pushed.carries(push);
    out.fixed(static_cast<std::uint8_t>(eager));
    if (eager) {
      out.raw({push.data(), push.size()});
    }
  }
  auto region = recv_.regions().begin();
  for (std::size_t index = 0; index < pull_.size(); ++index) {
    out.varint(pull_keys_.empty() ? index : pull_keys_[index]);
    write_layout(out, pull_[index].tensor());
    const bool eager = pulled.carries(pull_[index]);
    out.fixed(static_cast<std::uint8_t>(eager));
    if (!eager) {
      out.fixed(*region++);
    }
  }
}

void Call::on_grant(Reader& body) {
  if (abandoned_) {
    return;
  }
  if (stage_ != Stage::sent || !awaiting_grant_) {
    fail_malformed("a grant was not asked for");
  }
  awaiting_grant_ = false;
  targets_.clear();
  for (const Offers::Push& push : large_pushes_) {
    if (targets_.emplace_back(body.fixed<Region>()).size < push.size) {
      fail_malformed("a grant is too small");
    }
  }
  start_pushes();
}

void Call::start_pushes() {
  auto target = targets_.begin();
  Allowance pushed(*server_);
  for (const Operand& push : push_) {
    if (!pushed.carries(push)) {
      transfer_.add(push.buffer(context_.memory()), *target++);
    }
  }
  server_->start(transfer_, priority_);
}

void Call::on_reply(Reader& body) {
  if (stage_ != Stage::sent) {
    if (abandoned_) {
      return;
    }
    fail_malformed("a request was answered twice");
  }
  const auto code = static_cast<Code>(body.fixed<std::uint8_t>());
  expected_ = body.varint();
  if (code > Code::internal) {
    fail_malformed("a reply has an unknown status");
  }
  if (code != Code::ok) {
    const std::string_view deed = body.text();
    const Status loss = read_loss(body, server_->id(), context_.self());
    operation_.call_failed(
        loss.ok() ? Status(code, fmt::format("{} {}", server_->name(), deed), server_->id())
                  : consequence_of(loss, server_->name(), deed));
  } else if (!abandoned_) {
    read_answer(body);
  }
  server_->stop(transfer_);
  stage_ = Stage::settling;
  advance();
}

void Call::read_answer(Reader& body) {
  copy_meta(meta_, body.sized());
  reply_.meta = meta_.data();
  reply_.meta_size = meta_.size();
  if (timed()) {
    for (int point = PUSHMESH_TRACE_REQUEST_RECEIVED; point <= PUSHMESH_TRACE_RESPONSE_SENT;
         ++point) {
      reply_.trace[point] = body.fixed<std::uint64_t>();
    }
  }
  std::uint64_t written = 0;
  Allowance pulled(*server_);
  for (std::size_t index = 0; index < pull_.size(); ++index) {
    const Operand& pull = pull_[index];
    std::uint64_t rows = row_count(pull.tensor());
    std::uint64_t size = pull.size();
    if ((flags_ & flag_allow_short) != 0) {
      rows = body.varint(rows);
      size = bytes_of_rows(pull.tensor(), rows);
    }
    rows_[index] = static_cast<std::int64_t>(rows);
    if (pulled.carries(pull)) {
      copy_bytes(pull.data(), body.raw(size).data(), size);
    } else {
      written += size;
    }
  }
  if (written != expected_) {
    fail_malformed("a reply does not add up");
  }
  answered_ = true;
}

void Call::on_server_gone() {
  // A server may answer and leave before this side has seen its link let go of the pushes.
  if (answered_ && (stage_ > Stage::settling || recv_.landed() >= expected_)) {
    advance();
    return;
  }
  operation_.call_lost(server_->close_status());
  abandon();
}

void Call::abandon() {
  if (stage_ >= Stage::storing) {
    return;
  }
  if (stage_ == Stage::queued) {
    client_.withdraw(*this);
  } else if (stage_ == Stage::sent && !abandoned_) {
    server_->stop(transfer_);
    server_->send(Service::exchange, Message::cancel, fixed_bound, [&](Writer& out) {
      out.varint(id_);
      out.varint(transfer_.written());
    });
  }
  abandoned_ = true;
  answered_ = false;
  // Only a server that can reach our memory by itself has to be waited for.
  if (!recv_.direct() || server_->gone()) {
    stage_ = Stage::settling;
    expected_ = 0;
  }
  advance();
}

void Call::advance() {
  if (push_.copying()) {
    context_.revisit(*this);
  }
  if (revisit_due()) {
    return;
  }
  if (stage_ == Stage::queued) {
    client_.send_queued(*server_);
    return;
  }
  if (!awaiting_grant_ && !transfer_.sending()) {
    stamp(PUSHMESH_TRACE_REQUEST_SENT);
  }
  if (stage_ == Stage::settling && recv_.landed() >= expected_ && !transfer_.holds_sources()) {
    stamp(PUSHMESH_TRACE_RESPONSE_RECEIVED);
    reply_.paths = transfer_.paths() | recv_.paths();
    server_->revoke(recv_);
    for (std::size_t index = 0; answered_ && index < pull_.size(); ++index) {
      pull_[index].store(static_cast<std::uint64_t>(rows_[index]));
    }
    stage_ = Stage::storing;
  }
  if (stage_ != Stage::storing) {
    return;
  }
  if (pull_.copying()) {
    context_.revisit(*this);
    return;
  }
  stage_ = Stage::ended;
  release();
  bulk_.set(context_.activity(), false);
  client_.forget(*server_, id_);
  operation_.call_ended(reply_.paths);
}

}  // namespace pushmesh::exchange

#include "ops/exchange/push_pull.h"

#include <algorithm>

#include "engine/prepared.h"
#include "ops/exchange/client.h"

namespace pushmesh::exchange {

PushPull::PushPull(Client& client) : Operation(client.context(), "push_pull"), client_(client) {}

void PushPull::bind(std::span<const pushmesh_exchange> exchanges, const Submission& submission) {
  lost_ = nullptr;
  calls_.resize(exchanges.size());
  for (std::size_t index = 0; index < exchanges.size(); ++index) {
    std::unique_ptr<Call>& call = calls_[index];
    if (!call) {
      call = std::make_unique<Call>(client_, *this);
    }
    call->bind(exchanges[index], submission);
    lost_ = call->server().gone() ? &call->server() : lost_;
  }
}

void PushPull::start(const Submission& submission, bool traced) {
  begin(submission);
  // One extra, so that the operation cannot end while its calls are being started.
  unfinished_ = 1;
  shielded([&] {
    if (lost_ != nullptr) [[unlikely]] {
      refuse();
      return;
    }
    for (const auto& call : calls_) {
      ++unfinished_;
      call->start(traced, gated());
    }
  });
  call_ended(0);
}

[[gnu::noinline]] void PushPull::refuse() {
  note_failure(lost_->close_status());
  std::ranges::for_each(calls_, &Call::release);
}

class PushPull::PreparedCalls final : public Prepared {
 public:
  PreparedCalls(PushPull& operation, std::span<const pushmesh_exchange> exchanges,
                const Submission& submission, const std::atomic<bool>& traced)
      : Prepared(submission),
        operation_(operation),
        traced_(traced),
        exchanges_(exchanges.begin(), exchanges.end()) {
    for (pushmesh_exchange& each : exchanges_) {
      each.push = keep({each.push, each.push_count});
      each.pull = keep({each.pull, each.pull_count});
      each.push_keys = keep_keys(each.push_keys, each.push_count);
      each.pull_keys = keep_keys(each.pull_keys, each.pull_count);
      const Bytes meta = checked_meta(each.meta, each.meta_size);
      each.meta = meta_.emplace_back(meta.begin(), meta.end()).data();
    }
  }

 private:
  const std::uint64_t* keep_keys(const std::uint64_t* keys, std::uint64_t count) {
    return keys == nullptr ? nullptr : keys_.emplace_back(keys, keys + count).data();
  }
  [[gnu::flatten]] void launch() override {
    if (changed_ || !std::ranges::all_of(operation_.calls_, &Call::stays_bound)) {
      bind();
    }
    operation_.start(submission(), traced_.load(std::memory_order_relaxed));
  }
  [[gnu::noinline]] void bind() {
    changed_ = true;
    operation_.bind(exchanges_, submission());
    changed_ = false;
  }

  PushPull& operation_;
  const std::atomic<bool>& traced_;
  std::vector<pushmesh_exchange> exchanges_;
  std::deque<std::vector<std::uint64_t>> keys_;
  std::deque<std::vector<std::byte>> meta_;
};

void PushPull::prepare(std::span<const pushmesh_exchange> exchanges, const Submission& submission,
                       const std::atomic<bool>& traced) {
  bind(exchanges, submission);
  std::ranges::for_each(calls_, &Call::release);
  prepared = std::make_unique<PreparedCalls>(*this, exchanges, submission, traced);
  forget_outcome();
}

void PushPull::proceed() {
  for (const auto& call : calls_) {
    call->proceed();
  }
}

const pushmesh_reply* PushPull::reply(std::size_t index) const {
  return succeeded() && index < calls_.size() ? &calls_[index]->reply() : nullptr;
}

std::vector<NodeId> PushPull::awaited_nodes() const {
  std::vector<NodeId> servers;
  for (const auto& call : calls_) {
    if (!call->ended() && std::ranges::find(servers, call->server().id()) == servers.end()) {
      servers.push_back(call->server().id());
    }
  }
  return servers;
}

std::string PushPull::awaited() const {
  const std::vector<NodeId> servers = awaited_nodes();
  return servers.size() == 1 ? context().peer(servers.front()).name() : to_string(servers);
}

void PushPull::call_lost(const Status& cause) {
  note_failure(cause);
  cancel(cause.code(), cause.message());
}

void PushPull::call_ended(std::uint32_t paths) {
  note_paths(paths);
  if (--unfinished_ != 0) {
    return;
  }
  if (calls_.size() != 0 && calls_[0]->timed()) {
    end_traces();
  }
  finish();
}

[[gnu::noinline]] void PushPull::end_traces() {
  const std::uint64_t now = clock_ns();
  for (const auto& call : calls_) {
    call->end_trace(now);
  }
}

void PushPull::abort() {
  for (const auto& call : calls_) {
    call->abandon();
  }
}

void PushPull::force() {
  for (const auto& call : calls_) {
    if (!call->ended()) {
      give_up_on(call->server());
    }
  }
}

void PushPull::recycle() noexcept {
  client_.take_back(std::unique_ptr<PushPull>(this),
                    std::ranges::any_of(calls_, [](const auto& call) { return call->bulky(); }));
}

}  // namespace pushmesh::exchange

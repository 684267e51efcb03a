#include "ops/exchange/response.h"

#include "ops/exchange/messages.h"
#include "ops/exchange/server.h"

namespace pushmesh::exchange {

Response::Response(Server& server) : Operation(server.context(), verb), server_(server) {}

void Response::submit(Request& request, std::span<const Tensor> tensors, Bytes meta,
                      const Submission& submission) {
  const std::uint64_t start = request.traced() ? clock_ns() : 0;
  tensors_.assign(tensors, Operand::Use::source, context().memory(), "reply");
  for (std::size_t index = 0; index < std::min(tensors_.size(), request.pulls.size()); ++index) {
    if (request.pulls[index].eager && tensors_[index].size() <= request.worker->eager_limit()) {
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

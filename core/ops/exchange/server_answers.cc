// The part of Server that answers the requests which it has handed out.
#include "ops/exchange/server.h"

namespace pushmesh::exchange {
namespace {

/// Whether `given` is contiguous host memory with the dtype and shape of `wanted`, or with
/// `allow_short` fewer rows of it.
bool fits_plainly(const Tensor& given, const Tensor& wanted, bool allow_short) {
  if (given.device.type != PUSHMESH_DEVICE_CPU || given.data == nullptr || given.byte_offset != 0 ||
      !same_dtype(given.dtype, wanted.dtype) || given.ndim != wanted.ndim ||
      given.shape == nullptr) {
    return false;
  }
  for (int axis = 0; axis < given.ndim; ++axis) {
    if (given.shape[axis] != wanted.shape[axis] &&
        (axis != 0 || !allow_short || given.shape[0] < 0 || given.shape[0] > wanted.shape[0])) {
      return false;
    }
  }
  return given.strides == nullptr || is_contiguous(given);
}

}  // namespace

void Server::check_answerable(const Request& request) const {
  context_.check_open();
  if (request.stage != Request::Stage::delivered) {
    fail(Code::invalid_argument, "this request from {} has been answered already",
         request.worker->name());
  }
}

[[gnu::flatten]] bool Server::respond_at_once(Request& request, std::span<const Tensor> tensors,
                                              Bytes meta) {
  check_answerable(request);
  Journal& journal = context_.journal();
  if (tensors.size() != request.pulls.size() || !request.pull_grant.empty() || request.abandoned ||
      journal.recording()) {
    return false;
  }
  const bool allow_short = (request.flags & flag_allow_short) != 0;
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    if (!fits_plainly(tensors[index], request.info.pull[index], allow_short) ||
        !context_.memory().on_host(first_byte(tensors[index]))) {
      return false;
    }
  }
  if (request.traced()) {
    request.trace[2] = clock_ns();
  }
  send_answer(request, meta, [&](std::size_t index) {
    const Tensor& tensor = tensors[index];
    const std::uint64_t rows = allow_short ? row_count(tensor) : 0;
    return Answer{
        {first_byte(tensor), allow_short ? bytes_of_rows(tensor, rows) : request.pulls[index].size},
        rows};
  });
  journal.note_end(Response::verb, {}, Code::ok, context_.now());
  context_.members().note_success(context_.now());
  conclude(request);
  return true;
}

Response& Server::respond(Request& request, std::span<const Tensor> tensors, Bytes meta,
                          const Submission& submission) {
  check_answerable(request);
  std::unique_ptr<Response> response = spare_responses_.take(*this);
  response->submit(request, tensors, meta, submission);
  return *response.release();
}

void Server::fail_request(Request& request, std::optional<std::string_view> message) {
  check_answerable(request);
  if (message && message->size() > max_meta) {
    fail(Code::invalid_argument, "a message of {} bytes; the limit is {}", message->size(),
         max_meta);
  }
  // A handler that passes on the error of a loss has not failed by a fault of its own.
  const Status& loss = context_.members().first_loss();
  if (!message || (!loss.ok() && message->find(loss.message()) != std::string_view::npos)) {
    drop_request(request);
    return;
  }
  send_failure(request, Code::remote_error, fmt::format("reported: {}", *message));
  conclude(request);
}

[[gnu::noinline]] void Server::drop_request(Request& request) {
  send_failure(request, context_.members().first_loss().ok() ? Code::remote_error : Code::peer_lost,
               "dropped the request without answering it");
  conclude(request);
}

void Server::send_failure(Request& request, Code code, std::string_view why) {
  if (!request.pull_grant.empty()) {
    request.worker->rendezvous().decline(request.pull_grant.front());
    request.pull_grant.clear();
  }
  const Status loss = code == Code::peer_lost ? context_.members().first_loss() : Status();
  send_reply(request, code, 0, why.size() + status_bound(loss), [&](Writer& out) {
    out.sized(as_bytes(why));
    write_status(out, loss);
  });
}

}  // namespace pushmesh::exchange

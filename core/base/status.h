#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <exception>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "base/node_id.h"
#include "pushmesh/status.h"

namespace pushmesh {

enum class Code : std::uint8_t {
  ok = PUSHMESH_OK,
  invalid_argument = PUSHMESH_INVALID_ARGUMENT,
  timeout = PUSHMESH_TIMEOUT,
  peer_lost = PUSHMESH_PEER_LOST,
  mismatch = PUSHMESH_MISMATCH,
  remote_error = PUSHMESH_REMOTE_ERROR,
  closed = PUSHMESH_CLOSED,
  cancelled = PUSHMESH_CANCELLED,
  finished = PUSHMESH_FINISHED,
  out_of_memory = PUSHMESH_OUT_OF_MEMORY,
  unavailable = PUSHMESH_UNAVAILABLE,
  internal = PUSHMESH_INTERNAL,
};

/// An outcome that is stored or passed on. Success is a null pointer, and costs nothing.
class Status {
 public:
  Status() = default;
  Status(Code code, std::string message, NodeId peer = {}, NodeId witness = {});

  [[nodiscard]] bool ok() const { return failure_ == nullptr; }
  [[nodiscard]] Code code() const { return ok() ? Code::ok : failure_->code; }
  [[nodiscard]] NodeId peer() const { return ok() ? NodeId{} : failure_->peer; }
  /// The node that lost its link to peer(), if that is the failure and it is known.
  [[nodiscard]] NodeId witness() const { return ok() ? NodeId{} : failure_->witness; }
  [[nodiscard]] const char* message() const { return ok() ? "" : failure_->message.c_str(); }

 private:
  struct Failure {
    Code code;
    std::string message;
    NodeId peer;
    NodeId witness;
  };
  std::shared_ptr<const Failure> failure_;
};

/// A failure on its way up the stack. The C ABI and each of our threads catch it.
class Error : public std::exception {
 public:
  explicit Error(Status status) : status_(std::move(status)) {}

  [[nodiscard]] const Status& status() const { return status_; }
  [[nodiscard]] const char* what() const noexcept override { return status_.message(); }

 private:
  Status status_;
};

/// Throws an Error with a formatted message.
template <typename... Args>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Code code, fmt::format_string<Args...> format,
                                                 Args&&... args) {
  throw Error(Status(code, fmt::format(format, std::forward<Args>(args)...)));
}

/// Throws "`action`: reason" for an errno value, with advice where a limit is the cause.
[[noreturn]] void fail_system(std::string_view action, int error_number);

/// The exception being handled, as a status. Call it only inside a catch block.
Status current_failure();

/// What `work` throws, or ok.
template <typename Work>
Status attempt(const Work& work) {
  try {
    work();
    return {};
  } catch (const std::exception&) {
    return current_failure();
  }
}

}  // namespace pushmesh

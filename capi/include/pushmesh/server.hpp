/** @file
 * Servers, and their side of an exchange.
 */
#ifndef PUSHMESH_SERVER_HPP
#define PUSHMESH_SERVER_HPP

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "pushmesh/config.hpp"
#include "pushmesh/node.hpp"
#include "pushmesh/server.h"

namespace pushmesh::inline v0 {

/**
 * A worker's request. Answer it once; if it is destroyed before that, the worker gets RemoteError.
 * The views that it gives last as long as it does.
 */
class Request : public detail::Owner<pushmesh_request, pushmesh_request_release> {
 public:
  using Owner::Owner;

  /** The sender's rank. */
  [[nodiscard]] int worker() const { return info().worker; }
  [[nodiscard]] std::uint64_t tag() const { return info().tag; }
  [[nodiscard]] int priority() const { return info().priority; }
  [[nodiscard]] bool allow_short() const { return (info().flags & PUSHMESH_OP_ALLOW_SHORT) != 0; }
  [[nodiscard]] std::string_view meta() const {
    return {static_cast<const char*>(info().meta), info().meta_size};
  }

  /** One key for each pushed tensor. */
  [[nodiscard]] std::span<const std::uint64_t> keys() const {
    return {info().push_keys, info().push_count};
  }
  /** A pushed tensor, which is contiguous and may be part of the answer. */
  [[nodiscard]] Tensor tensor(std::size_t index) const {
    return Tensor(at({info().push, info().push_count}, index, "pushes"));
  }

  /** One key for each tensor that the worker expects. */
  [[nodiscard]] std::span<const std::uint64_t> pull_keys() const {
    return {info().pull_keys, info().pull_count};
  }
  /** The dtype and shape of one of those; it has no memory. */
  [[nodiscard]] ConstTensor pull(std::size_t index) const {
    return ConstTensor(at({info().pull, info().pull_count}, index, "pulls"));
  }

  /** Answers with one tensor for each pull, and ends when they are free again. */
  void respond(const std::vector<ConstTensor>& tensors = {}, std::string_view meta = {},
               const OpOptions& options = {}) {
    respond_async(tensors, meta, detail::waiting(options)).get();
  }
  Pending<> respond_async(const std::vector<ConstTensor>& tensors = {}, std::string_view meta = {},
                          const OpOptions& options = {}) {
    detail::ShortArray<pushmesh_tensor> views(tensors.size());
    pushmesh_tensor* next = views.data();
    return detail::submit(detail::nothing, options, pushmesh_request_respond, native(),
                          detail::append(tensors, next), tensors.size(), meta.data(), meta.size());
  }

  /** Answers with RemoteError and `message`. It does not block. */
  void fail(const std::string& message) {
    detail::call(pushmesh_request_fail, native(), detail::c_string(message));
  }

 private:
  [[nodiscard]] const pushmesh_request_info& info() const {
    if (native() == nullptr) {
      throw InvalidArgument("the request has been moved from");
    }
    return *pushmesh_request_describe(native());
  }

  static const pushmesh_tensor& at(std::span<const pushmesh_tensor> tensors, std::size_t index,
                                   const char* verb) {
    if (index >= tensors.size()) {
      throw InvalidArgument("there is no tensor " + std::to_string(index) + ": the request " +
                            verb + " " + std::to_string(tensors.size()));
    }
    return tensors[index];
  }
};

/** Selects requests. */
struct ReceiveOptions {
  std::optional<std::uint64_t> tag{}; /**< Others stay queued. */
  int min_workers = 0;                /**< For a batch, how many workers suffice; 0 means all. */
  Seconds timeout = forever;          /**< Then the call throws Timeout, and takes nothing. */
  Queue* wake = nullptr; /**< After a Timeout, it is woken when another call might succeed. */
};

/** A server. */
class Server : public detail::Owner<pushmesh_server, pushmesh_server_release>, public Node {
 public:
  /** Returns when the job has assembled. */
  explicit Server(const Config& config = {})
      : Server(detail::fetch<pushmesh_server*>(pushmesh_server_open, config.native()), Adopt{}) {}

  /** Returns at once; wait_ready() does the waiting. */
  static Server start(const Config& config = {}) {
    return {detail::fetch<pushmesh_server*>(pushmesh_server_start, config.native()), Adopt{}};
  }

  /** Takes the next request; nothing once every worker has left, or the server has drained. */
  [[nodiscard]] std::optional<Request> receive(const ReceiveOptions& options = {}) {
    const pushmesh_receive_options c = selection(options);
    pushmesh_request* request = nullptr;
    if (!detail::attempt(PUSHMESH_FINISHED, pushmesh_server_receive, native(), &c,
                         detail::limit(options.timeout), &request)) {
      return std::nullopt;
    }
    return Request(request);
  }

  /**
   * Answers `request` as Request::respond() does, and replaces it by what receive() would return,
   * at less cost than the two. If it is empty, this only receives. After an exception it is empty,
   * unless the answer was refused or the server is closed.
   */
  void respond_and_receive(std::optional<Request>& request,
                           const std::vector<ConstTensor>& tensors = {}, std::string_view meta = {},
                           const ReceiveOptions& options = {}) {
    const pushmesh_receive_options c = selection(options);
    detail::ShortArray<pushmesh_tensor> views(tensors.size());
    pushmesh_tensor* next = views.data();
    const pushmesh_tensor* answer = detail::append(tensors, next);
    const auto exchange = [&](pushmesh_error** error) {
      pushmesh_request* handle = request ? request->detach() : nullptr;
      const pushmesh_status status = pushmesh_server_respond_and_receive(
          native(), &handle, answer, tensors.size(), meta.data(), meta.size(), &c,
          detail::limit(options.timeout), nullptr, error);
      request = handle != nullptr ? std::optional(Request(handle)) : std::nullopt;
      return status;
    };
    detail::attempt(PUSHMESH_FINISHED, exchange);
  }

  /** Takes one request from each worker, by rank; none when receive() would return nothing. */
  [[nodiscard]] std::vector<Request> get_batch(const ReceiveOptions& options = {}) {
    const pushmesh_receive_options c = selection(options);
    const auto capacity = static_cast<std::size_t>(std::max(num_workers(), 1));
    detail::ShortArray<pushmesh_request*> taken(capacity);
    std::vector<Request> batch;
    batch.reserve(capacity);  // So that nothing can throw once requests are taken.
    std::uint64_t count = 0;
    if (detail::attempt(PUSHMESH_FINISHED, pushmesh_server_get_batch, native(), &c,
                        detail::limit(options.timeout), taken.data(), capacity, &count)) {
      for (pushmesh_request* request : taken.items().first(count)) {
        batch.emplace_back(request);
      }
    }
    return batch;
  }

  /**
   * Cuts `tensor` into equal slots, and has pushes of `keys[i]` from `workers[i]` land in slot i.
   * Its memory must last until it is unregistered or the server is closed.
   */
  void register_buffer(const Tensor& tensor, const std::vector<std::int32_t>& workers,
                       const std::vector<std::uint64_t>& keys) {
    if (workers.size() != keys.size()) {
      throw InvalidArgument("a buffer's slots have " + std::to_string(workers.size()) +
                            " workers but " + std::to_string(keys.size()) + " keys");
    }
    detail::call(pushmesh_server_register_buffer, native(), detail::Argument(tensor),
                 workers.data(), keys.data(), keys.size());
  }

  void unregister_buffer(const Tensor& tensor) {
    detail::call(pushmesh_server_unregister_buffer, native(), detail::Argument(tensor));
  }

  /** How long sums have had some workers' parts here, and waited for the rest. */
  [[nodiscard]] std::uint64_t straggler_ns() const noexcept {
    return pushmesh_server_straggler_ns(native());
  }

  /** How long the server has spent adding, for allreduce and for tables. */
  [[nodiscard]] std::uint64_t summation_ns() const noexcept {
    return pushmesh_server_summation_ns(native());
  }

  /**
   * Begins to leave the job without failing any request; see pushmesh_server_drain(). Go on
   * receiving until nothing comes. Throws InvalidArgument if it holds the only copy of a table.
   */
  void drain() { detail::call(pushmesh_server_drain, native()); }

  /** Leaves the job, and wakes threads that wait. The destructor does so too. */
  void close() noexcept { pushmesh_server_close(native()); }

 private:
  struct Adopt {};
  Server(pushmesh_server* server, Adopt /*unused*/) noexcept
      : Owner(server), Node(pushmesh_server_node(server)) {}

  static pushmesh_receive_options selection(const ReceiveOptions& options) {
    pushmesh_receive_options c{};
    c.size = sizeof c;
    c.tag = options.tag.value_or(0);
    c.match_tag = options.tag ? 1 : 0;
    c.min_workers = options.min_workers;
    c.wake = detail::native_if_given(options.wake);
    return c;
  }
};

}  // namespace pushmesh::inline v0

#endif

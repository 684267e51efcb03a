/** @file
 * Workers, and their side of an exchange.
 */
#ifndef PUSHMESH_WORKER_HPP
#define PUSHMESH_WORKER_HPP

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "pushmesh/collective.hpp"
#include "pushmesh/config.hpp"
#include "pushmesh/worker.h"

namespace pushmesh::inline v0 {

/** One request to one server. It can be submitted again and again. */
struct Exchange {
  int server = 0;
  std::vector<ConstTensor> push{};
  std::vector<Tensor> pull{};
  std::vector<std::uint64_t>
      push_keys{}; /**< One for each tensor, or none for 0, 1, 2 and so on. */
  std::vector<std::uint64_t> pull_keys{}; /**< The same. */
  std::string meta{};                     /**< Any bytes. */
};

/** What one server answered, beside the tensors. */
struct Reply {
  int server = 0;
  std::string meta{};
  std::vector<std::int64_t>
      rows{}; /**< For each pull, how much of its first dimension is filled. */
  std::optional<std::array<std::uint64_t, 8>> trace{}; /**< By pushmesh_trace_point. */
  std::uint32_t paths = 0;                             /**< A union of pushmesh_path. */
};

/** A worker. */
class Worker : public Collectives {
 public:
  /** Returns when the job has assembled. With no scheduler named anywhere, it is a job of one. */
  explicit Worker(const Config& config = {})
      : Collectives(detail::fetch<pushmesh_worker*>(pushmesh_worker_open, config.native())) {}

  /** Returns at once; wait_ready() does the waiting. */
  static Worker start(const Config& config = {}) {
    return {detail::fetch<pushmesh_worker*>(pushmesh_worker_start, config.native()), Adopt{}};
  }

  /** Sends the pushes, and fills the pulls with the answer. */
  Reply push_pull(const Exchange& exchange, const OpOptions& options = {}) {
    return push_pull_async(exchange, detail::waiting(options)).get();
  }
  Pending<Reply> push_pull_async(const Exchange& exchange, const OpOptions& options = {}) {
    return submit(first_reply, {&exchange, 1}, options);
  }
  Prepared<Reply> prepare_push_pull(const Exchange& exchange, const OpOptions& options = {}) {
    return Prepared(push_pull_async(exchange, detail::preparing(options)));
  }

  /** Makes several exchanges as one operation. */
  std::vector<Reply> push_pull_many(const std::vector<Exchange>& exchanges,
                                    const OpOptions& options = {}) {
    return push_pull_many_async(exchanges, detail::waiting(options)).get();
  }
  Pending<std::vector<Reply>> push_pull_many_async(const std::vector<Exchange>& exchanges,
                                                   const OpOptions& options = {}) {
    return submit(all_replies, exchanges, options);
  }
  Prepared<std::vector<Reply>> prepare_push_pull_many(const std::vector<Exchange>& exchanges,
                                                      const OpOptions& options = {}) {
    return Prepared(push_pull_many_async(exchanges, detail::preparing(options)));
  }

  /** The ranks of the live servers, ascending. A server that drains is not live. */
  [[nodiscard]] std::vector<int> server_ranks() const {
    std::vector<int> ranks(static_cast<std::size_t>(std::max(num_servers(), 0)));
    const std::size_t count = pushmesh_worker_server_ranks(native(), ranks.data(), ranks.size());
    ranks.resize(std::min(count, ranks.size()));
    return ranks;
  }

  /** A number that differs for each server that has had `rank`; nothing unless one is live. */
  [[nodiscard]] std::optional<std::uint64_t> server_incarnation(int rank) const noexcept {
    const std::uint64_t incarnation = pushmesh_worker_server_incarnation(native(), rank);
    return incarnation != 0 ? std::optional(incarnation) : std::nullopt;
  }

  /**
   * Waits until server_ranks() is not `known`, and returns it. Pass the last result, and no change
   * is missed. It has no time-out unless `options` gives one.
   */
  std::vector<int> watch_servers(const std::vector<int>& known, const OpOptions& options = {}) {
    return watch_servers_async(known, detail::waiting(options)).get();
  }
  Pending<std::vector<int>> watch_servers_async(const std::vector<int>& known,
                                                const OpOptions& options = {}) {
    return detail::submit(live_servers, options, pushmesh_worker_watch_servers, native(),
                          known.data(), known.size());
  }

  /** Switches Reply::trace on or off. */
  void set_tracing(bool enabled) noexcept { pushmesh_node_set_tracing(native_node(), enabled); }

  /** Ends pending operations with Closed, and leaves the job. The destructor does so too. */
  void close() noexcept { pushmesh_worker_close(native()); }

 private:
  struct Adopt {};
  Worker(pushmesh_worker* worker, Adopt /*unused*/) noexcept : Collectives(worker) {}

  static const std::uint64_t* keys(const std::vector<std::uint64_t>& given, std::size_t tensors) {
    if (!given.empty() && given.size() != tensors) {
      throw InvalidArgument("an exchange has " + std::to_string(given.size()) + " keys for " +
                            std::to_string(tensors) + " tensors");
    }
    return given.empty() ? nullptr : given.data();
  }

  template <typename Result>
  Pending<Result> submit(Result (*read)(Op&), std::span<const Exchange> exchanges,
                         const OpOptions& options) {
    std::size_t count = 0;
    for (const Exchange& one : exchanges) {
      count += one.push.size() + one.pull.size();
    }
    detail::ShortArray<pushmesh_tensor> tensors(count);
    detail::ShortArray<pushmesh_exchange> requests(exchanges.size());
    pushmesh_tensor* next = tensors.data();
    pushmesh_exchange* request = requests.data();
    for (const Exchange& one : exchanges) {
      *request++ = {.server = one.server,
                    .reserved = 0,
                    .push = detail::append(one.push, next),
                    .push_keys = keys(one.push_keys, one.push.size()),
                    .push_count = one.push.size(),
                    .pull = detail::append(one.pull, next),
                    .pull_keys = keys(one.pull_keys, one.pull.size()),
                    .pull_count = one.pull.size(),
                    .meta = one.meta.data(),
                    .meta_size = one.meta.size()};
    }
    return detail::submit(read, options, pushmesh_worker_push_pull, native(), requests.data(),
                          exchanges.size());
  }

  static std::vector<int> live_servers(Op& finished) { return detail::members(finished).ranks; }

  static Reply copy(const pushmesh_reply& c) {
    const auto* meta = static_cast<const char*>(c.meta);
    return {c.server,
            {meta, meta + c.meta_size},
            {c.rows, c.rows + c.pull_count},
            c.traced != 0 ? std::optional(std::to_array(c.trace)) : std::nullopt,
            c.paths};
  }

  static Reply first_reply(Op& finished) { return copy(*pushmesh_op_reply(finished.native(), 0)); }

  static std::vector<Reply> all_replies(Op& finished) {
    std::vector<Reply> replies;
    while (const pushmesh_reply* reply = pushmesh_op_reply(finished.native(), replies.size())) {
      replies.push_back(copy(*reply));
    }
    return replies;
  }
};

}  // namespace pushmesh::inline v0

#endif

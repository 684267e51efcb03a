#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "base/recycling.h"
#include "engine/context.h"
#include "ops/exchange/intake.h"
#include "ops/exchange/messages.h"
#include "ops/exchange/request.h"

namespace pushmesh::exchange {

/// Which requests the application wants.
struct Selection {
  std::optional<std::uint64_t> tag;
  std::int32_t min_workers = 0;  ///< For a batch; 0 means all.
};

/// A server's side of the exchange: queues requests, hands them out, and sees that each gets
/// exactly one reply.
class Server final : public Protocol {
 public:
  /// `context` has assembled.
  explicit Server(Context& context);

  // These two do not wait: they give null or none if nothing is ready, and throw what receive and
  // get_batch are to report. The caller releases each request.
  Request* try_receive(const Selection& selection) {
    check_receivable();
    return undelivered_ == 0 ? nullptr : take_first(selection);
  }
  /// The list lasts until the next call.
  std::span<Request* const> try_batch(const Selection& selection);

  /// The workers still in the job that have no such request ready.
  [[nodiscard]] std::vector<NodeId> awaited(const Selection& selection) const;

  void register_buffer(const Tensor& tensor, std::span<const std::int32_t> workers,
                       std::span<const std::uint64_t> keys);
  /// Returns the workers that have yet to release an offer of its slots, and is then called again.
  std::vector<NodeId> try_unregister_buffer(const Tensor& tensor);

  /// Sends an answer that needs no operation: all its tensors are eager, and plainly fit. Returns
  /// false, having done nothing, for any other.
  bool respond_at_once(Request& request, std::span<const Tensor> tensors, Bytes meta);
  /// The caller recycles the operation once it has ended.
  Response& respond(Request& request, std::span<const Tensor> tensors, Bytes meta,
                    const Submission& submission);
  /// Without a message, the worker hears that the request was dropped.
  void fail_request(Request& request, std::optional<std::string_view> message);
  void release(Request& request);

  /// From now on batches wait for nobody, and the server has finished once `drained()`.
  void drain(std::function<bool()> drained) { drained_ = std::move(drained); }

  void on_message(Peer& from, std::uint8_t type, Reader body) override;
  void on_departure(Peer& peer) override;
  void on_arrival(Peer& peer) override;
  void on_tick() override;
  void on_room(Peer& peer) override;
  [[nodiscard]] bool busy_with(const Peer& worker) const override;
  void add_waits(Time now, monitor::Report& report) const override;

  // For requests and responses.

  [[nodiscard]] Context& context() const { return context_; }
  void advance(Request& request);
  /// The request's answer has ended.
  void conclude(Request& request);
  void take_back(std::unique_ptr<Response> response, bool bulky) noexcept {
    spare_responses_.give(std::move(response), bulky);
  }

  /// The bytes of one tensor of an answer, and how many rows of its pull they fill.
  struct Answer {
    Bytes bytes;
    std::uint64_t rows;
  };
  /// `answer_at(index)` gives one for each pull. Those that are not eager have been written.
  template <typename AnswerAt>
  void send_answer(Request& request, Bytes meta, const AnswerAt& answer_at) {
    for (std::size_t index = 0; request.large_bytes != 0 && index < request.pulls.size(); ++index) {
      const Bytes bytes = answer_at(index).bytes;
      request.offer_due |= request.overlaps_slots(bytes.data(), bytes.size());
    }
    if (request.large_bytes != 0 && !request.offer_due) {
      intake_.offer_like(request, state_of(request).requests_seen);
    }
    const unsigned flags =
        (request.flags & (flag_allow_short | flag_traced)) | (meta.empty() ? 0 : flag_meta);
    const std::size_t bound = meta.size() + sizeof request.trace + request.eager_pull_bytes +
                              request.pulls.size() * max_varint_size;
    send_reply(request, Code::ok, flags, bound, [&](Writer& out) {
      if (!meta.empty()) {
        out.sized(meta);
      }
      if ((flags & flag_traced) != 0) {
        request.trace[3] = clock_ns();
        out.fixed(request.trace);
      }
      for (std::size_t index = 0; index < request.pulls.size(); ++index) {
        const auto [bytes, rows] = answer_at(index);
        if ((flags & flag_allow_short) != 0) {
          out.varint(rows);
        }
        if (request.pulls[index].eager) {
          out.raw(bytes);
        }
      }
    });
  }
  /// `why` completes a sentence that starts with this server's name.
  void send_failure(Request& request, Code code, std::string_view why);

 private:
  struct WorkerState {
    /// Batches wait for it. A newcomer may be in regroup(), so not before its first request.
    bool expected = false;
    std::uint64_t requests_seen = 0;
    CreditWindow window;
    std::uint64_t owed = 0;  ///< Credit, which rides on replies unless enough gathers to matter.
    RequestQueue inbox;      ///< Those that have not been delivered.
    std::vector<Request*> open;  ///< All that are not over, in no order; its predecessors' too.
    ReceivedSchemas schemas;

    std::uint32_t take_owed() {
      window.refund(owed);
      return static_cast<std::uint32_t>(std::exchange(owed, 0));
    }
  };

  /// The application has asked for a batch, and has had nothing since.
  struct Gathering {
    Selection selection;
    Time since;
  };

  WorkerState& state_of(const Request& request) { return workers_[request.info.worker]; }

  /// Sends the request's one reply, unless it has had it.
  template <typename Fill>
  void send_reply(Request& request, Code code, unsigned flags, std::size_t bound,
                  const Fill& fill) {
    if (std::exchange(request.replied, true) || request.worker->gone()) {
      return;
    }
    const ReplyHeader header{request.id, state_of(request).take_owed(), code,
                             static_cast<std::uint8_t>(flags)};
    try {
      request.worker->send(Service::exchange, Message::reply, bound + fixed_bound,
                           [&](Writer& out) {
                             out.fixed(header);
                             fill(out);
                           });
    } catch (const std::exception&) {
      request.worker->disconnect("out of memory");  // It would wait for this reply in vain.
      throw;
    }
  }

  /// The first request of `worker` with `tag` that may be delivered now, or null. On the way it
  /// calls `awaited(request)` for each that heads its priority but is still arriving.
  template <typename Awaited>
  static Request* first_ready(const WorkerState& worker, std::optional<std::uint64_t> tag,
                              const Awaited& awaited) {
    const Request* head = nullptr;
    for (Request* request : worker.inbox) {
      if ((tag && request->info.tag != *tag) ||
          (head != nullptr && head->info.priority == request->info.priority)) {
        continue;
      }
      if (request->stage == Request::Stage::ready) {
        return request;
      }
      head = request;
      awaited(*request);
    }
    return nullptr;
  }

  void on_request(Peer& from, Reader body);
  void on_cancel(Peer& from, Reader body);
  void abandon(Request& request);
  /// Returns the workers that hold such offers.
  template <typename Matches>
  std::vector<NodeId> recall_offers(const Matches& matches);
  void check_receivable() {
    if (context_.closed() || !notices_.empty() || context_.members().workers_present() == 0 ||
        drained_) {
      report_trouble();
    }
  }
  void report_trouble();
  Request* take_first(const Selection& selection);
  Request* search_inboxes(const Selection& selection);
  void drop_request(Request& request);
  void check_answerable(const Request& request) const;
  Request* choose(const WorkerState& worker, const Selection& selection);
  void insist(std::size_t missing);
  void refuse(Request& request, const Status& why);
  bool deliverable(const Request* request);
  void deliver(Request& request);
  void dequeue(Request& request);
  void drop(Request& request);
  void retire(Request& request);
  void recycle(Request& request, bool delivered);
  void run_intake() {
    if (intake_.due() && !running_intake_) {
      run_due_intake();
    }
  }
  void run_due_intake();
  void note_lateness();

  Context& context_;
  Intake intake_;
  std::vector<WorkerState> workers_;
  std::size_t undelivered_ = 0;  ///< In all inboxes.
  Request* latest_ = nullptr;    ///< The last to arrive, while it is one of those.
  std::int32_t expected_ = 0;
  Time deserted_at_;               ///< When the last worker went.
  Status last_loss_;               ///< Its close status in an elastic job, unless it closed.
  std::function<bool()> drained_;  ///< Empty until it drains.
  std::uint64_t arrivals_ = 0;
  std::deque<Status> notices_;  ///< What receive and get_batch have yet to report.
  std::vector<Intake::Refusal> refusals_;
  std::vector<Request*> batch_;
  std::vector<Request*> awaited_;  ///< Those that choose() has found bound, but not ready.
  std::uint64_t dropping_ = 0;     ///< Bytes charged to requests at that stage.
  std::optional<Gathering> gathering_;
  bool running_intake_ = false;
  bool withholding_ = false;  ///< A receive may be waiting for a worker to read its replies.
  BulkMark bulk_;
  ObjectPool<Request> spare_requests_;
  ObjectPool<Response> spare_responses_;
};

}  // namespace pushmesh::exchange

#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "base/recycling.h"
#include "engine/context.h"
#include "engine/credits.h"
#include "ops/exchange/inbox.h"
#include "ops/exchange/intake.h"
#include "ops/exchange/messages.h"
#include "ops/exchange/reservations.h"
#include "ops/exchange/response.h"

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
  Request* try_receive(const Selection& selection);
  /// The list lasts until the next call.
  std::span<Request* const> try_batch(const Selection& selection);

  /// The workers still in the job that have no such request ready.
  [[nodiscard]] std::vector<NodeId> awaited(const Selection& selection) const;

  void register_buffer(const Tensor& tensor, std::span<const std::int32_t> workers,
                       std::span<const std::uint64_t> keys);
  /// Returns false, to be called again, while a worker has yet to give back an offer of its slots.
  bool try_unregister_buffer(const Tensor& tensor);
  [[nodiscard]] std::vector<NodeId> recalled_from() const { return reservations_.recalled_from(); }

  /// The caller recycles the operation once it has ended.
  Response& respond(Request& request, std::span<const Tensor> tensors, Bytes meta,
                    const Submission& submission);
  /// Without a message, the worker hears that the request was dropped.
  void fail_request(Request& request, std::optional<std::string_view> message);
  void release(Request& request);

  void on_message(Peer& from, std::uint8_t type, Reader& body) override;
  void on_departure(Peer& peer) override;
  void on_arrival(Peer& peer) override;
  void on_tick() override;
  void on_room(Peer& peer) override;
  void add_waits(Time now, monitor::Report& report) const override;

  // For requests and responses.

  [[nodiscard]] Context& context() const { return context_; }
  void advance(Request& request);
  /// The request's answer has ended.
  void conclude(Request& request);
  void take_back(std::unique_ptr<Response> response, bool bulky) noexcept {
    spare_responses_.give(std::move(response), bulky);
  }

  /// Sends the request's one reply, unless it has had it.
  template <typename Fill>
  void send_reply(Request& request, Code code, std::uint64_t written, std::size_t bound,
                  const Fill& fill) {
    if (std::exchange(request.replied, true)) {
      return;
    }
    const std::uint64_t credit = request.worker->gone() ? 0 : peer(request).window.take_owed();
    try {
      const auto* offer = code == Code::ok && request.large ? make_offer(request) : nullptr;
      bound += fixed_bound + (offer != nullptr ? offer->bound() : 0);
      request.worker->send(Service::exchange, Message::reply, bound, [&](Writer& out) {
        out.varint(request.id);
        out.varint(credit);
        if (offer != nullptr) {
          offer->write(out, peer(request).requests_seen);
        } else {
          out.varint(0);
        }
        out.fixed(static_cast<std::uint8_t>(code));
        out.varint(written);
        fill(out);
      });
    } catch (const std::exception&) {
      request.worker->disconnect("out of memory");  // It would wait for this reply in vain.
      throw;
    }
  }
  /// `why` completes a sentence that starts with this server's name.
  void send_failure(Request& request, Code code, std::string_view why, std::uint64_t written = 0);

 private:
  struct WorkerState {
    /// Batches wait for it. A newcomer may be in regroup(), so not before its first request.
    bool expected = false;
    bool present = false;
    std::uint64_t requests_seen = 0;
    ReceiveWindow window;
    Inbox inbox;
    std::vector<Request*> open;  ///< All that are not over, in no order; its predecessors' too.
  };

  /// The application has asked for a batch, and has had nothing since.
  struct Gathering {
    Selection selection;
    Time since;
  };

  WorkerState& peer(const Request& request) {
    return workers_[static_cast<std::size_t>(request.info.worker)];
  }
  void on_request(Peer& from, Reader& body);
  void on_cancel(Peer& from, Reader& body);
  void abandon(Request& request, std::uint64_t written);
  const Reservations::Reservation* make_offer(const Request& answered);
  void check_receivable();
  void drop_request(Request& request);
  void check_answerable(const Request& request) const;
  void want(Request& request, Demand demand);
  Request* choose(const WorkerState& worker, const Selection& selection);
  void insist(std::size_t missing);
  void refuse(Request& request, const Status& why);
  bool deliverable(const Request* request);
  void deliver(Request& request);
  void dequeue(Request& request);
  void drop(Request& request, std::uint64_t written);
  void retire(Request& request);
  void recycle(Request& request, bool delivered);
  void run_intake();
  void note_lateness();

  Context& context_;
  Intake intake_;
  Reservations reservations_;
  std::vector<WorkerState> workers_;
  std::int32_t present_ = 0;
  std::int32_t expected_ = 0;
  Time deserted_at_;  ///< When the last worker went.
  Status last_loss_;  ///< Its close status in an elastic job, unless it closed.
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

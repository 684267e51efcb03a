#include "ops/exchange/server.h"

#include <algorithm>

namespace pushmesh::exchange {
namespace {

using Stage = Request::Stage;

/// Beyond this many unread notices, only workers hear of their refused requests.
constexpr std::size_t max_notices = 1024;

}  // namespace

Server::Server(Context& context)
    : context_(context),
      intake_(context),
      reservations_(context, intake_.heap()),
      workers_(static_cast<std::size_t>(context.roster().workers)),
      deserted_at_(context.now()) {
  for (std::int32_t rank = 0; rank < context.roster().workers; ++rank) {
    const Member& worker = context.member({Role::worker, rank});
    workers_[rank].expected = !worker.vacant && !worker.newcomer();
    workers_[rank].present = !worker.vacant;
    present_ += worker.vacant ? 0 : 1;
    expected_ += workers_[rank].expected ? 1 : 0;
  }
  context.serve(Service::exchange, *this);
}

void Server::on_message(Peer& from, std::uint8_t type, Reader& body) {
  if (from.id().role != Role::worker) {
    fail_malformed("a server sent a request");
  }
  switch (static_cast<Message>(type)) {
    case Message::request:
      on_request(from, body);
      break;
    case Message::cancel:
      on_cancel(from, body);
      break;
    case Message::decline:
      reservations_.on_decline(from, body.varint());
      intake_.stir();
      break;
    default:
      fail_malformed("a server was sent a worker's message");
  }
  run_intake();
}

void Server::on_request(Peer& from, Reader& body) {
  std::unique_ptr<Request> fresh = spare_requests_.take(*this);
  fresh->credit = Window::cost(body.left());
  fresh->read(from, body);
  WorkerState& sender = peer(*fresh);
  sender.window.admit(fresh->credit);
  if (sender.open.size() == sender.open.capacity()) {
    sender.open.reserve(2 * sender.open.size() + 1);  // So that no failure can leave it unlisted.
  }
  if (fresh->offer != 0) {
    reservations_.redeem(fresh->offer, *fresh);
    intake_.adopt_blocks(*fresh);
  }
  Request& request = *fresh.release();
  ++sender.requests_seen;
  expected_ += std::exchange(sender.expected, true) ? 0 : 1;
  request.arrival = ++arrivals_;
  request.since = context_.now();
  request.position = sender.open.size();
  sender.open.push_back(&request);
  sender.inbox.add(request);
  intake_.add(request);
  // One large request suggests that more are coming, which should land while this one is worked on.
  bulk_.set(context_.activity(), request.large);
  ++context_.activity().events;
}

void Server::on_cancel(Peer& from, Reader& body) {
  const std::uint64_t id = body.varint();
  const std::uint64_t written = body.varint();
  const std::vector<Request*>& open = workers_[static_cast<std::size_t>(from.id().rank)].open;
  const auto found = std::ranges::find_if(
      open, [&](const Request* request) { return request->id == id && request->worker == &from; });
  if (found != open.end()) {
    abandon(**found, written);
  }
}

void Server::on_departure(Peer& peer) {
  if (peer.id().role != Role::worker) {
    return;
  }
  WorkerState& worker = workers_[static_cast<std::size_t>(peer.id().rank)];
  expected_ -= std::exchange(worker.expected, false) ? 1 : 0;
  reservations_.on_departure(peer);
  const std::vector<Request*> open = worker.open;
  if (worker.present) {
    last_loss_ = {};
    if (!peer.left_cleanly() && context_.roster().elastic) {
      last_loss_ = peer.close_status();
      context_.log()(LogLevel::warning, "{} goes on: {}", to_string(context_.self()),
                     last_loss_.message());
    } else if (!peer.left_cleanly()) {
      notices_.push_back(peer.close_status());
    }
    worker.present = false;
    --present_;
    deserted_at_ = context_.now();
  }
  // The intake could refuse and recycle requests of this list.
  running_intake_ = true;
  try {
    for (Request* request : open) {
      if (request->worker == &peer) {
        abandon(*request, 0);
      }
    }
  } catch (const std::exception&) {
    running_intake_ = false;
    throw;
  }
  running_intake_ = false;
  run_intake();
}

void Server::on_arrival(Peer& peer) {
  if (peer.id().role == Role::worker) {
    WorkerState& worker = workers_[static_cast<std::size_t>(peer.id().rank)];
    worker = {.present = true, .open = std::move(worker.open)};
    ++present_;
  }
}

void Server::on_tick() {
  context_.activity().events += present_ == 0 && context_.admits() ? 1 : 0;
  run_intake();
}

/// `written` is how many push bytes will land in all.
void Server::abandon(Request& request, std::uint64_t written) {
  request.abandoned = true;
  if (request.stage == Stage::answering) {
    request.response->on_abandoned();
    return;
  }
  send_failure(request, Code::cancelled, "dropped the request");
  if (request.stage != Stage::delivered) {
    drop(request, written);
  }
}

void Server::drop(Request& request, std::uint64_t written) {
  if (request.stage != Stage::dropping) {
    intake_.remove(request);
    dequeue(request);
    request.stage = Stage::dropping;
    dropping_ += request.charge.bytes();
    ++context_.activity().events;
  }
  request.expected = request.recv.direct() ? written : 0;
  advance(request);
}

void Server::advance(Request& request) {
  if (request.recv.landed() < request.expected || request.copying()) {
    return;
  }
  if (request.stage == Stage::dropping) {
    request.worker->revoke(request.recv);
    dropping_ -= request.charge.bytes();
    retire(request);
    recycle(request, false);
    ++context_.activity().events;
  }
  intake_.stir();
  run_intake();
}

void Server::run_intake() {
  if (!intake_.stirred() || running_intake_) {
    return;
  }
  running_intake_ = true;
  try {
    while (intake_.stirred()) {
      intake_.run(refusals_);
      for (const auto& [request, why] : refusals_) {
        refuse(*request, why);
      }
      refusals_.clear();
    }
  } catch (const std::exception&) {
    // Memory has run out. What is left to do is found again at the next tick, or sooner.
    refusals_.clear();
    intake_.stir();
  }
  running_intake_ = false;
}

void Server::refuse(Request& request, const Status& why) {
  if (notices_.size() < max_notices && !request.replied) {
    notices_.emplace_back(
        why.code(),
        fmt::format("a request from {} was refused: {}", request.worker->name(), why.message()),
        request.worker->id());
  }
  send_failure(request, why.code(), fmt::format("refused the request: {}", why.message()));
  drop(request, 0);
}

const Reservations::Reservation* Server::make_offer(const Request& answered) {
  const Peer& worker = *answered.worker;
  if (worker.capabilities().same_host || worker.gone() || intake_.waits_for_slots(worker)) {
    return nullptr;
  }
  return reservations_.make(answered, intake_.room_for_offers());
}

void Server::check_receivable() {
  context_.check_open();
  if (!notices_.empty()) {
    const Status notice = std::move(notices_.front());
    notices_.pop_front();
    context_.note_loss(notice);
    throw Error(notice);
  }
  if (present_ == 0 &&
      (!context_.admits() ||
       context_.now() >= after(deserted_at_, context_.settings().rejoin_timeout))) {
    if (!last_loss_.ok()) {
      throw Error(std::exchange(last_loss_, {}));
    }
    fail(Code::finished, "every worker has left the job");
  }
}

void Server::want(Request& request, Demand demand) {
  if (demand > request.demand) {
    request.demand = demand;
    intake_.stir();
  }
}

Request* Server::choose(const WorkerState& worker, const Selection& selection) {
  return worker.inbox.choose(selection.tag, [&](Request& awaited) {
    want(awaited, Demand::if_room);
    if (awaited.bound) {
      awaited_.push_back(&awaited);
    }
  });
}

/// Sees that `missing` of the awaited requests are on their way, or are refused. The others keep
/// waiting, since they may have the room of these later.
void Server::insist(std::size_t missing) {
  const std::size_t recv =
      std::erase_if(awaited_, [](const Request* request) { return request->granted; });
  if (recv >= missing || awaited_.empty()) {
    return;
  }
  std::ranges::sort(awaited_, precedes);
  awaited_.resize(std::min(awaited_.size(), missing - recv));
  std::uint64_t needed = 0;
  for (const Request* request : awaited_) {
    needed += request->room_needed();
  }
  const std::uint64_t room = context_.memory().budget().room();
  if (needed > room && needed - room <= reservations_.pooled() + dropping_) {
    reservations_.recall_pooled();  // There is news as each of those gives its room back.
    return;
  }
  for (Request* request : awaited_) {
    want(*request, Demand::required);
  }
}

Request* Server::try_receive(const Selection& selection) {
  check_receivable();
  awaited_.clear();
  Request* best = nullptr;
  for (const WorkerState& worker : workers_) {
    Request* ready = choose(worker, selection);
    if (deliverable(ready) && (best == nullptr || precedes(ready, best))) {
      best = ready;
    }
  }
  if (best != nullptr) {
    deliver(*best);
  } else if (!awaited_.empty()) {
    insist(1);
  }
  run_intake();
  if (best == nullptr && !notices_.empty()) {
    check_receivable();
  }
  return best;
}

std::span<Request* const> Server::try_batch(const Selection& selection) {
  check_receivable();
  batch_.clear();
  awaited_.clear();
  for (const WorkerState& worker : workers_) {
    Request* ready = choose(worker, selection);
    if (deliverable(ready)) {
      batch_.push_back(ready);
    }
  }
  const std::int32_t quorum =
      selection.min_workers == 0 ? expected_ : std::min(selection.min_workers, expected_);
  if (std::cmp_less(batch_.size(), quorum)) {
    insist(static_cast<std::size_t>(quorum) - batch_.size());
    batch_.clear();
    gathering_ = {selection, gathering_ ? gathering_->since : context_.moment()};
  } else if (context_.journal().timing() && batch_.size() > 1) {
    note_lateness();
  }
  for (Request* request : batch_) {
    deliver(*request);
  }
  run_intake();
  if (batch_.empty() && !notices_.empty()) {
    check_receivable();
  }
  return batch_;
}

std::vector<NodeId> Server::awaited(const Selection& selection) const {
  std::vector<NodeId> workers;
  for (std::size_t rank = 0; rank < workers_.size(); ++rank) {
    if (workers_[rank].expected &&
        workers_[rank].inbox.choose(selection.tag, [](const Request&) {}) == nullptr) {
      workers.push_back({Role::worker, static_cast<std::int32_t>(rank)});
    }
  }
  return workers;
}

bool Server::deliverable(const Request* request) {
  const bool withheld = request != nullptr && request->worker->backlog() > max_unread_replies;
  withholding_ = withholding_ || withheld;
  return request != nullptr && !withheld;
}

void Server::on_room(Peer& /*peer*/) {
  if (std::exchange(withholding_, false)) {
    ++context_.activity().events;
  }
}

void Server::deliver(Request& request) {
  gathering_.reset();
  dequeue(request);
  intake_.on_delivery(request);
  request.stage = Stage::delivered;
  request.lent = true;
  if (request.traced()) {
    request.trace[1] = clock_ns();
  }
}

void Server::dequeue(Request& request) {
  WorkerState& sender = peer(request);
  sender.inbox.remove(request);
  if (!sender.inbox.requests().empty()) {
    ++context_.activity().events;
  }
  if (sender.window.free(request.credit)) {
    const std::uint64_t credit = sender.window.take_owed();
    request.worker->send(Service::exchange, Message::credit, fixed_bound,
                         [&](Writer& out) { out.varint(credit); });
  }
}

void Server::register_buffer(const Tensor& tensor, std::span<const std::int32_t> workers,
                             std::span<const std::uint64_t> keys) {
  context_.check_open();
  for (const std::int32_t rank : workers) {
    if (!context_.is_member({Role::worker, rank})) {
      fail(Code::invalid_argument, "there is no worker {}: the job has {} workers", rank,
           workers_.size());
    }
  }
  intake_.slots().add(tensor, workers, keys, context_.memory());
  for (const WorkerState& worker : workers_) {
    for (Request* request : worker.inbox.requests()) {
      intake_.remove(*request);
      intake_.add(*request);
    }
  }
  run_intake();
}

bool Server::try_unregister_buffer(const Tensor& tensor) {
  context_.check_open();
  intake_.slots().check_removable(tensor, context_.memory());
  if (!reservations_.recall(first_byte(tensor))) {
    return false;
  }
  intake_.slots().remove(first_byte(tensor));
  intake_.stir();
  run_intake();
  return true;
}

void Server::check_answerable(const Request& request) const {
  context_.check_open();
  if (request.stage != Stage::delivered) {
    fail(Code::invalid_argument, "this request from {} has been answered already",
         request.worker->name());
  }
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
  const Status& loss = context_.first_loss();
  if (!message || (!loss.ok() && message->find(loss.message()) != std::string_view::npos)) {
    drop_request(request);
    return;
  }
  send_failure(request, Code::remote_error, fmt::format("reported: {}", *message));
  conclude(request);
}

void Server::drop_request(Request& request) {
  send_failure(request, context_.first_loss().ok() ? Code::remote_error : Code::peer_lost,
               "dropped the request without answering it");
  conclude(request);
}

void Server::send_failure(Request& request, Code code, std::string_view why,
                          std::uint64_t written) {
  const Status loss = code == Code::peer_lost ? context_.first_loss() : Status();
  send_reply(request, code, written, why.size() + status_bound(loss), [&](Writer& out) {
    out.sized(as_bytes(why));
    write_status(out, loss);
  });
}

void Server::release(Request& request) {
  request.lent = false;
  if (request.stage == Stage::delivered) {
    drop_request(request);
  } else if (request.stage == Stage::over) {
    recycle(request, true);
    run_intake();
  }
}

void Server::conclude(Request& request) {
  retire(request);
  if (!request.lent) {
    recycle(request, true);
  }
  run_intake();
}

void Server::retire(Request& request) {
  std::vector<Request*>& open = peer(request).open;
  open.back()->position = request.position;
  open[request.position] = open.back();
  open.pop_back();
  request.stage = Stage::over;
  intake_.free_slots(request);
}

void Server::recycle(Request& request, bool delivered) {
  intake_.free_blocks(request, delivered);
  spare_requests_.give(std::unique_ptr<Request>(&request), request.bulky());
}

}  // namespace pushmesh::exchange

#include "ops/exchange/server.h"

#include <algorithm>

namespace pushmesh::exchange {
namespace {

using Stage = Request::Stage;

/// Beyond this many unread notices, only workers hear of their refused requests.
constexpr std::size_t max_notices = 1024;

[[gnu::noinline]] void send_credit(Peer& worker, std::uint32_t credit) {
  worker.with_link([&](Link&) {
    worker.send(Service::exchange, Message::credit, fixed_bound,
                [&](Writer& out) { out.fixed(credit); });
  });
}

}  // namespace

Server::Server(Context& context)
    : context_(context),
      intake_(context, [this] { run_intake(); }),
      workers_(static_cast<std::size_t>(context.roster().workers)),
      deserted_at_(context.now()) {
  for (std::int32_t rank = 0; rank < context.roster().workers; ++rank) {
    const Member& worker = context.members().member({Role::worker, rank});
    workers_[rank].expected = !worker.vacant && !worker.newcomer();
    expected_ += workers_[rank].expected ? 1 : 0;
  }
  context.serve(Service::exchange, *this);
}

[[gnu::flatten]] void Server::on_message(Peer& from, std::uint8_t type, Reader body) {
  if (from.id().role != Role::worker) {
    fail_malformed("a server sent a request");
  }
  if (static_cast<Message>(type) == Message::request) {
    on_request(from, body);
  } else if (static_cast<Message>(type) == Message::cancel) {
    on_cancel(from, body);
  } else {
    fail_malformed("a server was sent a worker's message");
  }
  run_intake();
}

void Server::on_request(Peer& from, Reader body) {
  WorkerState& sender = workers_[from.id().rank];
  if (!sender.window.open()) {
    fail_malformed("a message was sent without credit");
  }
  std::unique_ptr<Request> fresh = spare_requests_.take(*this);
  fresh->credit = CreditWindow::cost(body.left());
  const Announcement announcement = fresh->read(from, body, sender.schemas);
  fresh->arrival = ++arrivals_;
  fresh->since = context_.now();
  fresh->position = sender.open.size();
  sender.open.push_back(fresh.get());
  // From here on a failure leaves it listed, and it is dropped with the link.
  Request& request = *fresh.release();
  sender.window.charge(request.credit);
  ++sender.requests_seen;
  expected_ += std::exchange(sender.expected, true) ? 0 : 1;
  ++undelivered_;
  latest_ = &request;
  sender.inbox.insert(request);
  intake_.add(request, announcement);
  // One large request suggests that more are coming, which should land while this one is worked on.
  bulk_.set(context_.activity(), request.large);
  ++context_.activity().events;
}

[[gnu::noinline]] void Server::on_cancel(Peer& from, Reader body) {
  const std::uint64_t id = body.varint();
  const std::vector<Request*>& open = workers_[from.id().rank].open;
  const auto found = std::ranges::find_if(
      open, [&](const Request* request) { return request->id == id && request->worker == &from; });
  if (found != open.end()) {
    abandon(**found);
  }
}

void Server::on_departure(Peer& peer) {
  if (peer.id().role != Role::worker) {
    return;
  }
  WorkerState& worker = workers_[peer.id().rank];
  expected_ -= std::exchange(worker.expected, false) ? 1 : 0;
  deserted_at_ = context_.now();
  // The intake could refuse and recycle requests of this list.
  running_intake_ = true;
  try {
    for (Request* request : std::vector(worker.open)) {
      if (request->worker == &peer) {
        abandon(*request);
      }
    }
  } catch (const std::exception&) {
    running_intake_ = false;
    throw;
  }
  running_intake_ = false;
  last_loss_ = {};
  const bool lost = !peer.left_cleanly() && !context_.closed() &&
                    context_.members().contact() != Contact::expelled;
  if (lost && context_.roster().elastic) {
    last_loss_ = peer.close_status();
    context_.log()(LogLevel::warning, "{} goes on: {}", to_string(context_.self()),
                   last_loss_.message());
  } else if (lost) {
    notices_.push_back(peer.close_status());
  }
  intake_.wake();
  run_intake();
}

void Server::on_arrival(Peer& peer) {
  if (peer.id().role == Role::worker) {
    WorkerState& worker = workers_[peer.id().rank];
    worker = {.open = std::move(worker.open)};
  }
}

void Server::on_tick() {
  const Membership& members = context_.members();
  context_.activity().events +=
      drained_ || (members.workers_present() == 0 && members.admits()) ? 1 : 0;
  if (members.cut_off() && !context_.closed()) {
    // Only a link can now tell that a worker has gone.
    for (NodeId id{Role::worker, 0}; id.rank < context_.roster().workers; ++id.rank) {
      members.peer(id).connect();
    }
  }
  intake_.wake();  // Tables and sums give room back without telling it.
  run_intake();
}

bool Server::busy_with(const Peer& worker) const {
  return std::ranges::any_of(workers_[worker.id().rank].open,
                             [](const Request* request) { return !request->abandoned; });
}

void Server::abandon(Request& request) {
  request.abandoned = true;
  if (request.stage == Stage::answering) {
    request.response->on_abandoned();
    return;
  }
  send_failure(request, Code::cancelled, "dropped the request");
  if (request.stage != Stage::delivered) {
    drop(request);
  }
}

void Server::drop(Request& request) {
  if (request.stage != Stage::dropping) {
    intake_.remove(request);
    intake_.wake();
    dequeue(request);
    request.stage = Stage::dropping;
    dropping_ += request.recv.charge.bytes();
    ++context_.activity().events;
    if (request.recv.pending()) {
      request.worker->rendezvous().cancel(request.recv);
    }
  }
  advance(request);
}

void Server::advance(Request& request) {
  if (request.recv.pending() || request.copying()) {
    return;
  }
  if (request.stage == Stage::dropping) {
    dropping_ -= request.recv.charge.bytes();
    retire(request);
    recycle(request, false);
    ++context_.activity().events;
  } else if (const Status outcome = attempt([&] { intake_.resume(request); }); !outcome.ok()) {
    refuse(request, outcome);
  }
  run_intake();
}

[[gnu::noinline]] void Server::run_due_intake() {
  running_intake_ = true;
  try {
    while (intake_.due()) {
      intake_.run(refusals_);
      for (const auto& [request, why] : refusals_) {
        refuse(*request, why);
      }
      refusals_.clear();
    }
  } catch (const std::exception&) {
    // Memory has run out. What is left to do is found again at the next tick, or sooner.
    refusals_.clear();
    intake_.wake();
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
  drop(request);
}

template <typename Matches>
std::vector<NodeId> Server::recall_offers(const Matches& matches) {
  std::vector<NodeId> holders;
  for (NodeId id{Role::worker, 0}; id.rank < context_.roster().workers; ++id.rank) {
    if (Peer& worker = context_.peer(id);
        worker.linked() && worker.rendezvous().preposted().recall_if(matches)) {
      holders.push_back(id);
    }
  }
  return holders;
}

[[gnu::noinline]] void Server::report_trouble() {
  context_.check_open();
  if (context_.members().contact() == Contact::expelled) {
    throw Error(context_.members().contact_status());
  }
  if (!notices_.empty()) {
    const Status notice = std::move(notices_.front());
    notices_.pop_front();
    context_.members().note_loss(notice);
    throw Error(notice);
  }
  if (drained_ && drained_()) {
    fail(Code::finished, "this server has drained");
  }
  const Duration patience = context_.settings().rejoin_time(context_.roster().service());
  if (context_.members().workers_present() == 0 &&
      (!context_.members().admits() || context_.now() >= after(deserted_at_, patience))) {
    if (!last_loss_.ok()) {
      throw Error(std::exchange(last_loss_, {}));
    }
    fail(Code::finished, "every worker has left the job");
  }
}

Request* Server::choose(const WorkerState& worker, const Selection& selection) {
  return first_ready(worker, selection.tag, [&](Request& awaited) {
    intake_.want(awaited, Demand::if_room);
    if (awaited.bound) {
      awaited_.push_back(&awaited);
    }
  });
}

/// Sees that `missing` of the awaited requests are on their way, or are refused. The others keep
/// waiting, since they may have the room of these later.
[[gnu::noinline]] void Server::insist(std::size_t missing) {
  const std::size_t granted =
      std::erase_if(awaited_, [](const Request* request) { return request->granted(); });
  if (granted >= missing || awaited_.empty()) {
    return;
  }
  std::ranges::sort(awaited_, Precedes{});
  awaited_.resize(std::min(awaited_.size(), missing - granted));
  std::uint64_t needed = 0;
  for (const Request* request : awaited_) {
    needed += request->room_needed();
  }
  const Budget& budget = context_.memory().budget();
  if (const std::uint64_t room = budget.room();
      needed > room && needed - room <= budget.preposted() + dropping_) {
    // There is an event as each of those gives its room back.
    recall_offers([](const RecvRequest::Part& part) { return static_cast<bool>(part.block); });
    return;
  }
  for (Request* request : awaited_) {
    intake_.want(*request, Demand::required);
  }
}

[[gnu::flatten]] Request* Server::take_first(const Selection& selection) {
  Request* only = undelivered_ == 1 ? latest_ : nullptr;
  if (only == nullptr || only->stage != Stage::ready || only->holds_memory ||
      only->worker->backlog() != 0 || (selection.tag && only->info.tag != *selection.tag)) {
    return search_inboxes(selection);
  }
  deliver(*only);
  return only;
}

[[gnu::noinline]] Request* Server::search_inboxes(const Selection& selection) {
  awaited_.clear();
  Request* best = nullptr;
  for (const WorkerState& worker : workers_) {
    Request* ready = choose(worker, selection);
    if (deliverable(ready) && (best == nullptr || Precedes{}(ready, best))) {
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
  const std::int32_t wanted = drained_ ? 1 : selection.min_workers;
  const std::int32_t quorum = wanted == 0 ? expected_ : std::min(wanted, expected_);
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
        first_ready(workers_[rank], selection.tag, [](const Request&) {}) == nullptr) {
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
  intake_.wake();
  run_intake();
}

void Server::deliver(Request& request) {
  gathering_.reset();
  dequeue(request);
  if (request.holds_memory) {
    intake_.on_delivery(request);
  }
  request.stage = Stage::delivered;
  request.lent = true;
  if (request.traced()) {
    request.trace[1] = clock_ns();
  }
}

void Server::dequeue(Request& request) {
  WorkerState& sender = state_of(request);
  sender.inbox.erase(request);
  --undelivered_;
  latest_ = latest_ == &request ? nullptr : latest_;
  if (!sender.inbox.empty()) {
    ++context_.activity().events;
  }
  sender.owed += request.credit;
  if (sender.owed >= CreditWindow::size / 4) {
    send_credit(*request.worker, sender.take_owed());
  }
}

void Server::register_buffer(const Tensor& tensor, std::span<const std::int32_t> workers,
                             std::span<const std::uint64_t> keys) {
  context_.check_open();
  for (const std::int32_t rank : workers) {
    if (!context_.members().is_member({Role::worker, rank})) {
      fail(Code::invalid_argument, "there is no worker {}: the job has {} workers", rank,
           workers_.size());
    }
  }
  intake_.slots().add(tensor, workers, keys, context_.memory());
  for (const WorkerState& worker : workers_) {
    for (Request* request : worker.inbox) {
      intake_.rebind(*request);
    }
  }
  run_intake();
}

std::vector<NodeId> Server::try_unregister_buffer(const Tensor& tensor) {
  context_.check_open();
  const Buffer whole = intake_.slots().check_removable(tensor, context_.memory());
  std::vector<NodeId> holders = recall_offers([&](const RecvRequest::Part& part) {
    return !part.block && overlap(whole, part.buffer.data, part.buffer.size);
  });
  if (holders.empty()) {
    intake_.slots().remove(whole.data);
    intake_.wake();
    run_intake();
  }
  return holders;
}

[[gnu::flatten]] void Server::release(Request& request) {
  request.lent = false;
  if (request.stage == Stage::delivered) {
    drop_request(request);
  } else if (request.stage == Stage::over) {
    recycle(request, true);
    run_intake();
  }
}

void Server::conclude(Request& request) {
  if (request.offer_due) [[unlikely]] {
    attempt([&] { intake_.offer_like(request, state_of(request).requests_seen); });
    request.worker->flush();
  }
  retire(request);
  if (!request.lent) {
    recycle(request, true);
  }
  run_intake();
}

void Server::retire(Request& request) {
  std::vector<Request*>& open = state_of(request).open;
  open.back()->position = request.position;
  open[request.position] = open.back();
  open.pop_back();
  request.stage = Stage::over;
  if (request.holds_memory) {
    intake_.free_slots(request);
  }
}

void Server::recycle(Request& request, bool delivered) {
  if (request.holds_memory) {
    intake_.free_blocks(request, delivered);
  }
  spare_requests_.give(std::unique_ptr<Request>(&request), request.bulky());
}

}  // namespace pushmesh::exchange

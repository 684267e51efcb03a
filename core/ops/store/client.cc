#include "ops/store/client.h"

#include <algorithm>
#include <utility>

namespace pushmesh::store {

TableOp::TableOp(Client& client, const char* verb)
    : Operation(client.context(), verb), client_(client), asked_(client.peers()) {
  context().check_open();
  if (client.peers() == 0) {
    fail(Code::invalid_argument,
         "tables live on servers, and this job has none; start some, as in `pushmesh run -s 1`");
  }
  if (client.ops_.size() + client.abandoned_.size() >= max_unanswered) {
    fail(Code::invalid_argument,
         "{} operations on tables, {} of them cancelled, are waiting for servers already; wait for "
         "one",
         max_unanswered, client.abandoned_.size());
  }
}

TableOp& TableOp::start(Submission submission, std::string_view name) {
  submission.name = submission.name.empty() ? name : submission.name;
  priority_ = submission.priority;
  std::unique_ptr<TableOp> unless_begun(this);
  begin(submission);
  shielded([&] {
    id_ = client_.ops_.insert(unless_begun.release());
    client_.queued_.push_back(this);
    if (!gated()) {
      proceed();
    }
  });
  return *this;
}

void TableOp::proceed() {
  stage_ = Stage::loading;
  if (const Status outcome = attempt([&] { load(); }); !outcome.ok()) {
    cancel(outcome.code(), outcome.message());
  } else {
    advance();
  }
}

void TableOp::advance() {
  if (copying()) {
    context().revisit(*this);
  }
  if (revisit_due()) {
    return;
  }
  if (stage_ == Stage::loading) {
    client_.send_queued();
  } else if (stage_ == Stage::ending) {
    release();
    finish();
  }
}

void TableOp::go_on() {
  note_.clear();
  // After a failure it is asked again, so that it can clean up.
  for (int tries = 0; tries < 2 && due_ == 0; ++tries) {
    const Status outcome = attempt([&] { next_round(); });
    if (outcome.ok()) {
      break;
    }
    note_failure(outcome);
  }
  if (due_ == 0) {
    end();
  }
}

void TableOp::ask(std::vector<ServerRequest> requests) {
  for (const ServerRequest& request : requests) {
    if (const Peer& server = client_.peer(request.server); server.gone()) {
      throw Error(server.close_status());
    }
  }
  client_.changes_ += !requests.empty() && is_change(requests.front().head.kind) ? 1 : 0;
  for (ServerRequest& request : requests) {
    tell(request.server, request.head, std::move(request.payload));
  }
}

void TableOp::ask(std::int32_t first, std::int32_t last, const Head& head, Bytes payload) {
  std::vector<ServerRequest> requests;
  for (std::int32_t server = first; server < last; ++server) {
    requests.push_back({server, head, client_.copy_of(payload)});
  }
  ask(std::move(requests));
}

void TableOp::tell(std::int32_t server, const Head& head, Payload payload) {
  if (!client_.peer(server).gone()) {
    Head numbered = head;
    numbered.id = id_;
    const Status sent =
        attempt([&] { client_.send(server, numbered, std::move(payload), priority_); });
    if (!sent.ok()) {
      // Other servers may have their parts of a step, so this one must not go on without its own.
      note_failure(sent);
      client_.peer(server).disconnect(
          fmt::format("this node could not send to it: {}", sent.message()));
    }
    due_ += asked_[server] ? 0 : 1;
    asked_[server] = true;
  }
}

void TableOp::invalidate(std::uint64_t table, std::uint32_t lineage, const Status& why) {
  for (std::int32_t server = 0; server < client_.peers(); ++server) {
    tell(server,
         client_.head_of(why, {.kind = Kind::invalidate, .table = table, .lineage = lineage}),
         Payload::of_text(why.message()));
  }
}

void TableOp::on_delivery(std::int32_t server, const Message& message) {
  if (!asked_[server]) {
    fail_malformed("a reply about a table makes no sense");
  }
  if (message.head.kind == Kind::note) {
    note_ = message.payload.text();
    return;
  }
  const Status outcome = client_.outcome_of(server, message);
  tally_.count(message.head, outcome);
  if (!outcome.ok()) {
    note_failure(outcome);
  } else if (!failed()) {
    on_answer(server, message);
  }
  asked_[server] = false;
  if (--due_ == 0) {
    go_on();
  }
}

void TableOp::on_gone(std::int32_t server) {
  if (asked_[server] || (stage_ == Stage::asking && needs_every_server())) {
    const Status& fate = client_.peer(server).close_status();
    note_failure(fate);
    cancel(fate.code(), fate.message());
  }
}

void TableOp::abort() {
  if (stage_ == Stage::asking) {
    on_abandoned();
    client_.abandoned_[id_] = {asked_, std::move(tally_)};
    for (std::int32_t server = 0; server < client_.peers(); ++server) {
      if (client_.peer(server).gone()) {
        client_.on_late_reply(server, id_);
      }
    }
    end();
  } else if (stage_ != Stage::ending) {
    client_.queued_.remove(this);
    end();
    client_.send_queued();
  }
}

void TableOp::end() {
  stage_ = Stage::ending;
  client_.ops_.erase(id_);
  advance();
}

std::vector<NodeId> TableOp::awaited_nodes() const {
  std::vector<NodeId> servers;
  for (std::int32_t server = 0; server < client_.peers(); ++server) {
    if (asked_[server]) {
      servers.push_back({Role::server, server});
    }
  }
  return servers;
}

std::string TableOp::awaited() const {
  const std::vector<NodeId> servers = awaited_nodes();
  if (servers.empty() && client_.loss_agreement_.under_way()) {
    return "the servers to find out which tables were lost";
  }
  if (servers.empty()) {
    return "its own tensors, or those of an earlier operation on a table";
  }
  if (!note_.empty()) {
    return note_;
  }
  return servers.size() == 1 ? context().peer(servers.front()).name() : to_string(servers);
}

void Client::send_queued() {
  while (!queued_.empty()) {
    TableOp& op = *queued_.front();
    // When the node is closing, the operation is about to be cancelled.
    if (op.stage_ != TableOp::Stage::loading || op.revisit_due() || context().closed()) {
      return;
    }
    const Status loss = missing_server();
    if (loss.ok() && !loss_agreement_.ready()) {
      return;
    }
    queued_.pop_front();
    op.stage_ = TableOp::Stage::asking;
    if (loss.ok()) {
      op.go_on();
    } else {
      op.note_failure(loss);
      op.end();
    }
  }
}

Status Client::missing_server() const {
  for (std::int32_t server = 0; server < peers(); ++server) {
    if (peer(server).gone()) {
      return peer(server).close_status();
    }
  }
  return {};
}

Status Client::outcome_of(std::int32_t rank, const Message& reply) const {
  if (!reply.refusal.ok() || reply.head.code == Code::ok) {
    return reply.refusal;
  }
  Status given = status_of(reply);
  if (given.peer().role != Role::none) {
    return given;
  }
  const Peer& from = peer(rank);
  return {given.code(), fmt::format("{} refused: {}", from.name(), given.message()), from.id()};
}

void Client::on_delivery(std::int32_t rank, Message message) {
  const Head& head = message.head;
  if (head.kind != Kind::reply && head.kind != Kind::note) {
    on_notice(rank, message);
  } else if (TableOp* const* op = ops_.find(head.id)) {
    (*op)->on_delivery(rank, message);
  } else if (head.kind == Kind::reply) {
    on_late_reply(rank, head.id, &message);
  }
}

void Client::on_notice(std::int32_t rank, const Message& message) {
  if (!message.refusal.ok()) {
    throw Error(message.refusal);
  }
  Reader in(message.payload.bytes());
  switch (message.head.kind) {
    case Kind::losses:
      loss_agreement_.on_losses(in);
      send_queued();
      return;
    case Kind::restored:
      for (const Listing& table : read_listings(in)) {
        handles_.on_restored(table);
      }
      break;
    case Kind::dropped:
      handles_.on_dropped(message.head.table);
      break;
    default:
      fail_malformed("a message about a table is out of place");
  }
  const std::vector<std::uint64_t> left = handles_.left();
  send(rank, {.id = message.head.id, .kind = Kind::acknowledge},
       copy_of(std::as_bytes(std::span(left))));
}

void Client::on_late_reply(std::int32_t rank, std::uint32_t id, const Message* reply) {
  const auto found = abandoned_.find(id);
  if (found == abandoned_.end()) {
    return;
  }
  auto& [asked, tally] = found->second;
  asked[rank] = false;
  if (reply != nullptr) {
    tally.count(reply->head, outcome_of(rank, *reply));
  }
  if (tally.torn()) {
    const auto table = std::exchange(tally.synchronous, nullptr);
    const Status why = torn_step(table->name(), tally.refusal);
    const Head head{
        .id = id, .kind = Kind::invalidate, .table = table->id(), .lineage = tally.lineage};
    for (std::int32_t server = 0; server < peers(); ++server) {
      send_or_disconnect(server, head_of(why, head), Payload::of_text(why.message()).bytes());
    }
  }
  if (std::ranges::count(asked, true) == 0) {
    abandoned_.erase(found);
  }
}

void Client::on_newcomer(std::int32_t rank) {
  loss_agreement_.on_newcomer(rank);
  send_or_disconnect(
      rank, {.kind = Kind::hello},
      encode_listings({first_change(context().self().rank) + changes_}, handles_.listings()));
}

void Client::on_gone(std::int32_t rank) {
  for (TableOp* op : ops_.values()) {
    op->on_gone(rank);
  }
  for (auto entry = abandoned_.begin(); entry != abandoned_.end();) {
    on_late_reply(rank, (entry++)->first);
  }
  send_queued();
}

}  // namespace pushmesh::store

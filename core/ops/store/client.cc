#include "ops/store/client.h"

#include <algorithm>
#include <utility>

namespace pushmesh::store {
namespace {

/// Sets a flag for as long as it lives.
class Guard : Immovable {
 public:
  explicit Guard(bool& flag) : flag_(flag), was_(std::exchange(flag, true)) {}
  ~Guard() { flag_ = was_; }

 private:
  bool& flag_;
  bool was_;
};

}  // namespace

TableOp::TableOp(Client& client, const char* verb, Use use)
    : Operation(client.context(), verb),
      client_(client),
      use_(use),
      cohort_(client.cohort_),
      kept_(use.table != nullptr && use.table->is_open() && use.table->declaration().copies > 1),
      asked_(client.parts()) {
  context().check_open();
  if (client.parts() == 0) {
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

void TableOp::ask(std::vector<PartRequest> requests) {
  for (const PartRequest& request : requests) {
    if (const Peer& primary = client_.router_.primary(request.part); primary.gone() && !kept_) {
      throw Error(primary.close_status());
    }
  }
  for (PartRequest& request : requests) {
    tell(request.part, request.head, std::move(request.payload));
  }
  if (!requests.empty() && is_change(requests.front().head.kind)) {
    client_.router_.count_change();
  }
}

void TableOp::ask(std::int32_t first, std::int32_t last, const Head& head, Bytes payload) {
  std::vector<PartRequest> requests;
  for (std::int32_t part = first; part < last; ++part) {
    requests.push_back({part, head, client_.copy_of(payload)});
  }
  ask(std::move(requests));
}

void TableOp::tell(std::int32_t part, const Head& head, Payload payload) {
  Router& router = client_.router_;
  if (router.reaches(part, kept_)) {
    Head numbered = head;
    numbered.id = id_;
    const Status sent =
        attempt([&] { router.send(part, numbered, std::move(payload), priority_, kept_); });
    if (!sent.ok()) {
      note_failure(sent);
      return;
    }
    due_ += asked_[part] ? 0 : 1;
    asked_[part] = true;
  }
}

void TableOp::invalidate(std::uint64_t table, std::uint32_t lineage, const Status& why) {
  for (std::int32_t part = 0; part < client_.parts(); ++part) {
    tell(part, client_.head_of(why, {.kind = Kind::invalidate, .table = table, .lineage = lineage}),
         Payload::of_text(why.message()));
  }
}

void TableOp::on_delivery(std::int32_t part, const Message& message) {
  if (!asked_[part]) {
    fail_malformed("a reply about a table makes no sense");
  }
  if (message.head.kind == Kind::note) {
    note_ = message.payload.text();
    return;
  }
  const Status outcome = client_.outcome_of(part, message);
  tally_.count(message.head, outcome);
  if (!outcome.ok()) {
    note_failure(outcome);
  } else if (!failed()) {
    on_answer(part, message);
  }
  asked_[part] = false;
  if (--due_ == 0) {
    go_on();
  }
}

void TableOp::on_no_reply(std::int32_t part, const Status& why) {
  if (stage_ != Stage::asking || !(asked_[part] || needs_every_part())) {
    return;
  }
  if (releasing()) {
    asked_[part] = false;
    if (--due_ == 0) {
      go_on();
    }
  } else if (use_.table != nullptr || failed()) {
    note_failure(why);
    cancel(why.code(), why.message());
  } else {
    abandon();
    client_.ops_.erase(std::exchange(id_, client_.ops_.insert(this)));
    asked_.assign(asked_.size(), false);
    due_ = 0;
    tally_ = {};
    rewind();
    stage_ = Stage::loading;
    client_.queued_.push_front(this);
  }
}

void TableOp::abandon() {
  on_abandoned();
  client_.abandoned_[id_] = {asked_, kept_, std::move(tally_)};
  for (std::int32_t part = 0; part < client_.parts(); ++part) {
    if (!client_.router_.reaches(part, kept_)) {
      client_.on_late_reply(part, id_);
    }
  }
}

void TableOp::abort() {
  if (stage_ == Stage::asking) {
    abandon();
    end();
  } else if (stage_ != Stage::ending) {
    Client& client = client_;
    client.withdraw(*this);
    end();
    client.send_queued();
  }
}

void TableOp::end() {
  stage_ = Stage::ending;
  client_.ops_.erase(id_);
  if (std::exchange(reading_, false)) {
    client_.on_read_ended(use_.table->id());
  }
  advance();
}

std::vector<NodeId> TableOp::awaited_nodes() const {
  std::vector<NodeId> servers = client_.router_.awaited();
  for (std::int32_t part = 0; part < client_.parts(); ++part) {
    if (const Peer& primary = client_.router_.primary(part); asked_[part] && !primary.gone()) {
      servers.push_back(primary.id());
    }
  }
  std::sort(servers.begin(), servers.end());
  servers.erase(std::unique(servers.begin(), servers.end()), servers.end());
  return servers;
}

std::string TableOp::awaited() const {
  const std::vector<NodeId> servers = awaited_nodes();
  if (servers.empty() && client_.loss_agreement_.under_way()) {
    return "the servers to find out which tables were lost";
  }
  if (servers.empty()) {
    return "its own tensors, or an earlier operation on a table";
  }
  if (!note_.empty()) {
    return note_;
  }
  return servers.size() == 1 ? context().peer(servers.front()).name() : to_string(servers);
}

// Whatever an operation sets off here is found by the loop that is running already.
void Client::send_queued() {
  if (sending_) {
    return;
  }
  const Guard sending(sending_);
  bool refused = false;
  // When the node is closing, the operations are about to be cancelled.
  while (!context().closed() && enter_cohort() && !queued_.empty()) {
    TableOp& op = *queued_.front();
    if (op.stage_ != TableOp::Stage::loading || op.revisit_due() || !router_.ready()) {
      break;
    }
    const Status loss = router_.loss();
    if (queued_.empty() || &op != queued_.front()) {
      continue;
    }
    if (loss.ok() && !loss_agreement_.ready()) {
      break;
    }
    if (defer(op)) {
      continue;
    }
    queued_.pop_front();
    op.stage_ = TableOp::Stage::asking;
    if (loss.ok()) {
      op.go_on();
    } else {
      refused = true;
      op.note_failure(loss);
      op.end();
    }
  }
  if (refused) {
    router_.doubt_losses();
  }
}

bool Client::enter_cohort() {
  const std::shared_ptr<const Cohort>& next = queued_.empty() ? cohort_ : queued_.front()->cohort_;
  if (next->id <= router_.cohort()->id) {
    return true;
  }
  if (std::ranges::any_of(reads_, [](const auto& each) { return !each.second.behind.empty(); })) {
    return false;
  }
  router_.enter(next, !handles_.listings().empty());
  return true;
}

bool Client::defer(TableOp& op) {
  if (!op.kept_) {
    return false;
  }
  const std::uint64_t table = op.use_.table->id();
  const auto found = reads_.find(table);
  if (found != reads_.end() && (op.use_.changes || !found->second.behind.empty())) {
    found->second.behind.splice(found->second.behind.end(), queued_, queued_.begin());
    return true;
  }
  if (op.use_.reads) {
    ++reads_[table].count;
    op.reading_ = true;
  }
  return false;
}

void Client::withdraw(TableOp& op) {
  queued_.remove(&op);
  for (auto& [table, reads] : reads_) {
    reads.behind.remove(&op);
  }
}

void Client::on_read_ended(std::uint64_t table) {
  if (const auto found = reads_.find(table); --found->second.count == 0) {
    queued_.splice(queued_.begin(), found->second.behind);
    reads_.erase(found);
    send_queued();
  }
}

Status Client::outcome_of(std::int32_t part, const Message& reply) const {
  if (!reply.refusal.ok() || reply.head.code == Code::ok) {
    return reply.refusal;
  }
  Status given = status_of(reply);
  if (given.peer() == context().self()) {
    // A worker has regrouped because it lost its link to this one.
    const std::int32_t lost = context().members().culprit([](std::int32_t) { return true; });
    return lost < 0 ? Status(given.code(), given.message())
                    : context().members().absence_status(lost);
  }
  if (given.peer().role != Role::none) {
    return given;
  }
  const Peer& from = router_.primary(part);
  return {given.code(), fmt::format("{} refused: {}", from.name(), given.message()), from.id()};
}

void Client::on_delivery(Peer& from, Message message) {
  router_.on_delivery(from, std::move(message));
}

void Client::on_answer(std::int32_t part, const Message& message) {
  const Head& head = message.head;
  if (head.kind == Kind::losses) {
    if (!message.refusal.ok()) {
      throw Error(message.refusal);
    }
    loss_agreement_.on_losses(Reader(message.payload.bytes()));
    send_queued();
  } else if (head.kind != Kind::reply && head.kind != Kind::note) {
    fail_malformed("a message about a table is out of place");
  } else if (TableOp* const* op = ops_.find(head.id)) {
    (*op)->on_delivery(part, message);
  } else if (head.kind == Kind::reply) {
    on_late_reply(part, head.id, &message);
  }
}

void Client::on_notice(Peer& from, const Message& message) {
  if (!message.refusal.ok()) {
    throw Error(message.refusal);
  }
  const Head& head = message.head;
  if (head.kind == Kind::restored) {
    Reader in(message.payload.bytes());
    for (const Listing& table : read_listings(in)) {
      handles_.on_restored(table);
    }
  } else {
    handles_.on_dropped(head.table);
  }
  const std::vector<std::uint64_t> left = handles_.left();
  send_or_disconnect(
      from, {.id = head.id, .kind = Kind::acknowledge, .part = head.part, .term = head.term},
      std::as_bytes(std::span(left)));
}

void Client::on_late_reply(std::int32_t part, std::uint32_t id, const Message* reply) {
  const auto found = abandoned_.find(id);
  if (found == abandoned_.end()) {
    return;
  }
  auto& [asked, kept, tally] = found->second;
  asked[part] = false;
  if (reply != nullptr) {
    tally.count(reply->head, outcome_of(part, *reply));
  }
  if (tally.torn()) {
    const auto table = std::exchange(tally.synchronous, nullptr);
    const Status why = torn_step(table->name(), tally.refusal);
    const Head head{.kind = Kind::invalidate, .table = table->id(), .lineage = tally.lineage};
    for (std::int32_t each = 0; each < parts(); ++each) {
      router_.post(each, head_of(why, head), Payload::of_text(why.message()).bytes());
    }
  }
  if (std::ranges::count(asked, true) == 0) {
    abandoned_.erase(found);
  }
}

void Client::on_no_replies(std::int32_t part, bool kept, const Status& why) {
  const Guard nothing_is_sent(sending_);
  for (TableOp* op : ops_.values()) {
    if (op->kept_ == kept) {
      op->on_no_reply(part, why);
    }
  }
  for (auto entry = abandoned_.begin(); entry != abandoned_.end();) {
    if (const auto& [id, abandoned] = *entry++; abandoned.kept == kept) {
      on_late_reply(part, id);
    }
  }
}

void Client::on_newcomer(Peer& server) {
  router_.on_newcomer(server);
  send_or_disconnect(server, {.kind = Kind::hello, .part = server.id().rank},
                     encode_listings({router_.next_change()}, handles_.listings()));
}

void Client::on_regrouping() {
  if (epoch_ != 0 && !cohort_->interim()) {
    cohort_ = std::make_shared<Cohort>(Cohort{
        2 * epoch_ + 1, cohort_->members, context().members().loss_behind(context().self().rank)});
    send_queued();
  }
}

void Client::on_regroup() {
  const EpochMembers& epoch = context().members().epoch_members();
  if (std::exchange(epoch_, epoch.epoch) == epoch.epoch) {
    return;
  }
  Cohort next{2 * epoch_};
  for (const std::int32_t rank : epoch.ranks) {
    next.members.push_back(worker_id(rank));
  }
  cohort_ = std::make_shared<Cohort>(std::move(next));
  send_queued();
}

}  // namespace pushmesh::store

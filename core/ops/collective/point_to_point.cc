#include "ops/collective/point_to_point.h"

#include <algorithm>
#include <utility>

#include "ops/collective/collectives.h"
#include "transfer/schema.h"

namespace pushmesh::collective {

void PointToPoint::check(const Arguments& call, const Submission& submission) {
  const Kind kind = call.kind;
  const Tensor& tensor = *call.input;
  const std::int32_t peer = call.root;
  group_ = call.group;
  if (!group_) {
    group_ = collectives_.everyone();
  }
  const bool anyone = kind == Kind::recv && peer == PUSHMESH_ANY_RANK;
  if (anyone ? group_->size() == 1 : group_->index_of(peer) < 0 || peer == context().self().rank) {
    pushmesh::fail(Code::invalid_argument,
                   "worker {} cannot {} {}: that is not another of the group's {} workers",
                   context().self().rank, kind == Kind::send ? "send to" : "recv from",
                   anyone ? "anyone" : fmt::format("worker {}", peer), group_->size());
  }
  const std::uint64_t size = checked_bytes(tensor);
  const bool eager = kind == Kind::send && size <= members().at(peer).eager_limit() &&
                     collectives_.matcher().posted_to(peer) + size <= max_posted;
  take_tensors(kind == Kind::send ? &tensor : nullptr, kind == Kind::send ? nullptr : &tensor,
               eager ? Operand::Reach::host : Operand::Reach::anywhere);
  eager_ = eager;
  peer_ = peer;
  senders_ticket_ = 0;
  tag_ = submission.tag;
  allow_short_ = submission.allow_short;
  description_.kind = kind;
  description_.dtype = tensor.dtype;
  description_.shape.assign(tensor.shape, tensor.shape + tensor.ndim);
  priority_ = submission.priority;
}

void PointToPoint::submit(const Submission& submission) {
  open(description_.kind, submission, eager_);
  if (eager_) {
    posted_ = input().size();
    collectives_.matcher().posted_to(peer_) += posted_;
  }
}

void PointToPoint::refund() {
  collectives_.matcher().posted_to(peer_) -= std::exchange(posted_, 0);
}

void PointToPoint::announce() {
  if (failed()) {
    return;
  }
  if (!sends()) {
    key_ = {group_->id, tag_, peer_};
    collectives_.matcher().add(*this, key_);
    if (waiting() && !members().absentees().empty()) {
      check_peers();
    }
    return;
  }
  Peer& to = members().at(peer_);
  const Bytes payload = eager_ ? Bytes(input().data(), input().size()) : Bytes();
  const std::size_t bound =
      6 * max_varint_size + layout_bound(description_.layout()) + payload.size();
  to.send(Service::collective, Message::envelope, bound, [&](Writer& out) {
    out.varint(members().epoch());
    out.fixed(group_->id);
    out.varint(tag_);
    out.varint(ticket());
    out.signed_varint(priority_);
    write_layout(out, description_.layout());
    out.fixed(static_cast<std::uint8_t>(eager_));
    out.raw(payload);
  });
  if (members().absent(peer_)) {
    fail(members().absence_status(peer_));
  } else if (!eager_) {
    transfer(to, input().size(), 0, priority_);
  }
}

/// The sender learns the receiver's ticket from its grant.
void PointToPoint::transfer(const Peer& peer, std::uint64_t size, Ticket theirs,
                            std::int32_t priority) {
  if (!plan_) {
    plan_ = std::make_shared<Plan>();
  }
  plan_->reset(1, 2);
  plan_->move({sends() ? 1 : 0}, sends() ? 0 : 1, {Location::Space::output}, size);
  plan_->name_partners(std::array{peer.id().rank, context().self().rank});
  const Entry other{.ticket = theirs};
  execute({plan_, {.priority = priority}, {&other, 1}});
}

void PointToPoint::receive(const Envelope& envelope) {
  const Description& sent = envelope.description;
  const std::optional<std::uint64_t> rows = rows_filled(sent.layout(), description_.layout());
  if (!rows || (!allow_short_ && sent.count() != description_.count())) {
    const std::string problem = fmt::format(
        "{} sent {}, but the buffer of {} is {}", to_string(envelope.from->id()),
        describe(sent.layout()), to_string(context().self()), describe(description_.layout()));
    send_abort(*envelope.from,
               {ticket(), envelope.ticket, {Code::mismatch, problem, context().self()}});
    fail({Code::mismatch, problem, envelope.from->id()});
    return;
  }
  output_rows_ = rows;
  rows_ = static_cast<std::int64_t>(*rows);
  result_ = {.rows = &rows_, .row_count = 1, .rank = envelope.from->id().rank};
  if (envelope.eager) {
    output().bring_to_host(envelope.payload.size());
    copy_bytes(output().data(), envelope.payload.data(), envelope.payload.size());
    envelope.from->send(Service::collective, Message::done, max_varint_size,
                        [&](Writer& out) { out.varint(envelope.ticket); });
    succeed();
  } else {
    peer_ = envelope.from->id().rank;
    senders_ticket_ = envelope.ticket;
    transfer(*envelope.from, sent.bytes_of(sent.count()), envelope.ticket, envelope.priority);
  }
}

void PointToPoint::on_done(const Peer& from) {
  if (!sends() || from.id().rank != peer_) {
    GroupOp::on_done(from);
  }
  refund();
  succeed();
}

void PointToPoint::withdraw(const Status& cause) {
  if (sends()) {
    refund();
    send_abort(members().at(peer_), {ticket(), 0, cause});
  } else if (senders_ticket_ != 0) {
    send_abort(members().at(peer_), {ticket(), senders_ticket_, cause});
  } else {
    collectives_.matcher().remove(key_);
  }
}

void PointToPoint::check_peers() {
  if (peer_ != PUSHMESH_ANY_RANK) {
    if (members().absent(peer_)) {
      fail(members().absence_status(peer_));
    }
    return;
  }
  const bool nobody_left = std::ranges::all_of(group_->ranks, [&](std::int32_t rank) {
    return rank == context().self().rank || members().absent(rank);
  });
  const std::int32_t culprit = members().culprit([&](std::int32_t rank) {
    return group_->index_of(rank) >= 0 && (nobody_left || !members().at(rank).left_cleanly());
  });
  if (culprit >= 0) {
    fail(members().absence_status(culprit));
  }
}

std::string PointToPoint::awaited_while_waiting() const {
  return fmt::format("{} to {} with tag {}",
                     peer_ == PUSHMESH_ANY_RANK ? "any worker" : members().at(peer_).name(),
                     sends() ? "recv" : "send", tag_);
}

std::vector<NodeId> PointToPoint::nodes_while_waiting() const {
  return peer_ == PUSHMESH_ANY_RANK ? std::vector<NodeId>()
                                    : std::vector{NodeId{Role::worker, peer_}};
}

void PointToPoint::recycle() noexcept {
  collectives_.take_back(std::unique_ptr<PointToPoint>(this));
}

TagMatcher::Envelopes::node_type TagMatcher::read(Peer& from, Reader& body) {
  Envelopes::node_type node = spare_envelopes_.take();
  Envelope& envelope = node.mapped();
  envelope.from = &from;
  envelope.key = {body.fixed<std::uint64_t>(), body.varint(), from.id().rank, ++serial_};
  envelope.ticket = read_ticket(body);
  envelope.priority = static_cast<std::int32_t>(body.signed_varint());
  envelope.description.dtype = read_layout(body, envelope.description.shape).dtype;
  const std::uint64_t size = checked_bytes(envelope.description.layout());
  envelope.eager = body.fixed<std::uint8_t>() != 0;
  envelope.payload = body.raw(envelope.eager ? size : 0);
  if (envelope.ticket == 0) {
    fail_malformed("a send is not described");
  }
  return node;
}

void TagMatcher::refuse(Peer& from, Reader& body, const Status& cause) {
  send_abort(from, {0, read(from, body).mapped().ticket, cause});
}

void TagMatcher::refuse_all(const Status& cause) {
  unread_.clear();
  index_.clear();
  for (const auto& [key, envelope] : std::exchange(envelopes_, {})) {
    send_abort(*envelope.from, {0, envelope.ticket, cause});
  }
}

/// The oldest of those that name the source, and of those that take any.
TagMatcher::Recvs::iterator TagMatcher::find_recv(const MatchKey& envelope) {
  auto oldest = recvs_.end();
  for (const std::int32_t source : {envelope.source, std::int32_t{PUSHMESH_ANY_RANK}}) {
    const auto first = recvs_.lower_bound({envelope.group, envelope.tag, source});
    if (first != recvs_.end() &&
        first->first < MatchKey{envelope.group, envelope.tag, source + 1} &&
        (oldest == recvs_.end() || first->first.serial < oldest->first.serial)) {
      oldest = first;
    }
  }
  return oldest;
}

/// Looks at the oldest envelope of each source that the recv takes.
TagMatcher::Envelopes::iterator TagMatcher::find_envelope(const MatchKey& recv) {
  const bool any = recv.source == PUSHMESH_ANY_RANK;
  const MatchKey end{recv.group, recv.tag, any ? max_nodes : recv.source + 1};
  auto oldest = envelopes_.end();
  for (auto first = envelopes_.lower_bound({recv.group, recv.tag, any ? 0 : recv.source});
       first != envelopes_.end() && first->first < end;
       first = envelopes_.lower_bound({recv.group, recv.tag, first->first.source + 1})) {
    if (oldest == envelopes_.end() || first->first.serial < oldest->first.serial) {
      oldest = first;
    }
  }
  return oldest;
}

void TagMatcher::on_envelope(Peer& from, Reader& body) {
  Envelopes::node_type node = read(from, body);
  const auto recv = find_recv(node.mapped().key);
  if (recv == recvs_.end()) {
    keep(std::move(node));
    return;
  }
  PointToPoint& taker = *recv->second;
  spare_recvs_.give(recvs_.extract(recv));
  taker.receive(node.mapped());
  spare_envelopes_.give(std::move(node));
}

void TagMatcher::keep(Envelopes::node_type node) {
  Envelope& envelope = node.mapped();
  Unread& unread = unread_[envelope.key.source];
  const std::uint64_t size = envelope.payload.size();
  if (unread.envelopes == max_pending || unread.bytes + size > max_posted) {
    fail_malformed("too many sends are unmatched");
  }
  envelope.kept.assign(envelope.payload.begin(), envelope.payload.end());
  envelope.payload = envelope.kept;
  index_.add(envelope);
  node.key() = envelope.key;
  envelopes_.insert(envelopes_.end(), std::move(node));
  ++unread.envelopes;
  unread.bytes += size;
}

TagMatcher::Envelopes::node_type TagMatcher::take_out(Envelopes::iterator envelope) {
  Unread& unread = unread_[envelope->first.source];
  --unread.envelopes;
  unread.bytes -= envelope->second.payload.size();
  index_.remove(envelope->second);
  return envelopes_.extract(envelope);
}

void TagMatcher::add(PointToPoint& recv, MatchKey& key) {
  const auto envelope = find_envelope(key);
  if (envelope == envelopes_.end()) {
    Recvs::node_type node = spare_recvs_.take();
    key.serial = ++serial_;
    node.key() = key;
    node.mapped() = &recv;
    recvs_.insert(recvs_.end(), std::move(node));
    return;
  }
  Envelopes::node_type node = take_out(envelope);
  recv.receive(node.mapped());
  spare_envelopes_.give(std::move(node));
}

void TagMatcher::remove(const MatchKey& recv) { recvs_.erase(recv); }

bool TagMatcher::drop(const Peer& from, Ticket ticket) {
  const Envelope* envelope = index_.find(from.id().rank, ticket);
  if (envelope == nullptr || envelope->from != &from) {
    return false;
  }
  take_out(envelopes_.find(envelope->key));
  return true;
}

void TagMatcher::drop_all(const Peer& from) {
  for (auto envelope = envelopes_.begin(); envelope != envelopes_.end();) {
    if (const auto current = envelope++; current->second.from == &from) {
      take_out(current);
    }
  }
}

}  // namespace pushmesh::collective

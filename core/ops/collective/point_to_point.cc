#include "ops/collective/point_to_point.h"

#include <algorithm>
#include <utility>

#include "ops/collective/collectives.h"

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
  description_.eager = eager;
  peer_ = peer;
  tag_ = submission.tag;
  allow_short_ = submission.allow_short;
  description_.kind = kind;
  description_.dtype = tensor.dtype;
  description_.shape.assign(tensor.shape, tensor.shape + tensor.ndim);
  description_.priority = submission.priority;
}

void PointToPoint::submit(const Submission& submission) {
  open(description_.kind, submission, description_.eager);
  description_.ticket = ticket();
  if (description_.eager) {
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

  description_.payload = description_.eager ? Bytes(input().data(), input().size()) : Bytes();
  to.send(Service::collective, Message::envelope, 2 * max_varint_size + description_.bound(),
          [&](Writer& out) {
            out.fixed(group_->id);
            out.varint(tag_);
            description_.write(out, true);
          });
  if (members().absent(peer_)) {
    fail(members().absence_status(peer_));
  } else if (!description_.eager) {
    transfer(to, description_);
  }
}

/// The sender learns the receiver's ticket from its grant.
void PointToPoint::transfer(const Peer& peer, const Description& sent) {
  plan().reset();
  plan().parties = {{context().self(), ticket()}, {peer.id(), sends() ? 0 : sent.ticket}};
  plan().self = 0;
  plan().move({sends() ? 0 : 1}, sends() ? 1 : 0, {Location::Space::output},
              sent.bytes_of(sent.count()));
  execute(PriorityKey{.priority = sent.priority});
}

void PointToPoint::receive(const Envelope& envelope) {
  const Description& sent = envelope.description;
  const std::optional<std::uint64_t> rows = rows_filled(sent.layout(), description_.layout());
  if (!rows || (!allow_short_ && sent.count() != description_.count())) {
    const std::string problem = fmt::format(
        "{} sent {}, but the buffer of {} is {}", to_string(envelope.from->id()),
        describe(sent.layout()), to_string(context().self()), describe(description_.layout()));
    send_abort(*envelope.from,
               {ticket(), sent.ticket, {Code::mismatch, problem, context().self()}});
    fail({Code::mismatch, problem, envelope.from->id()});
    return;
  }
  output_rows_ = rows;
  rows_ = static_cast<std::int64_t>(*rows);
  result_ = {.rows = &rows_, .row_count = 1, .rank = envelope.from->id().rank};
  if (sent.eager) {
    output().bring_to_host(sent.payload.size());
    copy_bytes(output().data(), sent.payload.data(), sent.payload.size());
    send_note(*envelope.from, Message::done, sent.ticket, {});
    succeed();
  } else {
    transfer(*envelope.from, sent);
  }
}

void PointToPoint::on_done(const Peer& from, Bytes contents) {
  if (!sends() || from.id().rank != peer_) {
    GroupOp::on_done(from, contents);
  }
  refund();
  succeed();
}

void PointToPoint::withdraw(const Status& cause) {
  if (sends()) {
    refund();
    send_abort(members().at(peer_), {ticket(), 0, cause});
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
  envelope.description.read(body);
  if (!envelope.description.present() || envelope.description.kind != Kind::send) {
    fail_malformed("a send is not described");
  }
  return node;
}

void TagMatcher::refuse(Peer& from, Reader& body, const Status& cause) {
  send_abort(from, {0, read(from, body).mapped().description.ticket, cause});
}

void TagMatcher::refuse_all(const Status& cause) {
  unread_.clear();
  index_.clear();
  for (const auto& [key, envelope] : std::exchange(envelopes_, {})) {
    send_abort(*envelope.from, {0, envelope.description.ticket, cause});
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
  const std::uint64_t size = envelope.description.payload.size();
  if (unread.envelopes == max_pending || unread.bytes + size > max_posted) {
    fail_malformed("too many sends are unmatched");
  }
  envelope.description.keep_payload();
  index_.add(envelope);
  node.key() = envelope.key;
  envelopes_.insert(envelopes_.end(), std::move(node));
  ++unread.envelopes;
  unread.bytes += size;
}

TagMatcher::Envelopes::node_type TagMatcher::take_out(Envelopes::iterator envelope) {
  Unread& unread = unread_[envelope->first.source];
  --unread.envelopes;
  unread.bytes -= envelope->second.description.payload.size();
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

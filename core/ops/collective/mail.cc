#include "ops/collective/mail.h"

#include <algorithm>
#include <utility>

#include "ops/collective/collectives.h"

namespace pushmesh::collective {

void Letter::check(const Call& call, const Submission& submission) {
  const Kind kind = call.kind;
  const Tensor& tensor = *call.input;
  const std::int32_t peer = call.root;
  group_ = call.group;
  if (!group_) {
    group_ = collectives_.everyone();
  }
  const bool anyone = kind == Kind::recv && peer == PUSHMESH_ANY_RANK;
  if (anyone ? group_->size() == 1 : group_->index_of(peer) < 0 || peer == mesh().self().rank) {
    pushmesh::fail(Code::invalid_argument,
                   "worker {} cannot {} {}: that is not another of the group's {} workers",
                   mesh().self().rank, kind == Kind::send ? "send to" : "recv from",
                   anyone ? "anyone" : fmt::format("worker {}", peer), group_->size());
  }
  const std::uint64_t size = checked_bytes(tensor);
  const bool carried = kind == Kind::send && size <= company().worker(peer).inline_limit() &&
                       collectives_.mailbox().posted_to(peer) + size <= max_posted;
  take_tensors(kind == Kind::send ? &tensor : nullptr, kind == Kind::send ? nullptr : &tensor,
               carried ? Operand::Reach::host : Operand::Reach::anywhere);
  description_.carried = carried;
  peer_ = peer;
  tag_ = submission.tag;
  allow_short_ = submission.allow_short;
  description_.kind = kind;
  description_.dtype = tensor.dtype;
  description_.shape.assign(tensor.shape, tensor.shape + tensor.ndim);
  description_.priority = submission.priority;
}

void Letter::submit(const Submission& submission) {
  open(description_.kind, submission, description_.carried);
  description_.ticket = ticket();
  if (description_.carried) {
    posted_ = input().size();
    collectives_.mailbox().posted_to(peer_) += posted_;
  }
}

void Letter::refund() { collectives_.mailbox().posted_to(peer_) -= std::exchange(posted_, 0); }

void Letter::announce() {
  if (failed()) {
    return;
  }
  if (!sends()) {
    key_ = {group_->id, tag_, peer_};
    collectives_.mailbox().add(*this, key_);
    if (waiting() && !company().absentees().empty()) {
      check_peers();
    }
    return;
  }
  Channel& to = company().worker(peer_);

  description_.payload = description_.carried ? Bytes(input().data(), input().size()) : Bytes();
  to.send(Service::collective, Message::post, 2 * max_varint_size + description_.bound(),
          [&](Writer& out) {
            out.fixed(group_->id);
            out.varint(tag_);
            description_.write(out, true);
          });
  if (company().absent(peer_)) {
    fail(company().excuse(peer_));
  } else if (!description_.carried) {
    transfer(to, description_);
  }
}

/// The sender learns the receiver's ticket from its grant.
void Letter::transfer(const Channel& peer, const Description& sent) {
  plan().reset();
  plan().parties = {{mesh().self(), ticket()}, {peer.id(), sends() ? 0 : sent.ticket}};
  plan().self = 0;
  plan().move({sends() ? 0 : 1}, sends() ? 1 : 0, {Place::Space::output},
              sent.bytes_of(sent.count()));
  execute(Urgency{.priority = sent.priority});
}

void Letter::receive(const Post& post) {
  const Description& sent = post.description;
  const std::optional<std::uint64_t> rows = rows_filled(sent.layout(), description_.layout());
  if (!rows || (!allow_short_ && sent.count() != description_.count())) {
    const std::string problem = fmt::format(
        "{} sent {}, but the buffer of {} is {}", to_string(post.from->id()),
        describe(sent.layout()), to_string(mesh().self()), describe(description_.layout()));
    send_abort(*post.from, {ticket(), sent.ticket, 0, {Code::mismatch, problem, mesh().self()}});
    fail({Code::mismatch, problem, post.from->id()});
    return;
  }
  output_rows_ = rows;
  rows_ = static_cast<std::int64_t>(*rows);
  result_ = {.rows = &rows_, .row_count = 1, .rank = post.from->id().rank};
  if (sent.carried) {
    output().bring_to_host(sent.payload.size());
    copy_bytes(output().data(), sent.payload.data(), sent.payload.size());
    send_note(*post.from, Message::done, sent.ticket, {});
    succeed();
  } else {
    transfer(*post.from, sent);
  }
}

void Letter::on_done(const Channel& from, Bytes contents) {
  if (!sends() || from.id().rank != peer_) {
    Job::on_done(from, contents);
  }
  refund();
  succeed();
}

void Letter::withdraw(const Status& cause) {
  if (sends()) {
    refund();
    send_abort(company().worker(peer_), {ticket(), 0, 0, cause});
  } else {
    collectives_.mailbox().remove(key_);
  }
}

void Letter::check_peers() {
  if (peer_ != PUSHMESH_ANY_RANK) {
    if (company().absent(peer_)) {
      fail(company().excuse(peer_));
    }
    return;
  }
  const bool nobody_left = std::ranges::all_of(group_->ranks, [&](std::int32_t rank) {
    return rank == mesh().self().rank || company().absent(rank);
  });
  const std::int32_t culprit = company().culprit([&](std::int32_t rank) {
    return group_->index_of(rank) >= 0 && (nobody_left || !company().worker(rank).left_cleanly());
  });
  if (culprit >= 0) {
    fail(company().excuse(culprit));
  }
}

std::string Letter::awaited_while_waiting() const {
  return fmt::format("{} to {} with tag {}",
                     peer_ == PUSHMESH_ANY_RANK ? "any worker" : company().worker(peer_).name(),
                     sends() ? "recv" : "send", tag_);
}

std::vector<NodeId> Letter::nodes_while_waiting() const {
  return peer_ == PUSHMESH_ANY_RANK ? std::vector<NodeId>()
                                    : std::vector{NodeId{Role::worker, peer_}};
}

void Letter::recycle() noexcept { collectives_.take_back(std::unique_ptr<Letter>(this)); }

Mailbox::Posts::node_type Mailbox::read(Channel& from, Reader& body) {
  Posts::node_type node = spare_posts_.take();
  Post& post = node.mapped();
  post.from = &from;
  post.key = {body.fixed<std::uint64_t>(), body.varint(), from.id().rank, ++serial_};
  post.description.read(body);
  if (!post.description.present() || post.description.kind != Kind::send) {
    fail_malformed("a send is not described");
  }
  return node;
}

void Mailbox::refuse(Channel& from, Reader& body, const Status& cause) {
  send_abort(from, {0, read(from, body).mapped().description.ticket, 0, cause});
}

void Mailbox::refuse_all(const Status& cause) {
  unread_.clear();
  index_.clear();
  for (const auto& [key, post] : std::exchange(posts_, {})) {
    send_abort(*post.from, {0, post.description.ticket, 0, cause});
  }
}

/// The oldest of those that name the source, and of those that take any.
Mailbox::Recvs::iterator Mailbox::find_recv(const MatchKey& post) {
  auto oldest = recvs_.end();
  for (const std::int32_t source : {post.source, std::int32_t{PUSHMESH_ANY_RANK}}) {
    const auto first = recvs_.lower_bound({post.group, post.tag, source});
    if (first != recvs_.end() && first->first < MatchKey{post.group, post.tag, source + 1} &&
        (oldest == recvs_.end() || first->first.serial < oldest->first.serial)) {
      oldest = first;
    }
  }
  return oldest;
}

/// Looks at the oldest post of each source that the recv takes.
Mailbox::Posts::iterator Mailbox::find_post(const MatchKey& recv) {
  const bool any = recv.source == PUSHMESH_ANY_RANK;
  const MatchKey end{recv.group, recv.tag, any ? max_nodes : recv.source + 1};
  auto oldest = posts_.end();
  for (auto first = posts_.lower_bound({recv.group, recv.tag, any ? 0 : recv.source});
       first != posts_.end() && first->first < end;
       first = posts_.lower_bound({recv.group, recv.tag, first->first.source + 1})) {
    if (oldest == posts_.end() || first->first.serial < oldest->first.serial) {
      oldest = first;
    }
  }
  return oldest;
}

void Mailbox::on_post(Channel& from, Reader& body) {
  Posts::node_type node = read(from, body);
  const auto recv = find_recv(node.mapped().key);
  if (recv == recvs_.end()) {
    keep(std::move(node));
    return;
  }
  Letter& taker = *recv->second;
  spare_recvs_.give(recvs_.extract(recv));
  taker.receive(node.mapped());
  spare_posts_.give(std::move(node));
}

void Mailbox::keep(Posts::node_type node) {
  Post& post = node.mapped();
  Unread& unread = unread_[post.key.source];
  const std::uint64_t size = post.description.payload.size();
  if (unread.posts == max_pending || unread.bytes + size > max_posted) {
    fail_malformed("too many sends are unmatched");
  }
  post.description.keep_payload();
  index_.add(post);
  node.key() = post.key;
  posts_.insert(posts_.end(), std::move(node));
  ++unread.posts;
  unread.bytes += size;
}

Mailbox::Posts::node_type Mailbox::take_out(Posts::iterator post) {
  Unread& unread = unread_[post->first.source];
  --unread.posts;
  unread.bytes -= post->second.description.payload.size();
  index_.remove(post->second);
  return posts_.extract(post);
}

void Mailbox::add(Letter& recv, MatchKey& key) {
  const auto post = find_post(key);
  if (post == posts_.end()) {
    Recvs::node_type node = spare_recvs_.take();
    key.serial = ++serial_;
    node.key() = key;
    node.mapped() = &recv;
    recvs_.insert(recvs_.end(), std::move(node));
    return;
  }
  Posts::node_type node = take_out(post);
  recv.receive(node.mapped());
  spare_posts_.give(std::move(node));
}

void Mailbox::remove(const MatchKey& recv) { recvs_.erase(recv); }

bool Mailbox::drop(const Channel& from, Ticket ticket) {
  const Post* post = index_.find(from.id(), ticket);
  if (post == nullptr || post->from != &from) {
    return false;
  }
  take_out(posts_.find(post->key));
  return true;
}

void Mailbox::drop_all(const Channel& from) {
  for (auto post = posts_.begin(); post != posts_.end();) {
    if (const auto current = post++; current->second.from == &from) {
      take_out(current);
    }
  }
}

}  // namespace pushmesh::collective

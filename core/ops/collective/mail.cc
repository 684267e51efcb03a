#include "ops/collective/mail.h"

#include <algorithm>
#include <utility>

#include "ops/collective/collectives.h"

namespace pushmesh::collective {

void Letter::submit(Kind kind, const Tensor& tensor, std::int32_t peer,
                    std::shared_ptr<const Group> group, const Submission& submission) {
  group_ = std::move(group);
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
  open(kind, submission, carried);
  description_.ticket = ticket();
  if (carried) {
    posted_ = size;
    collectives_.mailbox().posted_to(peer) += size;
  }
}

void Letter::refund() { collectives_.mailbox().posted_to(peer_) -= std::exchange(posted_, 0); }

void Letter::announce() {
  if (failed()) {
    return;
  }
  if (!sends()) {
    collectives_.mailbox().add(*this);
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

bool Letter::takes(const Post& post) const {
  return post.group == group_->id && post.tag == tag_ &&
         (peer_ == PUSHMESH_ANY_RANK || peer_ == post.from->id().rank);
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
    collectives_.mailbox().remove(*this);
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

std::unique_ptr<Post> Mailbox::read(Channel& from, Reader& body) {
  std::unique_ptr<Post> post = spares_.take();
  post->from = &from;
  post->group = body.fixed<std::uint64_t>();
  post->tag = body.varint();
  post->description.read(body);
  if (!post->description.present() || post->description.kind != Kind::send) {
    fail_malformed("a send is not described");
  }
  return post;
}

void Mailbox::refuse(Channel& from, Reader& body, const Status& cause) {
  send_abort(from, {0, read(from, body)->description.ticket, 0, cause});
}

void Mailbox::refuse_all(const Status& cause) {
  unread_.clear();
  for (const auto& post : std::exchange(posts_, {})) {
    send_abort(*post->from, {0, post->description.ticket, 0, cause});
  }
}

void Mailbox::on_post(Channel& from, Reader& body) {
  std::unique_ptr<Post> post = read(from, body);
  const auto recv =
      std::ranges::find_if(recvs_, [&](const Letter* each) { return each->takes(*post); });
  if (recv == recvs_.end()) {
    keep(std::move(post));
    return;
  }
  Letter& taker = **recv;
  recvs_.erase(recv);
  taker.receive(*post);
  spares_.give(std::move(post));
}

void Mailbox::keep(std::unique_ptr<Post> post) {
  Unread& unread = unread_[post->from];
  const std::uint64_t size = post->description.payload.size();
  if (unread.posts == max_pending || unread.bytes + size > max_posted) {
    fail_malformed("too many sends are unmatched");
  }
  post->description.keep_payload();
  posts_.push_back(std::move(post));
  ++unread.posts;
  unread.bytes += size;
}

void Mailbox::forget(const Post& post) {
  Unread& unread = unread_[post.from];
  --unread.posts;
  unread.bytes -= post.description.payload.size();
}

void Mailbox::add(Letter& recv) {
  const auto found =
      std::ranges::find_if(posts_, [&](const auto& post) { return recv.takes(*post); });
  if (found == posts_.end()) {
    recvs_.push_back(&recv);
    return;
  }
  std::unique_ptr<Post> post = std::move(*found);
  posts_.erase(found);
  forget(*post);
  recv.receive(*post);
  spares_.give(std::move(post));
}

bool Mailbox::drop(const Channel& from, Ticket ticket) {
  return std::erase_if(posts_, [&](const auto& post) {
           const bool dropped =
               post->from == &from && (ticket == 0 || post->description.ticket == ticket);
           if (dropped) {
             forget(*post);
           }
           return dropped;
         }) != 0;
}

}  // namespace pushmesh::collective

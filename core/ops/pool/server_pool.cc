#include "ops/pool/server_pool.h"

#include <algorithm>

#include "ops/pool/messages.h"

namespace pushmesh::pool {

Watch::Watch(ServerPool& pool, std::vector<std::int32_t> known, const Submission& submission)
    : Operation(pool.context_, "watch_servers"), pool_(pool), known_(std::move(known)) {
  begin(submission);
}

void Watch::compare(const std::vector<std::int32_t>& live) {
  if (const Membership& members = context().members(); members.contact() == Contact::expelled) {
    note_failure(members.contact_status());
    abort();
  } else if (live != known_) {
    ranks_.assign(live.begin(), live.end());
    result_ = {.rows = ranks_.data(), .row_count = ranks_.size(), .rank = -1};
    abort();
  }
}

void Watch::abort() {
  std::erase(pool_.watches_, this);
  finish();
}

ServerPool::ServerPool(Context& context) : context_(context) {
  context.serve(Service::pool, *this);
}

std::vector<std::int32_t> ServerPool::ranks() const {
  std::vector<std::int32_t> live;
  for (std::int32_t rank = 0; rank < context_.roster().servers; ++rank) {
    if (incarnation(rank) != 0) {
      live.push_back(rank);
    }
  }
  return live;
}

std::uint64_t ServerPool::incarnation(std::int32_t rank) const {
  const Membership& members = context_.members();
  const NodeId id{Role::server, rank};
  return members.is_member(id) && members.serves(rank) && !context_.closed()
             ? members.member(id).incarnation
             : 0;
}

Operation& ServerPool::watch(std::span<const std::int32_t> known, Submission submission) {
  context_.check_open();
  std::vector<std::int32_t> sorted(known.begin(), known.end());
  std::ranges::sort(sorted);
  sorted.erase(std::ranges::unique(sorted).begin(), sorted.end());
  for (const std::int32_t rank : sorted) {
    if (!context_.members().is_member({Role::server, rank})) {
      fail(Code::invalid_argument, "there is no server {}: the job has {} servers", rank,
           context_.roster().servers);
    }
  }
  submission.timeout = submission.timeout.value_or(forever);
  Watch& watch = *new Watch(*this, std::move(sorted), submission);
  watch.shielded([&] {
    watches_.push_back(&watch);
    watch.compare(ranks());
  });
  return watch;
}

void ServerPool::on_message(Peer& from, std::uint8_t type, Reader /*body*/) {
  if (from.id().role != Role::server || static_cast<Message>(type) != Message::draining ||
      from.draining()) {
    fail_malformed("a message about draining is out of place");
  }
  draining_.push_back({&from, after(context_.read_clock(), context_.settings().drain_grace)});
  context_.note_draining(from);
}

void ServerPool::on_change(const Peer& peer) {
  if (peer.id().role == Role::server) {
    tell_watches();
  }
}

void ServerPool::tell_watches() {
  if (!watches_.empty()) {
    const std::vector<std::int32_t> live = ranks();
    for (Watch* watch : std::vector(watches_)) {
      watch->compare(live);
    }
  }
}

void ServerPool::on_tick() {
  std::erase_if(draining_, [this](const Draining& draining) {
    Peer& server = *draining.server;
    if (server.gone() || context_.now() < draining.grace_ends) {
      return server.gone();
    }
    server.end_grace();
    if (context_.busy_with(server)) {
      return false;
    }
    server.with_link([&](Link& /*link*/) {
      server.send(Service::pool, Message::released, 0, [](Writer& /*out*/) {});
    });
    return true;
  });
}

}  // namespace pushmesh::pool

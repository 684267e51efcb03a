#include "ops/store/server.h"

#include <algorithm>
#include <utility>

namespace pushmesh::store {

Server::Server(Context& context, const Enter& enter) : Rpc(context) {
  for (const std::int32_t part : parts_of(context.self().rank)) {
    partitions_.emplace_back(*this, part, clock_, enter);
  }
}

void Server::stop() { std::ranges::for_each(partitions_, &Partition::stop); }

void Server::on_tick() {
  std::ranges::for_each(partitions_, &Partition::on_tick);
  if (context().peer(context().self()).draining()) {
    const Status objection = objection_to_drain();
    if (!std::exchange(drain_held_, !objection.ok()) && drain_held_) {
      context().log()(LogLevel::warning, "{} cannot finish draining while {}",
                      to_string(context().self()), objection.message());
    }
  }
}

bool Server::busy_with(const Peer& /*worker*/) const {
  return !std::ranges::all_of(partitions_, &Partition::may_leave);
}

Status Server::objection_to_drain() const {
  for (const Partition& each : partitions_) {
    if (Status objection = each.objection_to_drain(); !objection.ok()) {
      return objection;
    }
  }
  return {};
}

Partition& Server::partition(std::int32_t part) {
  const auto found = std::ranges::find(partitions_, part, &Partition::part);
  if (found == partitions_.end()) {
    fail_malformed("a message is for a part of the tables that this server does not have");
  }
  return *found;
}

void Server::on_delivery(Peer& from, Message message) {
  if (message.head.kind == Kind::pristine && from.id().role == Role::server) {
    partition(context().self().rank).on_pristine();
    return;
  }
  Partition& addressee = partition(message.head.part);
  addressee.on_delivery(from, std::move(message));
  // One push makes this server both a primary and a backup. Its reply needs a confirmation that is
  // about to come, and would wait for all of a replay that began now.
  if (std::ranges::none_of(partitions_, &Partition::holds_replies)) {
    std::ranges::for_each(partitions_, &Partition::advance_backup);
  }
}

void Server::on_gone(Peer& peer) {
  for (Partition& each : partitions_) {
    each.on_gone(peer);
  }
}

void Server::on_newcomer(Peer& peer) {
  for (Partition& each : partitions_) {
    each.on_newcomer(peer);
  }
}

}  // namespace pushmesh::store
